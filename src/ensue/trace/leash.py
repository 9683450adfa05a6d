"""Keeps a task on its tracer's core for its first moments.

Tracer and task take turns, and waking each other across cores costs several times a switch on one. A task must never
notice: it is let go before it can ask which cores it has, when it starts a thread or a second child, and after
a short time.
"""

from __future__ import annotations

import contextlib
import os


class Leash:
    def __init__(self) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self._parents: dict[int, int] = {}  # of the live processes
        self._here: set[int] = set()
        self.held = False

    def hold(self, launcher: int, seat: int) -> None:
        """The launcher's next child inherits this. Workers with neighbouring seats get different cores."""
        with contextlib.suppress(OSError):
            self._here, self._parents, self.held = {self._cores[seat % len(self._cores)]}, {}, True
            os.sched_setaffinity(0, self._here)
            os.sched_setaffinity(launcher, self._here)

    def born(self, pid: int, parent: int = 0, is_thread: bool = False) -> None:
        """Note a new process or thread, before it runs. One child at a time, as a compiler has, stays on the leash."""
        if not self.held:  # it may have been forked just before its parent was let go
            with contextlib.suppress(OSError):
                if parent and os.sched_getaffinity(pid) == self._here:
                    os.sched_setaffinity(pid, os.sched_getaffinity(parent))
        else:
            has_sibling = parent and parent in self._parents.values()
            self._parents[pid] = parent or self._parents.get(pid, 0)
            if is_thread or has_sibling:
                self.let_go()

    def died(self, pid: int) -> None:
        self._parents.pop(pid, None)

    def let_go(self) -> None:
        """Give the task, once it exists, and this process all cores again."""
        if self.held and self._parents:
            self.held = False
            for pid in (0, *self._parents):
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(pid, self._cores)

    def drop(self) -> None:
        """The task is gone, and its id may be another's by now."""
        self._parents = {0: 0}
        self.let_go()
