"""What every kind of shared cache offers: bytes by name, with no knowledge of what they mean."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

PIECE = 1 << 16


class Version(NamedTuple):
    """One state of a file. A conditional write succeeds only while the file is still in that state."""

    tag: str | None  # None if the file does not exist
    generation: str | None = None  # Google's buckets compare this, and not the tag.


ABSENT = Version(None)


class Download(NamedTuple):
    """A file that is being read."""

    pieces: Iterable[bytes]
    version: Version | None  # None if the backend cannot tell


class Upload(io.BufferedIOBase):
    """A file to be sent, which tells `on_read` how many bytes the backend takes from it."""

    def __init__(self, file: IO[bytes], on_read: Callable[[int], None]) -> None:
        self.file = file  # Reading this directly is not reported.
        self.size = file.seek(0, os.SEEK_END)
        self._on_read = on_read
        file.seek(0)

    def read(self, size: int | None = -1) -> bytes:
        data = self.file.read(-1 if size is None else size)
        if data:
            self._on_read(len(data))
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def pieces(self) -> Iterator[bytes]:
        """Yield the whole file, from its start."""
        self.seek(0)
        while data := self.read(PIECE):
            yield data


class Backend(Protocol):
    """A connection to a shared cache. Many threads call it at once, and any exception is a failure."""

    buffer_size: int  # the most bytes of one upload that it takes before the other side has them

    def get(self, name: str) -> AbstractContextManager[Download | None]:
        """Open a file, or give None if there is none."""

    def has(self, name: str) -> bool:
        """Tell whether a file is known to be there."""

    def put(self, name: str, upload: Upload, expected: Version | None) -> bool:
        """Write a file. If a version is expected and the file has another, write nothing and return False.

        Raises ConditionRefused if the write might succeed without the condition.
        """

    def close(self, timeout: float) -> None:
        """Let go of the cache, and wait at most that many seconds for what it still has to do."""
