"""A certificate's paths, each with its signature and its *users*: those whose decisions rest on it.

Paths are kept sorted, in blocks of one folder each, so that a small change decodes and rewrites only a few blocks.
"""

from __future__ import annotations

import marshal
from bisect import bisect_right
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ensue.certificate import check
from ensue.fingerprint import signature
from ensue.formats import frames

if TYPE_CHECKING:
    from ensue.certificate.check import Folder

BLOCK = 400

Rows = dict[str, list[Any]]  # By name: a signature or a variable's state, then the users.


def add_user(rows: Rows, found: dict[str, Any], user: str) -> None:
    """Note that a user found some paths or variables so. One that two users found different never holds."""
    for name, signed in found.items():
        row = rows.get(name)
        if row is None:
            rows[name] = [signed, user]
            continue
        if row[0] != signed:
            row[0] = signature.UNKNOWN
        if row[-1] != user:
            row.append(user)


def merge_row(rows: Rows, name: str, new: list[Any], redone: Collection[str]) -> None:
    """Put in what this run found, keeping the earlier users that it did not decide again."""
    old = rows.get(name)
    others = [user for user in old[1:] if user not in redone and user not in new] if old else []
    agrees = not others or (old is not None and old[0] == new[0])
    rows[name] = [new[0] if agrees else signature.UNKNOWN, *new[1:], *others]


class PathRows:
    def __init__(self, folders: list[Folder], users: list[bytes]) -> None:
        self._blocks = list(zip(folders, users, strict=True))
        self._starts = [(folder, names.partition("\0")[0]) for folder, names, _ in folders]
        self._opened: dict[tuple[str, int], Rows] = {}

    def block_of(self, folder: str, name: str) -> Rows:
        """Return the block in which a path belongs, decoded."""
        starts = self._starts
        index = bisect_right(starts, (folder, name)) - 1
        if index < 0 or starts[index][0] != folder:
            index = index + 1 if index + 1 < len(starts) and starts[index + 1][0] == folder else -1
        rows = self._opened.get((folder, index))
        if rows is None:
            rows = self._opened[folder, index] = {}
            if index >= 0:
                rows.update(self._stored(index))
        return rows

    def _stored(self, index: int) -> Rows:
        (_, names, signatures), users = self._blocks[index]
        columns = names.split("\0"), marshal.loads(signatures), marshal.loads(users)
        return {name: [signed, *who] for name, signed, who in zip(*columns, strict=True)}

    def merge(self, new: Rows, redone: Collection[str]) -> None:
        """Take in the rows that this run found. `new` is emptied on the way, to save memory."""
        while new:
            path, row = new.popitem()
            folder, slash, name = path.rpartition("/")
            merge_row(self.block_of(folder or slash or ".", name), name, row, redone)

    def new_signatures(self) -> dict[int, bytes] | None:
        """Return the signatures of each block in which they have changed; None if paths or users have changed too."""
        found = {}
        for (_, index), rows in self._opened.items():
            stored = self._stored(index) if index >= 0 else {}
            if stored.keys() != rows.keys():
                return None
            changed = [name for name, row in stored.items() if row != rows[name]]
            if any(set(stored[name][1:]) != set(rows[name][1:]) for name in changed):
                return None
            if any(stored[name][0] != rows[name][0] for name in changed):
                found[index] = check.pack([rows[name][0] for name in stored])
        return found

    def encoded(self) -> tuple[list[Folder], list[bytes]]:
        blocks = [block for index, block in enumerate(self._blocks) if (block[0][0], index) not in self._opened]
        for (folder, _), rows in self._opened.items():
            names = sorted(rows)
            size = BLOCK if len(names) > 2 * BLOCK else 2 * BLOCK
            for start in range(0, len(names), size):
                part = names[start : start + size]
                signatures = check.pack([rows[name][0] for name in part])
                blocks.append(((folder, "\0".join(part), signatures), frames.encode([rows[name][1:] for name in part])))
        blocks.sort(key=lambda block: block[0][:2])
        return [folder for folder, _ in blocks], [users for _, users in blocks]
