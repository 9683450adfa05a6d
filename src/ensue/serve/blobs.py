"""The server's files. Each starts with the digest of the rest, so damage is found even in what is opaque to the server.

A file is named by the digest of its URL path, so no path reaches the disk and no two namespaces meet.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator

from ensue.fingerprint.digest import blake3, of_bytes
from ensue.formats import frames
from ensue.store.errors import Unusable
from ensue.store.local import Store
from ensue.store.packing import Inflater

PIECE = 1 << 18
_HEAD = 32


class Damaged(Exception):
    pass


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def slot(path: str) -> str:
    return of_bytes(path.encode())


class BlobReader:
    """A file that is being read. Raises FileNotFoundError."""

    def __init__(self, store: Store, path: str) -> None:
        self._store, self._slot = store, slot(path)
        self._descriptor = os.open(store.blob_path(self._slot), os.O_RDONLY)
        self.size = os.fstat(self._descriptor).st_size - _HEAD
        self._digest = os.read(self._descriptor, _HEAD)
        self.tag = f'"{self._digest.hex()}"'

    def pieces(self) -> Iterator[bytes]:
        """Yield at least one piece. The last is held back unless all of them match the digest."""
        hasher, left = blake3(), self.size
        while True:
            hasher.update(data := os.read(self._descriptor, PIECE))
            left -= len(data)
            if left <= 0 or not data:
                break
            yield data
        if left or hasher.digest() != self._digest:
            self._store.discard(self._slot)
            raise Damaged
        yield data

    def close(self) -> None:
        os.close(self._descriptor)


class BlobWriter:
    """A file that is being written. It appears whole, on `commit`, or not at all."""

    def __init__(self, store: Store, most: int, digest: str | None, packed: bool) -> None:
        self._store, self._most, self._expected = store, most, digest
        self._inflater = Inflater(most, lambda data: None) if digest and packed else None
        self._sha256 = hashlib.sha256() if digest and not packed else None
        self._hasher, self._temporary, self.size = blake3(), store.temporary(), 0
        self._descriptor = frames.create(self._temporary)
        os.lseek(self._descriptor, _HEAD, os.SEEK_SET)

    def write(self, data: bytes) -> None:
        self.size += len(data)
        try:
            if self._inflater:
                self._inflater.feed(data)
        except Unusable:
            if self._inflater and self._inflater.size <= self._most and self.size <= self._most:
                raise Refused(400, "The body is not a sound Zstandard stream.") from None
            raise too_large(self._most) from None
        if self.size > self._most:
            raise too_large(self._most)
        if self._sha256:
            self._sha256.update(data)
        self._hasher.update(data)
        frames.write_all(self._descriptor, data)

    def commit(self, path: str) -> None:
        # Bazel names a blob by SHA-256, or by BLAKE3 if told to.
        plain = (self._hasher.hexdigest(), self._sha256.hexdigest()) if self._sha256 else ()
        if self._expected and self._expected not in ((self._inflater.digest(),) if self._inflater else plain):
            raise Refused(400, "The body does not match the digest in its name.")
        os.pwrite(self._descriptor, self._hasher.digest(), 0)
        self._store.adopt(self._temporary, slot(path))

    def close(self) -> None:
        os.close(self._descriptor)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._temporary)


def too_large(most: int) -> Refused:
    return Refused(413, f"An entry may have at most {most} bytes; see --max-entry.")
