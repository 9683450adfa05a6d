"""Finds what a script or notebook has set in libraries, by reading the statements that it has run.

No hook can see those, since they often come before Ensue is imported. An assignment into a library is sent with the
value that is there now. A call of a setter is sent with its arguments. If it cannot be told what they were or whether
it ran, the library is asked for its state; and if it cannot say, the tasks that use that library are refused.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ensue.fingerprint.code.modules import is_installed
from ensue.graph import script_bytecode, setters
from ensue.graph.script_names import Binding, Expression, InLibrary, Item, Scope, Unclear

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_STANDARD_INPUT = "<stdin>"
_EXITS = (ast.Break, ast.Continue, ast.Return)
_DEEPEST_CALL = 4
_MOST_ROUNDS = 200  # Of all the loops that are followed round by round.
_NOT_RUN_BY_A_CALL = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Kind(Enum):
    ASSIGNMENT = auto()
    CALL = auto()
    CONTEXT = auto()  # A `with` block around the call of `ensue.run`.
    REFUSAL = auto()  # It cannot be repeated.


class LibrarySetting(NamedTuple):
    kind: Kind
    place: InLibrary
    args: tuple[Any, ...]  # For an assignment, the value; for a refusal, the message.
    keywords: dict[str, Any] = {}


class _Condition(NamedTuple):
    test: Expression | None = None  # Without one, nothing tells whether the statement ran.
    outcome: bool = True
    items: list[Any] | None = None  # For a loop, what `test` was taken to give. A later statement may disprove that.


_Conditions = tuple[_Condition, ...]


class _Found(NamedTuple):
    kind: Kind
    place: InLibrary
    arguments: Expression | None = None  # It gives the positional ones and the keywords.
    conditions: _Conditions = ()
    call: ast.Call | None = None
    leading: Expression | None = None  # It gives the positional arguments but the last.

    @property
    def shape(self) -> object:
        """What a call says apart from its value. A later call of the same shape is taken to replace it."""
        if self.call is None:
            return self.place
        if setters.runs_sql(self.place):
            return self.place, _constant_text(self.call).partition("=")[0]
        if not setters.takes_one_value(self.place):
            return self.place, ast.unparse(self.call)
        return self.place, *map(ast.unparse, self.call.args[:-1]), *(one.arg for one in self.call.keywords)


def of_script(from_main_block: bool) -> list[LibrarySetting]:
    """Return the settings in their order, without those that a later one replaces."""
    reader, main = _Reader(), vars(sys.modules["__main__"])
    for cell in main.get("_ih", ())[:-1]:  # IPython keeps the text of its cells here. The last is among the frames.
        reader.read(_parsed(cell).body, reader.module_scope(main), ())
    for frame in _frames_of_user():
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
    return list(latest.values())[::-1]


def are_made_by(module: ModuleType) -> bool:
    """Tell whether importing one of the user's modules sets anything in a library."""
    return _are_made_by(module, "".join(linecache.getlines(module.__file__ or "")))


@lru_cache(maxsize=1024)
def _are_made_by(module: ModuleType, text: str) -> bool:
    reader = _Reader()
    reader.read(_parsed(text).body, reader.module_scope(vars(module)), ())
    return any(not setters.runs_sql(one.place) or _has_sql_setting(one.call) for one in reader.found)


def _has_sql_setting(call: ast.Call | None) -> bool:
    """Go by the constant parts of its text."""
    return call is not None and bool(setters.sql_settings(_constant_text(call)))


def _constant_text(call: ast.Call) -> str:
    return " ".join(one.value for one in ast.walk(call) if isinstance(one, ast.Constant) and isinstance(one.value, str))


def _refusal(place: InLibrary, call: ast.Call) -> LibrarySetting:
    message = (
        f"tasks cannot get the script's setting {ast.unparse(call)}, since it is unclear whether that call ran or "
        "what it was given. Make it with constants or variables just before ensue.run, or in the task"
    )
    return LibrarySetting(Kind.REFUSAL, place, (message,))


def _settled(found: _Found) -> LibrarySetting | None:
    """Return None if the statement has not run. Raises Unclear."""
    if found.arguments is None:
        try:
            return LibrarySetting(found.kind, found.place, (found.place.get(),))
        except Exception:
            return None
    if setters.runs_sql(found.place):
        return _settled_sql(found, found.arguments)
    try:
        return LibrarySetting(found.kind, found.place, *found.arguments.value()) if _has_run(found) else None
    except Unclear:
        if found.kind is not Kind.CALL or found.leading is None:
            raise
        return LibrarySetting(found.kind, found.place, *setters.arguments_for_now(found.place, found.leading.value()))


def _settled_sql(found: _Found, arguments: Expression) -> LibrarySetting | None:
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


def _has_run(found: _Found) -> bool:
    """Raises Unclear."""
    for test, outcome, items in found.conditions:
        if test is None or (items is not None and repr(_items_of(test)) != repr(items)):
            raise Unclear
        if items is None and test.is_true() != outcome:
            return False
    return True


def _items_of(iterable: Expression) -> list[Any]:
    """Raises Unclear. Only plain collections are read, since going through any other object may do work."""
    value = iterable.value()
    if type(value).__module__ != "builtins" or not isinstance(value, Iterable):
        raise Unclear
    return list(itertools.islice(value, _MOST_ROUNDS + 1))


def _subject_of(setting: LibrarySetting) -> object:
    """Two settings with one subject set the same thing. Of a call such as `set_option(name, value)`, that is `name`."""
    kind, place, args, keywords = setting
    if kind is Kind.ASSIGNMENT:
        return place
    if setters.takes_one_value(place) and not (args and isinstance(args[-1], dict)):
        return kind, place, repr(args[:-1]), *keywords
    return kind, place, repr(args), repr(keywords)


def _frames_of_user() -> list[FrameType]:
    """Return the running frames of the main thread and of this one, the outermost first."""
    found: list[FrameType] = []
    running = sys._current_frames()
    for thread in dict.fromkeys([threading.get_ident(), threading.main_thread().ident or 0]):
        frame: FrameType | None = running.get(thread)
        while frame is not None:
            if _is_users(frame.f_globals):
                found.append(frame)
            frame = frame.f_back
    return found[::-1]


def _is_users(namespace: dict[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name.partition(".")[0] == "ensue":
        return False
    return not is_installed(file) if file else name == "__main__"


@lru_cache(maxsize=4096)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _tree_of(filename: str) -> ast.Module:
    return _parsed(_command_text() if filename == "<string>" else "".join(linecache.getlines(filename)))


def _command_text() -> str:
    """Return the program that `python -c` was given."""
    if sys.argv[:1] != ["-c"]:
        return ""
    pairs = itertools.pairwise(sys.orig_argv)
    return next((text for flag, text in pairs if flag.startswith("-") and flag.endswith("c")), "")


@lru_cache(maxsize=1024)
def _definition_of(code: CodeType, filename: str) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    if filename == _STANDARD_INPUT:
        return script_bytecode.definition_of(code)
    for node in ast.walk(_tree_of(filename)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            if min(one.lineno for one in (node, *node.decorator_list)) == code.co_firstlineno:
                return node
    return None


_statements_of = lru_cache(maxsize=1)(script_bytecode.statements_of)


def _blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    parts = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    blocks = [getattr(node, "body", []), *(part.body for part in parts)]
    return [*blocks, getattr(node, "orelse", []), getattr(node, "finalbody", [])]


def _holds(block: Sequence[ast.stmt], line: int) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)


def _targets_in(node: ast.AST) -> Iterator[ast.expr]:
    """Yield what a statement itself assigns to, apart from its blocks."""
    targets = [*getattr(node, "targets", ()), getattr(node, "target", None)]
    targets += [item.optional_vars for item in getattr(node, "items", ())]
    for target in targets:  # It grows as it goes.
        if isinstance(target, ast.Tuple | ast.List):
            targets += target.elts
        elif target is not None:
            yield target.value if isinstance(target, ast.Starred) else target


def _unpacked(target: ast.expr, value: Any) -> Iterator[tuple[str, Binding]]:
    """Yield what a loop's variables get from one item. Raises Unclear."""
    if isinstance(target, ast.Name):
        yield target.id, Item(value)
    elif isinstance(target, ast.Tuple) and isinstance(value, tuple | list) and len(value) == len(target.elts):
        for inner, part in zip(target.elts, value, strict=True):
            yield from _unpacked(inner, part)
    else:
        raise Unclear


class _Reader:
    def __init__(self) -> None:
        self.found: list[_Found] = []
        self._modules: dict[int, Scope] = {}
        self._calling: list[CodeType] = []
        self._without_settings: set[CodeType] = set()
        self._has_raised_warnings = False
        self._rounds_left = _MOST_ROUNDS

    def module_scope(self, namespace: dict[str, Any]) -> Scope:
        if id(namespace) not in self._modules:
            scope = self._modules[id(namespace)] = Scope(namespace)
            for node in _tree_of(namespace.get("__file__") or "").body:
                if isinstance(node, ast.Import | ast.ImportFrom):
                    scope.bind_imports(node)
        return self._modules[id(namespace)]

    def read_frame(self, frame: FrameType, from_main_block: bool) -> None:
        code, scope = frame.f_code, self.module_scope(frame.f_globals)
        if code.co_name == "<module>" and code.co_filename == _STANDARD_INPUT:
            self.read([one for one in _statements_of(code) if one.lineno < frame.f_lineno], scope, ())
        elif code.co_name == "<module>":
            body = _tree_of(code.co_filename).body
            if from_main_block:  # Tasks repeat the rest as they import the build file.
                guards = (at for at, one in enumerate(body) if isinstance(one, ast.If) and _is_main_guard(one))
                body = body[next(guards, len(body)) :]
            self._read_until(frame.f_lineno, body, scope)
        elif definition := _definition_of(code, code.co_filename):
            self._read_until(frame.f_lineno, definition.body, Scope(frame.f_locals, scope))

    def _read_until(self, line: int, block: Sequence[ast.stmt], scope: Scope) -> None:
        """Read what has run of a block that is now at this line."""
        self.read([node for node in block if (node.end_lineno or 0) < line], scope, ())
        node = next((node for node in block if _holds([node], line)), None)
        inner = next((one for one in _blocks_of(node) if _holds(one, line)), None) if node else None
        if node is None or inner is None:
            return
        if isinstance(node, ast.For | ast.AsyncFor | ast.While):  # An earlier round may have run all of it.
            self.read(node.body, scope, (_Condition(),))
        for item in getattr(node, "items", ()):
            call = item.context_expr
            if isinstance(call, ast.Call) and (place := scope.library_of(call.func)) and setters.is_context(place):
                self._note_call(Kind.CONTEXT, place, call, scope, ())
        self._assign(node, scope, ())
        self._read_until(line, inner, scope)

    def read(self, block: Sequence[ast.stmt], scope: Scope, conditions: _Conditions) -> None:
        """Read statements that have run if the conditions held."""
        for node in block:
            if isinstance(node, ast.Import | ast.ImportFrom):
                scope.bind_imports(node)
            elif isinstance(node, _DEFINITIONS):
                scope.bindings[node.name] = Binding()
            elif isinstance(node, ast.If):
                test = scope.expression(node.test)
                self.read(node.body, scope, (*conditions, _Condition(test, True)))
                self.read(node.orelse, scope, (*conditions, _Condition(test, False)))
                if self._calling and isinstance(node.body[-1], ast.Return):
                    conditions = (*conditions, _Condition(test, False))
            elif isinstance(node, ast.For):
                self._read_loop(node, scope, conditions)
            else:
                self._read_other(node, scope, conditions)

    def _read_loop(self, node: ast.For, scope: Scope, conditions: _Conditions) -> None:
        """Follow a loop that has ended round by round, if it calls a setter and its rounds can be told."""
        iterable, before, bindings = scope.expression(node.iter), len(self.found), dict(scope.bindings)
        self._read_other(node, scope, conditions)
        if not any(one.call for one in self.found[before:]) or any(isinstance(one, _EXITS) for one in ast.walk(node)):
            return
        after, scope.bindings = scope.bindings, bindings
        try:
            items = _items_of(iterable)
            rounds = [dict(_unpacked(node.target, item)) for item in items]
        except Unclear:
            scope.bindings = after
            return
        if len(rounds) <= self._rounds_left:
            self._rounds_left -= len(rounds)
            del self.found[before:]
            for variables in rounds:
                scope.bindings |= variables
                self.read(node.body, scope, (*conditions, _Condition(iterable, items=items)))
            self.read(node.orelse, scope, conditions)
        scope.bindings = after

    def _read_other(self, node: ast.stmt, scope: Scope, conditions: _Conditions) -> None:
        if isinstance(call := getattr(node, "value", None), ast.Call):
            self._read_call(call, scope, conditions)
        self._assign(node, scope, conditions)
        for block in filter(None, _blocks_of(node)):
            is_handler = any(block is handler.body for handler in getattr(node, "handlers", ()))
            is_sure = isinstance(node, ast.With | ast.AsyncWith | ast.Try) and not is_handler
            self.read(block, scope, conditions if is_sure else (*conditions, _Condition()))

    def _assign(self, node: ast.stmt, scope: Scope, conditions: _Conditions) -> None:
        for target in _targets_in(node):
            if isinstance(target, ast.Name):
                binding = Binding()
                if isinstance(node, ast.Assign) and target in node.targets:
                    is_sure = all(one.items is not None for one in conditions)
                    binding = Binding(scope.library_of(node.value), scope.expression(node.value) if is_sure else None)
                scope.bindings[target.id] = binding
            elif place := scope.library_of(target):
                if setters.can_be_a_setting(place):
                    self.found.append(_Found(Kind.ASSIGNMENT, place))
            else:  # The object is no longer as earlier statements saw it.
                while isinstance(target, ast.Attribute | ast.Subscript):
                    target = target.value
                if isinstance(target, ast.Name):
                    scope.owner_of(target.id).bindings[target.id] = Binding()

    def _read_call(self, call: ast.Call, scope: Scope, conditions: _Conditions) -> None:
        if place := scope.library_of(call.func):
            has_arguments = bool(call.args or call.keywords)
            if setters.runs_sql(place):
                self._note_call(Kind.CALL, place, call, scope, conditions)
            elif setters.is_setter(place, has_arguments) and not _changes_own_object(call, scope):
                if place.package != "warnings" or self._concerns_errors(call):
                    self._note_call(Kind.CALL, place, call, scope, conditions)
        elif function := _users_function(call.func, scope):
            self._read_function(function, call, scope, conditions)

    def _concerns_errors(self, call: ast.Call) -> bool:
        """A filter of warnings changes no result until one has made errors of them."""
        is_error = bool(call.args) and getattr(call.args[0], "value", None) == "error"
        self._has_raised_warnings |= is_error and any(action == "error" for action, *_ in warnings.filters)
        return self._has_raised_warnings

    def _read_function(self, function: FunctionType, call: ast.Call, caller: Scope, conditions: _Conditions) -> None:
        code = function.__code__
        if code in self._calling or code in self._without_settings or len(self._calling) == _DEEPEST_CALL:
            return
        definition = _definition_of(code, code.co_filename)
        if definition is None or code.co_flags & _NOT_RUN_BY_A_CALL:
            return
        module = self.module_scope(function.__globals__)
        scope, signature = Scope({}, module), definition.args
        positional = [one.arg for one in (*signature.posonlyargs, *signature.args)]
        defaults = [*zip(positional[::-1], signature.defaults[::-1], strict=False)]
        defaults += [
            (one.arg, node) for one, node in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if node
        ]
        given = [*zip(positional, call.args, strict=False), *((one.arg or "", one.value) for one in call.keywords)]
        scope.bindings = {name: Binding() for name in code.co_varnames}
        if all(name and not isinstance(node, ast.Starred) for name, node in given):
            scope.bindings |= {name: Binding(None, module.expression(node)) for name, node in defaults}
            scope.bindings |= {name: Binding(caller.library_of(node), caller.expression(node)) for name, node in given}
        before = len(self.found)
        self._calling.append(code)
        self.read(definition.body, scope, conditions)
        self._calling.pop()
        if len(self.found) == before:
            self._without_settings.add(code)

    def _note_call(self, kind: Kind, place: InLibrary, call: ast.Call, scope: Scope, conditions: _Conditions) -> None:
        names: list[ast.expr | None] = [ast.Constant(one.arg) if one.arg else None for one in call.keywords]
        both = [ast.Tuple(call.args, ast.Load()), ast.Dict(names, [one.value for one in call.keywords])]
        arguments = scope.expression(ast.fix_missing_locations(ast.Tuple(both, ast.Load())))
        leading = scope.expression(ast.fix_missing_locations(ast.Tuple(call.args[:-1], ast.Load())))
        self.found.append(_Found(kind, place, arguments, conditions, call, leading))


def _is_main_guard(node: ast.If) -> bool:
    return any(isinstance(one, ast.Constant) and one.value == "__main__" for one in ast.walk(node.test))


def _present_value(node: ast.expr, scope: Scope) -> object:
    if isinstance(node, ast.Name):
        return scope.owner_of(node.id).present.get(node.id)
    if isinstance(node, ast.Attribute) and isinstance(base := _present_value(node.value, scope), ModuleType):
        return vars(base).get(node.attr)
    return None


def _users_function(node: ast.expr, scope: Scope) -> FunctionType | None:
    function = _present_value(node, scope)
    return function if type(function) is FunctionType and _is_users(function.__globals__) else None


def _changes_own_object(call: ast.Call, scope: Scope) -> bool:
    """As `networkx.set_node_attributes(graph, …)` does. That object reaches the tasks that use it as any value."""
    if len(call.args) + len(call.keywords) < 2 or not call.args or scope.library_of(call.args[0]):
        return False
    first = _present_value(call.args[0], scope)
    return first is not None and not isinstance(first, str | int | float | type | FunctionType | Enum)
