"""Where a task's own bytes go when no cache holds them: .ensue/trash/TASK/RUN/PATH."""

import contextlib
import os
import time
from typing import NamedTuple

from ensue import paths
from ensue.formats import frames
from ensue.project.locks import tag

TRASH = f"{paths.STATE}/trash"
DAYS = 30
_SIZES = f"{paths.STATE}/trash-sizes"  # So that each batch is measured only once.
_RELEASED_FOLDER = f"{paths.STATE}/aside"  # The first release kept such bytes here, in a folder for each task.
FOLDERS = (TRASH, _RELEASED_FOLDER)


class Batch(NamedTuple):
    """What one run threw away of one task."""

    path: str
    time: float
    size: int


def folder_for(task: str, run: str) -> str:
    readable = "".join(letter if letter.isalnum() or letter in "._" else "-" for letter in task[:40]).strip(".")
    return f"{TRASH}/{readable}-{tag(task)[:8]}/{run}"


def batches() -> list[Batch]:
    """Return all that is in the trash, oldest first."""
    known: dict[str, tuple[float, int]] = (frames.read(_SIZES) or [{}])[0]
    found = []
    for folder in _folders_in(TRASH):
        for path in _folders_in(folder):
            changed = os.stat(path).st_mtime
            measured_at, size = known.get(path, (0.0, 0))
            found.append(Batch(path, changed, size if measured_at == changed else _size_of(path)))
    found += [Batch(path, os.stat(path).st_mtime, _size_of(path)) for path in _folders_in(_RELEASED_FOLDER)]
    return sorted(found, key=lambda batch: batch.time)


def trim(limit: int) -> None:
    """Remove what is too old, then the oldest until the rest fits. Each task's newest batch always stays."""
    found = batches()
    newest = {os.path.dirname(batch.path): batch for batch in found}
    total, oldest_kept = sum(batch.size for batch in found), time.time() - DAYS * 86400
    kept = {}
    for batch in found:
        task_folder = os.path.dirname(batch.path)
        may_go = task_folder != _RELEASED_FOLDER and batch is not newest[task_folder]
        if may_go and (batch.time < oldest_kept or total > limit):
            paths.remove_tree(batch.path)
            total -= batch.size
        else:
            kept[batch.path] = batch.time, batch.size
    frames.replace(_SIZES, frames.frame(kept))


def empty() -> int:
    """Remove everything, and return how many bytes that was."""
    size = sum(batch.size for batch in batches())
    for folder in FOLDERS:
        paths.remove_tree(folder)
    return size


def _folders_in(folder: str) -> list[str]:
    try:
        return [entry.path for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def _size_of(folder: str) -> int:
    size = 0
    for above, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.lstat(f"{above}/{name}").st_size
    return size
