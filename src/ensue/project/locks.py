"""Locks between runs in one project: single bytes of one file, which the kernel releases when the holder dies.

On Linux they belong to the open file, which workers share. So a killed run's locks last until its tasks are gone too.
"""

import fcntl
import os
import struct
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ensue import paths
from ensue.fingerprint.digest import of_bytes
from ensue.formats import frames

_ANY_RUN = 0  # The byte that every run holds shared.
_RANGE = struct.Struct("hhqqi4x")


class Held(NamedTuple):
    """The locks that one task holds."""

    exclusive: list[str]
    shared: list[str]


class Locks:
    def __init__(self, counts_as_a_run: bool = True) -> None:
        self.descriptor = frames.create(f"{paths.STATE}/locks", os.O_RDWR | os.O_CREAT)
        self._readers: dict[str, int] = {}  # How many of this run's tasks hold each shared lock.
        if counts_as_a_run:
            self._set(fcntl.F_RDLCK, _ANY_RUN, wait=True)

    def _set(self, kind: int, byte: int, wait: bool = False) -> bool:
        try:
            if sys.platform == "linux":
                command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
                fcntl.fcntl(self.descriptor, command, _RANGE.pack(kind, os.SEEK_SET, byte, 1, 0))
            else:
                mode = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX, fcntl.F_UNLCK: fcntl.LOCK_UN}[kind]
                fcntl.lockf(self.descriptor, mode if wait else mode | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def take(self, name: str) -> bool:
        return self._set(fcntl.F_WRLCK, _byte_of(name))

    def release(self, name: str) -> None:
        self._set(fcntl.F_RDLCK if name in self._readers else fcntl.F_UNLCK, _byte_of(name))

    def take_all(self, exclusive: Iterable[str], shared: Iterable[str] = ()) -> Held | None:
        """Take all these locks or none. No run ever waits while it holds one, so runs cannot block each other."""
        held = Held([], [])
        for name in exclusive:
            if not self.take(name):
                self.release_all(held)
                return None
            held.exclusive.append(name)
        for name in shared:
            if name not in self._readers and not self._set(fcntl.F_RDLCK, _byte_of(name)):
                self.release_all(held)
                return None
            self._readers[name] = self._readers.get(name, 0) + 1
            held.shared.append(name)
        return held

    def release_all(self, held: Held) -> None:
        for name in held.shared:
            self._readers[name] -= 1
            if not self._readers[name]:
                del self._readers[name]
                self.release(name)
        for name in held.exclusive:
            self.release(name)

    def is_held(self, name: str) -> bool:
        """Tell whether another process has a lock to itself."""
        is_free = self._set(fcntl.F_RDLCK, _byte_of(name))
        if is_free:
            self.release(name)
        return not is_free

    def alone(self) -> bool:
        """Tell whether no other run is going on, and if so keep others out until this one ends."""
        return self._set(fcntl.F_WRLCK, _ANY_RUN)

    def close(self) -> None:
        os.close(self.descriptor)


@lru_cache(maxsize=256)
def _byte_of(name: str) -> int:
    return 1 + int(tag(name)[:15], 16)


def state_lock(path: str) -> str:
    """Return the name of the lock on a state. No task has such a name."""
    return f"\0state {path}"


def worker_lock(task: str) -> str:
    """Return the name of the lock that a cluster's worker holds on a shared disk while it has a process of a task."""
    return f"\0on a worker: {task}"


@lru_cache(maxsize=256)
def tag(name: str) -> str:
    """Return a short file name for a task or a path."""
    return of_bytes(name.encode(errors="surrogateescape"))[:24]


def log_path(task: str) -> str:
    return f"{paths.LOGS}/{tag(task)}"


def stderr_path(log: str) -> str:
    """Return the file beside a log that holds only what went to standard error."""
    return log + ".stderr"
