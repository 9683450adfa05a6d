"""The account of a run: one row for each task, under the names by which users know it."""

from collections import Counter
from itertools import chain
from typing import Any, NamedTuple

from ensue import paths
from ensue.certificate.covered import Untouched
from ensue.formats import frames
from ensue.plan.task import Task
from ensue.project.history import History
from ensue.reasons import Reason, Why
from ensue.records import Origin, Outcome

LAST_RUN = f"{paths.STATE}/last-run"
WORKED = (Outcome.EXECUTED, Outcome.FROM_CACHE, Outcome.FAILED)
_FAILURES = (Outcome.FAILED, Outcome.SKIPPED)
_BATCH = 500


class Row(NamedTuple):
    name: str
    outcome: Outcome
    reasons: list[str]  # After a failure, the last is the error.
    seconds: float
    origin: Origin | None
    started: float = 0.0  # Seconds into the run.


class LastRun(NamedTuple):
    """The last run that did work."""

    run: str = ""
    seconds: float = 0.0
    rows: list[Row] = []
    params: dict[str, Any] = {}
    targets: list[str] = []
    # The start and length of the loading or making of the plan, and of each later import of the build file.
    loading: list[tuple[float, float]] = []
    recording: float = 0.0  # The seconds that it took to put the run on record, with the import of that code.


class Summary:
    def __init__(self) -> None:
        self.decided: list[Task] = []  # In the last pass.
        self._rows: list[Row] | None = None
        self.certified = Untouched((), set(), {})
        self._earlier: dict[str, Row] = {}  # The work that earlier passes did.
        self.passes = 1
        self.has_failures = False

    @property
    def has_worked(self) -> bool:
        return bool(self._earlier) or any(
            task.result and task.result.outcome is not Outcome.UP_TO_DATE for task in self.decided
        )

    def take(self, decided: list[Task], certified: Untouched) -> None:
        """Take the tasks of a pass that has just ended."""
        self.decided, self.certified, self._rows = decided, certified, None
        results = (task.result for task in decided if task.result and not task.result.excused)
        self.has_failures = any(result.outcome in _FAILURES for result in results)

    def end_pass(self) -> None:
        self.passes += 1
        for row in self.rows():
            if row.outcome in (Outcome.EXECUTED, Outcome.FROM_CACHE):
                self._earlier[row.name] = row

    def rows(self) -> list[Row]:
        """Return the rows of the tasks that were decided."""
        if self._rows is None:
            self._rows = self._make_rows()
        return self._rows

    def _make_rows(self) -> list[Row]:
        rows: dict[str, Row] = {}
        texts: dict[tuple[Reason, ...], list[str]] = {}  # Many tasks have the same reasons.
        for task in self.decided:
            if result := task.result:
                reasons = texts.get(why := tuple(result.reasons))
                if reasons is None:
                    reasons = texts[why] = list(map(str, why))
                if result.error:
                    reasons = [*reasons, result.error]
                row = Row(task.name, result.outcome, reasons, round(result.seconds, 4), result.origin, result.started)
                for name in task.shown_as(result.outcome is Outcome.FAILED):
                    if name == task.name:
                        rows[name] = row
                    else:  # A task's own outcome wins over one that another reports for it.
                        rows.setdefault(name, row._replace(name=name))
        for name, row in self._earlier.items():
            if name not in rows or rows[name].outcome is Outcome.UP_TO_DATE:
                rows[name] = row
        return list(rows.values())

    def all_rows(self, history: History) -> list[Row]:
        """Add the rows of the tasks that the certificate vouched for."""
        rows = {}
        for task in sorted(self.certified):
            record = history.record(task)
            origin = record.entry.origin if record else None
            for name in self.certified[task]:
                rows[name] = Row(name, Outcome.UP_TO_DATE, [Why.NOTHING_CHANGED.value], 0.0, origin)
        return list((rows | {row.name: row for row in self.rows()}).values())

    def counts(self) -> dict[Outcome, int]:
        rows, certified = self.rows(), self.certified.reported_names()
        counts = Counter(row.outcome for row in rows)
        counts[Outcome.UP_TO_DATE] += len(certified) - sum(row.name in certified for row in rows)
        return +counts


def write_last_run(last: LastRun) -> None:
    """The rows follow in frames of their own, so that a large run never has all of them encoded at once."""
    batches = (last.rows[start : start + _BATCH] for start in range(0, len(last.rows), _BATCH))
    encoded = (frames.frame([_flat(row) for row in batch]) for batch in batches)
    frames.replace(LAST_RUN, frames.frame(last._asdict() | {"rows": []}), encoded)


def _flat(row: Row) -> tuple[Any, ...]:
    return row.name, row.outcome.value, row.reasons, row.seconds, row.origin and tuple(row.origin), row.started


def read_last_run() -> LastRun:
    found, *batches = frames.read(LAST_RUN) or [{}]
    if isinstance(found, list):  # The first frame is damaged.
        return LastRun()
    rows = [
        Row(name, Outcome(outcome), reasons, seconds, origin and Origin(*origin), started)
        for name, outcome, reasons, seconds, origin, started in chain(found.get("rows", ()), *batches)
    ]
    return LastRun(**found | {"rows": rows})
