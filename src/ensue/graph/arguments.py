"""Arguments, copied at the moment of the call into a tree of builtins, and built again for the task.

A node is None, a bool, an int, a float, a str or bytes, which stands for itself, or a tuple that starts with its tag:

    path PATH | handle INDEX | env INDEX | value DIGEST | words DIGEST WORDS
    list NODES | tuple NODES | set NODES | dict KEYS NODES | object CLASS FIELDS NODES
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

from ensue import paths, spec, values
from ensue.errors import Mistake, Unstorable
from ensue.fingerprint.digest import of_data
from ensue.formats import labels
from ensue.graph.context import current
from ensue.graph.handle import Arguments, Handle

MAX_DEPTH = 100
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_NAMED_LEAVES = 64  # a longer run of scalars is one leaf


class Output(os.PathLike[str]):
    """What `out` and `out_dir` give."""

    _written = ""  # In a sub-project: the path from its folder.

    def __init__(self, path: str | os.PathLike[str], folder: bool, resume: bool, temporary: bool = False) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Mistake(f"an output is a path, not {path!r}")
        self.path, self.folder, self.resume = _local(os.fspath(path), "an output"), folder, resume
        if current.folder:
            self._written = _as_written(self.path)
        self.temporary = temporary
        parts = self.path.split("/")
        if ".git" in parts or (parts[0] == paths.STATE and not paths.under(self.path, paths.CONVERTED)):
            raise Mistake(f"the output {self.path} lies in a folder that no task may own; put it elsewhere")
        if str(self) == paths.BUILD_FILE or (not folder and parts[-1] in (".", "..", "")):
            raise Mistake(f"'{os.fspath(path)}' cannot be an output; name a file that the task makes")

    def __fspath__(self) -> str:
        return self._written or self.path

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"{'out_dir' if self.folder else 'out'}({self.path!r})"


class State(os.PathLike[str]):
    """What `state` gives."""

    _written = ""  # In a sub-project: the path from its folder.

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Mistake(f"state is a path, not {path!r}")
        self.path = _local(os.fspath(path), "state")
        if current.folder:
            self._written = _as_written(self.path)
        # The plan must not rest on whether the state is there yet.
        real = current.quietly(lambda: os.path.realpath(os.path.join(current.root, self.path)))
        holds_project = paths.under(current.root, real)
        if (
            holds_project
            or str(self) in ("/", ".", paths.BUILD_FILE)
            or {".git", paths.STATE} & {*self.path.split("/")}
        ):
            raise Mistake(f"'{os.fspath(path)}' cannot be state, which Ensue may empty; give the tool its own folder")

    def __fspath__(self) -> str:
        return self._written or self.path

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"state({self.path!r})"


class Variable:
    """What `env` gives."""

    def __init__(self, name: str, default: str | None, secret: bool) -> None:
        self.name, self.default, self.secret = name, default, secret

    def __repr__(self) -> str:
        return f"env({self.name!r})"

    def __format__(self, _: str = "") -> str:
        raise Mistake(f"{self!r} is read when a task is checked, so it has no text yet; pass it as an argument")

    def __bool__(self) -> bool:
        return bool(format(self))


@lru_cache(maxsize=1024)
def _is_root(folder: str, root: str) -> bool:
    return os.path.realpath(folder) == root


def _local(path: str, what: str) -> str:
    scheme, colon, _ = path.partition(":/")
    if colon and scheme.isalnum():
        raise Mistake(f"{what} is the URL {path}, not a path; fetch it in a task that has the file as its output")
    if "\0" in path:
        raise Mistake(f"{what} contains a NUL character, which no path can")
    path = current.local(path)
    if path[0] == "/":  # it may reach the project through a link, as $PWD can
        above = (one for one in paths.parents(path) if _is_root(one, current.root))
        path = path.removeprefix(f"{link}/") if (link := next(above, None)) else path
    return path


def _as_written(path: str) -> str:
    """Return a path as the declaring build file sees it."""
    return path if path[0] == "/" else os.path.relpath(path, current.folder)


def words_of(value: object) -> list[str]:
    """Return the words that a value puts into a command."""
    if isinstance(value, PurePath):
        return [f"./{value}" if str(value).startswith("-") else str(value)]
    if isinstance(value, list | tuple | range):
        return [word for item in value for word in words_of(item)]
    if isinstance(value, set | frozenset):
        return sorted(words_of(list(value)))
    if isinstance(value, dict):
        return words_of(list(value.values()))
    return [] if value is None else [os.fsdecode(value) if isinstance(value, bytes) else str(value)]


def copy_arguments(given: dict[str, Any], command: bool = False) -> Arguments:
    """Copy the arguments of one call, so that later changes to them do not matter."""
    return _Copier(command).copy(given)


class _Copier:
    def __init__(self, command: bool) -> None:
        self._found = Arguments(command)
        self._shape: list[object] = []

    def copy(self, given: dict[str, Any]) -> Arguments:
        self._found.tree = {name: self._node(value, name, 0) for name, value in given.items()}
        if self._shape:
            self._found.fixed[labels.STRUCTURE] = of_data(self._shape)[:32]
        return self._found

    def _node(self, value: Any, leaf: str, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            self._fix(labels.of_argument(leaf), of_data(value))
            return value
        if isinstance(value, Path):
            self._found.inputs.append((leaf, path := _local(str(value), f"the argument {leaf}")))
            return "path", path
        if kind is Output:
            self._found.outputs.append(spec.Output(leaf, value.path, value.folder, value.resume, value.temporary))
            form = "folder" if value.folder else "file"
            self._found.fixed[labels.of_output(leaf, value.path)] = "temporary file" if value.temporary else form
            return "path", value.path
        if kind is State:
            self._found.state.append(value.path)
            self._fix(labels.of_argument(leaf), of_data(("state", value.path)))
            return "path", value.path
        if isinstance(value, Handle):
            self._found.needs.append((leaf, value))
            return "handle", len(self._found.needs) - 1
        if kind is Variable:
            self._found.variables.append(spec.VariableArgument(leaf, value.name, value.default, value.secret))
            return "env", len(self._found.variables) - 1, value.name, value.default, value.secret
        if depth > MAX_DEPTH:
            raise Mistake(f"the argument {leaf.split('.')[0]} is nested over {MAX_DEPTH} deep, or contains itself")
        return self._container(value, leaf, depth + 1) or self._value(value, leaf)

    def _fix(self, name: str, digest: str) -> None:
        fixed = self._found.fixed
        if name in fixed:  # Keys such as "a.b", or 1 and "1", can give two leaves one name.
            digest = of_data((fixed[name], digest))
        fixed[name] = digest[:32]

    def _container(self, value: Any, leaf: str, depth: int) -> tuple[Any, ...] | None:
        kind = type(value)
        head: tuple[Any, ...]
        if kind in (list, tuple, dict):
            items = list(value.values()) if kind is dict else value
            if len(items) > _NAMED_LEAVES and _all_plain(items):
                return None
            names: Any = list(value) if kind is dict else range(len(items))
            head = (kind.__name__,)
            if kind is dict and self._found.command:
                head, names = ("list",), list(map(str, names))
                self._shape.append(names)
            elif kind is dict:
                head += (names if _SCALARS.issuperset(map(type, names)) else self._value(names, leaf),)
        elif kind is set and value and all(isinstance(item, Path) for item in value):
            head, items, names = ("set",), sorted(value), range(len(value))
        elif hasattr(kind, "__dataclass_fields__") or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            fields = dict(zip(kind._fields, value, strict=True)) if isinstance(value, tuple) else _attributes(value)
            names, items = list(fields), list(fields.values())
            if self._found.command and _SCALARS.issuperset(map(type, items)):
                return None
            head = ("list",) if self._found.command else ("object", self._value(kind, f"{leaf} (its class)"), names)
        elif isinstance(value, dict) and not _all_plain(list(value.values())) and _holds_handle(value.values()):
            return self._container(dict(value), leaf, depth)
        else:
            return None
        self._shape.append((leaf, head[0], head[-1] if type(head[-1]) is list else None, len(items)))
        return *head, [self._node(item, f"{leaf}.{name}", depth) for name, item in zip(names, items, strict=True)]

    def _value(self, value: Any, leaf: str) -> tuple[Any, ...]:
        try:
            packed = values.pack(value)
        except Unstorable as error:
            raise Mistake(f"the argument {leaf} cannot be stored: {error}") from None
        self._fix(labels.of_argument(leaf), packed.digest)
        # In a kind of dict or set they are declared, as in a plain one; other objects may hold any path.
        files = packed.paths if isinstance(value, dict | frozenset) else filter(os.path.isfile, packed.paths)
        self._found.inputs += [(leaf, current.local(path)) for path in files]
        if self._found.command:
            self._fix(labels.of_argument(leaf), of_data(words := words_of(value)))
            return "words", packed.digest, words
        self._found.refs += packed.refs
        if packed.digest not in current.blobs:
            current.blobs[packed.digest] = b"".join(packed.chunks)
        self._found.blobs[packed.digest] = current.blobs[packed.digest]
        return "value", packed.digest


def _all_plain(items: Any) -> bool:
    kinds = set(map(type, items))
    if kinds <= _SCALARS:
        return True
    return kinds <= {list, tuple, dict} and all(
        _SCALARS.issuperset(map(type, item.values() if type(item) is dict else item)) for item in items
    )


def _holds_handle(items: Any) -> bool:
    return any(
        isinstance(item, Handle | Output | State) or (type(item) is list and _holds_handle(item)) for item in items
    )


def _attributes(value: Any) -> dict[str, Any]:
    from dataclasses import fields

    slots = {field.name: getattr(value, field.name) for field in fields(value) if hasattr(value, field.name)}
    return {**slots, **getattr(value, "__dict__", {})}


def build(node: Any, leaf: Callable[[tuple[Any, ...]], Any]) -> Any:
    """Make the value that a node describes. `leaf` supplies paths, results, variables and packed values."""
    if type(node) is not tuple:
        return node
    tag = node[0]
    if tag not in ("list", "tuple", "set", "dict", "object"):
        return node[2] if tag == "words" else leaf(node)
    items = [build(item, leaf) for item in node[-1]]
    if tag == "dict":
        return dict(zip(build(node[1], leaf), items, strict=True))
    if tag != "object":
        return items if tag == "list" else tuple(items) if tag == "tuple" else set(items)
    kind = leaf(node[1])
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    made = object.__new__(kind)
    for name, item in zip(node[2], items, strict=True):
        object.__setattr__(made, name, item)
    return made
