"""Locks between runs in one project: single bytes of one file, which the kernel releases when the holder dies.

On Linux they belong to the open file, which workers share. So a killed run's locks last until its tasks are gone too.
"""

from __future__ import annotations

import fcntl
import os
import struct
import sys

from ensue.fingerprint.digest import of_bytes
from ensue.formats import frames
from ensue.paths import STATE


class Locks:
    def __init__(self) -> None:
        self.descriptor = frames.create(f"{STATE}/locks", os.O_RDWR | os.O_CREAT)
        self._set(fcntl.F_RDLCK, 0, wait=True)

    def _set(self, kind: int, byte: int, wait: bool = False) -> bool:
        try:
            if sys.platform == "linux":
                command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
                fcntl.fcntl(self.descriptor, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, byte, 1, 0))
            else:
                mode = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX, fcntl.F_UNLCK: fcntl.LOCK_UN}[kind]
                fcntl.lockf(self.descriptor, mode | (0 if wait else fcntl.LOCK_NB), 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def take(self, task: str) -> bool:
        return self._set(fcntl.F_WRLCK, 1 + int(tag(task)[:15], 16))

    def release(self, task: str) -> None:
        self._set(fcntl.F_UNLCK, 1 + int(tag(task)[:15], 16))

    def is_held(self, task: str) -> bool:
        if free := self.take(task):
            self.release(task)
        return not free

    def alone(self) -> bool:
        """Tell whether no other run is going on, and if so keep others out until this one ends."""
        return self._set(fcntl.F_WRLCK, 0)

    def close(self) -> None:
        os.close(self.descriptor)


def tag(task: str) -> str:
    """Return a short file name for a task."""
    return of_bytes(task.encode(errors="surrogateescape"))[:24]


def log_path(task: str) -> str:
    return f"{STATE}/logs/{tag(task)}"
