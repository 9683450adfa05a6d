"""Adds runs to the database, and keeps it within its bound."""

from __future__ import annotations

import contextlib
import json
import marshal
import os
from sqlite3 import Connection

from ensue.fingerprint.digest import of_bytes
from ensue.provenance import journal
from ensue.provenance.journal import Ending, Run, TaskRow
from ensue.provenance.model import Details
from ensue.records import Outcome

_NO_VALUE = (None, None, None, False)
_FORGETTING = (
    """DELETE FROM outcomes WHERE until IS NOT NULL AND NOT EXISTS
    (SELECT 1 FROM runs WHERE number >= outcomes.run AND number < outcomes.until AND NOT expired)""",
    "DELETE FROM results WHERE number NOT IN (SELECT result FROM outcomes WHERE result IS NOT NULL)",
    "DELETE FROM outputs WHERE result NOT IN (SELECT number FROM results)",
    "DELETE FROM sources WHERE result NOT IN (SELECT number FROM results)",
    "DELETE FROM runs WHERE expired AND number NOT IN (SELECT first_run FROM results)",
)


class Writer:
    """It works inside the caller's transaction."""

    def __init__(self, connection: Connection) -> None:
        self._execute, self._execute_many = connection.execute, connection.executemany
        self.has_gap = False  # A run builds on one that is not on record.
        self.has_forgotten = False

    def add(self, endings: list[Ending]) -> None:
        for ending in endings:
            if self._execute("SELECT 1 FROM runs WHERE id = ?", (ending.run.id,)).fetchone():
                continue
            if not ending.is_whole and not self._execute("SELECT 1 FROM runs LIMIT 1").fetchone():
                self.has_gap = True
            number = self._add_run(ending.run)
            for row in ending.rows():
                self._add_outcome(row, number, self._result_of(row, number) if row.origin else None)
        if endings:
            self._keep_bounded(endings[-1].most_runs)

    def _add_run(self, run: Run) -> int:
        params, targets, counts = map(json.dumps, (run.params, run.targets, run.counts))
        fields = (run.id, run.time, run.host, run.commit, params, targets, run.status, run.seconds, counts)
        query = "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, 0)"
        number = self._execute(query, (*fields, run.code, run.tasks)).lastrowid
        assert number
        return number

    def _result_of(self, row: TaskRow, run: int) -> int:
        """Return the number of a row's result, which is added if it is new."""
        task, details = os.fsencode(row.name), Details._make(row.details)
        parts = row.key, row.digest, sorted(details.inputs.items()), sorted(row.outputs.items())
        identity = bytes.fromhex(of_bytes(marshal.dumps(parts, 2))[:32])
        known = self._execute("SELECT number FROM results WHERE task = ? AND identity = ?", (task, identity)).fetchone()
        if known:
            return int(known[0])
        made = (*row.origin, row.commit or None, row.key, row.hidden, json.dumps(details))
        query = "INSERT INTO results VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        number = self._execute(query, (task, identity, run, *made, *(row.value or _NO_VALUE))).lastrowid
        assert number
        outputs = [(number, os.fsencode(path), os.fsencode(state)) for path, state in row.outputs.items()]
        self._execute_many("INSERT INTO outputs VALUES (?, ?, ?)", outputs)
        for digest in set(journal.sources_among(details.inputs).values()):
            self._execute("INSERT INTO sources VALUES (?, ?)", (number, digest))
        return number

    def _add_outcome(self, row: TaskRow, run: int, result: int | None) -> None:
        task = os.fsencode(row.name)
        query = "SELECT run, result FROM outcomes WHERE task = ? ORDER BY run DESC LIMIT 1"
        since, current = self._execute(query, (task,)).fetchone() or (None, None)
        if row.is_as_before:
            result = current
        if since == run or (current == result and row.outcome == Outcome.UP_TO_DATE.value):
            return
        if since is not None:
            self._execute("UPDATE outcomes SET until = ? WHERE task = ? AND run = ?", (run, task, since))
        fields = task, run, row.outcome, result, row.error.encode(errors="backslashreplace")
        self._execute("INSERT INTO outcomes VALUES (?, ?, NULL, ?, ?, ?)", fields)

    def _keep_bounded(self, most_runs: int) -> None:
        """Forget the oldest runs that are not pinned. That reads every table, so it is done for a tenth at a time."""
        too_old = """NOT expired AND number <= (SELECT max(number) FROM runs) - ?
            AND number NOT IN (SELECT run FROM pins)"""
        (count,) = self._execute(f"SELECT count(*) FROM runs WHERE {too_old}", (most_runs,)).fetchone()
        if count > most_runs // 10:
            self._execute(f"UPDATE runs SET expired = 1 WHERE {too_old}", (most_runs,))
            for statement in _FORGETTING:
                self._execute(statement)
            self.has_forgotten = True

    def remove_unused_texts(self, root: str) -> None:
        used = {digest for (digest,) in self._execute("SELECT DISTINCT digest FROM sources")}
        for code, tasks in self._execute("SELECT DISTINCT code, tasks FROM runs WHERE NOT expired"):
            used.update([code, tasks], journal.read_code(root, code).values())
        with contextlib.suppress(FileNotFoundError):
            for name in set(os.listdir(f"{root}/{journal.TEXTS}")) - used:
                os.unlink(f"{root}/{journal.TEXTS}/{name}")
