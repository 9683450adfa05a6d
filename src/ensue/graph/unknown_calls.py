"""Whether a script's call into a library may have set something, though it is no setter that can be repeated.

Such a call may also start or send something, so it is never repeated. The tasks that use its library are refused.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ensue.fingerprint.code import calls, pure
from ensue.fingerprint.code.scopes import MISSING, attribute
from ensue.graph import setters
from ensue.graph.script_names import InLibrary, library_named

# These show, save or fetch something, or tidy up. Tasks get the variables that `load_dotenv` sets in any case.
_SETS_NOTHING = re.compile(
    r"\w*(show|plot|write|save|notebook)|(display|print|draw|render|dump|export|upload|download|assert|show|plot|write"
    r"|save|log|check|validate|close|finish|end|stop|shutdown|wait|sleep|synchronize|destroy)(_\w+|[A-Z]\w*)?"
    r"|log(in|out)|run|summary|info|describe|inspect|load_dotenv|(empty|clear)_caches?|install_extension"
)
# A block on one of these holds a file, a connection or a display.
_RESOURCE = re.compile(
    r"(?i)\w*(open|connect|reader|writer|file|stream|client|cluster|session|pool|executor|progress|tqdm|timer)\w*"
    r"|read_\w+|\w*Lock|trange|Parallel|Dataset|PdfPages|Live|Status|memory_map|load|get|post|request|profile|trace"
)
_CHANGING_METHODS = {"append", "extend", "insert", "remove", "pop", "clear", "update", "setdefault", "add", "discard"}
_STORES = {"STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "DELETE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR"}
_LEADS_OUT_OF_SIGHT = {"IMPORT_NAME", "COPY_FREE_VARS"}
_CONSTANTS = (type(None), bool, int, float, str, bytes, tuple, frozenset)
_DEEPEST = 3


def container_changed_by(method: InLibrary) -> InLibrary | None:
    """Return the library's dict, list or set that a call such as `nltk.data.path.append(…)` changes."""
    path, _, name = method.path.rpartition(".")
    holder = method._replace(path=path)
    if name in _CHANGING_METHODS and setters.can_be_a_setting(holder) and type(value_at(holder)) in (dict, list, set):
        return holder
    return None


def may_set_for_a_block(function: InLibrary) -> bool:
    return _is_in_doubt(function) and not _RESOURCE.fullmatch(function.path.rpartition(".")[2])


def may_set(place: InLibrary, is_dropped: bool) -> bool:
    """A function that gives nothing is called for an effect, so it must be shown to set nothing."""
    path = tuple(str(place).split("."))
    if not _is_in_doubt(place) or _SETS_NOTHING.fullmatch(path[-1]) or calls.is_harmless(path):
        return False
    if pure.is_listed(path) and not calls.is_setter(path):
        return False
    function = value_at(place)
    if not callable(function):
        return False
    if is_dropped and (calls.is_setter(path) or setters.is_context(place)):
        return True
    if isinstance(function, type):
        return calls.stores_its_argument(function)
    plain = inspect.unwrap(function.__func__ if type(function) is MethodType else function)
    if type(plain) is not FunctionType:
        return is_dropped
    if is_dropped and not _gives_a_result(plain.__code__):
        return type(function) is MethodType or not _sets_nothing(plain, _DEEPEST)
    if calls.only_computes(path):  # A function that loads something may well keep it in a cache.
        return False
    return _reaches_a_setter(plain, _DEEPEST if is_dropped else 1)


def setting_method(cls: object, name: str, is_dropped: bool) -> InLibrary | None:
    """Return the place of this method if it is a library's, and stores something in its module."""
    method = attribute(cls, name) if isinstance(cls, type) else None
    home = library_named(str(method.__module__)) if type(method) is FunctionType else None
    if home is None or _SETS_NOTHING.fullmatch(name) or not _is_in_doubt(place := home.attribute(name)):
        return None
    if calls.stores_its_argument(method) or (is_dropped and _is_only_for_a_setting(method)):
        return place
    return None


@lru_cache(maxsize=1024)
def _is_only_for_a_setting(method: FunctionType) -> bool:
    if _gives_a_result(method.__code__):
        return False
    return any(one.opname == "STORE_GLOBAL" for one in dis.get_instructions(method)) or _reaches_a_setter(method, 1)


def _is_in_doubt(place: InLibrary) -> bool:
    """The standard library's setters are all known."""
    return place.package not in sys.stdlib_module_names and setters.can_be_a_setting(place)


def value_at(place: InLibrary) -> Any:
    try:
        return place.get()
    except Exception:  # A notebook's cell may have failed in the same way.
        return None


@lru_cache(maxsize=1024)
def _gives_a_result(code: CodeType) -> bool:
    for previous, one in itertools.pairwise(dis.get_instructions(code)):
        if one.opname == "YIELD_VALUE" or (one.opname == "RETURN_CONST" and one.argval is not None):
            return True
        if one.opname == "RETURN_VALUE" and previous.argrepr != "None":
            return True
    return False


@lru_cache(maxsize=1024)
def _sets_nothing(function: FunctionType, depth: int) -> bool:
    """Tell whether its code stores nothing but local variables, and uses only constants and such functions."""
    operations = {one.opname for one in dis.get_instructions(function)}
    if not depth or not operations.isdisjoint(_STORES | _LEADS_OUT_OF_SIGHT):
        return False
    for value in _globals_used(function):
        module, name = attribute(value, "__module__"), attribute(value, "__name__")
        if type(value) in _CONSTANTS:
            continue
        if callable(value) and isinstance(module, str) and isinstance(name, str):
            if not calls.may_change_state((*module.split("."), name), dropped=False):
                continue
        if type(value) is not FunctionType or not _sets_nothing(value, depth - 1):
            return False
    return True


@lru_cache(maxsize=1024)
def _reaches_a_setter(function: FunctionType, depth: int) -> bool:
    if calls.stores_its_argument(function):
        return True
    callees = [value for value in _globals_used(function) if type(value) is FunctionType] if depth else []
    return any(_reaches_a_setter(callee, depth - 1) for callee in callees)


def _globals_used(function: FunctionType) -> Iterator[Any]:
    """Yield the values of the globals that it names. Of a module, that is the attribute which it takes."""
    value: Any = MISSING
    for one in dis.get_instructions(function):
        if isinstance(value, ModuleType) and one.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            value = vars(value).get(one.argval, value)
            continue
        if value is not MISSING:
            yield value
        value = MISSING
        if one.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(one.argval, vars(builtins).get(one.argval, MISSING))
