"""Keeps a task on its tracer's core for its first moments.

Tracer and task take turns, and Linux would put each new process and program on another core, whose caches are cold and
which must be woken. With ptrace stops, that waking is paid for every call. A task must never notice, so it is released
before it can ask which cores it has, when it starts a thread or a second child, and after a short time.
"""

from __future__ import annotations

import contextlib
import os

from ensue.trace import syscalls

_SECONDS_WITH_STOPS = 0.25  # By then a compiler or an interpreter has opened most of its files.
_SECONDS_WITH_NOTIFICATIONS = 0.005  # These keep both on one core by themselves, once the program has started.


class Affinity:
    """Pins the processes of one task at a time."""

    def __init__(self) -> None:
        self.timer = syscalls.timer_descriptor()  # Call `on_timer` when this is readable.
        self.pinned = False
        self._cores = sorted(os.sched_getaffinity(0))
        self._parents: dict[int, int] = {}  # of the live processes
        self._core: set[int] = set()
        self._is_tracer_pinned = False
        self._has_chosen = False  # The task has set the cores of one of its processes.

    def pin_with_tracer(self, launcher: int, seat: int) -> None:
        """Pin a task whose calls are ptrace stops, and this process. Neighbouring seats get different cores."""
        self._pin(launcher, self._cores[seat % len(self._cores)], _SECONDS_WITH_STOPS)
        self._is_tracer_pinned = True
        _set_cores(0, self._core)

    def pin_beside_tracer(self, launcher: int) -> None:
        """Pin a task whose calls are notifications to the core on which this process happens to be."""
        self._pin(launcher, syscalls.libc.sched_getcpu(), _SECONDS_WITH_NOTIFICATIONS)

    def _pin(self, launcher: int, core: int, seconds: float) -> None:
        """The launcher's next child inherits its core."""
        self._core, self._parents = {core}, {}
        self.pinned, self._has_chosen = True, False
        _set_cores(launcher, self._core)
        syscalls.set_timer(self.timer, seconds)

    def on_timer(self, _: int) -> None:
        self.release()
        syscalls.set_timer(self.timer, _SECONDS_WITH_NOTIFICATIONS if self.pinned else 0)  # It may not be born yet.

    def born(self, pid: int, parent: int = 0, is_thread: bool = False) -> None:
        """Note a new process or thread: without its parent before it runs, and with it when the parent reports it.

        These come in either order. One child at a time, as a compiler has, stays pinned.
        """
        if self.pinned:
            has_sibling = parent and parent in self._parents.values()
            self._parents[pid] = parent or self._parents.get(pid, 0)
            if is_thread or has_sibling:
                self.release()
        elif self._core:  # It may have been forked just before its parent was released.
            with contextlib.suppress(OSError):
                if os.sched_getaffinity(pid) != self._core:
                    return
                if not self._has_chosen:
                    os.sched_setaffinity(pid, self._cores)
                elif parent:
                    os.sched_setaffinity(pid, os.sched_getaffinity(parent))

    def died(self, pid: int) -> None:
        self._parents.pop(pid, None)

    def release(self, to_choose: bool = False) -> None:
        """Give the task, once it exists, all cores again. With `to_choose`, it is about to set its own."""
        self._has_chosen |= to_choose
        if self.pinned and self._parents:
            for pid in self._parents:
                _set_cores(pid, self._cores)
            self._unpin()

    def end(self) -> None:
        """Release only this process, because the task is gone and its ids may be another's by now."""
        self._unpin()
        self._core = set()

    def _unpin(self) -> None:
        if self._is_tracer_pinned:
            _set_cores(0, self._cores)
        self.pinned = self._is_tracer_pinned = False


def _set_cores(pid: int, cores: set[int] | list[int]) -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(pid, cores)
