"""The ways in which a call of Ninja ends early."""

from __future__ import annotations

from ensue.errors import EnsueError


class NinjaExit(EnsueError):
    """The call is over. The caller prints `stderr` and `stdout` as they are, in that order, and exits with `status`."""

    def __init__(self, status: int, stdout: str = "", stderr: str = "") -> None:
        super().__init__(stderr + stdout)
        self.status = status
        self.stdout = stdout
        self.stderr = stderr


class NinjaError(NinjaExit):
    """A mistake in the call or in a build file. Ninja labels some of these "fatal", to no other effect."""

    def __init__(self, message: str, fatal: bool = False) -> None:
        label = "fatal" if fatal else "error"
        super().__init__(1, stderr=diagnostic(label, message))
        self.message = message


def diagnostic(label: str, message: str) -> str:
    """Return a line for standard error. The label is "note", "warning", "error" or "fatal"."""
    return f"ninja: {label}: {message}\n"


class BuildStopped(EnsueError):
    """A build has ended early. The text is the cause, in Ninja's words."""

    def __init__(self, cause: str, status: int) -> None:
        super().__init__(cause)
        self.status = status
