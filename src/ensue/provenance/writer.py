"""Adds runs to the record, and keeps it within its bound."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterable
from sqlite3 import Connection

from ensue.fingerprint.digest import of_bytes
from ensue.provenance.begun import Begun
from ensue.provenance.model import NewResult
from ensue.records import Outcome


class Writer:
    """It works inside the caller's transaction."""

    def __init__(self, connection: Connection, read_source: Callable[[str, str], bytes | None]) -> None:
        """`read_source` gives the text to keep for a path, if the file still has the given digest."""
        self._execute, self._execute_many, self._read_source = connection.execute, connection.executemany, read_source
        self._kept_texts: set[str] = set()

    def has_run(self, run: str) -> bool:
        return self._execute("SELECT 1 FROM runs WHERE id = ?", (run,)).fetchone() is not None

    def add_run(
        self, begun: Begun, status: str, seconds: float, counts: dict[str, int], code: dict[str, str], tasks: list[str]
    ) -> int:
        """`code` gives the digest of each module. Returns the run's number."""
        for path, digest in code.items():
            self._keep_source(path, digest)
        texts = self._add_text(json.dumps(code).encode()), self._add_text(os.fsencode("\0".join(sorted(tasks))))
        fields = (*begun[:4], json.dumps(begun.params), json.dumps(begun.targets), status, seconds, json.dumps(counts))
        cursor = self._execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)", (*fields, *texts))
        assert cursor.lastrowid
        return cursor.lastrowid

    def without_result(self, tasks: Iterable[str], run: int) -> list[str]:
        """Return those of a run's tasks that have no current result on record."""
        rows = self._execute("SELECT tasks, status FROM runs WHERE number <= ? ORDER BY number DESC LIMIT 2", (run,))
        latest = rows.fetchall()
        if len(latest) == 2 and latest[1] == (latest[0][0], "ok"):  # The run before gave all these tasks a result.
            return []
        return [task for task in tasks if self._current(os.fsencode(task))[1] is None]

    def _current(self, task: bytes) -> tuple[int | None, int | None]:
        """Return the run and the result of a task's latest outcome."""
        query = "SELECT run, result FROM outcomes WHERE task = ? ORDER BY run DESC LIMIT 1"
        return self._execute(query, (task,)).fetchone() or (None, None)

    def find_result(self, task: str, identity: bytes) -> int | None:
        query = "SELECT number FROM results WHERE task = ? AND identity = ?"
        row = self._execute(query, (os.fsencode(task), identity)).fetchone()
        return row[0] if row else None

    def add_result(self, task: str, identity: bytes, run: int, new: NewResult) -> int:
        value = new.value or (None, None, None, False)
        fields = (os.fsencode(task), identity, run, *new.origin, new.key, new.hidden, new.details, *value)
        cursor = self._execute("INSERT INTO results VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", fields)
        number = cursor.lastrowid
        assert number
        outputs = [(number, os.fsencode(path), os.fsencode(state)) for path, state in new.outputs.items()]
        self._execute_many("INSERT INTO outputs VALUES (?, ?, ?)", outputs)
        for digest, path in new.sources.items():
            if self._keep_source(path, digest):
                self._execute("INSERT INTO sources VALUES (?, ?)", (number, digest))
        return number

    def add_outcome(self, task: str, run: int, outcome: Outcome, result: int | None, error: str = "") -> None:
        name = os.fsencode(task)
        since, current = self._current(name)
        if since == run or (outcome is Outcome.UP_TO_DATE and current == result):
            return
        if since is not None:
            self._execute("UPDATE outcomes SET until = ? WHERE task = ? AND run = ?", (run, name, since))
        fields = name, run, outcome.value, result, error.encode(errors="backslashreplace")
        self._execute("INSERT INTO outcomes VALUES (?, ?, NULL, ?, ?, ?)", fields)

    def _has_text(self, digest: str) -> bool:
        if digest in self._kept_texts:
            return True
        return self._execute("SELECT 1 FROM texts WHERE digest = ?", (digest,)).fetchone() is not None

    def _put_text(self, digest: str, text: bytes) -> None:
        self._execute("INSERT INTO texts VALUES (?, ?)", (digest, zlib.compress(text, 1)))

    def _add_text(self, text: bytes) -> str:
        digest = of_bytes(text)
        if not self._has_text(digest):
            self._put_text(digest, text)
        return digest

    def _keep_source(self, path: str, digest: str) -> bool:
        if not self._has_text(digest):
            text = self._read_source(path, digest)
            if text is None:
                return False
            self._put_text(digest, text)
        self._kept_texts.add(digest)
        return True

    def keep_bounded(self, most_runs: int, newest: int) -> None:
        """Forget the oldest runs that are not pinned. That reads every table, so it is done for a tenth at a time."""
        if newest <= most_runs or newest % (most_runs // 10 + 1):
            return
        self._execute(
            "UPDATE runs SET expired = 1 WHERE number <= ? AND number NOT IN (SELECT run FROM pins)",
            (newest - most_runs,),
        )
        for statement in _FORGETTING:
            self._execute(statement)
        used = {digest for (digest,) in self._execute("SELECT DISTINCT digest FROM sources")}
        used.update(digest for (digest,) in self._execute("SELECT tasks FROM runs WHERE NOT expired"))
        query = "SELECT digest, compressed FROM texts WHERE digest IN (SELECT code FROM runs WHERE NOT expired)"
        for digest, compressed in self._execute(query):
            used.update([digest], json.loads(zlib.decompress(compressed)).values())
        unused = [row for row in self._execute("SELECT digest FROM texts") if row[0] not in used]
        self._execute_many("DELETE FROM texts WHERE digest = ?", unused)


_FORGETTING = (
    """DELETE FROM outcomes WHERE until IS NOT NULL AND NOT EXISTS
    (SELECT 1 FROM runs WHERE number >= outcomes.run AND number < outcomes.until AND NOT expired)""",
    "DELETE FROM results WHERE number NOT IN (SELECT result FROM outcomes WHERE result IS NOT NULL)",
    "DELETE FROM outputs WHERE result NOT IN (SELECT number FROM results)",
    "DELETE FROM sources WHERE result NOT IN (SELECT number FROM results)",
    "DELETE FROM runs WHERE expired AND number NOT IN (SELECT first_run FROM results)",
)
