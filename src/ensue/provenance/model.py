"""Results, as the record of runs gives them."""

from __future__ import annotations

from typing import Any, NamedTuple

from ensue.provenance.journal import Run
from ensue.records import Origin, Outcome, States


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


class Result(NamedTuple):
    number: int
    task: str
    run: Run  # The first run here that had it.
    origin: Origin
    commit: str | None  # Of that origin.
    key: str
    hidden: bool
    details: Details
    value: StoredValue | None


class Standing(NamedTuple):
    """How a task stood at the end of a run."""

    outcome: Outcome
    result: int | None
    error: str
