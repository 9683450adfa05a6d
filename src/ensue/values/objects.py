"""What counts in the digest of an object that is pickled: what pickle would write, less what varies by process."""

from __future__ import annotations

import copyreg
import io
import sys
from collections.abc import Sequence
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

# Protocol 5 would bring PickleBuffers, which say less than the bytes and arrays that stand in for them here.
_PROTOCOL = 4
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def describe(
    value: Any, reductions: dict[int, tuple[Any, ...]], refs: dict[str, None]
) -> tuple[bytes, Sequence[object]]:
    """Return a tag and the values that stand for `value`. Notes its reduction, or the name that it goes by."""
    cls: Any = type(value)
    if issubclass(cls, ModuleType):
        if id(sys.modules.get(value.__name__)) != id(value):
            return b"V", ({name: item for name, item in vars(value).items() if name != "__builtins__"},)
        return _named(value.__name__, "", refs)
    if cls is FunctionType or issubclass(cls, type):
        found = () if _is_importable(value, value.__module__, value.__qualname__) else _by_value(value)
        return (b"V", found) if found else _named(value.__module__, value.__qualname__, refs)
    if cls is CodeType:
        return b"C", _code(value)
    if issubclass(cls, io.IOBase) and not issubclass(cls, io.BytesIO | io.StringIO):
        raise TypeError("it is an open file")  # cloudpickle would store what is left to read.
    if cls.__module__ == "torch.storage":
        return b"Z", _torch_storage(value)
    reduced: Any = _reduce(value)
    if isinstance(reduced, str):
        module = _module_of(value, reduced)
        if _is_importable(value, module, reduced):
            return _named(module, reduced, refs)
        if not hasattr(value, "__wrapped__"):
            raise TypeError(f"it goes by the name {module}.{reduced}, which cannot be imported")
        return b"V", (cls, value.__wrapped__)  # Such as a local function under `functools.cache`.
    make, arguments, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
    items = list(items) if items else items
    pairs = list(pairs) if pairs else pairs
    if issubclass(cls, set | frozenset) and cls.__reduce__ in (set.__reduce__, frozenset.__reduce__):
        arguments = (set(reduced[1][0]),)
    reductions[id(value)] = (make, arguments, state, items, pairs, setter)
    # A member is pickled by name in some versions of Python.
    return b"O", (cls, make, arguments, state, items, pairs, setter, value.value if issubclass(cls, Enum) else None)


def has_state(value: object, tag: bytes) -> bool:
    """Tell an object that a task could change from one that is only code or a name."""
    return tag == b"O" or (tag == b"V" and type(value) is FunctionType and value.__closure__ is not None)


def _named(module: str, qualname: str, refs: dict[str, None]) -> tuple[bytes, tuple[str]]:
    name = f"{module}:{qualname}"
    if module not in ("builtins", "copyreg"):
        refs[name] = None
    return b"G", (name,)


def _module_of(value: object, name: str) -> str:
    from pickle import PicklingError, whichmodule  # type: ignore[attr-defined]

    try:
        return str(whichmodule(value, name))
    except PicklingError:  # From Python 3.14, if the name does not lead to the object.
        return "__main__"


def _is_importable(value: object, module: str, qualname: str) -> bool:
    found: Any = sys.modules.get(module) if module != "__main__" else None
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found is value


def _reduce(value: Any) -> Any:
    cls: Any = type(value)
    jax = sys.modules.get("jax")
    if jax and isinstance(value, jax.Array):
        # A random key, the one JAX array that gets here. Its own pickle breaks if its words come back as NumPy's.
        return partial(jax.random.wrap_key_data, impl=jax.random.key_impl(value)), (jax.random.key_data(value),)
    reducers: Any = copyreg.dispatch_table
    if cls.__module__ in sys.stdlib_module_names:  # All that cloudpickle adds; it is slow to import.
        from cloudpickle import Pickler  # type: ignore[import-untyped]

        reducers = Pickler.dispatch_table
    return reducers[cls](value) if cls in reducers else cls.__reduce_ex__(value, _PROTOCOL)


def _by_value(value: Any) -> tuple[object, ...]:
    """Describe a lambda, or a function or class that is local or in `__main__`, by what cloudpickle keeps of it."""
    if isinstance(value, type) and value.__flags__ & _IMMUTABLE:
        return ()  # Written in C, though not to be found by its name, like the type of None.
    from cloudpickle import Pickler

    reduced = Pickler(io.BytesIO()).reducer_override(value)
    if reduced is NotImplemented or len(reduced) < 3:
        return ()
    _, arguments, (attributes, slots), *_ = reduced
    if isinstance(value, FunctionType):
        slots = _without(slots, "_cloudpickle_submodules", "__doc__")
        slots["__globals__"] = dict(sorted(slots["__globals__"].items()))
        return value.__code__, attributes, slots
    # The last two arguments hold a random id of the class. Pickling an instance adds `__slotnames__`.
    return arguments[:-2], _without(attributes, "__slotnames__", "__firstlineno__", "__doc__")


def _without(entries: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: entries[name] for name in sorted(entries) if name not in names}


def _code(code: CodeType) -> list[object]:
    """Leave out the file and the positions."""
    tables = [code.co_consts, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars]
    counts = [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount]
    return [code.co_name, code.co_code, *tables, *counts, code.co_flags, code.co_exceptiontable]


def _torch_storage(storage: Any) -> tuple[object, ...]:
    """Its own pickle holds its address in memory."""
    import ctypes

    from ensue.values.primitives import Blob

    untyped = getattr(storage, "_untyped_storage", storage)
    host = untyped.cpu()
    content = (ctypes.c_char * host.nbytes()).from_address(host.data_ptr()) if host.nbytes() else b""
    return str(getattr(storage, "dtype", None)), str(untyped.device), Blob(memoryview(content).cast("B")).digest
