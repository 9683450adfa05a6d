"""Lets a process keep blobs from being trimmed for as long as it lives.

A lease is a locked file that lists digests. Writing to one and trimming exclude each other through the file `gate`, so
a blob that is there once it has been listed stays there.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable, Iterator

from ensue.formats import frames
from ensue.store.local import Store

_OPEN = os.O_RDWR | os.O_CREAT


@contextlib.contextmanager
def locked(path: str, timeout: float = 30) -> Iterator[int]:
    """Lock a file. The wait has an end, since the holder may be suspended; then this raises BlockingIOError."""
    descriptor = frames.create(path, _OPEN)
    deadline = time.monotonic() + timeout
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.002)
        yield descriptor
    finally:
        os.close(descriptor)


class Lease:
    """The blobs that this process keeps. It is for one thread at a time, and its methods raise OSError."""

    def __init__(self, store: Store) -> None:
        self._gate = frames.create(f"{store.folder}/gate", _OPEN)
        self._path = f"{store.folder}/leases/{os.urandom(8).hex()}"
        fcntl.flock(self._gate, fcntl.LOCK_SH)
        self._list = frames.create(self._path)
        fcntl.flock(self._list, fcntl.LOCK_EX)
        fcntl.flock(self._gate, fcntl.LOCK_UN)

    def keep(self, digest: str) -> None:
        """Add a blob to the lease. Call this before looking for the blob, or storing it."""
        fcntl.flock(self._gate, fcntl.LOCK_SH)
        try:
            frames.write_all(self._list, f"{digest}\n".encode())
        finally:
            fcntl.flock(self._gate, fcntl.LOCK_UN)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        os.close(self._list)
        os.close(self._gate)


def pin(store: Store, token: str, digests: Iterable[str]) -> None:
    """Keep blobs and keys until `unpin`, whichever project or process trims the cache."""
    with locked(f"{store.folder}/gate"):
        frames.replace(f"{store.folder}/pins/{token}", "\n".join(digests).encode())


def unpin(store: Store, token: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{store.folder}/pins/{token}")


def _pinned(store: Store) -> set[str]:
    folder, digests = f"{store.folder}/pins", set()
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        with contextlib.suppress(FileNotFoundError), open(f"{folder}/{name}", errors="replace") as file:
            digests.update(file.read().split())
    return digests


@contextlib.contextmanager
def held(store: Store) -> Iterator[set[str]]:
    """Give the digests that pins and living processes keep. None can be added until the block ends."""
    folder = f"{store.folder}/leases"
    digests: set[str] = set()
    with locked(f"{store.folder}/gate", timeout=2):
        os.makedirs(folder, exist_ok=True)
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError), open(f"{folder}/{name}", errors="replace") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    digests.update(file.read().split())
                else:
                    os.unlink(file.name)  # Nobody holds its lock, so its process has died.
        yield digests | _pinned(store)
