"""The user's terminal, which the display, a debugger's prompt and an interactive task take turns to use."""

from __future__ import annotations

import contextlib
import fcntl
import os


def device() -> str:
    """Return the path of the terminal, if this process can both read and write one."""
    if not (os.isatty(0) and os.isatty(2)):
        return ""
    with contextlib.suppress(OSError):  # It need not be the controlling terminal, as in the daemon.
        if os.tcgetpgrp(0) != os.getpgrp():
            return ""
    try:
        return os.ttyname(0)
    except OSError:
        return ""


class Turn:
    """A lock on a terminal's device. It ends with its process at the latest."""

    def __init__(self, path: str) -> None:
        """Where the device cannot be opened, every try to take the lock succeeds."""
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NOCTTY)

    def take(self, wait: bool = False) -> bool:
        return self._lock(fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)

    def is_taken(self) -> bool:
        """Tell whether someone else has the terminal."""
        if not self._lock(fcntl.LOCK_SH | fcntl.LOCK_NB):
            return True
        self._lock(fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        if self._descriptor is not None:
            self._lock(fcntl.LOCK_UN)
            os.close(self._descriptor)
            self._descriptor = None

    def _lock(self, operation: int) -> bool:
        try:
            if self._descriptor is not None:
                fcntl.flock(self._descriptor, operation)
        except BlockingIOError:
            return False
        return True
