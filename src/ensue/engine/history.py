"""What has happened in this project: one ledger, to which every run appends.

A frame maps tables to rows; a later row replaces an earlier one, and None deletes it.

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

from ensue import ledger
from ensue.fingerprint.digest import of_bytes
from ensue.paths import HISTORY
from ensue.records import Observed, Record, entry_from
from ensue.store.local import encode_set


class History:
    def __init__(self) -> None:
        self.run = ""
        self.shared = False  # another run has written since this one began
        self.tables: dict[str, dict[str, Any]] = {"task": {}, "owns": {}, "left": {}, "set": {}}
        self._sets: dict[str, Observed] = {}
        self._owners: dict[str, str] | None = None
        self._writer = -1
        self._inode = self._parsed = self._size = self._frames = 0
        self.refresh()
        self.shared = False

    def refresh(self) -> set[str]:
        """Take in what others have appended, and return the tasks that they have touched."""
        try:
            stat = os.stat(HISTORY)
        except OSError:
            return set()
        if stat.st_ino != self._inode or stat.st_size < self._size:
            self.tables, self._owners = {name: {} for name in self.tables}, None
            self._inode, self._parsed, self._size, self._frames = stat.st_ino, 0, 0, 0
        touched: set[str] = set()
        if stat.st_size != self._size:
            with open(HISTORY, "rb", buffering=0) as file:
                file.seek(self._parsed)
                data = file.read()
            frames, end = ledger.parse(data)
            self._parsed, self._size = self._parsed + end, self._parsed + len(data)
            for frame in frames:
                if self.run and frame.get("by") != self.run:
                    self.shared = True
                    touched.update(frame.get("task", ()), frame.get("left", ()))
                self._apply(frame)
        return touched

    def _apply(self, frame: dict[str, Any]) -> None:
        self._frames += 1
        if "whole" in frame:
            self.tables, self._owners = frame["whole"], None
        for table, rows in self.tables.items():
            for name, row in frame.get(table, {}).items():
                old = rows.pop(name, None)  # so that the latest writer of a path comes last
                if row is not None:
                    rows[name] = {**old, **row} if table == "left" and old else row
                if self._owners is not None and table in ("owns", "left"):
                    for path in () if table == "left" and row is not None else old or ():
                        if self._owners.get(path) == name and path not in self.tables["owns"].get(name, ()):
                            del self._owners[path]
                    self._owners.update(dict.fromkeys(row or (), name))

    def _append(self, *frames: dict[str, Any]) -> None:
        for frame in frames:
            frame["by"] = self.run
            self._apply(frame)
        data = b"".join(map(ledger.frame, frames))
        if self._writer < 0:
            self._writer = ledger.create(HISTORY, ledger.APPEND)
            self._inode = os.fstat(self._writer).st_ino
        ledger.write_all(self._writer, data)
        if self._parsed == self._size and os.lseek(self._writer, 0, os.SEEK_CUR) == self._size + len(data):
            self._parsed = self._size = self._size + len(data)

    def names(self) -> list[str]:
        return list(self.tables["task"] | self.tables["left"])

    def record(self, name: str) -> Record | None:
        if (data := self.tables["task"].get(name)) is None:
            return None
        key, manifest, entry, *rest = marshal.loads(data)
        return Record(key, manifest, entry_from(entry), *rest)

    def left(self, name: str) -> dict[str, str]:
        return self.tables["left"].get(name) or {}

    def owned(self, name: str, record: Record | None) -> dict[str, str]:
        left = {path: state for path, state in self.left(name).items() if path[0] != "\0"}
        return {**record.entry.outputs, **left} if record else left

    @property
    def owners(self) -> dict[str, str]:
        if self._owners is None:
            rows = [*self.tables["owns"].items(), *self.tables["left"].items()]
            self._owners = {path: name for name, paths in rows for path in paths}
        return self._owners

    def write(self, name: str, record: Record | None, left: dict[str, str] | None = None) -> None:
        """Replace all that is known of a task."""
        flat = record and ledger.encode((*record[:2], record.entry.flat(), *record[3:]))
        rows = {
            "task": {name: flat},
            "owns": {name: record and list(record.entry.outputs) or None},
            "left": {name: None},
        }
        self._append(rows, *([{"left": {name: left}}] if left else []))

    def journal(self, name: str, states: dict[str, str]) -> None:
        self._append({"left": {name: states}})

    def find_set(self, digest: str) -> Observed | None:
        if digest not in self._sets and digest in self.tables["set"]:
            self._sets[digest] = dict(marshal.loads(self.tables["set"][digest]))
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
        tasks, sets = len(self.tables["task"]), self.tables["set"]
        return self._frames > 200 + tasks // 50 or (self._frames > 8 and sum(map(len, sets.values())) > 50 << 20)

    def compact(self) -> None:
        """Write the tables as one frame. No other run may be going on."""
        self.refresh()
        sets = self.tables["set"]
        if len(sets) > 8:
            used = {one for name in self.tables["task"] if (record := self.record(name)) for one in sets_of(record)}
            self.tables["set"] = {digest: data for digest, data in sets.items() if digest in used}
        self.close()
        ledger.replace(HISTORY, data := ledger.frame({"whole": self.tables, "by": self.run}))
        self._inode, self._parsed, self._size, self._frames = os.stat(HISTORY).st_ino, len(data), len(data), 1

    def close(self) -> None:
        if self._writer >= 0:
            os.close(self._writer)
        self._writer = -1


def sets_of(record: Record) -> list[str]:
    folders = [state[2:] for state in record.manifest.values() if state.startswith("d:")]
    return [*record.entry.sets, *folders, *filter(None, [record.files])]
