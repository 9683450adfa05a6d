"""Decides how long to wait for the processes that a task leaves behind when its first process ends.

Some are finishing its work, such as the `xz` of `tee >(xz > file)`. Others would stay for ever, such as a server.
"""

import contextlib
import os
import stat as modes
import time
from collections.abc import Iterable
from typing import NamedTuple

from ensue import paths
from ensue.trace.scope import Scope
from ensue.trace.view import Namespaces, View

LOOK_EVERY = 0.02  # seconds
_LINGER = 0.25  # Any process may be idle for this long.
_WHILE_BUSY = 5.0  # One that computes gets this long, since it may be about to open its file.
IDLE_LIMIT = 10.0  # One that has a project file open for writing stays until nothing has happened for this long.


class Writer(NamedTuple):
    program: str
    path: str
    is_output: bool  # The path is declared, or lies in a declared folder.
    progress: tuple[int, int]  # the file's size and time


class Leftovers:
    """Watches what is left of one task."""

    def __init__(self, scope: Scope, outputs: list[str]) -> None:
        self._scope = scope
        self._outputs = [os.path.realpath(path) for path in outputs]
        self._began = self._active = time.monotonic()
        self.writers: list[Writer] = []

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    def worth_waiting_for(self, pids: Iterable[int], namespaces: Namespaces | None) -> bool:
        """Look at the processes again. Afterwards `writers` says which of them are still writing."""
        before, self.writers, busy = self.writers, [], False
        for pid in sorted(pids):
            with contextlib.suppress(OSError):  # It has just ended, or there is no /proc.
                program, state, _ = _status(pid)
                busy = busy or state in ("R", "D")
                self.writers += self._files_written_by(pid, program, namespaces)
        if self.writers != before or (busy and (self.writers or self.waited < _WHILE_BUSY)):
            self._active = time.monotonic()
        return time.monotonic() - self._active < (IDLE_LIMIT if self.writers else _LINGER)

    def _files_written_by(self, pid: int, program: str, namespaces: Namespaces | None) -> list[Writer]:
        writers = []
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                link = f"/proc/{pid}/fd/{number}"
                text = os.readlink(link)
                # The mode of such a link shows how its file was opened.
                if text.startswith("/") and os.lstat(link).st_mode & modes.S_IWUSR:
                    for real in View(namespaces, pid).open_file(text) if namespaces else [text]:
                        writers += self._writer_of(real, program)
        return writers

    def _writer_of(self, real: str, program: str) -> list[Writer]:
        is_output = any(paths.under(real, output) for output in self._outputs)
        local = self._scope.local(real)
        if not is_output and not (local and paths.inside(local)):
            return []
        stat = os.stat(real)
        if not modes.S_ISREG(stat.st_mode):
            return []
        return [Writer(program, local or real, is_output, (stat.st_size, stat.st_mtime_ns))]


def members_of(group: int) -> list[int]:
    """Return the living processes of a process group, as far as /proc shows them."""
    members = []
    with contextlib.suppress(OSError):
        os.killpg(group, 0)  # This raises if there are none, as is usual.
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                _, state, its_group = _status(pid)
                if its_group == group and state != "Z":
                    members.append(pid)
    return members


def _status(pid: int) -> tuple[str, str, int]:
    """Return a process's name, the letter for its state, and its group."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        before, _, after = os.fsdecode(file.read()).rpartition(") ")
    state, _, group = after.split(" ", 3)[:3]
    return before.partition("(")[2], state, int(group)
