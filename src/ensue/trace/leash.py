"""Keeps a task on its tracer's core for its first moments.

Tracer and task take turns, and waking each other across cores costs several times a switch on one. A task must never
notice: it is let go before it can ask which cores it has, when it starts a thread or a process, and after a short time.
"""

from __future__ import annotations

import contextlib
import os


class Leash:
    def __init__(self) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self._pids: list[int] = []
        self.held = False

    def hold(self, launcher: int, seat: int) -> None:
        """The launcher's next child inherits this. Workers with neighbouring seats get different cores."""
        with contextlib.suppress(OSError):
            here, self._pids, self.held = {self._cores[seat % len(self._cores)]}, [], True
            os.sched_setaffinity(0, here)
            os.sched_setaffinity(launcher, here)

    def born(self, pid: int) -> None:
        """Note a new process or thread, before it runs."""
        if self.held and pid not in self._pids:
            self._pids.append(pid)
            if len(self._pids) > 1:
                self.let_go()

    def let_go(self) -> None:
        """Give the task, once it exists, and this process all cores again."""
        if self.held and self._pids:
            self.held = False
            for pid in (0, *self._pids):
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(pid, self._cores)

    def drop(self) -> None:
        """The task is gone, and its id may be another's by now."""
        self._pids = [0]
        self.let_go()
