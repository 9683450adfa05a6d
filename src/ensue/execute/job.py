"""What a worker is asked, and what it answers."""

from __future__ import annotations

from typing import Any, NamedTuple


class Site(NamedTuple):
    """What is the same for every job of a run."""

    root: str
    run: str
    cache_dir: str
    by_mtime: tuple[str, ...]
    grace: float
    journal: str  # the ledger to which workers add what tasks create


class Job(NamedTuple):
    # "command", "function", "code" (fingerprint some), "show" (a result), or "host" (import the build file, and stay)
    kind: str
    name: str
    action: Any
    env: dict[str, str]
    traced: bool
    log: str
    tree: dict[str, Any] = {}
    results: list[tuple[str, Any]] = []  # for each handle: see `received`
    blobs: dict[str, bytes] = {}
    variables: list[str | None] = []
    secrets: list[str] = []
    caller: dict[str, str] = {}  # the variables that a function may look up
    cwd: str = "."
    wrap: list[str] = []
    cpus: int = 1
    timeout: float = 0.0
    ignore: list[str] = []
    outputs: list[tuple[str, bool]] = []  # path, is a folder
    kept: list[str] = []  # what it made earlier and goes on from
    resumes: bool = False
    changes: dict[str, Any] = {}  # parameter name -> the arguments of `Changes`
    covered: dict[str, str] = {}  # project modules for which its code fingerprint accounts, with their digests
    source: dict[str, Any] = {}  # what a host imports: see `execute.forkserver`
    epoch: str = ""  # changes whenever a task may have written outside the project
    spin: bool = False  # a core is idle
    merged: bool = False  # one pipe for both streams: their order is exact, and standard error gets no log of its own


class Report(NamedTuple):
    status: int  # exit status, or minus the signal's number
    seconds: float
    ending: str  # "timeout" or "stopped" if Ensue ended it; or what went wrong before it could start
    reply: dict[str, Any] = {}  # from a function: "value", or "error" and "mistake"
    stdout: bytes = b""
    logged: bool = False
    phases: dict[str, dict[str, Any]] = {}  # tokens, as the recorder noted them
    written: dict[str, Any] = {}
    rescued: dict[str, str] = {}
    troubles: list[str] = []
    appended: set[str] = set()  # This and the next four are the recorder's attributes of the same names.
    probed: set[str] = set()
    read_back: set[str] = set()
    moved: dict[str, str] = {}
    programs: set[str] = set()

    @property
    def exit(self) -> str:
        import signal

        # A shell reports a signal as 128 plus its number.
        number = -self.status if self.status < 0 else self.status - 128
        name = next((one.name for one in signal.Signals if one == number), "")
        if self.status < 0:
            return f"it was killed by {name or f'signal {number}'}" + ", perhaps for lack of memory" * (number == 9)
        return f"exit status {self.status}" + f" ({name})" * bool(name)


def received(job: Job, node: tuple[Any, ...]) -> Any:
    """Return what the task gets for a leaf of its arguments."""
    tag, item = node[:2]
    if tag == "handle":
        tag, item = job.results[item]
    if tag == "path":
        return _seen_from(job.cwd, item)
    if tag == "paths":
        return {leaf: _seen_from(job.cwd, path) for leaf, path in item.items()}
    if tag == "env":
        return job.variables[item]
    from ensue import values

    return values.load(item) if tag == "file" else values.unpack(job.blobs[item] if tag == "value" else item)


def text_of(job: Job) -> tuple[bool, str]:
    """Return whether a job's one result has a JSON form, and that or a description."""
    from ensue import values

    value = received(job, ("handle", 0))
    text = values.to_json(value)
    return (True, text) if text is not None else (False, values.preview(value))


def _seen_from(cwd: str, path: str) -> Any:
    import os
    from pathlib import Path

    return Path(path if cwd == "." or path.startswith("/") else os.path.relpath(path, cwd))
