"""Notes of the runs that have begun and are not on record yet. This module does not import SQLite.

A run locks its note while it lives, and removes it at its end. A note that nobody has locked is a killed run's.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from typing import Any, NamedTuple

from ensue import paths
from ensue.formats import frames

BEGUN = f"{paths.STATE}/begun"


class Begun(NamedTuple):
    """What is known of a run before its first task is decided."""

    id: str
    time: str
    host: str
    commit: str | None
    params: dict[str, Any]
    targets: list[str]


class Note:
    """This run's note. Making it raises OSError."""

    def __init__(self, begun: Begun) -> None:
        self._path = f"{BEGUN}/{begun.id}"
        self._descriptor = frames.create(self._path)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)  # Readers ignore an empty note, so the lock comes first.
        frames.write_all(self._descriptor, frames.frame(tuple(begun)))

    def close(self) -> None:
        os.close(self._descriptor)


def remove(run: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(f"{BEGUN}/{run}")


def unrecorded(root: str = ".") -> list[tuple[Begun, bool]]:
    """Return each run that has a note, oldest first, and whether it is still going on."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(os.listdir(f"{root}/{BEGUN}")):
            path = f"{root}/{BEGUN}/{name}"
            with contextlib.suppress(OSError):
                for fields in frames.read(path):
                    found.append((Begun(*fields), _is_locked(path)))
    return found


def _is_locked(path: str) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
