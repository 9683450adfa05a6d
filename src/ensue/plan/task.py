"""A task in the graph of one run, and what came of it."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from ensue.reasons import Reason
from ensue.records import Origin, Outcome, Value
from ensue.spec import Output, TaskSpec

_SUCCESSES = (Outcome.EXECUTED, Outcome.UP_TO_DATE, Outcome.FROM_CACHE)


class TaskState(Enum):
    """Where a task is in a run. Only the scheduler changes it."""

    UNWANTED = "unwanted"
    BLOCKED = "blocked"  # A task that it needs has yet to finish.
    READY = "ready"
    ACTIVE = "active"  # It is being decided or restored, or it waits for room.
    RUNNING = "running"  # It holds a reservation.
    DELEGATED = "delegated"  # Its own work is over, and it waits for the task that it returned.
    DONE = "done"


class TaskResult(NamedTuple):
    """All that other tasks, and the account of the run, need to know of a task."""

    outcome: Outcome
    reasons: Sequence[Reason] = ()
    origin: Origin | None = None
    value: Value | None = None
    outputs: Sequence[Output] = ()  # As declared. They are its result where it has no value.
    key: str = ""
    trace_digest: str = ""  # For a task with state: the digest of its key and all that it observed.
    unsigned: bool = False  # Its value came from a shared cache without a signature.
    secret: bool = False  # It holds a secret.
    due: bool = False  # The next run will do it again.
    after: Sequence[str] = ()  # The tasks whose by-products it reads without depending on them.
    undeclared: Sequence[str] = ()  # If it is lenient and was executed: the other files that it wrote, apart from logs.
    predicted: bool = False  # In a dry run: the cache has its result, so what follows can be decided.
    returned: str = ""  # The task whose result it stands for.
    error: str = ""
    status: int = 0  # If its process has failed: the exit status, or minus the signal's number.
    hints: Sequence[str] = ()
    mistake: bool = False  # The error is a mistake of the caller's.
    excused: bool = False  # It failed, but is optional. Its value is None.
    logged: bool = False  # It printed something, in this run or in the one that was restored.
    is_as_before: bool = False  # The cache has brought back the very result that it last had here.
    span: tuple[float, float] | None = None  # For a task in a lane: its monotonic start, and its seconds.
    started: float = 0.0  # Seconds into the run.
    seconds: float = 0.0

    @property
    def is_usable(self) -> bool:
        return self.outcome in _SUCCESSES or self.predicted or self.excused


class Task:
    """A node of the graph. Its spec is decoded again if a very large run has dropped it to save memory."""

    __slots__ = ("_reload", "_spec", "depth", "name", "needs", "parent", "result", "source", "state", "traits", "users")

    def __init__(
        self,
        spec: TaskSpec,
        needs: tuple[str, ...],
        users: list[str],
        parent: "Task | None" = None,
        reload: Callable[[str], TaskSpec] | None = None,
    ) -> None:
        self.name, self.needs, self.users = spec.name, needs, users
        self._spec: TaskSpec | None = spec
        self._reload, self.traits = reload, spec.traits
        self.parent = parent.name if parent else ""  # The task that added it to the graph.
        self.depth: int = parent.depth + 1 if parent else 0
        self.state = TaskState.UNWANTED
        self.result: TaskResult | None = None
        self.source = self  # Whose result it stands for: its own, unless it returned handles.

    @property
    def spec(self) -> TaskSpec:
        if self._spec is not None:
            return self._spec
        assert self._reload
        spec = self._reload(self.name)
        if self.state is not TaskState.DONE:  # The account of a run asks for each again, and must not keep them all.
            self._spec = spec
        return spec

    def replace_spec(self, spec: TaskSpec) -> None:
        """Make it differ from the plan, for this run."""
        self._spec, self._reload, self.traits = spec, None, spec.traits

    def drop_spec(self) -> None:
        if self._reload:
            self._spec = None

    @property
    def returned(self) -> str:
        return self.result.returned if self.result else ""

    @property
    def final_result(self) -> TaskResult:
        """The result that its users get. Ask only once it is done."""
        assert self.source.result
        return self.source.result

    @property
    def has_failed(self) -> bool:
        return self.result is not None and self.result.outcome is Outcome.FAILED

    def shown_as(self, failed: bool) -> list[str]:
        """Return the names under which it is reported."""
        traits = self.traits
        own = [] if traits.hidden and not failed else [self.name]
        if traits.reports:
            own += [name for name in traits.reports if name != self.name]
        return own
