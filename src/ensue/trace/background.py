"""Runs lookups that may wait for the traced task itself on other threads.

A task that mounts a FUSE file system, as Apptainer does for its image, also runs its server. If the tracer's only
thread looked at such a mount, it would wait for the server while the server waited for the tracer.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

Finish = Callable[[], None]

_THREADS = 10_000  # Each lookup may wait for a later one, so none may have to wait for a thread.


class Background:
    """Each piece of work returns a function, which the tracer's own thread then calls."""

    def __init__(self) -> None:
        self.finished = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)  # Call `on_finished` when this is readable.
        self._pool: ThreadPoolExecutor | None = None
        self._results: deque[Future[Finish]] = deque()

    def start(self, work: Callable[[], Finish]) -> None:
        if self._pool is None:
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(_THREADS)
        self._pool.submit(work).add_done_callback(self._hand_over)

    def _hand_over(self, result: Future[Finish]) -> None:
        self._results.append(result)
        os.eventfd_write(self.finished, 1)

    def on_finished(self, _: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.finished)
        while self._results:
            self._results.popleft().result()()

    def stop(self) -> None:
        """Let the threads end, which they do once the task's servers are gone. The worker may fork after this."""
        if self._pool:
            self._pool.shutdown()
            self._pool = None
            self._results.clear()
