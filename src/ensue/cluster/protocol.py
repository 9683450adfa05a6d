"""The messages between the caller, a worker's agent and its slots.

They travel as pickles. Both sides have the same version of Ensue, and trust each other as Dask makes them do anyway.
"""

from __future__ import annotations

import pickle
from enum import Enum
from typing import Any, NamedTuple

from ensue import paths
from ensue.cluster.chunks import Batch
from ensue.execute.channel import Channel
from ensue.execute.job import Job, Report
from ensue.fingerprint import states
from ensue.trace.calltable import Action

OPERATION = "ensue"  # The agent's name among a Dask worker's handlers.

# A signature means nothing on another machine, so a slot judges the worker's own files itself. These two kinds of token
# carry its answers through a trace.
JUDGED = "o"  # Then the key of an observation. The token is its state.
CHANGED = "!"  # Then the name of something that changed while the task ran.


class Session(NamedTuple):
    """What is the same for all the slots of one run."""

    run: str
    root: str  # The project's folder on the caller's machine.
    is_shared: bool  # The setting `shared_disk`.
    journal: str  # The history file, to which workers on a shared disk add what tasks create.
    grace: float
    ignore: tuple[str, ...]
    by_mtime: tuple[str, ...]
    python_path: list[str]  # The entries of the caller's PYTHONPATH that lie in the project.
    greeting: str = ""  # It is new each time that a worker is greeted, so that no answer from before a break is taken.


class WorkerFacts(NamedTuple):
    """What a worker says of itself."""

    threads: int
    memory: int
    gpus: list[str]
    host: str
    platform: str
    processor: str
    device: str
    untraced_because: str
    variables: dict[str, str]  # Those that `variables.is_workers` picks.
    named_folders: dict[str, str]  # See `paths.named_folders`.
    sees_project: bool


# The files of a job. Their paths are the absolute ones of the caller's machine.


class SentFile(NamedTuple):
    state: str
    mtime: int = 0


class Listing(NamedTuple):
    entries: dict[str, str]  # The state of each name. That of a regular file is UNKNOWN.
    is_to_show: bool  # The mirror's folder is to list these names. Otherwise they only spare further questions.


class Inputs(NamedTuple):
    files: dict[str, SentFile] = {}
    listings: dict[str, Listing] = {}
    removed: list[str] = []  # Old by-products that the caller has just removed, because the task asked for them.


class Need(NamedTuple):
    """A running task waits for a path."""

    path: str
    action: Action
    is_observed: bool


class Resend(NamedTuple):
    """The worker lacks some bytes of the last inputs: a file changed on its way, or the worker's store lost it."""


class Refusal(NamedTuple):
    """The caller cannot send what was needed."""

    why: str


# What a slot is asked, and what it answers.


class DescribeWorker(NamedTuple):
    """The answer is `WorkerFacts`."""

    threads: int
    memory: int


class FindStates(NamedTuple):
    """The answer is what each of these observations finds on the worker."""

    keys: list[str]
    path: str  # A task's own PATH, if it sets one.


class FindNames(NamedTuple):
    """The answer is those of the variables that the files and programs of these observations name."""

    keys: list[str]
    path: str
    names: frozenset[str]


class RunJob(NamedTuple):
    """The slot sends a `Need` or `Resend` for as long as it lacks files, and then a `JobResult`."""

    job: Job
    inputs: Inputs
    absolute_inputs: dict[str, str]  # The states of declared inputs that do not travel. The worker must have them.
    surveyed: list[str]  # The files and folders in which to look for writes that no tracer saw.


class Order(Enum):
    """How to end the running jobs. The values are those that `execute.supervisor` takes."""

    STOP = "stop"
    KILL = "kill"


class Change(NamedTuple):
    """What a task did to one path of a mirror."""

    before: str
    state: str
    mode: int = 0
    mtime: int = 0
    is_appended: bool = False  # `state` then describes only the bytes that it added.
    names_the_mirror: bool = False  # Those bytes contain the mirror's own path.
    is_unsearchable: bool = False  # They are packed in a format that cannot be opened, and so may contain it.


class JobResult(NamedTuple):
    report: Report
    changes: dict[str, Change] = {}  # By local path.
    value: str = ""  # The digest of a result that waits in the worker's store.
    wrote_outside: bool = False  # It changed the worker's own files.
    unsupplied: list[str] = []  # The keys of observations whose files were used without being fetched.
    small_files: Batch = []  # All that it made, if that is so little that it is not worth a request.
    is_value_unsearchable: bool = False  # As for a `Change`.

    def digests(self) -> set[str]:
        made = [self.value, *(change.state for change in self.changes.values())]
        return {states.digest_in(state) for state in made if states.is_file(state)}


class SlotLost(NamedTuple):
    """The slot's process was killed, or its job never started."""


Question = DescribeWorker | FindStates | FindNames


# What an agent is asked.


class FindMissing(NamedTuple):
    """The answer is the digests that the worker lacks."""

    files: dict[str, str]  # The caller's path for each digest.


class Upload(NamedTuple):
    batch: Batch
    is_first: bool
    secrets: list[str]  # A file that holds one of these is deleted from the worker when the run ends.


class Download(NamedTuple):
    """The answer is the next batch."""

    slot: int
    digests: list[str]  # The files to start on. With none, it goes on from the last batch.


class Follow(NamedTuple):
    """The answer is `Progress`, as soon as the slot has a message, or else after a moment."""

    slot: int
    offsets: tuple[int, int]  # How much the caller has of the job's log, and of its standard error.
    reply: Inputs | Refusal | None  # To the slot's last message.


class Progress(NamedTuple):
    printed: tuple[bytes, bytes]
    message: Need | Resend | JobResult | SlotLost | None


class Heartbeat(NamedTuple):
    order: Order | None


class Leave(NamedTuple):
    """The run has ended."""


Request = Question | FindMissing | Upload | Download | Follow | Heartbeat | Leave


class Failure(NamedTuple):
    """An agent's answer to a request that it could not carry out."""

    why: str


def marker_of(run: str) -> str:
    """Return the file by which a worker can tell that it sees the caller's own project."""
    return f"{paths.SCRATCH}/{run}-here"


def send(channel: Channel, message: object) -> None:
    channel.send(pickle.dumps(message))


def receive(channel: Channel) -> Any:
    """Return the next message, or None once the other end is gone."""
    data = channel.receive()
    return None if data is None else pickle.loads(data)


def holds_workers_path(what: str) -> str:
    """Return the error for a file or a result that a local run would have made otherwise."""
    return (
        f"{what} contains the path of a worker's copy of the project, which lasts only for this run; have the task "
        "use relative paths (a compiler needs -ffile-prefix-map=$PWD=.), set shared_disk, or run it without --cluster"
    )


def may_hold_workers_path(what: str) -> str:
    """Return the error for a file or a result of which nothing shows that a local run would have made the same."""
    return (
        f"{what} cannot be searched for the path of a worker's copy of the project, since Ensue cannot open its format "
        "or it unpacks to over 200 times its size; set shared_disk, run it without --cluster, put a scratch file in "
        "ignore, use gzip or xz, or for zstd and Parquet install zstandard and pyarrow on the workers"
    )
