"""The server's files. Each starts with the digest of the rest, so damage is found even in what is opaque to the server.

A file is named by the digest of its URL path, so no path reaches the disk and no two namespaces meet.
"""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
from collections.abc import Iterator

from ensue.fingerprint.digest import blake3, of_bytes
from ensue.formats import frames
from ensue.serve.errors import Refused, too_large
from ensue.serve.routes import Kind, Route
from ensue.store.compression import Decompressor
from ensue.store.errors import TooLarge, Unusable
from ensue.store.local import Store

PIECE = 1 << 18
_CHECKSUM_SIZE = 32


class Damaged(Exception):
    """A file does not match its checksum, and has been removed."""


def name_in_store(path: str) -> str:
    """Return the name of the file for a URL path."""
    return of_bytes(path.encode())


class BlobReader:
    """A file that is being read. Opening it raises FileNotFoundError if there is none."""

    def __init__(self, store: Store, path: str) -> None:
        self._store = store
        self._name = name_in_store(path)
        self._descriptor = os.open(store.blob_path(self._name), os.O_RDONLY)
        self._checksum = os.read(self._descriptor, _CHECKSUM_SIZE)
        self.size = max(0, os.fstat(self._descriptor).st_size - _CHECKSUM_SIZE)
        self.etag = f'"{self._checksum.hex()}"'

    def pieces(self) -> Iterator[bytes]:
        """Yield at least one piece. The last is held back unless all of them match the checksum. Raises Damaged."""
        hasher = blake3()
        left = self.size
        while True:
            data = os.read(self._descriptor, PIECE)
            hasher.update(data)
            left -= len(data)
            if left <= 0 or not data:
                break
            yield data
        if left or hasher.digest() != self._checksum:
            self._store.discard(self._name)
            raise Damaged
        yield data

    def view(self) -> memoryview:
        """Return the bytes, unchecked. They are mapped, so only the parts that are looked at are read."""
        if self.size == 0:
            return memoryview(b"")
        return memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))[_CHECKSUM_SIZE:]

    def close(self) -> None:
        os.close(self._descriptor)


class BlobWriter:
    """A file that is being written. It appears whole, on `commit`, or not at all. Its methods raise Refused."""

    def __init__(self, store: Store, route: Route, limit: int) -> None:
        self.size = 0
        self._store = store
        self._route = route
        self._limit = limit
        self._checksum = blake3()
        self._sha256 = hashlib.sha256() if route.kind is Kind.BAZEL_BLOB else None
        self._decompressor = Decompressor(limit, lambda data: None) if route.kind is Kind.ENSUE_BLOB else None
        self._temporary = store.temporary()
        self._descriptor = frames.create(self._temporary)
        os.lseek(self._descriptor, _CHECKSUM_SIZE, os.SEEK_SET)

    def write(self, data: bytes) -> None:
        self.size += len(data)
        if self.size > self._limit:
            raise too_large(self._limit)
        if self._decompressor:
            try:
                self._decompressor.feed(data)
            except TooLarge:
                raise too_large(self._limit) from None
            except Unusable:
                raise Refused(400, "The body is not a sound Zstandard stream.") from None
        if self._sha256:
            self._sha256.update(data)
        self._checksum.update(data)
        frames.write_all(self._descriptor, data)

    def commit(self) -> None:
        if not self._matches_its_name():
            raise Refused(400, "The body does not match the digest in its name.")
        os.pwrite(self._descriptor, self._checksum.digest(), 0)
        self._store.adopt(self._temporary, name_in_store(self._route.path))

    def close(self) -> None:
        os.close(self._descriptor)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._temporary)

    def _matches_its_name(self) -> bool:
        if self._decompressor:
            return self._route.name == self._decompressor.digest()
        if self._sha256:
            # Bazel names a blob by SHA-256, or by BLAKE3 if it is told to.
            return self._route.name in (self._sha256.hexdigest(), self._checksum.hexdigest())
        return True
