"""A file of frames that starts with a table: many rows, of which a reader fetches only those that it wants.

The first frame is the head, in which the writer says where its rows are. The second holds the rows, each after its own
CRC-32. Later frames are ordinary ones. One edit in a large project thus costs what it touches, not what is stored.
"""

from __future__ import annotations

import marshal
import os
from collections.abc import Iterator
from typing import Any

from ensue.formats import frames

_BEFORE_ROWS = 12 + 5  # The frame's header, and marshal's header for a bytes object.
_HEAD = "shelf"  # The stored name of the head.
_PIECE = 1 << 16

Row = int | bytes  # The row's offset and length in the table; or the data itself, where it came in a later frame.


class TableWriter:
    """Collects rows, and writes them as a new file."""

    def __init__(self, path: str) -> None:
        # The head comes first in the file and is known last, so the rows wait in a file without a name.
        self._path, waiting = path, frames.temporary_beside(path)
        self._rows = open(frames.create(waiting, os.O_RDWR | os.O_CREAT), "w+b", buffering=_PIECE)
        os.unlink(waiting)
        self._size = 0

    def add(self, data: bytes) -> int:
        """Add a row, and return the number by which a reader finds it."""
        place = self._size << 32 | len(data)
        self._rows.write(frames.crc32(data).to_bytes(4, "little") + data)
        self._size += 4 + len(data)
        return place

    def _body(self) -> Iterator[bytes]:
        yield b"s" + self._size.to_bytes(4, "little")  # This is how marshal begins a bytes object.
        self._rows.seek(0)
        while piece := self._rows.read(_PIECE):
            yield piece

    def save(self, head: object) -> None:
        with self._rows:
            first = frames.frame({_HEAD: head, "size": self._size}) + frames.header_for(self._body())
            frames.replace(self._path, first, self._body())


class Table:
    """An open file, which stays the same file if another process replaces it. Raises OSError."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "rb", buffering=0)
        self.stat = os.fstat(self._file.fileno())
        size = 12 + frames.size_of_body(self.read(0, 12))
        first = frames.parse(self.read(0, size))[0] if size <= self.stat.st_size else []
        self.head: Any = None
        self._start = self.end = 0
        if first and isinstance(first[0], dict) and _HEAD in first[0]:
            self.head, self._start = first[0][_HEAD], size + _BEFORE_ROWS
            self.end = min(self._start + first[0]["size"], self.stat.st_size)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._file.fileno(), size, offset)
        if len(data) > 1 << 30:  # One call gives at most 2 GB.
            return data + self.read(offset + len(data), size - len(data))
        return data

    def get(self, row: Row) -> bytes | None:
        """Return None for a damaged row."""
        if isinstance(row, bytes):
            return row
        data = self.read(self._start + (row >> 32), 4 + (row & 0xFFFFFFFF))
        return data[4:] if data[4:] and frames.crc32(data[4:]) == int.from_bytes(data[:4], "little") else None

    def load(self, row: Row) -> Any:
        data = self.get(row)
        return None if data is None else marshal.loads(data)

    def is_whole(self) -> bool:
        data = self.read(self._start - _BEFORE_ROWS, self.end - self._start + _BEFORE_ROWS)
        return frames.crc32(memoryview(data)[12:]) == int.from_bytes(data[8:12], "little")

    def frames(self, offset: int) -> tuple[list[Any], int, int]:
        """Return the frames from an offset on, where the last whole one ends, and where the file does."""
        data = self.read(offset, max(0, os.fstat(self._file.fileno()).st_size - offset))
        found, end = frames.parse(data)
        return [frame for frame in found if not isinstance(frame, bytes)], offset + end, offset + len(data)
