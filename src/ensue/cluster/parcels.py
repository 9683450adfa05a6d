"""Files in transit, in batches of a bounded size: many small files make one message, and a large one makes many."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ensue.fingerprint.digest import blake3
from ensue.fingerprint.files import chunks
from ensue.formats import frames

_BATCH = 8 << 20
_OVERHEAD = 256  # bytes for each piece, so that empty files fill a batch too

Batch = list[tuple[str, bytes]]  # a digest and the next bytes of that file; no bytes end it


def batches(files: dict[str, str]) -> Iterator[Batch]:
    """Read the paths that `files` gives for each digest. One that cannot be read arrives as the wrong bytes."""
    batch: Batch = []
    size = 0
    for digest, path in files.items():
        for data in _pieces(path):
            batch.append((digest, data))
            size += len(data) + _OVERHEAD
            if size >= _BATCH:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _pieces(path: str) -> Iterator[bytes]:
    with contextlib.suppress(OSError):
        yield from chunks(path)
    yield b""


class Inbox:
    """Receives one sender's batches."""

    def __init__(self, prefix: str) -> None:
        self._prefix = f"{prefix}{os.urandom(6).hex()}-"
        self._count = 0
        self._hasher = blake3()

    def take(self, batch: Batch) -> dict[str, str]:
        """Return where the files are that this batch completes. Those that do not match their digests are dropped."""
        whole = {}
        for digest, data in batch:
            descriptor = frames.create(path := f"{self._prefix}{self._count}", frames.APPEND)
            try:
                frames.write_all(descriptor, data)
            finally:
                os.close(descriptor)
            self._hasher.update(data)
            if not data:
                if self._hasher.hexdigest() == digest:
                    whole[digest] = path
                else:
                    os.unlink(path)
                self._count, self._hasher = self._count + 1, blake3()
        return whole
