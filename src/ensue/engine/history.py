"""What has happened in this project: one ledger, to which every run appends.

Its shelf holds the tables as they were at the last compaction. A later frame maps tables to rows;
a later row replaces an earlier one, and None deletes it.

    task   name -> its record, encoded, so that only the records in use are decoded
    owns   name -> the paths of that record's outputs
    left   name -> {path: state} of what an unfinished or failed try made; rows are merged. Keys that start with NUL
           hold the key and the observations of work that can resume
    set    digest -> a set of observations, or the files of a folder

A lost frame leaves an older record, which still says truly what some run saw and made. So damage costs only time.
"""

from __future__ import annotations

import marshal
import os
from typing import Any

from ensue.fingerprint.digest import of_bytes
from ensue.formats import frames
from ensue.formats.table import Row, Table, TableWriter
from ensue.paths import HISTORY
from ensue.records import Observed, Record, entry_from
from ensue.store.local import encode_set

_MOST_IN_MEMORY = 15_000


class History:
    def __init__(self) -> None:
        self.run = ""
        self.shared = False  # another run has written since this one began
        self.tables: dict[str, dict[str, Any]] = {"task": {}, "owns": {}, "left": {}, "set": {}}
        self._sets: dict[str, Observed] = {}
        self._owners: dict[str, str] | None = None
        self._shelf: Table | None = None
        self._shelved_owns: Row | None = None  # until it is needed
        self._touched: set[str] = set()
        self._writer = -1
        self._inode = self._parsed = self._size = self._frames = 0
        self.refresh()
        self.shared = False

    def refresh(self) -> set[str]:
        """Take in what others have appended, and return the tasks that they have touched since the last call."""
        self.catch_up()
        touched, self._touched = self._touched, set()
        return touched

    def catch_up(self) -> None:
        """Workers journal a file before it is created, so after this every file that has been seen has its owner."""
        try:
            stat = os.stat(HISTORY)
        except OSError:
            return
        if self._shelf is None or stat.st_ino != self._inode or stat.st_size < self._size:
            self._open()
        assert self._shelf
        if stat.st_size != self._size:
            found_frames, self._parsed, self._size = self._shelf.frames(self._parsed)
            for frame in found_frames:
                if self.run and frame.get("by") != self.run:
                    self.shared = True
                    self._touched.update(frame.get("task", ()), frame.get("left", ()))
                self._apply(frame)

    def _open(self) -> None:
        self._shelf = shelf = Table(HISTORY)
        head = shelf.head or {}
        self.tables = {
            "task": head.get("task", {}),
            "owns": {},
            "left": head.get("left", {}),
            "set": head.get("set", {}),
        }
        self._shelved_owns, self._owners = head.get("owns"), None
        self._inode, self._parsed, self._size, self._frames = shelf.stat.st_ino, shelf.end, shelf.end, 0

    def _fetch(self, row: Row) -> bytes | None:
        if self._shelf and isinstance(row, int) and row < 0:  # a record that this run wrote: the place of its frame
            found_frames = frames.parse(self._shelf.read(-row >> 32, -row & 0xFFFFFFFF))[0]
            return next(iter(found_frames[0]["task"].values())) if found_frames else None
        return self._shelf.get(row) if self._shelf else None

    def _load(self, row: Row | None) -> Any:
        data = self._fetch(row) if row else None
        return None if data is None else marshal.loads(data)

    def _apply(self, frame: dict[str, Any]) -> None:
        self._frames += 1
        for table, rows in self.tables.items():
            for name, row in frame[table].items() if table in frame else ():
                old = rows.pop(name, None)  # so that the latest writer of a path comes last
                if row is not None:
                    rows[name] = {**old, **row} if table == "left" and old else row
                if self._owners is not None and table in ("owns", "left"):
                    for path in () if table == "left" and row is not None else old or ():
                        if self._owners.get(path) == name and path not in self.tables["owns"].get(name, ()):
                            del self._owners[path]
                    self._owners.update(dict.fromkeys(row or (), name))

    def _append(self, *found_frames: dict[str, Any]) -> None:
        if self._writer < 0:
            self._writer = frames.create(HISTORY, frames.APPEND)
            if self._shelf is None:
                self._open()
        for frame in found_frames:
            frame["by"] = self.run
            self._apply(frame)
        data = b"".join(map(frames.frame, found_frames))
        frames.write_all(self._writer, data)
        start = os.lseek(self._writer, 0, os.SEEK_CUR) - len(data)
        if self._parsed == self._size == start:
            self._parsed = self._size = start + len(data)
        if self._frames > _MOST_IN_MEMORY:
            for name in (name for name, row in found_frames[0].get("task", {}).items() if row):
                self.tables["task"][name] = -(start << 32 | len(data))

    def names(self) -> list[str]:
        return list(self.tables["task"] | self.tables["left"])

    def record(self, name: str) -> Record | None:
        if (flat := self._load(self.tables["task"].get(name))) is None:
            return None
        key, manifest, entry, *rest = flat
        return Record(key, manifest, entry_from(entry), *rest)

    def left(self, name: str) -> dict[str, str]:
        return self.tables["left"].get(name) or {}

    def owned(self, name: str, record: Record | None) -> dict[str, str]:
        left = {path: state for path, state in self.left(name).items() if path[0] != "\0"}
        return {**record.entry.outputs, **left} if record else left

    def _all_owns(self) -> dict[str, list[str]]:
        if self._shelved_owns is not None:
            shelved, later = self._load(self._shelved_owns), self.tables["owns"]
            if shelved is None:  # damaged, but the records say the same
                shelved = {name: list(one.entry.outputs) for name in self.tables["task"] if (one := self.record(name))}
            for name in later:
                shelved.pop(name, None)
            self.tables["owns"], self._shelved_owns = shelved | later, None
        return self.tables["owns"]

    @property
    def owners(self) -> dict[str, str]:
        if self._owners is None:
            rows = [*self._all_owns().items(), *self.tables["left"].items()]
            self._owners = {path: name for name, paths in rows for path in paths}
        return self._owners

    def write(self, name: str, record: Record | None, left: dict[str, str] | None = None) -> None:
        """Replace all that is known of a task."""
        flat = record and frames.encode((*record[:2], record.entry.flat(), *record[3:]))
        rows = {
            "task": {name: flat},
            "owns": {name: list(record.entry.outputs) if record else []},
            "left": {name: None},
        }
        self._append(rows, *([{"left": {name: left}}] if left else []))

    def journal(self, name: str, states: dict[str, str]) -> None:
        self._append({"left": {name: states}})

    def find_set(self, digest: str) -> Observed | None:
        if digest not in self._sets:
            if (items := self._load(self.tables["set"].get(digest))) is not None:
                self._sets[digest] = dict(items)
            else:
                self.tables["set"].pop(digest, None)  # if it is damaged, the next record that uses it writes it again
        return self._sets.get(digest)

    def intern(self, observed: Observed) -> str:
        """Name a set. It is written down only once a record uses it."""
        self._sets.setdefault(digest := of_bytes(encode_set(observed)), observed)
        return digest

    def keep_sets(self, digests: list[str]) -> None:
        new = {
            one: encode_set(self._sets[one]) for one in digests if one not in self.tables["set"] and one in self._sets
        }
        if new:
            self._append({"set": new})

    def wants_compacting(self) -> bool:
        shelved = self._shelf.end if self._shelf else 0
        return self._frames > 200 + len(self.tables["task"]) // 100 or self._size - shelved > max(shelved // 2, 1 << 20)

    def compact(self) -> None:
        """Put the tables on the shelf. No other run may be going on."""
        self.refresh()
        writer, fetch, sets = TableWriter(), self._fetch, self.tables["set"]
        head: dict[str, Any] = {"left": self.tables["left"], "task": {}}
        unused = {digest.encode() for digest in sets}
        for name, row in self.tables["task"].items():
            if data := fetch(row):
                head["task"][name] = writer.add(data)
                if len(unused) > 8 and (record := self.record(name)):
                    unused -= {digest.encode() for digest in sets_of(record)}
                elif unused:
                    unused -= {digest for digest in unused if digest in data}
        head["set"] = {
            one: writer.add(data) for one, row in sets.items() if one.encode() not in unused and (data := fetch(row))
        }
        head["owns"] = writer.add(frames.encode({name: paths for name, paths in self._all_owns().items() if paths}))
        self.close()
        writer.save(HISTORY, head)
        self._open()

    def close(self) -> None:
        if self._writer >= 0:
            os.close(self._writer)
        self._writer = -1


def sets_of(record: Record) -> list[str]:
    folders = [state[2:] for state in record.manifest.values() if state.startswith("d:")]
    return [*record.entry.sets, *folders, *filter(None, [record.files])]
