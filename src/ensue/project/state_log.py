"""Which tasks have run on a tool's state since it was last empty, and what each had observed by then.

A task's record cannot say that, since a restore changes the record and leaves the state as it is.
"""

import os
from collections.abc import Collection
from typing import NamedTuple

from ensue import paths
from ensue.formats import frames
from ensue.project.locks import tag
from ensue.records import Manifest, Observed, States

_FOLDER = f"{paths.STATE}/state"


class StateRun(NamedTuple):
    """One task's last run on a state."""

    trace_digest: str  # Empty if it failed.
    key: str
    manifest: Manifest  # As of its last success.
    environment: dict[str, str]  # Likewise.
    observed: Observed  # All that its runs have observed, each as the tool last saw it.
    outputs: States
    from_empty: bool
    ended: int = 0  # Of its last success, in nanoseconds by the clock of file times.


class StateLog(NamedTuple):
    runs: dict[str, StateRun] = {}
    is_known: bool = True  # All that is in the state comes from those runs.
    is_foreign: bool = False  # It was there before Ensue ever ran a task on it.
    is_stale: bool = False  # It has misled a task, and is emptied before the next one starts.


def read(path: str, outputs: Collection[str]) -> StateLog:
    """`outputs` are the declared ones. They may lie in the state, and are no part of it."""
    found = frames.read(f"{_FOLDER}/{tag(path)}")
    has_content = _has_content(path, outputs)
    if not found:
        return StateLog(is_known=not has_content, is_foreign=has_content)
    runs, is_known, is_foreign, is_stale, had_content = found[0]
    if not has_content and (had_content or is_stale or not is_known):
        return StateLog()
    return StateLog({name: StateRun(*run) for name, run in runs.items()}, is_known, is_foreign, is_stale)


def write(path: str, log: StateLog, outputs: Collection[str]) -> None:
    runs = {name: tuple(run) for name, run in log.runs.items()}
    frames.replace(f"{_FOLDER}/{tag(path)}", frames.frame((runs, *log[1:], _has_content(path, outputs))))


def _has_content(path: str, outputs: Collection[str]) -> bool:
    if not os.path.isdir(path):
        return os.path.lexists(path)
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if f"{folder}/{name}" not in outputs]
        if any(f"{folder}/{name}" not in outputs for name in names):
            return True
    return False
