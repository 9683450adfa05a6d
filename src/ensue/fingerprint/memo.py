"""The digests that earlier runs took, each under the signature that its file had then."""

from __future__ import annotations

import contextlib
import os

from ensue.fingerprint import signature
from ensue.formats import frames
from ensue.formats.table import Table, TableWriter
from ensue.paths import STATE

PATH = f"{STATE}/signatures"
_SHARDS = 1024
_MOST_APPENDED = 2000
_UNFLUSHED = 120 * 10**9  # For so many nanoseconds a write may not have reached the disk. Linux's default is 35 s.

Known = dict[str, tuple[int, str]]


def _shard_of(path: str) -> int:
    return frames.crc32(path.encode(errors="surrogateescape")) % _SHARDS


class Memo:
    """Runs may lose each other's additions, which costs only a second read of those files."""

    def __init__(self) -> None:
        self._table: Table | None = None
        self._shards: dict[int, Known] = {}
        self._recent: Known = {}
        self._new: Known = {}
        self.secrets: set[str] = set()  # No path that holds one of these is saved.
        self._must_rewrite = True
        with contextlib.suppress(OSError):
            table = Table(PATH)
            if table.head:
                self._table, self._must_rewrite = table, False
                for frame in table.frames(table.end)[0]:
                    self._recent.update(frame)
                if table.head["boot"] != signature.boot():
                    self._forget_unflushed(table.stat.st_mtime_ns - _UNFLUSHED)

    def _forget_unflushed(self, since: int) -> None:
        """The machine has restarted, so drop what is known of the files that were written just before."""
        self._must_rewrite = True
        for known in (self._recent, *map(self._shard, range(_SHARDS))):
            for path in list(known):
                with contextlib.suppress(OSError):
                    if os.lstat(path).st_ctime_ns >= since:
                        del known[path]

    def _shard(self, number: int) -> Known:
        if number not in self._shards:
            stored = self._table.load(self._table.head["shards"][number]) if self._table else None
            self._shards[number] = stored or {}
        return self._shards[number]

    def get(self, path: str) -> tuple[int, str] | None:
        return self._new.get(path) or self._recent.get(path) or self._shard(_shard_of(path)).get(path)

    def put(self, path: str, found: tuple[int, str]) -> None:
        self._new[path] = found

    def save(self) -> None:
        new, self._new = self._new, {}
        for secret in self.secrets:
            for path in [path for path in new if secret in path]:
                del new[path]
        if not new:
            return
        if not self._must_rewrite and len(self._recent) + len(new) <= _MOST_APPENDED:
            self._recent.update(new)
            with open(PATH, "ab", buffering=0) as file:
                file.write(frames.frame(new))
            return
        for known in (self._recent, new):
            for path, found in known.items():
                self._shard(_shard_of(path))[path] = found
        self._recent = {}
        # Each rewrite clears a sixteenth of the shards of files that are gone.
        for number in range(os.urandom(1)[0] % 16, _SHARDS, 16):
            self._shards[number] = {path: found for path, found in self._shard(number).items() if os.path.lexists(path)}
        writer = TableWriter(PATH)
        shards = [writer.add(frames.encode(self._shard(number))) for number in range(_SHARDS)]
        writer.save({"shards": shards, "boot": signature.boot()})
