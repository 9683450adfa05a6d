"""The digests that earlier runs took, each under the signature that its file had then."""

from __future__ import annotations

import contextlib
import os

from ensue.formats import frames
from ensue.formats.table import Table, TableWriter
from ensue.paths import STATE

PATH = f"{STATE}/digests"
_SHARDS = 1024
_MOST_APPENDED = 2000

Known = dict[str, tuple[int, str]]


def _shard_of(path: str) -> int:
    return frames.crc32(path.encode(errors="surrogateescape")) % _SHARDS


class Memo:
    """Runs may lose each other's additions, which costs only a second read of those files."""

    def __init__(self) -> None:
        self._shelf: Table | None = None
        self._shards: dict[int, Known] = {}
        self._recent: Known = {}
        self._new: Known = {}
        with contextlib.suppress(OSError):
            self._shelf = shelf = Table(PATH)
            for frame in shelf.frames(shelf.end)[0] if shelf.head else ():
                self._recent.update(frame)

    def _shard(self, number: int) -> Known:
        if number not in self._shards:
            self._shards[number] = (
                self._shelf and self._shelf.head and self._shelf.load(self._shelf.head[number])
            ) or {}
        return self._shards[number]

    def get(self, path: str) -> tuple[int, str] | None:
        return self._recent.get(path) or self._shard(_shard_of(path)).get(path)

    def put(self, path: str, found: tuple[int, str]) -> None:
        self._recent[path] = self._new[path] = found

    def save(self) -> None:
        new, self._new = self._new, {}
        if new and self._shelf and self._shelf.head and len(self._recent) <= _MOST_APPENDED:
            with open(PATH, "ab", buffering=0) as file:
                file.write(frames.frame(new))
        elif new:
            for path, found in self._recent.items():
                self._shard(_shard_of(path))[path] = found
            # Each rewrite clears a sixteenth of the shards of files that are gone.
            for number in range(os.urandom(1)[0] % 16, _SHARDS, 16):
                self._shards[number] = {
                    path: found for path, found in self._shard(number).items() if os.path.lexists(path)
                }
            writer = TableWriter()
            writer.save(PATH, [writer.add(frames.encode(self._shard(n))) for n in range(_SHARDS)])
