"""What the two sides of a cluster tell each other. Like jobs and reports, these travel as tuples of builtins."""

from __future__ import annotations

from typing import Any, NamedTuple

from ensue.records import is_file

OPERATION = "ensue"  # the agent's name among a Dask worker's handlers

# A signature means nothing on another machine, so a lane turns its tokens into states. These kinds of token carry them.
SETTLED = "o"  # and an observation's key: its state
MOVED = "!"  # and a name: it changed while the task ran
# An observation that holds only on a cluster, for a result that contains the path of a worker's folder.
IN_A_MIRROR = "@"


class Stay(NamedTuple):
    """What is the same for every lane of a run."""

    run: str
    root: str  # on the caller's machine
    shared: bool
    grace: float
    ignore: tuple[str, ...]
    by_mtime: tuple[str, ...]
    python_path: list[str]  # the entries of the caller's PYTHONPATH that lie in the project
    visit: str = ""  # new each time that a worker is greeted, so that no answer from before a break is taken


class Facts(NamedTuple):
    """What a worker says of itself."""

    name: str
    threads: int
    memory: int
    host: str
    platform: str
    untraced_because: str
    gpus: list[str]
    hardware: dict[str, str]  # as manifests have it
    variables: dict[str, str]  # those that say where its tools are
    places: dict[str, Any]
    sees_project: bool


class Cargo(NamedTuple):
    """What a job needs besides itself."""

    files: dict[str, str] = {}  # the state that each path of the mirror must have
    stubs: list[str] = []  # files of which only the name matters so far
    foreign: dict[str, str] = {}  # declared inputs with absolute paths, which the worker must have already
    depfile: str = ""


class Answer(NamedTuple):
    report: tuple[Any, ...] = ()  # empty if the lane has lost something that it was sent
    made: dict[str, tuple[str, int]] = {}  # the state of each path that it changed, and its mode if that is unusual
    value: str = ""  # the digest of a result that waits in the worker's store
    wrote_outside: bool = False
    parcel: list[tuple[str, bytes]] = []  # what it made, if that is so little that it is not worth a request

    def digests(self) -> list[str]:
        return [state[:64] for state in (self.value, *(state for state, _ in self.made.values())) if is_file(state)]


def lock_name(task: str) -> str:
    """On a shared disk, this lock is held for as long as a worker has a process of the task."""
    return f"\0on a worker: {task}"
