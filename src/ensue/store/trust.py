"""What an entry from a shared cache may write. Paths are local, and the current folder is the project root."""

from __future__ import annotations

import os
from functools import cache
from unicodedata import normalize

from ensue import paths
from ensue.fingerprint import states
from ensue.fingerprint.states import FOLDER
from ensue.records import Entry, Value

_GUARDED = frozenset((".git", paths.STATE))
_HEX = frozenset("0123456789abcdef")


def objection(entry: Entry, declared: list[tuple[str, bool]]) -> str:
    """Say why an entry may not be restored for a task that declares these (path, is a folder) outputs, if so."""
    if entry.unsigned and entry.value and not _harmless(entry.value):
        return "it is not signed, and loading its value could run code; set ENSUE_CACHE_SECRET on both sides"
    has_sound_modes = all(path in entry.outputs and 0 <= mode <= 0o777 for path, mode in entry.modes.items())
    has_its_outputs = all(is_folder or path in entry.outputs for path, is_folder in declared)
    if not (has_sound_modes and has_its_outputs and all(map(_may_be_state, entry.state))):
        return "it is malformed"
    rules = _Rules(entry, dict(declared))
    for path, state in entry.outputs.items():
        if not _well_formed(path, state):
            return "it is malformed"
        if entry.unsigned and (path in entry.amended or not rules.permit(path, state)):
            return f"it is not signed, and writes {path}; declare that file, or set ENSUE_CACHE_SECRET on both sides"
        if not rules.permit(path, state):
            return f"it writes {path}, which no task may own"
    return ""


def allowed(entry: Entry, declared: list[tuple[str, bool]]) -> bool:
    return not objection(entry, declared)


def _may_be_state(path: str) -> bool:
    is_normal = paths.inside(path) and path != "." and os.path.normpath(path) == path
    return is_normal and (_GUARDED.isdisjoint(path.split("/")) or paths.under(path, paths.TOOL_CACHES))


def _harmless(value: Value) -> bool:
    """A value that is not inline is examined when it is needed."""
    if value.dynamic or value.refs or not value.plain:
        return False
    if value.data is None:
        return True
    from ensue.values import is_plain

    return is_plain(value.data)


def _well_formed(path: str, state: str) -> bool:
    if "\0" in path + state or max(len(path), len(state)) > 4096 or os.path.normpath(path) != path:
        return False
    if states.is_link(state):
        # After a name, which may be a link, ".." could lead anywhere.
        names = [part for part in states.link_target(state).split("/") if part not in ("", ".")]
        return bool(states.link_target(state)) and ".." not in names[names.count("..") :]
    return state == FOLDER or (len(state) >= 64 and state[64:] in ("", "x", "p", "xp") and _HEX.issuperset(state[:64]))


def _folded(path: str) -> str:
    """Some file systems do not tell these spellings apart."""
    return normalize("NFD", path).casefold()


class _Rules:
    def __init__(self, entry: Entry, declared: dict[str, bool]) -> None:
        self._entry, self._declared, self._root = entry, declared, os.getcwd()
        self._links = {_folded(path) for path, state in entry.outputs.items() if states.is_link(state)}
        self._above = {parent for path in declared for parent in paths.parents(path)}
        self._real = cache(os.path.realpath)
        self._passable = cache(self._is_passable)

    def permit(self, path: str, state: str) -> bool:
        parent, name = os.path.split(path)
        if not self._passable(parent):
            return False
        if self._declared.get(path):
            return state == FOLDER
        if path in self._above and state == FOLDER and path not in self._entry.modes:
            return True  # It is made in any case.
        if path == "." or (path in self._above and state != FOLDER):
            return False
        owner = next((folder for folder in (*paths.parents(path), ".") if self._declared.get(folder)), None)
        home = self._real(owner) if owner and paths.under(path, owner) else None
        place = os.path.normpath(os.path.join(self._real(parent), name))  # Links on the disk count too.
        if state == FOLDER and not home:
            place = self._real(path)
        if path not in self._declared:
            if (self._entry.unsigned and not home) or not (paths.inside(path) or home):
                return False
            if not (self._within(place, home) if home else self._in_project(place)):
                return False
        if not states.is_link(state):
            return True
        target = os.path.join(self._real(parent), states.link_target(state))
        return all(self._may_point_to(one, home) for one in (os.path.normpath(target), os.path.realpath(target)))

    def _is_passable(self, folder: str) -> bool:
        return all(
            _folded(one) not in self._links and self._entry.outputs.get(one, FOLDER) == FOLDER
            for one in (folder, *paths.parents(folder))
        )

    def _in_project(self, place: str) -> bool:
        inside = paths.under(place, self._root)
        return inside and _GUARDED.isdisjoint(_folded(place[len(self._root) :]).split("/"))

    def _within(self, place: str, home: str) -> bool:
        """A declared folder that holds the project does not open the project's own guarded folders."""
        if paths.under(self._root, home) and paths.under(_folded(place), _folded(self._root)):
            return self._in_project(place)
        return paths.under(place, home)

    def _may_point_to(self, target: str, home: str | None) -> bool:
        converted = paths.under(target, f"{self._root}/{paths.CONVERTED}")
        return converted or self._in_project(target) or bool(home and self._within(target, home))
