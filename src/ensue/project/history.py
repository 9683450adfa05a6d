"""Each task's last record in this project, in one file to which every run appends.

The file starts with a table of all records as they were at the last compaction. Each later frame maps sections to rows.
A later row replaces an earlier one, and None deletes it.

    task   name -> its record, encoded, so that only the records in use are decoded
    owns   name -> the paths of that record's outputs, and of its earlier by-products
    piled  name -> whether that record has earlier by-products
    left   name -> what it has left unfinished; these rows are merged
    set    digest -> a set of observations, of variables, or of the files in a folder

A lost frame leaves an older record, which still says truly what some run saw and made. So damage costs only time.
"""

from __future__ import annotations

import marshal
import os
from collections.abc import Iterable
from typing import Any

from ensue.fingerprint import states
from ensue.fingerprint.digest import of_bytes
from ensue.formats import codec, frames
from ensue.formats.table import Row, Table, TableWriter
from ensue.paths import HISTORY
from ensue.records import Observed, Record, Unfinished
from ensue.store.local import encode_set

MOST_IN_MEMORY = 15_000  # Past so many records, further ones are read back from the disk when they are needed.
_NOTHING_LEFT = Unfinished()


class History:
    def __init__(self, path: str = HISTORY) -> None:
        self.path = path
        self.run = ""
        self.touched_by_others: set[str] = set()  # The tasks that other runs have worked on since this one began.
        self.is_shared = False  # Another run has written since this one began.
        self.with_earlier_files: set[str] = set()  # The tasks whose records have by-products of earlier runs.
        self._records: dict[str, Row] = {}
        self._owns: dict[str, list[str]] = {}
        self._left: dict[str, dict[str, str]] = {}
        self._stored_sets: dict[str, Row] = {}
        self._sets: dict[str, Observed] = {}
        self._decoded: dict[str, Record] = {}
        self._owners: dict[str, str] | None = None
        self._table: Table | None = None
        self._unread_owns: Row | None = None  # The table's row of that section, until it is needed.
        self._writer = -1
        self._inode = self._parsed = self._size = self._frames = 0
        self.catch_up()

    def catch_up(self) -> None:
        """Take in what others have appended.

        Workers journal a file before it is created, so after this every file that has been seen has its owner.
        """
        try:
            stat = os.stat(self.path)
        except OSError:
            return
        if self._table is None or stat.st_ino != self._inode or stat.st_size < self._size:
            self._open()
        assert self._table
        if stat.st_size != self._size:
            found, self._parsed, self._size = self._table.frames(self._parsed)
            for frame in found:
                if self.run and frame.get("by") != self.run:
                    self.is_shared = True
                    self.touched_by_others.update(frame.get("task", ()), frame.get("left", ()))
                self._apply(frame)

    def _open(self) -> None:
        self._table = table = Table(self.path)
        head = table.head or {}
        self._records, self._left, self._stored_sets = head.get("task", {}), head.get("left", {}), head.get("set", {})
        self.with_earlier_files = head.get("piled", set())
        self._owns, self._unread_owns, self._owners, self._decoded = {}, head.get("owns"), None, {}
        self._inode, self._parsed, self._size, self._frames = table.stat.st_ino, table.end, table.end, 0

    def _fetch(self, row: Row) -> bytes | None:
        if not self._table:
            return None
        if isinstance(row, int) and row < 0:  # It is the offset and length of a frame that this run wrote.
            found = frames.parse(self._table.read(-row >> 32, -row & 0xFFFFFFFF))[0]
            return next(iter(found[0]["task"].values())) if found else None
        return self._table.get(row)

    def _load(self, row: Row | None) -> Any:
        data = self._fetch(row) if row else None
        return None if data is None else marshal.loads(data)

    def _apply(self, frame: dict[str, Any]) -> None:
        self._frames += 1
        for name, row in frame.get("task", {}).items():
            self._decoded.pop(name, None)
            self._records.pop(name, None)
            if row is not None:
                self._records[name] = row
        for name, paths in frame.get("owns", {}).items():
            old = self._owns.pop(name, ())  # It is added anew, so that the latest writer of a path comes last.
            self._owns[name] = paths
            self._change_owner(name, old, paths)
        for name, row in frame.get("left", {}).items():
            if row is not None:
                self._left.setdefault(name, {}).update(row)
                self._change_owner(name, (), row)
            elif name in self._left:
                self._change_owner(name, self._left.pop(name).keys() - set(self._owns.get(name, ())), ())
        for name, is_piled in frame.get("piled", {}).items():
            (self.with_earlier_files.add if is_piled else self.with_earlier_files.discard)(name)
        self._stored_sets.update(frame.get("set", ()))

    def _change_owner(self, name: str, released: Iterable[str], taken: Iterable[str]) -> None:
        if self._owners is not None:
            for path in released:
                if self._owners.get(path) == name:
                    del self._owners[path]
            self._owners.update(dict.fromkeys(taken, name))

    def _append(self, *new: dict[str, Any]) -> tuple[int, int]:
        """Write frames, and return their offset and length."""
        if self._writer < 0:
            self._writer = frames.create(self.path, frames.APPEND)
            if self._table is None:
                self._open()
        for frame in new:
            frame["by"] = self.run
            self._apply(frame)
        data = b"".join(map(frames.frame, new))
        frames.write_all(self._writer, data)
        start = os.lseek(self._writer, 0, os.SEEK_CUR) - len(data)
        if self._parsed == self._size == start:
            self._parsed = self._size = start + len(data)
        return start, len(data)

    @property
    def recorded(self) -> dict[str, Row]:
        """The names of the tasks that have a record."""
        return self._records

    def names(self) -> list[str]:
        """Return the tasks that have a record, or have left something unfinished."""
        return list(dict.fromkeys([*self._records, *self._left]))

    def record(self, name: str) -> Record | None:
        record = self._decoded.get(name)
        if record is None and (flat := self._load(self._records.get(name))) is not None:
            record = codec.decode_record(flat)
            self._keep_decoded(name, record)
        return record

    def _keep_decoded(self, name: str, record: Record) -> None:
        # Where not all records fit, only those of the tasks that are under way are worth keeping.
        most = MOST_IN_MEMORY if len(self._records) <= MOST_IN_MEMORY else MOST_IN_MEMORY // 8
        if len(self._decoded) >= most:
            self._decoded.clear()
        self._decoded[name] = record

    def last_parent(self, name: str) -> str | None:
        record = self.record(name)
        return record.parent if record else None

    def has_unfinished(self, name: str) -> bool:
        return bool(self._left.get(name))

    def unfinished(self, name: str) -> Unfinished:
        return codec.decode_unfinished(self._left[name]) if name in self._left else _NOTHING_LEFT

    def unfinished_state(self, name: str, path: str) -> str | None:
        return self._left[name].get(path) if name in self._left else None

    def _all_owns(self) -> dict[str, list[str]]:
        if self._unread_owns is not None:
            stored = self._load(self._unread_owns)
            if stored is None:  # The row is damaged, but the records say the same.
                stored = {name: _owned_by(record) for name in self._records if (record := self.record(name))}
            for name in self._owns:
                stored.pop(name, None)
            self._owns, self._unread_owns = stored | self._owns, None
        return self._owns

    @property
    def owners(self) -> dict[str, str]:
        """For each path, the task that last made it."""
        if self._owners is None:
            rows = [*self._all_owns().items(), *self._left.items()]
            self._owners = {path: name for name, paths in rows for path in paths}
        return self._owners

    def all_owners(self, path: str) -> list[str]:
        """Return every task whose record has a path, the latest last. This looks through all of them."""
        return [name for name, paths in self._all_owns().items() if path in paths]

    def write(self, name: str, record: Record | None, unfinished: Unfinished | None = None) -> None:
        """Replace all that is known of a task."""
        old = self._decoded.get(name)
        if record:
            self._keep_sets(record)
        row = record and frames.encode(codec.encode_record(record))
        new: list[dict[str, Any]] = [{"task": {name: row}, "owns": {name: _owned_by(record)}, "left": {name: None}}]
        is_piled = bool(record and record.earlier)
        if is_piled != (name in self.with_earlier_files):
            new[0]["piled"] = {name: is_piled}
        if unfinished and (left := codec.encode_unfinished(unfinished)):
            new.append({"left": {name: left}})
        start, size = self._append(*new)
        if old and old.entry.amended:  # A file that it gives up goes back to the task that made it first.
            self._owners = None
        if record and self._frames > MOST_IN_MEMORY:
            self._records[name] = -(start << 32 | size)
        elif record and (old or record.earlier or len(record.entry.outputs) > 1):
            self._keep_decoded(name, record)

    def journal(self, name: str, unfinished: Unfinished) -> None:
        """Add to what a task has left unfinished."""
        self._append({"left": {name: codec.encode_unfinished(unfinished)}})

    def find_set(self, digest: str) -> Observed | None:
        if digest not in self._sets:
            items = self._load(self._stored_sets.get(digest))
            if items is not None:
                self._sets[digest] = dict(items)
            else:  # If it is damaged, the next record that uses it writes it again.
                self._stored_sets.pop(digest, None)
        return self._sets.get(digest)

    def intern(self, observed: Observed) -> str:
        """Name a set. It is written down only once a record uses it."""
        digest = of_bytes(encode_set(observed))
        self._sets.setdefault(digest, observed)
        return digest

    def _keep_sets(self, record: Record) -> None:
        new = [digest for digest in _sets_of(record) if digest not in self._stored_sets and digest in self._sets]
        if new:
            self._append({"set": {digest: encode_set(self._sets[digest]) for digest in new}})

    def wants_compacting(self) -> bool:
        in_table = self._table.end if self._table else 0
        many_frames = self._frames > 200 + len(self._records) // 100
        return many_frames or self._size - in_table > max(in_table // 2, 1 << 20)

    def compact(self) -> None:
        """Put all rows into the table. No other run may be going on."""
        self.catch_up()
        writer = TableWriter(self.path)
        head: dict[str, Any] = {"left": self._left, "piled": self.with_earlier_files, "task": {}, "set": {}}
        unused = set(self._stored_sets)
        for name, row in self._records.items():
            if data := self._fetch(row):
                head["task"][name] = writer.add(data)
                if len(unused) > 8:
                    unused.difference_update(_sets_of(codec.decode_record(marshal.loads(data))))
                elif unused:  # Searching for a few digests is quicker than decoding.
                    unused -= {digest for digest in unused if digest.encode() in data}
        for digest, row in self._stored_sets.items():
            if digest not in unused and (data := self._fetch(row)):
                head["set"][digest] = writer.add(data)
        head["owns"] = writer.add(frames.encode({name: paths for name, paths in self._all_owns().items() if paths}))
        self.close()
        writer.save(head)
        self._open()

    def close(self) -> None:
        if self._writer >= 0:
            os.close(self._writer)
        self._writer = -1


def _owned_by(record: Record | None) -> list[str]:
    return [*record.earlier, *record.entry.outputs] if record else []


def _sets_of(record: Record) -> list[str]:
    trees = states.trees_among(record.manifest.values())
    return [digest for digest in (*record.entry.sets, record.entry.environment, record.files, *trees) if digest]
