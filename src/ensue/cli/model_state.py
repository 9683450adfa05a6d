"""Where `ensue model` keeps its history: in `models/` inside the cache folder, and never in the user's own.

Each output has a folder of its own, and so has each model for the verbs that write nothing. Results are in the cache,
so removing such a folder costs little. Only the most recently used ones are kept, and of the others their trash and
rescued files, which stay where a message has said that they are.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from ensue.project import removal

MOST_FOLDERS = 32
LARGEST_FOLDER = 4 << 20


@contextmanager
def state_folder(cache: Path, subject: object) -> Iterator[Path]:
    """Yield the folder for `subject`. A shared lock on it keeps other processes from clearing it meanwhile."""
    parent = cache / "models"
    folder = parent / sha256(ascii(subject).encode()).hexdigest()[:16]
    descriptor = _lock_shared(folder)
    try:
        os.utime(folder)
        yield folder
    finally:
        os.close(descriptor)
        # Another process may be tidying too, and the verb's work is done whatever happens here.
        with suppress(OSError):
            _tidy(parent, folder)


def _lock_shared(folder: Path) -> int:
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:  # It may have been removed while this process waited.
                return descriptor
            os.close(descriptor)


def _tidy(parent: Path, used: Path) -> None:
    if sum(_size(Path(path)) for path in removal.records_of(str(used))) > LARGEST_FOLDER:
        _clear(used)
    folders = [folder for folder in parent.iterdir() if folder.is_dir() and not folder.name.startswith(".")]
    folders.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
    for folder in folders[MOST_FOLDERS:]:
        _clear(folder)


def _size(path: Path) -> int:
    """Return the room that a file or folder takes on disk, which for small files is far more than their bytes."""
    paths = [path, *path.rglob("*")] if path.is_dir() else [path]
    return sum(one.lstat().st_blocks * 512 for one in paths)


def _clear(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        removal.remove_records(str(folder))
    except OSError:
        pass  # It is in use.
    finally:
        os.close(descriptor)
