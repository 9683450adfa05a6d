"""Whether the files that a run on kept state left in place in its output folders are still its outputs.

An edit may make a tool stop writing a file, and few tools then remove it. So each such file needs a sign that the tool
still wants it: the tool looked at it, or checked the unchanged source whose name it bears and passed over that.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from ensue import paths
from ensue.execute.job import Trace
from ensue.fingerprint import states
from ensue.fingerprint.states import FOLDER
from ensue.observations import EXAMINED, LISTED, OF_FILES, READ
from ensue.records import Observed, States


def unwritten(kept: States, folders: Collection[str], trace: Trace) -> list[str]:
    """Return the kept files, and empty folders, in the output folders that the run did not write again."""
    not_empty = {os.path.dirname(path) for path in (*kept, *trace.written)}
    return [
        path
        for path, state in kept.items()
        if path not in trace.written
        and any(paths.under(path, folder) and path != folder for folder in folders)
        and (state != FOLDER or path not in not_empty)
    ]


def not_looked_at(outputs: Iterable[str], trace: Trace) -> list[str]:
    """To list a folder and then read what it holds, as `tar` and `cat folder/*` do, is no look at any one file."""
    order, found = _order(trace), []
    for path in outputs:
        look = _first_look(order, path)
        listing = order.get(LISTED + os.path.dirname(path), len(order))
        if look == len(order) or (listing < look and READ + path in order):
            found.append(path)
    return found


def _order(trace: Trace) -> dict[str, int]:
    """Number a run's observations in the order in which it made them."""
    return {key: position for position, key in enumerate(trace.phases.get("task", {}))}


def _first_look(order: dict[str, int], path: str) -> int:
    """A file that was never looked at comes after all others."""
    return min(order.get(kind + path, len(order)) for kind in OF_FILES)


def are_proven(outputs: Collection[str], trace: Trace) -> bool:
    """Tell whether the tool asked for each by its own name. After a listing, it may look at whatever it finds."""
    tokens = trace.phases.get("task", {})
    return not not_looked_at(outputs, trace) and all(LISTED + os.path.dirname(path) not in tokens for path in outputs)


def without_a_sign(outputs: list[str], rewritten: list[str], earlier: Observed, changed: Observed, trace: Trace) -> str:
    """Return one of the outputs for which no source speaks. `changed` are those of the `earlier` observations."""
    if any(key[0] not in OF_FILES or not paths.inside(key[1:]) for key in changed):
        return outputs[0]
    sources = _Sources(earlier)
    order = _order(trace)
    edited = {key[1:] for key in changed}
    # An edited file that has no output of its own may be a list or a setting, and then decides all that follows it.
    settings = edited - {source for path in rewritten for source in sources.of(path)}
    read_at = [order.get(READ + path, order.get(EXAMINED + path, 0)) for path in settings]
    first_setting = min(read_at, default=len(order))

    def was_passed_over(source: str) -> bool:
        return source not in edited and _first_look(order, source) < first_setting

    for path in outputs:
        namesakes = sources.of(path)
        if not namesakes or not all(map(was_passed_over, namesakes)):
            return path
    return ""


class _Sources:
    """The project's files that a tool has read, by the names that their outputs would bear."""

    def __init__(self, observed: Observed) -> None:
        self._by_ending: dict[str, set[str]] = {}
        for key, state in observed.items():
            if key[0] == READ and paths.inside(key[1:]) and states.is_file(state):
                for ending in _endings(key[1:]):
                    self._by_ending.setdefault(ending, set()).add(key[1:])

    def of(self, output: str) -> set[str]:
        """Return those whose paths end most like the output's."""
        return next((self._by_ending[one] for one in _endings(output) if one in self._by_ending), set())


def _endings(path: str) -> list[str]:
    """Return docs/api/index, api/index and index for docs/api/index.rst.txt."""
    *folders, name = path.split("/")
    parts = [*folders, name.lstrip(".").partition(".")[0]]
    return ["/".join(parts[start:]) for start in range(len(parts))]
