"""pandas objects as data: a frame is its two indexes and its columns, each a NumPy or an Arrow array.

Converting a whole frame to Arrow would lose object columns, labels that are not text and an index's frequency, and
converting it back obeys metadata that a hostile file controls.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import tzinfo
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped]

from ensue.values.kinds import exactly

if TYPE_CHECKING:
    from ensue.values.primitives import Parts

# pandas warns about, and is slow on, a frame of more than 100 separate columns.
_WIDE = 64
_MASKED = {"i": pd.arrays.IntegerArray, "u": pd.arrays.IntegerArray, "f": pd.arrays.FloatingArray}
_MASKED["b"] = pd.arrays.BooleanArray
_INDEXES = (pd.Index, pd.DatetimeIndex, pd.TimedeltaIndex, pd.PeriodIndex, pd.CategoricalIndex, pd.IntervalIndex)


def split(value: Any) -> Parts | None:
    cls = type(value)
    if cls is pd.DataFrame:
        return "frame", value.columns, value.index, _columns(value), value.attrs, value.flags.allows_duplicate_labels
    if cls is pd.Series:
        return "series", _values(value), value.index, value.name, value.attrs, value.flags.allows_duplicate_labels
    if isinstance(value, pd.Index):
        return _split_index(value)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return _split_array(value)
    if value is pd.NA or value is pd.NaT:
        return ("NA" if value is pd.NA else "NaT",)
    if cls is pd.Timestamp:
        return "timestamp", value.asm8, value.tz
    if cls is pd.Timedelta:
        return "timedelta", value.asm8
    if cls is pd.Period:
        return "period", value.ordinal, value.freqstr
    if cls is pd.Interval:
        return "interval", value.left, value.right, value.closed
    return None


def _values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _columns(frame: Any) -> Any:
    if frame.shape[1] > _WIDE:
        dtype, *others = set(frame.dtypes)
        if not others and isinstance(dtype, np.dtype) and dtype.kind in "biufc":
            return np.ascontiguousarray(frame.to_numpy().T)
    return [_values(column) for _, column in frame.items()]


def _split_index(index: Any) -> Parts | None:
    cls = type(index)
    if cls is pd.RangeIndex:
        return "range", index.start, index.stop, index.step, index.name
    if cls is pd.MultiIndex:
        return "levels", [*index.levels], [np.asarray(codes) for codes in index.codes], [*index.names], index.sortorder
    if cls not in _INDEXES:
        return None
    if cls not in (pd.DatetimeIndex, pd.TimedeltaIndex) or index.freq is None:
        return "index", _values(index), index.name, None
    parts = _values(cls(index, freq=None)), index.name, index.freqstr
    try:
        exact = _index(*parts).freq == index.freq
    except ValueError:  # Such as business days with holidays of their own, which the text leaves out.
        exact = False
    return ("index", *parts) if exact else None


def _split_array(array: Any) -> Parts | None:
    cls, dtype = type(array), array.dtype
    if cls is pd.Categorical:
        return "categorical", array.codes, array.categories, array.ordered
    if cls in _MASKED.values():  # What lies under the mask is arbitrary, so it is replaced.
        return "masked", array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0)), array.isna()
    if cls is pd.arrays.StringArray:
        return "strings", array.to_numpy(object, na_value=None), dtype.na_value is pd.NA
    if cls is pd.arrays.ArrowStringArray:
        return "strings", array.__arrow_array__(), dtype.na_value is pd.NA
    if cls is pd.arrays.ArrowExtensionArray:
        return "arrow", array.__arrow_array__()
    if cls is pd.arrays.DatetimeArray and array.tz is not None:
        return "zoned", array.asi8.view(f"M8[{array.unit}]"), array.tz
    if cls is pd.arrays.PeriodArray:
        return "periods", array.asi8, array.freqstr
    if cls is pd.arrays.IntervalArray:
        return "intervals", array.left, array.right, array.closed
    return None


def _among(part: Any, *classes: Any) -> Any:
    """Check a part's type. Given text in its place, pandas might open a file by that name, as for a time zone."""
    if not isinstance(part, classes):
        raise TypeError(f"a {type(part).__name__} is no part of a table")
    return part


def _column(values: Any) -> Any:
    if _among(values, np.ndarray, pd.api.extensions.ExtensionArray).ndim != 1:
        raise ValueError("a column has more than one dimension")
    return values


def _series(values: Any, index: Any = None, name: Any = None) -> Any:
    # Without the dtype, pandas would turn objects into strings or dates.
    return pd.Series(_column(values), _among(index, pd.Index, type(None)), values.dtype, name, copy=False)


def _finish(table: Any, attrs: dict[Any, Any], allows_duplicates: bool) -> Any:
    table.attrs = exactly(dict, attrs)
    table.flags.allows_duplicate_labels = allows_duplicates
    return table


def _frame(labels: Any, index: Any, columns: Any, *rest: Any) -> Any:
    rows = pd.RangeIndex(len(_among(index, pd.Index)))
    if type(columns) is np.ndarray:
        frame = pd.DataFrame(columns.T, copy=False)
    else:
        series = {i: _series(column, rows) for i, column in enumerate(exactly(list, columns))}
        frame = pd.DataFrame(series, rows, copy=len(series) > _WIDE)
    frame.index, frame.columns = index, _among(labels, pd.Index)
    return _finish(frame, *rest)


def _index(values: Any, name: Any, freq: str | None) -> Any:
    index = pd.Index(_column(values), values.dtype, copy=False, name=name, tupleize_cols=False)
    return index if freq is None else type(index)(index, freq=exactly(str, freq))


def _levels(levels: list[Any], codes: list[Any], names: list[Any], order: int | None) -> Any:
    for level, part in zip(levels, codes, strict=True):
        size = len(_among(level, pd.Index))
        if part.dtype.kind != "i" or part.shape != (len(codes[0]),) or ((part < -1) | (part >= size)).any():
            raise ValueError("an index has codes outside its levels")
    # pandas' own check would also rewrite the codes of missing labels.
    return pd.MultiIndex(levels, codes, order, exactly(list, names), verify_integrity=False)


def _strings(values: Any, uses_na: bool) -> Any:
    storage = "python" if type(values) is np.ndarray else "pyarrow"
    dtype = pd.StringDtype(storage) if uses_na else pd.StringDtype(storage, np.nan)  # The second is new in pandas 2.3.
    return pd.array(_column(values), dtype) if storage == "python" else dtype.__from_arrow__(values)


def _zoned(moments: Any, zone: tzinfo) -> Any:
    dtype = pd.DatetimeTZDtype(np.datetime_data(moments.dtype)[0], _among(zone, tzinfo))
    return pd.DatetimeIndex(moments.view("i8"), dtype=dtype, copy=False).array  # Integers are taken as UTC.


def _timestamp(moment: Any, zone: tzinfo | None) -> Any:
    naive = pd.Timestamp(exactly(np.datetime64, moment))
    return naive if zone is None else naive.tz_localize("UTC").tz_convert(_among(zone, tzinfo))


JOINS: dict[str, Callable[..., Any]] = {
    "frame": _frame,
    "series": lambda values, index, name, *rest: _finish(_series(values, index, name), *rest),
    "index": _index,
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "levels": _levels,
    "categorical": lambda codes, categories, ordered: pd.Categorical.from_codes(
        _column(codes), _among(categories, pd.Index), ordered
    ),
    "masked": lambda values, mask: _MASKED[values.dtype.kind](values, mask),
    "strings": _strings,
    "arrow": lambda values: pd.arrays.ArrowExtensionArray(values),
    "zoned": _zoned,
    "periods": lambda ordinals, freq: pd.arrays.PeriodArray(exactly(np.ndarray, ordinals), pd.PeriodDtype(freq)),
    "intervals": lambda left, right, closed: pd.arrays.IntervalArray.from_arrays(
        _among(left, pd.Index), _among(right, pd.Index), closed
    ),
    "NA": lambda: pd.NA,
    "NaT": lambda: pd.NaT,
    "timestamp": _timestamp,
    "timedelta": lambda span: pd.Timedelta(exactly(np.timedelta64, span)),
    "period": lambda ordinal, freq: pd.Period(ordinal=exactly(int, ordinal), freq=exactly(str, freq)),
    "interval": lambda left, right, closed: pd.Interval(left, right, closed),
}
