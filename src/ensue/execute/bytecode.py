"""Finds compiled code beside the project's Python sources that its tool would trust wrongly."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ensue import paths
from ensue.trace.recorder import source_of


def is_stale(path: str) -> bool:
    """Python trusts a source's size and whole seconds, and Numba never looks at the functions that one calls."""
    if path.endswith(".nbi"):
        return os.path.exists(path)
    if not path.endswith(".pyc"):
        return False
    try:
        written = os.stat(source_of(os.path.abspath(path)))
        return os.stat(path).st_mtime_ns <= max(written.st_mtime_ns, written.st_ctime_ns)
    except OSError:
        return False


def all_stale(places: paths.Places) -> Iterator[str]:
    """Look through the whole project, for commands whose opens cannot be seen."""
    for folder, folders, names in os.walk(places.root):
        folders[:] = [] if "pyvenv.cfg" in names else [name for name in folders if name[0] != "."]
        if folder.endswith("/__pycache__") and paths.inside(places.portable(folder)):
            yield from filter(is_stale, (f"{folder}/{name}" for name in names))
