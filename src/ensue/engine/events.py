"""What is asked of the engine, and what it says back."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ensue.engine.graph import Node
    from ensue.records import Origin


class Request(NamedTuple):
    targets: tuple[str, ...] = ()
    params: dict[str, str] = {}
    mode: str = "run"  # or "dry", "accept", "verify"
    force: bool = False
    keep_going: bool = False
    values: bool = False  # the targets' results are wanted
    here: str = "."  # the caller's folder, from which a target may be a path
    payload: bytes = b""  # from `ensue.run`
    named: bool = True  # the build file takes part


class Row(NamedTuple):
    """One task's line in the account of a run."""

    name: str
    outcome: str
    reasons: list[str]
    seconds: float
    origin: Origin | None
    started: float = 0.0  # seconds into the run


class Progress(NamedTuple):
    finished: int
    total: int
    running: list[Node]
    seconds_left: float  # by past durations; 0 where there are none
    transfers: str


class Listener:
    """Hears of a run as it goes. This one ignores it."""

    def say(self, text: str) -> None:
        """Something that the user should know: a rescue, a failing cache. Any thread may call this."""

    def printed(self, data: bytes) -> None:
        """What the build file printed."""

    def started(self, node: Node) -> None:
        pass

    def finished(self, node: Node) -> None:
        pass

    def tick(self, progress: Progress) -> None:
        pass

    def confirm(self, node: Node) -> bool:
        """Whether to repeat a long task when only files outside the project have changed."""
        return True
