"""Types that are stored as data: `split` takes one apart into simpler values, and `join` puts it together.

A `split` returns None for whatever would not come back exactly, which is then pickled. A `join` may be given any
parts by a hostile file, so it must pass none to code that imports, evaluates or opens what it is told to.
"""

from __future__ import annotations

import sys
from itertools import chain, repeat

from ensue.values.primitives import SCALARS, Blob, text_of, utf8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ensue.values.primitives import Parts

_MAX_ROW = 32

_SPLITS: dict[type, Callable[[Any], Parts]] = {
    str: lambda value: ("str", Blob(utf8(value))),
    bytes: lambda value: ("bytes", Blob(value)),
    bytearray: lambda value: ("bytearray", Blob(bytes(value))),
    int: lambda value: ("int", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)),
    complex: lambda value: ("complex", value.real, value.imag),
    range: lambda value: ("range", value.start, value.stop, value.step),
    slice: lambda value: ("slice", value.start, value.stop, value.step),
}
_JOINS: dict[str, Callable[..., Any]] = {
    "str": text_of,
    "bytes": lambda view: memoryview(view).tobytes(),
    "bytearray": lambda view: bytearray(memoryview(view)),
    "int": lambda data: int.from_bytes(memoryview(data), "little", signed=True),
    "complex": complex,
    "range": range,
    "slice": slice,
    "tuples": lambda *columns: [*_rows(columns)],
    "lists": lambda *columns: [*map(list, _rows(columns))],
    "dicts": lambda keys, *columns: [*map(dict, map(zip, repeat(exactly(tuple, keys)), _rows(columns)))],
}
# Which module here knows the types of a package. A kind's name starts with that module's name.
_HOMES = {
    **dict.fromkeys(("pathlib", "datetime", "zoneinfo", "decimal", "uuid"), "standard"),
    **dict.fromkeys(("numpy", "ml_dtypes", "jax", "jaxlib"), "arrays"),
    **dict.fromkeys(("pyarrow", "polars"), "tables"),
    "pandas": "frames",
}


def split(value: object) -> Parts | None:
    cls = type(value)
    if cls in _SPLITS:
        return _SPLITS[cls](value)
    home = _HOMES.get(str(cls.__module__).partition(".")[0])
    parts = _module(home).split(value) if home else None
    return (f"{home}.{parts[0]}", *parts[1:]) if parts else None


def join(kind: str, *parts: Any) -> Any:
    home, _, name = kind.rpartition(".")
    return (_module(home).JOINS if home else _JOINS)[name](*parts)


def vet(kind: str, *parts: Any) -> Any:
    """Join parts that nobody vouches for. Only Arrow's buffers need more checks than every load makes."""
    if kind.startswith("tables.") and not _module("tables").vet(kind.removeprefix("tables."), *parts):
        return None
    return join(kind, *parts)


def _module(home: str) -> Any:
    if home not in _HOMES.values():
        raise ValueError(f"{home} is no kind of value")
    name = f"ensue.values.{home}"
    __import__(name)
    return sys.modules[name]


def exactly(cls: type, part: Any) -> Any:
    """Check a part's type: a `range` in place of a list, say, would cost memory that the file's size does not show."""
    if type(part) is not cls:
        raise TypeError(f"a {type(part).__name__} is where a {cls.__name__} belongs")
    return part


def path_text(value: object) -> str | None:
    pathlib = sys.modules.get("pathlib")
    return str(value) if pathlib and issubclass(type(value), pathlib.PurePath) else None


def split_rows(rows: list[Any]) -> Parts | None:
    """Turn a list of like rows of scalars into columns, which are encoded several times faster."""
    cls = type(rows[0])
    width = len(rows[0]) if cls in (dict, tuple, list) else 0
    if not 0 < width <= _MAX_ROW:
        return None
    if len(set(map(type, rows))) > 1 or len(set(map(len, rows))) > 1:
        return None
    cells = [*chain.from_iterable(map(dict.values, rows) if cls is dict else rows)]
    if not SCALARS.keys() >= set(map(type, cells)):
        return None
    columns = [cells[i::width] for i in range(width)]
    if cls is not dict:
        return (f"{cls.__name__}s", *columns)
    keys = [*chain.from_iterable(rows)]
    alike = set(map(type, keys)) == {str} and keys == keys[:width] * len(rows)
    return ("dicts", tuple(rows[0]), *columns) if alike else None


def _rows(columns: tuple[Any, ...]) -> Any:
    return zip(*(exactly(list, column) for column in columns), strict=True)
