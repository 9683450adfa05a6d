"""Finds what a script or notebook has set in libraries, by reading the statements that it has run.

No hook can see those, since they often come before Ensue is imported. An assignment into a library is sent with the
value that is there now. A call of a setter is sent with its arguments. If it cannot be told what they were or whether
it ran, the library is asked for its state; and if it cannot say, the tasks that use that library are refused. So are
they after a call that may have set something, but is not known to be safe to repeat.
"""

from __future__ import annotations

import ast
import linecache
import sys
from functools import lru_cache
from types import ModuleType

from ensue.graph import script_prompt, setters
from ensue.graph.script_names import Expression, InLibrary, Unclear
from ensue.graph.script_reader import Found, Reader, constant_text, items_of
from ensue.graph.script_text import frames_of_user, parsed
from ensue.graph.setters import Kind, LibrarySetting


def of_script(from_main_block: bool) -> list[LibrarySetting]:
    """Return the settings in their order, without those that a later one replaces."""
    reader, main = Reader(), vars(sys.modules["__main__"])
    for cell in main.get("_ih", ())[:-1]:  # IPython keeps the text of its cells here. The last is among the frames.
        reader.read(parsed(cell).body, reader.module_scope(main), ())
    frames, prompt = frames_of_user(), script_prompt.prompt
    for code in prompt.statements:
        if all(code is not frame.f_code for frame in frames):
            reader.read_ended(code, prompt.namespace)
    for frame in frames:
        reader.read_frame(frame, from_main_block)
    latest: dict[object, LibrarySetting] = {}
    later_shapes = set()
    for found in reversed(reader.found):
        try:
            if setting := _settled(found):
                latest.setdefault(_subject_of(setting), setting)
                later_shapes.add(found.shape)
        except Unclear:
            if found.call and found.shape not in later_shapes:
                refusal = _refusal(found.place, found.call)
                latest.setdefault(refusal.args, refusal)
    return [*reversed(latest.values()), *map(_unseen, prompt.used_before)]


def are_made_by(module: ModuleType) -> bool:
    """Tell whether importing one of the user's modules sets anything in a library."""
    return _are_made_by(module, "".join(linecache.getlines(module.__file__ or "")))


@lru_cache(maxsize=1024)
def _are_made_by(module: ModuleType, text: str) -> bool:
    reader = Reader()
    reader.read(parsed(text).body, reader.module_scope(vars(module)), ())
    return any(not setters.runs_sql(one.place) or _has_sql_setting(one.call) for one in reader.found)


def _has_sql_setting(call: ast.Call | None) -> bool:
    """Go by the constant parts of its text."""
    return call is not None and bool(setters.sql_settings(constant_text(call)))


def _refusal(place: InLibrary, call: ast.Call) -> LibrarySetting:
    message = (
        f"tasks cannot get the script's setting {ast.unparse(call)}, since it is unclear whether that call ran or "
        "what it was given. Make it with constants or variables just before ensue.run, or in the task"
    )
    return LibrarySetting(Kind.REFUSAL, place, (message,))


def _unknown(place: InLibrary, call: ast.Call) -> LibrarySetting:
    message = (
        f"tasks cannot get what the script's {ast.unparse(call)} may have set, since Ensue does not know how to repeat "
        "it. Move that call into the task, or to the top level of a module that the script imports, and restart"
    )
    return LibrarySetting(Kind.REFUSAL, place, (message,))


def _unseen(package: str) -> LibrarySetting:
    message = (
        f"tasks cannot get what may have been set in {package} at this prompt before ensue was imported. Start Python "
        "again, and import ensue first"
    )
    return LibrarySetting(Kind.REFUSAL, InLibrary(package), (message,))


def _settled(found: Found) -> LibrarySetting | None:
    """Return None if the statement has not run. Raises Unclear."""
    if found.arguments is None:
        try:
            return LibrarySetting(found.kind, found.place, (found.place.get(),))
        except Exception:
            return None
    if found.kind is Kind.REFUSAL and found.call:
        return _unknown(found.place, found.call) if _may_have_run(found) else None
    if setters.runs_sql(found.place):
        return _settled_sql(found, found.arguments)
    try:
        return LibrarySetting(found.kind, found.place, *found.arguments.value()) if _has_run(found) else None
    except Unclear:
        if found.kind is not Kind.CALL or found.leading is None:
            raise
        return LibrarySetting(found.kind, found.place, *setters.arguments_for_now(found.place, found.leading.value()))


def _settled_sql(found: Found, arguments: Expression) -> LibrarySetting | None:
    """Most SQL sets nothing, so a text that cannot be told any more goes by its constant parts."""
    try:
        args, keywords = arguments.value()
    except Unclear:
        if _has_sql_setting(found.call) and _has_run(found):
            raise
        return None
    text = setters.sql_settings(args[0]) if args and isinstance(args[0], str) and "connection" not in keywords else ""
    if not text or not _has_run(found):
        return None
    return LibrarySetting(found.kind, found.place, (text, *args[1:]), keywords)


def _may_have_run(found: Found) -> bool:
    try:
        return _has_run(found)
    except Unclear:
        return True


def _has_run(found: Found) -> bool:
    """Raises Unclear."""
    for test, outcome, items in found.conditions:
        if test is None or (items is not None and repr(items_of(test)) != repr(items)):
            raise Unclear
        if items is None and test.is_true() != outcome:
            return False
    return True


def _subject_of(setting: LibrarySetting) -> object:
    """Two settings with one subject set the same thing. Of a call such as `set_option(name, value)`, that is `name`."""
    kind, place, args, keywords = setting
    if kind in (Kind.ASSIGNMENT, Kind.CONTENTS):
        return kind, place
    if setters.takes_one_value(place) and not (args and isinstance(args[-1], dict)):
        return kind, place, repr(args[:-1]), *keywords
    return kind, place, repr(args), repr(keywords)
