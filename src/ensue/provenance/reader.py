"""Looks things up in the record of runs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from sqlite3 import Connection
from typing import Any

from ensue import paths
from ensue.errors import Mistake, suggestion
from ensue.provenance import database
from ensue.provenance.model import Details, Result, Run, Standing, StoredValue
from ensue.records import Origin, Outcome, States

_EMPTY_DETAILS = Details({}, {}, [], "", None, "", False)._asdict()
_MOST_SUGGESTED = 20_000
_ABOVE_ALL = b"\xff\xff"  # It sorts after any rest of a name.


@contextlib.contextmanager
def reading(root: str, to_write: bool = False) -> Iterator[Reader]:
    with database.opened(root, to_write) as connection:
        yield Reader(connection, root)


class Reader:
    def __init__(self, connection: Connection, root: str) -> None:
        self.execute, self.root = connection.execute, root
        self._runs: dict[int, Run] = {}

    def _runs_where(self, condition: str, *values: object) -> list[Run]:
        found = []
        for row in self.execute(f"SELECT * FROM runs WHERE {condition}", values):
            number, run, time, host, commit, params, targets, status, seconds, counts, code, tasks, _ = row
            params, targets, counts = json.loads(f"[{params},{targets},{counts}]")
            found.append(Run(number, run, time, host, commit, params, targets, status, seconds, counts, code, tasks))
        return found

    def runs(self, most: int | None = None) -> list[Run]:
        """Return the runs, newest first."""
        return self._runs_where("NOT expired ORDER BY number DESC LIMIT ?", -1 if most is None else most)

    def run_with_id(self, run: str) -> Run | None:
        return next(iter(self._runs_where("id = ?", run)), None)

    def pins(self) -> dict[str, int]:
        """Return the number of the run that each name pins."""
        return dict(self.execute("SELECT name, run FROM pins ORDER BY name"))

    def run(self, word: str) -> Run:
        """Return the run that a user means."""
        pins = self.pins()
        if word in pins:
            return self._runs_where("number = ?", pins[word])[0]
        if counted := re.fullmatch(r"last(?:~([0-9]{1,9}))?", word):
            found = self._runs_where("NOT expired ORDER BY number DESC LIMIT 1 OFFSET ?", int(counted[1] or 0))
        elif word and word.isascii():
            found = self._runs_where("NOT expired AND id >= ? AND id < ? LIMIT 2", word, word + "\x7f")
        else:
            found = []
        if len(found) > 1:
            raise Mistake(f"several runs start with '{word}', such as {found[0].id} and {found[1].id}; give more of it")
        if not found:
            raise Mistake(f"no run '{word}' is on record.{suggestion(word, pins) or ' `ensue runs` lists the runs.'}")
        return found[0]

    def text(self, digest: str) -> bytes | None:
        row = self.execute("SELECT compressed FROM texts WHERE digest = ?", (digest,)).fetchone()
        try:
            return zlib.decompress(row[0]) if row else None
        except zlib.error:
            return None

    def code_of(self, run: Run) -> States:
        return dict(json.loads(self.text(run.code) or b"{}"))

    def tasks_of(self, run: Run) -> set[str]:
        return set(os.fsdecode(self.text(run.tasks) or b"").split("\0")) - {""}

    def named(self, target: str, here: str = ".") -> list[str]:
        """Return the tasks on record that a name, a pattern or an output's path stands for."""
        if "*" in target or "?" in target:
            start, pattern = re.split(r"[*?]", target.removesuffix("[*]"))[0], target.replace("[", "[[]")
            found = [name for name in self._starting(start) if fnmatchcase(name, pattern) or name + "[*]" == target]
        else:  # A sweep of one has no brackets in its name, so the same function may be on record in both forms.
            found = self._starting(target + "[")
            if self.execute("SELECT 1 FROM outcomes WHERE task = ?", (os.fsencode(target),)).fetchone():
                found.insert(0, target)
        for start in (here, "."):
            found = found or self._making(paths.normal(os.path.join(start, target), self.root))
        if not found:
            near = suggestion(target, self._starting("", _MOST_SUGGESTED))
            raise Mistake(f"no run on record has a task or output '{target}'.{near or ' `ensue run` makes it.'}")
        return found

    def _starting(self, start: str, most: int = -1) -> list[str]:
        query = "SELECT DISTINCT task FROM results WHERE task >= ? AND task < ? AND NOT hidden LIMIT ?"
        low = os.fsencode(start)
        return [os.fsdecode(task) for (task,) in self.execute(query, (low, low + _ABOVE_ALL, most))]

    def _making(self, path: str) -> list[str]:
        query = """SELECT DISTINCT task FROM results WHERE number IN
            (SELECT result FROM outputs WHERE path = ? OR (path > ? AND path < ?))"""
        name = os.fsencode(path)
        return [os.fsdecode(task) for (task,) in self.execute(query, (name, name + b"/", name + b"/" + _ABOVE_ALL))]

    def standing(self, task: str, run: Run) -> Standing | None:
        query = "SELECT run, outcome, result, error FROM outcomes WHERE task = ? AND run <= ? ORDER BY run DESC LIMIT 1"
        row = self.execute(query, (os.fsencode(task), run.number)).fetchone()
        if row is None:
            return None
        since, outcome, result, error = row
        is_earlier = since < run.number and result is not None
        return Standing(Outcome.UP_TO_DATE if is_earlier else Outcome(outcome), result, error.decode())

    def result_in(self, task: str, run: Run) -> Result | None:
        standing = self.standing(task, run)
        return self._results_where("number = ?", standing.result)[0] if standing and standing.result else None

    def touched_between(self, one: Run, other: Run) -> set[str]:
        """Return the tasks whose standing may differ between two runs."""
        query = "SELECT task FROM outcomes WHERE run > ? AND run <= ?"
        return {os.fsdecode(task) for (task,) in self.execute(query, sorted([one.number, other.number]))}

    def results_of(self, tasks: list[str]) -> list[Result]:
        """Return every result that these tasks have had, oldest first."""
        found = [result for task in tasks for result in self._results_where("task = ?", os.fsencode(task))]
        return sorted(found, key=lambda result: result.number)

    def newest_results(self, most: int) -> list[Result]:
        return self._results_where("NOT hidden ORDER BY number DESC LIMIT ?", most)

    def makers_of(self, digest: str) -> list[tuple[Result, str]]:
        """Return each result that has an output with this content, with the output's path; oldest first."""
        query = "SELECT result, path FROM outputs WHERE state >= ? AND state < ? ORDER BY result"
        rows = self.execute(query, (digest.encode(), digest.encode() + _ABOVE_ALL)).fetchall()
        return [(self._results_where("number = ?", number)[0], os.fsdecode(path)) for number, path in rows]

    def outputs_of(self, result: Result) -> States:
        rows = self.execute("SELECT path, state FROM outputs WHERE result = ?", (result.number,))
        return {os.fsdecode(path): os.fsdecode(state) for path, state in rows}

    def _results_where(self, condition: str, *values: object) -> list[Result]:
        return [self._result(row) for row in self.execute(f"SELECT * FROM results WHERE {condition}", values)]

    def _result(self, row: tuple[Any, ...]) -> Result:
        number, task, _, first_run, *origin, key, hidden, details, blob, size, data, unsigned = row
        if first_run not in self._runs:
            self._runs[first_run] = self._runs_where("number = ?", first_run)[0]
        value = StoredValue(blob, size, data, bool(unsigned)) if blob else None
        described = Details(**(_EMPTY_DETAILS | json.loads(details)))
        run = self._runs[first_run]
        return Result(number, os.fsdecode(task), run, Origin(*origin), key, bool(hidden), described, value)
