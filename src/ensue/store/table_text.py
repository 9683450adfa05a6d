"""The text in a Parquet or Arrow file, with its compression undone."""

from __future__ import annotations

import signal
from collections.abc import Generator, Iterator
from typing import Any

from ensue.store.signs import PARQUET

_ROWS = 1 << 16


class Unreadable(Exception):
    """The file is damaged or encrypted, or pyarrow is not installed."""


def of_file(path: str, head: bytes) -> Generator[bytes, None, None]:
    # pyarrow starts threads, which inherit this mask. They must not take the signals that a tracer waits for.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        import pyarrow

        for batch in _parquet_batches(path) if head.startswith(PARQUET) else _arrow_batches(path):
            # Only a whole stream has the dictionaries of a batch.
            sink = pyarrow.BufferOutputStream()
            with pyarrow.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield sink.getvalue().to_pybytes()
    except Exception as error:
        raise Unreadable from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _parquet_batches(path: str) -> Iterator[Any]:
    from pyarrow import OSFile, parquet

    with OSFile(path) as source:
        schema = parquet.read_metadata(source).schema
        columns = [column.path for column in schema if column.physical_type.endswith("BYTE_ARRAY")]
        # As a dictionary, a text that many rows repeat takes memory only once.
        flat = [name for name in columns if "." not in name]
        file = parquet.ParquetFile(source, read_dictionary=flat, buffer_size=1 << 20)
        for group in range(file.num_row_groups) if columns else ():
            yield from file.iter_batches(_ROWS, [group], columns, use_threads=False)


def _arrow_batches(path: str) -> Iterator[Any]:
    from pyarrow import OSFile, ipc

    with OSFile(path) as source:
        file = ipc.open_file(source, options=ipc.IpcReadOptions(use_threads=False))
        yield from map(file.get_batch, range(file.num_record_batches))
