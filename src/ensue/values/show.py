"""Values as JSON and as short text, for people and for other programs."""

from __future__ import annotations

import dataclasses
import datetime
import json
import math
import reprlib
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from ensue.values.primitives import MAX_DEPTH, allowance

_PREVIEW = 2_000
_FLAT = {str, int, bool, type(None), float}


class _NoForm(Exception):
    """The value has no JSON form."""


def json_text(value: object) -> str | None:
    try:
        return "".join(_tokens(value))
    except (_NoForm, ValueError, RecursionError):  # Also too many digits in an integer, or levels in a key.
        return None


def _tokens(value: object) -> Iterator[str]:
    """Write without recursion, which `json` cannot. It does write each container that holds only scalars."""
    stack: list[tuple[Iterator[tuple[str, Any]], str, Any]] = [(iter([("", value)]), "", None)]
    opened: set[int] = set()
    finished: dict[int, object] = {}
    fresh = repeated = 0
    while stack:
        for prefix, original in stack[-1][0]:
            yield prefix
            item = _simple(original)
            if type(item) not in (list, dict):
                yield "null" if type(item) is float and not math.isfinite(item) else json.dumps(item)
                continue
            if id(original) in finished:
                repeated += 16 + len(item)
            else:
                fresh += 16 + len(item)
            if id(original) in opened or len(stack) > MAX_DEPTH or repeated > allowance(fresh):
                raise _NoForm
            finished[id(original)] = original
            if _FLAT.issuperset(map(type, item.values() if type(item) is dict else item)):
                try:
                    yield json.dumps(item, allow_nan=False)
                    continue
                except ValueError:
                    pass
            opened.add(id(original))
            yield "{" if type(item) is dict else "["
            stack.append((_members(item), "}" if type(item) is dict else "]", original))
            break
        else:
            _, closing, original = stack.pop()
            opened.discard(id(original))
            yield closing


def _members(item: Any) -> Iterator[tuple[str, Any]]:
    for i, member in enumerate(item):
        comma = ", " if i else ""
        yield (f"{comma}{json.dumps(member)}: ", item[member]) if type(item) is dict else (comma, member)


def _simple(value: Any) -> Any:
    """Return a JSON scalar, a list, or a dict with text keys. Only the top level is converted."""
    if type(value) in _FLAT or type(value) is list:
        return value
    if isinstance(value, Enum):
        return _simple(value.value)
    converted = _from_library(value)
    if converted is not value:
        return _simple(converted)
    for scalar, exact in (str, str.__str__), (int, int.__int__), (float, float.__float__):
        if isinstance(value, scalar):
            return exact(value)  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return _object([*value], [*value.values()])
    if isinstance(value, list | tuple | deque):
        return [*value]
    if isinstance(value, range) and not value[10_000_000:]:
        return [*value]
    if isinstance(value, set | frozenset):
        return _in_order(value)
    return _from_standard_library(value)


def _from_standard_library(value: Any) -> Any:
    if isinstance(value, PurePath | Decimal | UUID):
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    raise _NoForm


def _object(keys: list[Any], values: list[Any]) -> dict[str, Any]:
    names = [key if type(key) is str else _key(key) for key in keys]
    entries = dict(zip(names, values, strict=True))
    if len(entries) < len(names):  # Such as 1 and "1": a reader would lose one.
        raise _NoForm
    return entries


def _key(key: object) -> str:
    simple = _simple(key)
    return simple if type(simple) is str else "".join(_tokens(simple))


def _in_order(members: Any) -> list[Any]:
    if set(map(type, members)) <= {int, float, bool} or set(map(type, members)) == {str}:
        return sorted(members, key=lambda member: (member != member, member))
    return sorted(members, key=lambda member: "".join(_tokens(member)))


def _is(value: object, module: str, *names: str) -> bool:
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def _from_library(value: Any) -> Any:
    if _is(value, "jax", "Array") and "key" not in value.dtype.name:
        return sys.modules["numpy"].asarray(value)
    if _is(value, "numpy", "ndarray", "generic"):
        return _from_numpy(value)
    if _is(value, "torch", "Tensor") or _is(value, "polars", "Series"):
        return value.tolist() if hasattr(value, "tolist") else value.to_list()
    if _is(value, "pyarrow", "Table", "RecordBatch"):
        _object(value.column_names, value.column_names)
        return value.to_pylist()
    if _is(value, "pyarrow", "Array", "ChunkedArray"):
        return value.to_pylist()
    if _is(value, "pyarrow", "Scalar"):
        return value.as_py()
    if _is(value, "polars", "DataFrame"):
        return value.to_dicts()
    if _is(value, "pydantic", "BaseModel"):
        try:
            return value.model_dump(mode="json")
        except ValueError:  # A field that pydantic does not know, such as an array.
            return dict(value)
    return _from_pandas(value) if "pandas" in sys.modules else value


def _from_numpy(value: Any) -> Any:
    if value.dtype.names or value.dtype.kind in "Mm" or value.dtype.char == "g":
        if value.ndim:
            return [*value]
        if value.dtype.names:
            return {name: value[name] for name in value.dtype.names}
        if value != value:
            return None
        return float(value) if value.dtype.char == "g" else str(value)
    if value.dtype.kind == "c":
        raise _NoForm
    return value.tolist()


def _from_pandas(value: Any) -> Any:
    pandas = sys.modules["pandas"]
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.Period | pandas.Interval):
        return str(value)
    if isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return value.tolist()
    return _from_table(value) if isinstance(value, pandas.DataFrame | pandas.Series) else value


def _from_table(value: Any) -> Any:
    pandas = sys.modules["pandas"]
    index = value.index
    labelled = index.names != [None] or index.dtype.kind not in "iu"  # Bare row numbers are left out.
    if isinstance(value, pandas.Series):
        if not labelled:
            return value.tolist()
        if index.is_unique and index.nlevels == 1:
            return _object(index.tolist(), value.tolist())
        value = value.to_frame("value" if value.name is None else value.name)
    names, columns = value.columns.tolist(), [column.tolist() for _, column in value.items()]
    for level in reversed(range(index.nlevels if labelled else 0)):
        name = index.names[level]
        if name is None or name in names:
            name = "index" if index.nlevels == 1 else f"level_{level}"
        names.insert(0, name)
        columns.insert(0, index.get_level_values(level).tolist())
    keys = [*_object(names, names)]
    return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]


class _Short(reprlib.Repr):
    """Cuts long values short."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxdict = self.maxlist = self.maxtuple = self.maxset = self.maxfrozenset = 10
        self.maxstring = self.maxlong = 200
        self.maxother = _PREVIEW

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        """Keep the order, which counts."""
        if level <= 0 and x:
            return "{...}"
        shown = zip(range(self.maxdict), x.items(), strict=False)
        pairs = [f"{self.repr1(key, level - 1)}: {self.repr1(item, level - 1)}" for _, (key, item) in shown]
        if len(x) > self.maxdict:
            pairs.append("...")
        return "{" + ", ".join(pairs) + "}"

    def repr_bytes(self, x: bytes, level: int) -> str:
        return repr(x) if len(x) <= 100 else f"{x[:100]!r}... ({len(x):,} bytes)"


def short_text(value: object) -> str:
    try:
        text = _Short().repr(value)
    except Exception:
        text = f"<{type(value).__qualname__}>"
    text = text if len(text) <= _PREVIEW else text[: _PREVIEW - 3] + "..."
    return text.encode(errors="backslashreplace").decode()
