"""Files in transit, in batches of a bounded size: many small files make one message, and a large one makes many."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from ensue.fingerprint.digest import blake3
from ensue.fingerprint.files import chunks
from ensue.formats import frames
from ensue.store.local import write_sparsely

_BATCH_SIZE = 8 << 20
_OVERHEAD = 256  # Bytes that are counted for each chunk, so that empty files fill a batch too.
SMALL = 256 << 10  # Sending so many bytes takes no longer than asking whether they are wanted.


class Chunk(NamedTuple):
    digest: str
    data: bytes  # The next bytes of that file. A chunk without any ends it.


Batch = list[Chunk]


def batches(files: dict[str, str]) -> Iterator[Batch]:
    """Read the path that `files` gives for each digest. One that cannot be read arrives as the wrong bytes."""
    batch: Batch = []
    size = 0
    for digest, path in files.items():
        for data in _pieces(path):
            batch.append(Chunk(digest, data))
            size += len(data) + _OVERHEAD
            if size >= _BATCH_SIZE:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _pieces(path: str) -> Iterator[bytes]:
    with contextlib.suppress(OSError):
        yield from chunks(path)
    yield b""


def are_small(files: dict[str, str]) -> bool:
    try:
        return sum(os.path.getsize(path) + _OVERHEAD for path in files.values()) <= SMALL
    except OSError:
        return False


class Receiver:
    """Writes one sender's batches to scratch files."""

    def __init__(self, prefix: str) -> None:
        self._prefix = f"{prefix}{os.urandom(6).hex()}-"
        self._count = 0
        self._hasher = blake3()

    def take(self, batch: Batch) -> dict[str, str]:
        """Return the paths of the files that this batch completes. One that does not match its digest is dropped."""
        complete = {}
        for digest, data in batch:
            path = f"{self._prefix}{self._count}"
            _append(path, data)
            self._hasher.update(data)
            if data:
                continue
            if self._hasher.hexdigest() == digest:
                complete[digest] = path
            else:
                os.unlink(path)
            self._count += 1
            self._hasher = blake3()
        return complete


def _append(path: str, data: bytes) -> None:
    descriptor = frames.create(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.lseek(descriptor, 0, os.SEEK_END)
        write_sparsely(descriptor, data)
    finally:
        os.close(descriptor)
