"""Whether the files that a run on kept state left in place are still what a run from empty would make.

An edit may make a tool stop writing a file, and few tools then remove it. Only a run from empty can prove that it has
not, and that would undo the point of keeping state. So each such file needs a sign that the tool still wants it, and a
result that rests on signs stands only where it was made: see `rests_on_signs`. Signs are enough only for a task
that has asked for state. One whose tool has merely marked a folder gets the proof: see `unproven`.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from ensue import paths
from ensue.execute.job import Trace
from ensue.fingerprint import states
from ensue.fingerprint.states import FOLDER, MISSING
from ensue.observations import EXAMINED, LISTED, OF_FILES, READ, path_in
from ensue.records import Observed, States


class Leftovers:
    """The files from earlier runs that one run has left in its output folders, or has gathered from its state."""

    def __init__(self, kept: States, folders: Collection[str], state: Collection[str], trace: Trace) -> None:
        self._trace, self._looks, self._state = trace, _Looks(trace), state
        self._outputs = _unwritten(kept, folders, trace)
        self._taken = [path for path in self._looks.read_paths() if path not in trace.written and _lies_in(path, state)]
        # As with `cat work/*`, which also takes what the tool no longer makes.
        self._gathered = list(filter(self._looks.was_gathered, self._taken))
        self._rewritten = [path for path in trace.written if _lies_in(path, folders) and os.path.lexists(path)]
        self._has_new_outputs = any(path not in kept for path in self._rewritten)

    @property
    def rests_on_signs(self) -> bool:
        return bool(self._outputs or self._gathered)

    def unproven(self, declared: Iterable[str]) -> str:
        """Return a file from an earlier run that is part of this result. `declared` are the outputs' paths."""
        # To move a file into a new folder of the state, as rustc does for each session, is the tool's own affair.
        new_names = {os.path.basename(path) for path in self._trace.written if _lies_in(path, self._state)}
        gathered = [path for path in self._gathered if os.path.basename(path) not in new_names or os.path.lexists(path)]
        if left := [*self._outputs, *gathered]:
            return left[0]
        # As with `cp target/debug/app …`, which goes on working once the program has been given another name.
        made_again = [path for path in declared if path in self._trace.written] + self._rewritten
        by_size: dict[int, list[str]] = {}
        for path in filter(os.path.isfile, made_again):
            by_size.setdefault(os.path.getsize(path), []).append(path)
        for path in filter(os.path.isfile, self._taken):
            if any(_have_same_bytes(path, output) for output in by_size.get(os.path.getsize(path), ())):
                return path
        return ""

    def without_a_sign(self, earlier: Observed, changed: Observed, has_other_settings: bool, is_edit: bool) -> str:
        """Return a file that the tool may no longer make. `changed` are those of the `earlier` observations."""
        looks = self._looks
        unchecked = [path for path in self._outputs if not looks.was_asked_for(path)]
        is_content_only = not has_other_settings and all(_is_edited_source(*pair) for pair in changed.items())
        if unchecked and (self._has_new_outputs or not is_content_only):
            return unchecked[0]
        if not is_edit or not self.rests_on_signs:
            return ""
        sources, edited = _Sources(earlier), {key[1:] for key in changed if key[0] in OF_FILES}

        # A file that the tool has not asked for needs an unchanged source that it checked and passed over. An edited
        # file that has no output of its own may be a list or a setting, and then decides all that follows it.
        first_setting = min(map(looks.first_use, edited - sources.of_all(self._rewritten)), default=looks.end)
        asked_for = sources.of_all(filter(looks.was_asked_for, self._outputs))
        for path in unchecked:
            namesakes = sources.of(path)
            # Make reads all of `*.d`, and asks for the objects of the same names.
            doubted = namesakes - asked_for if looks.was_read(path) else namesakes
            if not namesakes or namesakes & edited or any(looks.first(one) >= first_setting for one in doubted):
                return path

        # To ask for a file is no sign if its source has changed, and the tool has neither written nor compared it.
        for path in self._outputs:
            if not edited.isdisjoint(sources.of(path)) and not looks.was_read(path):
                return path

        # Nor is any use of a file, if the tool has lost interest in its source after an edit of a list or a setting.
        if not is_content_only or edited - sources.of_all(self._trace.written):
            for path in (*self._outputs, *self._gathered):
                namesakes = sources.of(path)
                if namesakes and all(looks.first(one) == looks.end or not os.path.lexists(one) for one in namesakes):
                    return path
        return ""


def _lies_in(path: str, folders: Collection[str]) -> bool:
    return any(paths.under(path, folder) for folder in folders)


def _have_same_bytes(one: str, other: str) -> bool:
    with open(one, "rb") as first, open(other, "rb") as second:
        while piece := first.read(1 << 20):
            if piece != second.read(len(piece)):
                return False
    return True


def _is_edited_source(key: str, now: str) -> bool:
    return key[0] in OF_FILES and paths.inside(key[1:]) and now != MISSING


def _unwritten(kept: States, folders: Collection[str], trace: Trace) -> list[str]:
    """Return the kept files, and empty folders, in the output folders that the run did not write again."""
    not_empty = {os.path.dirname(path) for path in (*kept, *trace.written)}
    return [
        path
        for path, state in kept.items()
        if path not in trace.written
        and any(paths.under(path, folder) and path != folder for folder in folders)
        and (state != FOLDER or path not in not_empty)
    ]


class _Looks:
    """The order in which a run first looked at things. What it never looked at comes at `end`."""

    def __init__(self, trace: Trace) -> None:
        self._order = {key: position for position, key in enumerate(trace.phases.get("task", {}))}
        self.end = len(self._order)
        self._swept = _swept(self._order)

    def first(self, path: str) -> int:
        return min(self._order.get(kind + path, self.end) for kind in OF_FILES)

    def first_use(self, path: str) -> int:
        """A file that was never looked at may have mattered from the start."""
        return self._order.get(READ + path, self._order.get(EXAMINED + path, 0))

    def was_read(self, path: str) -> bool:
        return READ + path in self._order

    def read_paths(self) -> list[str]:
        return [key[1:] for key in self._order if key[0] == READ]

    def _follows_a_listing(self, path: str) -> bool:
        return self._order.get(LISTED + os.path.dirname(path), self.end) < self.first(path)

    def was_asked_for(self, path: str) -> bool:
        """To list a folder and then take what it holds, as `tar` and `ls -l` do, is no look at any one file."""
        if self.first(path) == self.end or path in self._swept:
            return False
        return not (self.was_read(path) and self._follows_a_listing(path))

    def was_gathered(self, path: str) -> bool:
        """Make lists folders too, but it examines each file by name before a step reads it."""
        is_unexamined = self.first(path) == self._order.get(READ + path)
        return path in self._swept or (is_unexamined and self._follows_a_listing(path))


def _swept(keys: Iterable[str]) -> set[str]:
    """Return the files that were first met after their folder was listed, with no look elsewhere in between."""
    met, swept = set(), set()
    listed: list[str] = []
    for key in keys:
        path = path_in(key)
        if not path or path[0] == "/":
            continue
        listed = [folder for folder in listed if paths.under(path, folder)]
        if key[0] == LISTED:
            listed.append(path)
        elif path not in met and os.path.dirname(path) in listed:
            swept.add(path)
        met.add(path)
    return swept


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

    def of_all(self, outputs: Iterable[str]) -> set[str]:
        return {source for path in outputs for source in self.of(path)}


def _endings(path: str) -> list[str]:
    """Return docs/api/index, api/index and index for docs/api/index.rst.txt."""
    *folders, name = path.split("/")
    parts = [*folders, name.lstrip(".").partition(".")[0]]
    return ["/".join(parts[start:]) for start in range(len(parts))]
