"""What a task's steps can wait for. Steps are a generator: they yield one of these, and the scheduler resumes them."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol, TypeVar

from ensue.engine.resources import Capacity
from ensue.plan.task import Task
from ensue.reasons import Reason
from ensue.spec import Resources

T = TypeVar("T")


class Reserve(NamedTuple):
    """Wait for room. The answer is a `Grant`, which the task holds until it yields `Release` or ends."""

    capacity: Capacity
    resources: Resources
    may_queue: bool = False  # It may wait in a worker behind other quick tasks, and be handed back unstarted.


class Release:
    """Give the reservation back, and go on."""


class Pause:
    """Go on a little later."""


class Await(NamedTuple):
    """Wait until another task's own work is over."""

    task: Task


class Redo(NamedTuple):
    """Wait while a finished task is decided again. With a reason, it is executed whatever else holds."""

    task: Task
    reason: Reason | None


class Fail(NamedTuple):
    """Mark a finished task as failed, and go on."""

    task: Task
    error: str


class Future(Protocol):
    """The answer is its result. If it has an exception, that is raised in the steps."""

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...

    def result(self) -> Any: ...


Wait = Reserve | Release | Pause | Await | Redo | Fail | Future
Steps = Generator[Wait, Any, T]
