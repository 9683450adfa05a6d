"""What an entry from a shared cache may write. Paths are local, and the current folder is the project root."""

from __future__ import annotations

import os
from functools import cache
from unicodedata import normalize

from ensue import paths
from ensue.fingerprint.files import FOLDER
from ensue.records import Entry, Value

_GUARDED = frozenset((".git", paths.STATE))
_HEX = frozenset("0123456789abcdef")


def allowed(entry: Entry, declared: list[tuple[str, bool]]) -> bool:
    """Tell whether an entry may be restored for a task that declares these (path, is a folder) outputs."""
    if entry.unsigned and entry.value and not _harmless(entry.value):
        return False
    if not all(path in entry.outputs and 0 <= mode <= 0o777 for path, mode in entry.modes.items()):
        return False
    if not all(folder or path in entry.outputs for path, folder in declared):
        return False
    rules = _Rules(entry, dict(declared))
    return all(_well_formed(path, state) and rules.permit(path, state) for path, state in entry.outputs.items())


def _harmless(value: Value) -> bool:
    """A value that is not inline is examined when it is needed."""
    if value.grows or value.refs or not value.plain:
        return False
    if value.data is None:
        return True
    from ensue.values import is_plain

    return is_plain(value.data)


def _well_formed(path: str, state: str) -> bool:
    if "\0" in path + state or max(len(path), len(state)) > 4096 or os.path.normpath(path) != path:
        return False
    if state.startswith("l:"):
        # After a name, which may be a link, ".." could lead anywhere.
        names = [part for part in state[2:].split("/") if part not in ("", ".")]
        return state != "l:" and ".." not in names[names.count("..") :]
    return state == FOLDER or (len(state) >= 64 and state[64:] in ("", "x") and _HEX.issuperset(state[:64]))


def _folded(path: str) -> str:
    """Some file systems do not tell these spellings apart."""
    return normalize("NFD", path).casefold()


class _Rules:
    def __init__(self, entry: Entry, declared: dict[str, bool]) -> None:
        self._entry, self._declared, self._root = entry, declared, os.getcwd()
        self._links = {_folded(path) for path, state in entry.outputs.items() if state.startswith("l:")}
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
        if not state.startswith("l:"):
            return True
        target = os.path.join(self._real(parent), state[2:])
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
