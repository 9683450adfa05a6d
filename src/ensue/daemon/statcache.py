"""Gives the answer of `check.changed_in`, but calls `lstat` only where no watch vouches for the last one.

A watch speaks for a file, not for a path. So each folder is looked up afresh every time, which covers links, moved
parents and permissions; and so is whatever is not a plain file: missing paths, links, folders and listings.
"""

from __future__ import annotations

import marshal
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ensue.certificate import check
from ensue.daemon.watches import Watches
from ensue.fingerprint import signature

if TYPE_CHECKING:
    from ensue.certificate.check import Folder


class _Group:
    """Some names in one folder, and their latest signatures."""

    def __init__(self, folder: str, joined: str) -> None:
        self.folder, self.names = folder, joined.split("\0")
        self.now = [signature.UNKNOWN] * len(self.names)
        self.packed = b""
        self._place: tuple[int, int] | None = None
        self.poll(range(len(self.names)))

    def poll(self, indexes: Iterable[int]) -> None:
        """Look at these names from now on. Their paths and signatures are kept ready, since each call needs them."""
        self.polled = list(indexes)
        self._polled_paths = [self.path(index) for index in self.polled]
        self._polled_signatures = [self.now[index] for index in self.polled]

    def path(self, index: int) -> str:
        return f"{self.folder}/{self.names[index]}"

    def refresh(self, alive: set[int]) -> None:
        try:
            stat = os.stat(self.folder + "/.")
            place = stat.st_dev, stat.st_ino
        except OSError:
            place = None
        if place != self._place:
            self._place = place
            self.poll(range(len(self.names)))
        if self.polled:
            found = signature.of_names(self._polled_paths)
            if found != self._polled_signatures:
                for index, signed in zip(self.polled, found, strict=True):
                    self.now[index] = signed
                self._polled_signatures, self.packed = found, check.pack(self.now)
            if not alive.isdisjoint(found):
                self.poll(index for index in self.polled if self.now[index] not in alive)


class StatCache:
    def __init__(self, watches: Watches) -> None:
        self.watches = watches
        self._groups: dict[tuple[str, str], _Group] = {}

    def _listen(self) -> None:
        self.watches.drain()
        if ended := self.watches.ended:
            for group in self._groups.values():
                if not ended.isdisjoint(group.now):
                    group.poll({*group.polled, *(i for i, one in enumerate(group.now) if one in ended)})
            ended.clear()

    def _group(self, folder: str, joined: str) -> _Group:
        group = self._groups.get((folder, joined))
        if group is None:
            group = self._groups[folder, joined] = _Group(folder, joined)
        group.refresh(self.watches.alive)
        return group

    def polled(self, folders: list[Folder]) -> int:
        """Return how many of these paths no watch speaks for."""
        self._listen()
        groups = ((self._groups.get((folder, joined)), joined) for folder, joined, _ in folders)
        return sum(len(group.polled) if group else joined.count("\0") + 1 for group, joined in groups)

    def changed(self, folders: list[Folder]) -> list[tuple[str, str]]:
        self._listen()
        changed = []
        for folder, joined, packed in folders:
            if (group := self._group(folder, joined)).packed != packed:
                pairs = zip(group.names, group.now, marshal.loads(packed), strict=True)
                changed += [(folder, name) for name, now, then in pairs if now != then]
        return changed

    def outside(self, folders: list[Folder]) -> dict[str, int]:
        """Return the signatures that `changed` has just found in those of these folders that have absolute paths."""
        found: dict[str, int] = {}
        for folder, joined, _ in folders:
            if folder.startswith("/"):
                group = self._groups[folder, joined]
                found.update(zip([f"{folder}/{name}" for name in group.names], group.now, strict=True))
        return found

    def watch(self, folders: list[Folder]) -> Iterator[None]:
        """Watch these paths, and forget others. Between its short steps, questions may be asked."""
        wanted, watches = {folder[:2]: None for folder in folders}, self.watches
        self._groups = {key: group for key, group in self._groups.items() if key in wanted}
        self._listen()
        room = not watches.is_full()
        busy = [key for key in wanted if key not in self._groups or (room and self._groups[key].polled)]
        for key in busy:
            group = self._group(*key)
            for index in group.polled:
                if group.now[index] not in (signature.ABSENT, signature.A_FOLDER) and watches.wants(group.now[index]):
                    watches.add(group.path(index))
            watches.drain()
            yield
        watches.confirm()
        self._listen()
        for key in busy:
            self._group(*key)
            yield
