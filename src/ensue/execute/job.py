"""What a worker is asked, and what it answers."""

import marshal
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

# "code" fingerprints some functions, "show" describes a result, and "host" imports the build file and stays.
# "ahead" has no report. It has the process for the next job forked from a host, while the engine is still deciding.
JobKind = Literal["command", "function", "code", "show", "host", "ahead"]
# A task's result on its way to another: ("path", one), ("paths", by leaf), ("data", bytes) or ("file", of the value).
Result = tuple[str, Any]
_DEEPEST = 100  # As for arguments.
# Each order has a worker hand back the jobs that wait in it. "stop" and "kill" also end the one that is running.
Order = Literal["recall", "stop", "kill"]
HANDED_BACK = "it was not started"  # The ending of such a job.
WORKER_FAILED = "Ensue's worker failed"  # A report's ending starts so.


class Site(NamedTuple):
    """What is the same for every job of a run."""

    root: str
    run: str
    cache_dir: str
    by_mtime: tuple[str, ...]
    grace: float
    journal: str  # The file to which workers add what tasks create.
    cache_size: int = 0
    supplied: str = ""  # On a cluster's worker: the folder whose files are fetched as a task asks for them.
    scratch: str = ""  # For a worker that outlives the run: where its files go, in place of the project's folder.
    jobserver: tuple[int, ...] = ()  # The engine's descriptors that commands inherit.
    hosts_notify: bool = False  # A host may be traced by notifications: see `frontends.hosts`.


class Job(NamedTuple):
    kind: JobKind
    name: str  # The task that owns what is written. It is empty for an effect, which owns nothing.
    action: Any
    env: dict[str, str]
    traced: bool
    log: str
    tree: dict[str, Any] = {}
    results: list[Result] = []  # One for each handle in the tree.
    blobs: dict[str, bytes] = {}
    variables: list[str | None] = []
    secrets: list[str] = []
    caller: dict[str, str] = {}  # For a function: the caller's variables, before Ensue and the task's options set any.
    cwd: str = "."
    wrap: list[str] = []
    cpus: int = 1
    timeout: float = 0.0
    ignore: list[str] = []
    outputs: list[tuple[str, bool]] = []  # Each path, and whether it is a folder.
    kept: list[str] = []  # What it made earlier and goes on from.
    resumes: bool = False
    changes: dict[str, Any] = {}  # By parameter: the arguments of `Changes`.
    covered: dict[str, str] = {}  # The project's modules for which its fingerprint accounts, with their digests.
    source: dict[str, Any] = {}  # What a host imports: see `execute.forkserver`.
    epoch: str = ""  # It changes whenever a task may have written outside the project.
    spin: bool = False  # A core is idle.
    merged: bool = False  # Both streams share a pipe, so their order is exact and standard error has no log of its own.
    state: list[str] = []
    leftovers: dict[str, tuple[Any, ...]] = {}  # The `Claim` of each old by-product to remove if the task asks for it.
    overwritten: dict[str, str] = {}  # The user's files as this task last left them. It can make those again.
    capture: bool = False  # The worker is to hash and store the outputs.
    refusal: str = ""  # Why they are only to be hashed.
    folder: str = ""  # The sub-project in which a function declares further tasks.
    terminal: str = ""  # The device that is to be its controlling terminal and its three streams.
    prompt: str = ""  # The terminal on which `breakpoint()` may prompt.
    colour: bool = False  # Its standard error is to be a pseudo-terminal, on which compilers use colour.
    post_mortem: bool = False
    profile: str = ""  # The file for the profile of a function.
    temporary: list[str] = []  # The outputs that are only to be hashed in any case.
    announces: bool = False  # For a host: see `execute.prefetch`.
    lane: int = 0  # The jobs of one lane run in turn on one worker: see `engine.room`.
    number: int = 0  # Its report repeats this.
    transient: list[str] = []  # The files to remove after a success, if the task has written them.
    short_secrets: list[str] = []  # These are masked in what it prints, but are sought only if among `secrets`.
    names_a_secret: bool = False  # Its outputs are searched below several encodings.


_ENV, _CALLER = Job._fields.index("env"), Job._fields.index("caller")


def fork_request(job: Job, env: dict[str, str], site: Site, reply_path: str, pickles: bool) -> tuple[bytes, bytes]:
    """Encode a job for a fork of a host: first what seldom differs from the job before, and then the rest.

    A launcher pays for each page that it touches between two forks. So it decodes only the first part, if that is new.
    """
    setting = marshal.dumps((env, job.caller, tuple(site), pickles), 2)  # In this version, equal data has equal bytes.
    fields: list[Any] = list(job)
    fields[_ENV] = fields[_CALLER] = None
    return setting, marshal.dumps((fields, reply_path))


class Setting(NamedTuple):
    """The first part of a `fork_request`."""

    env: dict[str, str]
    caller: dict[str, str]
    site: Site
    needs_pickles: bool  # An earlier task loaded the code for pickled values.

    @staticmethod
    def decode(data: bytes) -> "Setting":
        env, caller, site, needs_pickles = marshal.loads(data)
        return Setting(env, caller, Site._make(site), needs_pickles)

    def job(self, rest: bytes) -> tuple[Job, str]:
        """Return the job of a request's second part, and the path for its reply."""
        fields, reply_path = marshal.loads(rest)
        fields[_ENV], fields[_CALLER] = self.env, self.caller
        return Job._make(fields), reply_path


class Trace(NamedTuple):
    """What a task touched. These are the recorder's attributes of the same names."""

    phases: dict[str, dict[str, Any]] = {}
    written: dict[str, Any] = {}
    troubles: list[str] = []
    appended: set[str] = set()
    probed: set[str] = set()
    read_back: set[str] = set()
    moved: dict[str, str] = {}
    programs: set[str] = set()

    @property
    def is_partial(self) -> bool:
        return "foreign" in self.troubles or "sealed" in self.troubles


class Interventions(NamedTuple):
    """What the guard did while a task ran."""

    moves: list[tuple[Any, ...]] = []  # Each is a `Move`.
    copies: dict[str, str] = {}  # For each file that the task replaced, where its old bytes were saved.
    removed: list[str] = []  # The old by-products that it asked for.
    met: dict[str, str] = {}  # Its own old folders that it came upon, and by which kind of use it first did.


class Report(NamedTuple):
    status: int  # The exit status, or minus the signal's number.
    seconds: float
    ending: str  # "timeout" or "stopped" if Ensue ended it; or what went wrong before it could start.
    reply: dict[str, Any] = {}  # From a function: "value", or "error" and "mistake".
    stdout: bytes = b""
    logged: bool = False
    trace: Trace = Trace()
    interventions: Interventions = Interventions()
    captured: tuple[Any, ...] = ()  # The fields of a `Captured`, if the worker has read the outputs.
    number: int = 0  # That of its job.
    began: float = 0.0  # By the monotonic clock of the worker's machine.

    def flat(self) -> tuple[Any, ...]:
        return (*self[:6], tuple(self.trace), tuple(self.interventions), *self[8:])

    @staticmethod
    def from_flat(flat: tuple[Any, ...]) -> "Report":
        return Report._make((*flat[:6], Trace(*flat[6]), Interventions(*flat[7]), *flat[8:]))

    @property
    def exit(self) -> str:
        import signal

        # A shell reports a signal as 128 plus its number.
        number = -self.status if self.status < 0 else self.status - 128
        name = next((one.name for one in signal.Signals if one == number), "")
        if self.status >= 0:
            return f"exit status {self.status} ({name})" if name else f"exit status {self.status}"
        hint = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
        return f"it was killed by {name or f'signal {number}'}{hint}"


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

    if tag == "value":
        return values.unpack(job.blobs[item])
    result = values.load(item) if tag == "file" else values.unpack(item)
    return with_paths(result, lambda path: _seen_from(job.cwd, str(path))) if job.folder else result


def with_paths(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return a value with a change made to each `Path` in it, and in its lists, tuples, sets and dicts."""
    from pathlib import Path

    if isinstance(value, Path):
        return change(value)
    if depth < _DEEPEST and type(value) in (list, tuple, set):
        return type(value)(with_paths(item, change, depth + 1) for item in value)
    if depth < _DEEPEST and type(value) is dict:
        return {key: with_paths(item, change, depth + 1) for key, item in value.items()}
    return value


def text_of(job: Job) -> tuple[bool, str]:
    """Return whether a job's one result has a JSON form, and that or a description."""
    from ensue import values

    value = received(job, ("handle", 0))
    text = values.to_json(value)
    return (True, text) if text is not None else (False, values.preview(value))


def _seen_from(cwd: str, path: str) -> Any:
    import pathlib

    return pathlib.Path(path if cwd == "." or path.startswith("/") else os.path.relpath(path, cwd))


def exit_code(status: int) -> int:
    """Return a process's status as a shell would, with 128 added to the number of a signal."""
    return 128 - status if status < 0 else status
