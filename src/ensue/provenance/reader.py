"""Looks things up in the record of runs."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from sqlite3 import Connection
from typing import Any

from ensue import paths
from ensue.errors import Mistake, suggestion
from ensue.graph.names import matching
from ensue.provenance import folding, journal
from ensue.provenance.journal import Run
from ensue.provenance.model import Details, Result, Standing, StoredValue
from ensue.records import Origin, Outcome, States

_MOST_SUGGESTED = 20_000
_BATCH = 200
_NUMBER_IN = "number IN (SELECT value FROM json_each(?))"
_ABOVE_ALL = b"\xff\xff"  # It sorts after any rest of a name.
_RUNS = """SELECT id, time, host, git_commit, status, seconds, code, tasks, number,
    printf('[%s,%s,%s]', params, targets, counts) FROM runs"""
_RESULTS = """SELECT first_run, number, task, origin_run, host, time, seconds, git_commit, key, hidden,
    value_blob, value_size, value_data, unsigned, details FROM results"""
# It jumps from one name to the next, since DISTINCT would read every result of each task.
_TASKS_BETWEEN = """
WITH RECURSIVE names (name) AS (
    SELECT min(task) FROM results WHERE task >= :low
    UNION ALL SELECT (SELECT min(task) FROM results WHERE task > name) FROM names WHERE name < :high
)
SELECT name FROM names WHERE name < :high AND NOT (SELECT hidden FROM results WHERE task = name) LIMIT :most
"""


@contextlib.contextmanager
def reading(root: str, to_write: bool = False) -> Iterator[Reader]:
    with folding.up_to_date(root, to_write) as connection:
        yield Reader(connection, root)


class Reader:
    def __init__(self, connection: Connection, root: str) -> None:
        self.execute, self.root = connection.execute, root
        self._runs: dict[int, Run] = {}

    def _runs_where(self, condition: str, *values: object) -> list[Run]:
        found = []
        for row, (params, targets, counts) in self._rows(f"{_RUNS} WHERE {condition}", values):
            run, time, host, commit, status, seconds, code, tasks, number = row
            found.append(Run(run, time, host, commit, params, targets, status, seconds, counts, code, tasks, number))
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
        return journal.read_text(self.root, digest)

    def code_of(self, run: Run) -> States:
        return journal.read_code(self.root, run.code)

    def tasks_of(self, run: Run) -> set[str]:
        return set(os.fsdecode(self.text(run.tasks) or b"").split("\0")) - {""}

    def named(self, target: str, here: str = ".") -> list[str]:
        """Return the tasks on record that a name, a pattern or an output's path stands for."""
        found = matching(target, self._starting(re.split(r"[*?\[]", target)[0]))
        # A sweep of one has no brackets in its name, so the same function may be on record in both forms.
        if self.execute("SELECT 1 FROM outcomes WHERE task = ?", (os.fsencode(target),)).fetchone():
            found = list(dict.fromkeys([target, *found]))
        for start in (here, "."):
            found = found or self._making(paths.normal(os.path.join(start, target), self.root))
        if not found:
            near = suggestion(target, self._starting("", _MOST_SUGGESTED))
            raise Mistake(f"no run on record has a task or output '{target}'.{near or ' `ensue run` makes it.'}")
        return found

    def _starting(self, start: str, most: int = -1) -> list[str]:
        low = os.fsencode(start)
        rows = self.execute(_TASKS_BETWEEN, {"low": low, "high": low + _ABOVE_ALL, "most": most})
        return [os.fsdecode(task) for (task,) in rows]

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

    def touched_between(self, one: Run, other: Run, tasks: set[str]) -> set[str]:
        """Return those of these tasks whose standing may differ between two runs."""
        query = "SELECT task FROM outcomes WHERE run > ? AND run <= ? LIMIT ?"
        most = 10 * len(tasks)  # Past that, it is quicker to look each task up.
        rows = self.execute(query, (*sorted([one.number, other.number]), most)).fetchall()
        return tasks if len(rows) == most else tasks.intersection(os.fsdecode(task) for (task,) in rows)

    def results_of(self, tasks: list[str]) -> Iterator[Result]:
        """Yield every result that these tasks have had, oldest first. Only a batch is in memory at a time."""
        query = "SELECT number FROM results WHERE task = ?"
        numbers = sorted(number for task in tasks for (number,) in self.execute(query, (os.fsencode(task),)))
        for start in range(0, len(numbers), _BATCH):
            self._runs.clear()
            yield from self._results_where(f"{_NUMBER_IN} ORDER BY number", json.dumps(numbers[start : start + _BATCH]))

    def result_from(self, task: str, origin: Origin) -> Result | None:
        return next(iter(self._results_where("task = ? AND origin_run = ?", os.fsencode(task), origin.run)), None)

    def newest_results(self, most: int) -> list[Result]:
        return self._results_where("NOT hidden ORDER BY number DESC LIMIT ?", most)

    def makers_of(self, digest: str, likeliest: str, most: int) -> tuple[list[tuple[Result, str]], int]:
        """Return the oldest results that have an output with this content, each with its path, and their full number.

        Those whose output has the path `likeliest` come first.
        """
        equal, bounds = "FROM outputs WHERE state >= ? AND state < ?", (digest.encode(), digest.encode() + _ABOVE_ALL)
        (count,) = self.execute(f"SELECT count(*) {equal}", bounds).fetchone()
        query = f"SELECT result, path {equal} ORDER BY path != ?, result LIMIT ?"
        rows = self.execute(query, (*bounds, os.fsencode(likeliest), most)).fetchall()
        return [(self._results_where("number = ?", number)[0], os.fsdecode(path)) for number, path in rows], count

    def outputs_of(self, result: Result) -> States:
        rows = self.execute("SELECT path, state FROM outputs WHERE result = ?", (result.number,))
        return {os.fsdecode(path): os.fsdecode(state) for path, state in rows}

    def _results_where(self, condition: str, *values: object) -> list[Result]:
        rows = self._rows(f"{_RESULTS} WHERE {condition}", values)
        if unknown := {row[0] for row, _ in rows}.difference(self._runs):
            runs = self._runs_where(_NUMBER_IN, json.dumps(list(unknown)))
            self._runs.update({run.number: run for run in runs})
        found = []
        for row, details in rows:
            first_run, number, task, *origin, commit, key, hidden, blob, size, data, unsigned = row
            value = StoredValue(blob, size, data, bool(unsigned)) if blob else None
            name, run, described = os.fsdecode(task), self._runs[first_run], Details(*details)
            found.append(Result(number, name, run, Origin(*origin), commit, key, bool(hidden), described, value))
        return found

    def _rows(self, query: str, values: tuple[object, ...]) -> list[tuple[tuple[Any, ...], Any]]:
        """Pair each row with its last column, which is JSON. Decoding all at once is several times as quick."""
        rows = self.execute(query, values).fetchall()
        decoded = json.loads(f"[{','.join(row[-1] for row in rows)}]")
        return [(row[:-1], data) for row, data in zip(rows, decoded, strict=True)]
