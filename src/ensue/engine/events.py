"""What is asked of the engine, and what it says back."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from ensue.frontends.hosts import Source
from ensue.observe.view import Consulted
from ensue.plan.task import Task, TaskResult
from ensue.reasons import Reason


class Mode(Enum):
    RUN = "run"
    DRY = "dry"  # Decide, and change nothing.
    ACCEPT = "accept"
    VERIFY = "verify"


class Debug(NamedTuple):
    """How `ensue debug` is to run its target."""

    post_mortem: bool = False
    profile: str = ""  # The path of a file.


class Request(NamedTuple):
    targets: tuple[str, ...] = ()
    source: Source = Source()
    mode: Mode = Mode.RUN
    force: bool = False
    resume: bool = False  # Folders that can resume do so even after an edit.
    keep_going: bool = False
    most_failures: int = 0  # With `keep_going`: after so many, no further task starts. 0 is no limit.
    most_load: float | None = None  # While the load average is higher, tasks run one at a time.
    just_run: frozenset[str] = frozenset()  # An earlier run of the same call executed these, so none is due as a rule.
    values: bool = False  # The targets' results are wanted.
    as_if_just_run: bool = False  # For a dry run: a task that always runs counts as up to date unless it has changed.
    here: str = "."  # The caller's folder, from which a target may be a path.
    debug: Debug | None = None
    words: tuple[str, ...] = ()  # They are added to the command that is the target.
    script_code: dict[str, bytes] = {}  # For the record of runs: the text of the calling script or notebook, by name.


class Progress(NamedTuple):
    finished: int
    total: int
    running: list[Task]
    seconds_left: float  # By past durations; 0 where there are none.
    transfers: str


class ServiceChange(Enum):
    """What a run of `--watch` has done about a service."""

    STARTED = "started"
    RESTARTED = "restarted"
    LEFT_RUNNING = "running"


class Listener:
    """Hears of a run as it goes. This one ignores it."""

    shows_colour = False  # What tasks print reaches a terminal that shows colour.

    def say(self, text: str) -> None:
        """Something that the user should know: a rescue, a failing cache. Any thread may call this."""

    def printed(self, data: bytes) -> None:
        """What the build file printed."""

    def started(self, task: Task) -> None:
        """A task's process is about to start, with an empty log."""

    def finished(self, task: Task, result: TaskResult) -> None:
        pass

    def service_changed(self, task: Task, change: ServiceChange) -> None:
        """This comes before `finished`, for a service that goes on after the run."""

    def step_aside(self) -> None:
        """A task has taken its turn on the terminal, and is about to write there."""

    def tick(self, progress: Progress) -> None:
        pass

    def confirm(self, task: Task, seconds: float, reasons: Sequence[Reason]) -> bool:
        """Whether to repeat a task that took so long, when only files outside the project have changed."""
        return True


class Dependencies(Protocol):
    """Hears what each task's outcome rests on. The certificate and `--watch` are made from that."""

    def decided(self, task: Task, result: TaskResult, consulted: Consulted) -> None: ...

    def wrote(self, written: Iterable[str]) -> None:
        """The run itself has changed these paths."""
