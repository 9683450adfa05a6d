"""Runs and results, as the record of runs takes and gives them."""

from __future__ import annotations

from typing import Any, NamedTuple

from ensue.records import Origin, Outcome, States

CUT_SHORT = "cut short"  # The status of a run that was killed. The others are ok, failed and interrupted.


class Run(NamedTuple):
    number: int
    id: str
    time: str
    host: str
    commit: str | None
    params: dict[str, Any]
    targets: list[str]
    status: str
    seconds: float
    counts: dict[str, int]  # How many tasks had each outcome.
    code: str  # This and the next are the digests of texts.
    tasks: str


class Details(NamedTuple):
    """What a result was made from."""

    arguments: dict[str, Any]
    inputs: States  # The files that it was given, and the project's files that it read.
    needs: list[str]  # The tasks whose results it rests on.
    returned: str  # The task whose result it stands for, if that is another.
    paths: Any  # Where it has no value, its result: an output's path, or several by argument.
    command: str
    secret: bool  # It held a secret, so its value and outputs are not on record.


class StoredValue(NamedTuple):
    blob: str
    size: int
    data: bytes | None
    unsigned: bool  # It came from a shared cache without a signature.


class NewResult(NamedTuple):
    origin: Origin
    key: str
    hidden: bool
    details: str  # `Details`, as a JSON object without its empty fields.
    value: StoredValue | None
    outputs: States
    sources: dict[str, str]  # The path of each source file that it read, by digest.


class Result(NamedTuple):
    number: int
    task: str
    run: Run  # The first run here that had it.
    origin: Origin
    key: str
    hidden: bool
    details: Details
    value: StoredValue | None

    @property
    def commit(self) -> str | None:
        """The commit is known only for what was made here."""
        return self.run.commit if self.run.id == self.origin.run else None


class Standing(NamedTuple):
    """How a task stood at the end of a run."""

    outcome: Outcome
    result: int | None
    error: str
