"""What goes wrong for users. Each message names the thing, the cause and the way out, without a traceback."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class EnsueError(Exception):
    """Raised inside a task, this fails the task with the message alone."""


class Mistake(EnsueError):
    """The call, the settings or the build file is wrong: exit status 2."""


class Unstorable(EnsueError):
    """A value cannot be fingerprinted or stored."""


class TaskFailed(EnsueError):
    """`ensue.run` could not make what was asked for.

    `mistake` says that the task raised `Mistake`, and `shown` that the run has already printed the message.
    """

    def __init__(self, message: str, mistake: bool = False, shown: bool = False) -> None:
        super().__init__(message)
        self.mistake, self.shown = mistake, shown


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean …?" with the nearest names, or nothing."""
    from difflib import get_close_matches

    near = get_close_matches(word, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(near)}?" if near else ""


def missing_extra(extra: str, purpose: str) -> Mistake:
    return Mistake(f"{purpose} needs the extra '{extra}'. In your checkout of Ensue, run: pip install '.[{extra}]'")
