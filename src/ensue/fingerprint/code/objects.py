"""Digest values that code holds. The functions and classes inside them become edges of the graph."""

from __future__ import annotations

import _thread
import copyreg
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum
from typing import Any

from ensue.errors import Unstorable
from ensue.fingerprint.code.definitions import SLOTS
from ensue.fingerprint.code.nodes import Node
from ensue.fingerprint.code.scopes import MISSING, Scopes, attribute, namespace_of
from ensue.values.canonical import digest_of_root
from ensue.values.encode import Encoder
from ensue.values.sharing import Mentions

WRAPPED = frozenset({"__wrapped__", "unwrap"})
_DEPTH = 20  # Below this, text that starts with the project's location is left as it is.
_CONTAINERS = (list, tuple, set, frozenset)
_STATELESS = (_thread.LockType, _thread.RLock, *SLOTS)
_CACHED = type(functools.cache(len))
_GENERATORS = {"_inst", "_rand"}  # Behind `random.shuffle` and `numpy.random.rand`; seeded anew in each process.
# The attributes that count, by package and class. Pickling these fails, gives only a name, or includes addresses.
_ATTRIBUTES = {
    ("annotationlib", "ForwardRef"): "__forward_arg__",
    ("builtins", "method"): "__func__ __self__",
    ("builtins", "staticmethod"): "__func__",
    ("builtins", "classmethod"): "__func__",
    ("functools", "cached_property"): "func",
    ("_struct", "Struct"): "format",
    ("typing", "NewType"): "__name__ __supertype__",
    ("typing", "TypeAliasType"): "__name__ __value__",
    ("typing", "TypeVar"): "__name__ __bound__ __constraints__",
    ("msgspec", "Factory"): "factory",
    ("msgspec", "StructConfig"): "frozen eq order tag tag_field array_like omit_defaults forbid_unknown_fields",
    ("pydantic", "Decorator"): "cls_var_name func info",
    ("pydantic", "TypeAdapter"): "_type _config",
    ("pydantic", "ValidateCallWrapper"): "function validate_return config_wrapper.config_dict",
}
_PLAIN_WRAPPERS = {"functools", "contextlib", "reprlib", "dataclasses"}


class Walk:
    """Digests one node's values, and links the code that they hold."""

    def __init__(self, scopes: Scopes, node_of: Callable[[Any], Node], node: Node, names: frozenset[str]) -> None:
        self.scopes = scopes
        self.node_of = node_of  # For a function, a class or a project module.
        self.node = node
        self.names = names
        self.opaque = False
        self.asked_names = False
        self.functions: list[types.FunctionType] = []
        self.wrappers: list[object] = []  # Ensue's own, such as tasks.
        self.in_library = False  # A library holds some of `functions`, and may read their annotations.
        self._tokens: dict[int, tuple[str, object]] = {}
        self._opened: dict[int, object] = {}
        self._counts: dict[str, int] = {}
        self._edges: dict[str, Node] = {}
        self._held: list[tuple[str, object]] = []
        self._encoders: list[Encoder] = []

    def add(self, value: object) -> None:
        self._held.append(("", value))
        digests = {token: self._digest(held) for token, held in self._held}  # `_held` grows.
        # Sorted, since the members of a set are met in any order.
        self.node.note(sorted(digests.items()))
        for token in sorted(self._edges):
            self.node.link(self._edges[token])

    def note_sharing(self, values: list[object]) -> None:
        """Count which of these parts of the value are one object. A task gets them as they are, and not as copies."""
        mentions = Mentions()
        if self._encoders:
            mentions.add(values, self._encoders[0])
        if mentions.repeats:
            self.node.note(mentions.repeats)
        self.node.mutables.update(mentions.first)
        self.node.keeps.append(mentions.objects)

    def _digest(self, value: object) -> str:
        value = self._relocated(value, _DEPTH, {})
        for leaf in (self._leaf, self._forgiving_leaf):
            try:
                encoder = Encoder(leaf)
                digest = digest_of_root(encoder.encode(value))
            except Exception:  # Also whatever an object's own `__reduce__` or `__eq__` raises.
                self.opaque = True
            else:
                self._encoders.append(encoder)
                return digest
        return "opaque"

    def _forgiving_leaf(self, value: Any) -> str | None:
        """Pass over only the objects that have no digest, so that those around them still count by value."""
        try:
            token = self._leaf(value)
            if token is None:
                Encoder(lambda inner: None if inner is value else "").encode(value)
            return token
        except Exception:
            state = attribute(value, "__dict__")
            return self._hold(value, "opaque", (type(value), state if type(state) is dict else None))

    def _leaf(self, value: Any) -> str | None:
        if id(value) in self._tokens:
            return self._tokens[id(value)][0]
        cls = type(value)
        if id(value) in self.scopes.unseeded:
            return f"unseeded {cls.__name__} {type(getattr(value, '_bit_generator', None)).__name__}"
        if issubclass(cls, types.ModuleType):
            if self.scopes.is_project_module(value):
                return self._edge(value)
            name = namespace_of(value).get("__name__")
            return f"module {name}" if name in sys.modules else None
        if is_ours(value):
            return self._ours(value)
        name = self.scopes.library_name(value) if callable(value) else None
        if name:
            return name
        if cls is types.FunctionType:
            self.functions.append(value)
            return self._edge(value)
        if issubclass(cls, type):
            return self._edge(value)
        if issubclass(cls, Enum):  # Its class holds its value.
            return f"{self._leaf(cls)}.{value._name_}" if value._name_ in cls.__members__ else None
        if self.scopes.library_name(cls) is None:
            self._leaf(cls)
            self._hidden_state(value)
            return None
        return self._library_object(value)

    def _library_object(self, value: Any) -> str | None:
        cls = type(value)
        if cls.__module__.startswith("pathlib"):
            text = self._relocated(str(value), 0, {})
            return f"path {text}" if text != str(value) else None
        name = _singleton(value)
        if name:
            return name
        if cls is _CACHED and value.cache_info().currsize:
            self.node.sees_import = self.node.sees_params = True  # It will answer from what it did at import.
        parts = _stand_in(value)
        if parts is not None:
            return self._hold(value, cls.__name__, parts)
        if callable(value):
            self.in_library |= cls.__module__ not in _PLAIN_WRAPPERS
            self._refuse_bare_name(value)
        return None

    def _refuse_bare_name(self, value: Any) -> None:
        """A library's callable that is pickled as a name may hide the project's code, as `numpy.frompyfunc`'s does."""
        reduce = copyreg.dispatch_table.get(type(value))
        name = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(name, str):
            homes = (home for home, module in [*sys.modules.items()] if namespace_of(module).get(name) is value)
            if not any(map(self.scopes.is_library, homes)):
                raise Unstorable(f"{name} is known only by its name")

    def _ours(self, value: Any) -> str:
        self.asked_names = True
        stand_in = value.__ensue_reach__(self.names)
        if type(stand_in) is str:
            return stand_in
        self.wrappers.append(value)
        return self._hold(value, "ensue", stand_in)

    def _hidden_state(self, value: object) -> None:
        """A class that chooses what is pickled may leave out state that a task, running in a fork, still sees."""
        hooks = (attribute(type(value), name) for name in ("__reduce_ex__", "__reduce__", "__getstate__"))
        if id(value) not in self._opened and any(map(self.scopes.is_project_function, hooks)):
            self._opened[id(value)] = value
            self._hold(object(), "state", object.__getstate__(value))

    def _edge(self, value: Any) -> str:
        node = self.node_of(value)
        token = self._token(value, node.name)
        self._edges[token] = node
        return token

    def _hold(self, value: object, label: str, parts: object) -> str:
        token = self._token(value, label)
        self._held.append((token, parts))
        return token

    def _token(self, value: object, label: str) -> str:
        self._counts[label] = count = self._counts.get(label, 0) + 1
        self._tokens[id(value)] = (f"{label} {count}", value)
        return f"{label} {count}"

    def _relocated(self, value: Any, depth: int, done: dict[int, object]) -> Any:
        """Copy builtin containers, with the project's location taken out of their text."""
        cls = type(value)
        if cls is str:
            for root in self.scopes.modules.spellings:
                if value.startswith(root) and value[len(root) : len(root) + 1] in ("", "/"):
                    return "\0root" + value[len(root) :]
        elif depth and (cls is dict or cls in _CONTAINERS):
            if id(value) not in done:
                done[id(value)] = value  # A cycle finds this.
                done[id(value)] = self._relocated_container(value, depth - 1, done)
            return done[id(value)]
        return value

    def _relocated_container(self, value: Any, depth: int, done: dict[int, object]) -> Any:
        if type(value) is dict:
            return {self._relocated(key, 0, done): self._relocated(item, depth, done) for key, item in value.items()}
        if {str, dict, *_CONTAINERS}.isdisjoint(map(type, value)):
            return value
        return type(value)(self._relocated(item, depth, done) for item in value)


def is_ours(value: object) -> bool:
    return attribute(type(value), "__ensue_reach__") is not MISSING


def is_plain_wrapper(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__") in _PLAIN_WRAPPERS


def _singleton(value: object) -> str | None:
    """Name an object that belongs to its library, like `os.environ`. Changes to it count as effects of importing."""
    for name in ("stdin", "stdout", "stderr"):
        if value is getattr(sys, name):
            return f"sys.{name}"
    module = type(value).__module__
    entry = _owned_by(module).get(id(value))
    return f"{module}.{entry[0]}" if entry else None


@functools.cache
def _owned_by(module: str) -> dict[int, tuple[str, object]]:
    entries = namespace_of(sys.modules.get(module)).items() if module != "builtins" else ()
    return {id(item): (name, item) for name, item in entries if name in _GENERATORS or not name.startswith("_")}


def _stand_in(value: Any) -> object:
    """Return what counts of a standard object that pickling refuses, or knows only by a name; else None."""
    cls = type(value)
    if cls in _STATELESS:
        return ()
    if cls is _CACHED:
        return value.__wrapped__, value.cache_parameters()
    names = _ATTRIBUTES.get((cls.__module__.partition(".")[0], cls.__name__))
    if names:
        return [operator.attrgetter(name)(value) for name in names.split()]
    if issubclass(cls, property):
        return value.fget, value.fset, value.fdel
    if cls is types.MappingProxyType:
        return (dict(value),)
    if cls is weakref.ref:
        return (value(),)
    if cls is _thread._local:
        return (vars(value),)
    if cls is ContextVar:
        try:
            return value.name, value.get()
        except LookupError:
            return (value.name,)
    if cls.__name__ == "_tuplegetter":  # A field of a named tuple. Its docstring would be pickled.
        return value.__reduce__()[1][:1]
    return None
