"""Keeps a task on its tracer's core for its first moments. Only the ptrace way needs this.

Tracer and task take turns, and waking each other across cores costs five times a switch on one. A task must never
notice, so it is released before it can ask which cores it has, when it starts a thread or a second child, and after a
short time.
"""

from __future__ import annotations

import contextlib
import os

PINNED_SECONDS = 0.25  # By then a compiler or an interpreter has opened most of its files.


class Affinity:
    """Pins the tracer and the processes of one task at a time."""

    def __init__(self) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self._parents: dict[int, int] = {}  # of the live processes
        self._core: set[int] = set()
        self.pinned = False

    def pin(self, launcher: int, seat: int) -> None:
        """The launcher's next child inherits this. Workers with neighbouring seats get different cores."""
        self._core = {self._cores[seat % len(self._cores)]}
        self._parents = {}
        self.pinned = True
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, self._core)
            os.sched_setaffinity(launcher, self._core)

    def born(self, pid: int, parent: int = 0, is_thread: bool = False) -> None:
        """Note a new process or thread, before it runs. One child at a time, as a compiler has, stays pinned."""
        if self.pinned:
            has_sibling = parent and parent in self._parents.values()
            self._parents[pid] = parent or self._parents.get(pid, 0)
            if is_thread or has_sibling:
                self.release()
        elif parent and self._core:  # It may have been forked just before its parent was released.
            with contextlib.suppress(OSError):
                if os.sched_getaffinity(pid) == self._core:
                    os.sched_setaffinity(pid, os.sched_getaffinity(parent))

    def died(self, pid: int) -> None:
        self._parents.pop(pid, None)

    def release(self) -> None:
        """Give the task, once it exists, and this process all cores again."""
        if self.pinned and self._parents:
            self._restore([0, *self._parents])

    def end(self) -> None:
        """Release only this process, because the task is gone and its ids may be another's by now."""
        if self.pinned:
            self._restore([0])
        self._core = set()

    def _restore(self, pids: list[int]) -> None:
        self.pinned = False
        for pid in pids:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pid, self._cores)
