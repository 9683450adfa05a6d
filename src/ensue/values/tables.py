"""Arrow and Polars objects as data: each is one blob, an Arrow IPC stream."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ensue.values.kinds import exactly
from ensue.values.primitives import Blob

if TYPE_CHECKING:
    from ensue.values.primitives import Parts

# Reading a column so marked calls whatever class is registered under its name, and some of those unpickle.
_EXTENSION = b"ARROW:extension"


def split(value: Any) -> Parts | None:
    if type(value).__module__.startswith("polars"):
        return _split_polars(value)
    import pyarrow as pa

    if isinstance(value, pa.Array | pa.ChunkedArray):
        shape, table = "array" if isinstance(value, pa.Array) else "chunked", pa.table({"": value})
    elif type(value) is pa.Table:
        shape, table = "table", value
    elif type(value) is pa.RecordBatch:
        shape, table = "batch", pa.Table.from_batches([value])
    else:
        return None
    if _EXTENSION in table.schema.serialize().to_pybytes():
        return None
    columns = [*map(_canonical_column, table.columns)]
    if columns and all(isinstance(column, pa.Array) for column in columns):
        batches = [pa.RecordBatch.from_arrays(columns, schema=table.schema)]  # Even if empty: it has the categories.
    else:
        batches = table.to_batches()
    sink = _Sink()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return "arrow", shape, Blob(*sink.chunks)


class _Sink(io.RawIOBase):
    """Keeps views of the buffers that Arrow writes, so that they are not copied."""

    def __init__(self) -> None:
        self.chunks: list[memoryview] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.chunks.append(memoryview(data).cast("B") if len(data) else memoryview(b""))
        return len(data)


def _canonical_column(column: Any) -> Any:
    import pyarrow as pa

    try:
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return _canonical(column)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError):
        return column  # Such as over 2 GB of `string`. Its digest then depends on its layout too.


def _canonical(array: Any) -> Any:
    """Rewrite an array whose buffers hold more than its values: what is under nulls, or around a slice."""
    import pyarrow as pa
    from pyarrow import compute

    kind, types = array.type, pa.types
    if types.is_dictionary(kind):
        parts = _canonical(array.indices), _canonical(array.dictionary)
        return pa.DictionaryArray.from_arrays(*parts, ordered=kind.ordered)
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return _canonical(array.cast(pa.large_binary())).cast(pa.binary_view()).view(kind)
    whole = array.offset == 0 and array.nbytes == array.get_total_buffer_size()
    if whole and not (array.null_count or types.is_nested(kind) or types.is_boolean(kind)):
        return array
    every = compute.indices_nonzero(pa.repeat(True, len(array)))
    return array.take(every)


def _split_polars(value: Any) -> Parts | None:
    import polars as pl

    if type(value) not in (pl.DataFrame, pl.Series):
        return None
    frame = value.to_frame() if type(value) is pl.Series else value
    try:
        empty = pl.DataFrame(schema=frame.schema).to_arrow()
        if not frame.width or _from_arrow(empty).schema != frame.schema:
            return None
        table = _cast(frame, map(_without_categories, frame.dtypes)).to_arrow()
        # Polars 1.20, for one, exports wrong values for a slice of a nested column.
        nested = [name for name, dtype in frame.schema.items() if dtype.is_nested()]
        if nested:
            table.select(nested).validate(full=True)
            if not _polars(table.select(nested), empty.select(nested), False).equals(frame[nested]):
                return None
    except (ImportError, ValueError, pl.exceptions.PanicException):  # No Arrow, or a type that it lacks: Int128.
        return None
    return "polars", table, empty, type(value) is pl.Series


def _without_categories(dtype: Any) -> Any:
    """A Categorical's codes depend on what else the process has seen, so its texts are stored."""
    import polars as pl

    if isinstance(dtype, pl.List):
        return pl.List(_without_categories(dtype.inner))
    if isinstance(dtype, pl.Array):
        return pl.Array(_without_categories(dtype.inner), dtype.size)
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _without_categories(field.dtype) for field in dtype.fields})
    return pl.String() if isinstance(dtype, pl.Categorical) else dtype


def _cast(frame: Any, dtypes: Iterable[Any]) -> Any:
    pairs = zip(frame.get_columns(), dtypes, strict=True)
    changed = [column.cast(dtype) for column, dtype in pairs if column.dtype != dtype]
    return frame.with_columns(changed) if changed else frame


def _from_arrow(table: Any) -> Any:
    import polars as pl

    try:
        frame: Any = pl.from_arrow(table)
    except pl.exceptions.PanicException as panic:  # At metadata that it cannot parse. This is no `Exception`.
        raise ValueError(str(panic)) from None
    frame.columns = table.column_names  # An empty name is replaced on the way.
    return frame


def _read(blob: memoryview) -> Any:
    import pyarrow as pa

    buffer = pa.py_buffer(exactly(memoryview, blob))
    if _EXTENSION in pa.ipc.read_message(buffer).metadata.to_pybytes():
        raise ValueError("a table names an extension type")
    return pa.ipc.open_stream(buffer).read_all()


def _arrow(shape: str, blob: memoryview) -> Any:
    import pyarrow as pa

    table = _read(blob)
    if shape == "table":
        return table
    if shape == "batch":
        columns = [column.chunk(0) for column in table.columns]
        if not columns and table.num_rows:
            return table.to_batches()[0]
        return pa.RecordBatch.from_arrays(columns, schema=table.schema)
    return table.column(0) if shape == "chunked" else table.column(0).chunk(0)


def _polars(table: Any, empty: Any, is_series: bool) -> Any:
    frame = _cast(_from_arrow(table), _from_arrow(empty).dtypes)
    return frame.to_series() if is_series else frame


def vet(name: str, *parts: Any) -> bool:
    """Raise if Arrow's offsets lead outside its buffers, and return whether to go on and join the parts."""
    if name == "polars":  # Not imported for this: its threads would not survive a fork.
        import pyarrow as pa

        table, empty, _ = parts
        exactly(pa.Table, table)
        exactly(pa.Table, empty)
        return False
    _read(parts[1]).validate(full=True)
    return True


JOINS: dict[str, Callable[..., Any]] = {"arrow": _arrow, "polars": _polars}
