"""Threads that talk to a shared cache, and the watch that gives up on it.

A thread can be stuck where nothing interrupts it (a dead network disk, a name lookup, a helper program). So deadlines
are kept from outside: the watch answers the futures, and the threads, which are daemons, are left behind.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from ensue.store.errors import Unusable

T = TypeVar("T")
U = TypeVar("U")

SMALL_THREADS, LARGE_THREADS, LARGE = 64, 4, 4 << 20
_SLOWEST = 128 << 10  # bytes a second, over all transfers together
_PROMPT = 1.0  # seconds
_STRIKES = 3
_TICK = 0.1


class Job:
    def __init__(self, pool: TransferPool, work: Callable[[Job], Any], size: int) -> None:
        self.pool, self.work, self.size = pool, work, size
        self.future: Future[Any] = promise()
        self.left: float | None = None  # seconds until it counts as stalled; None while it is queued

    def moved(self, count: int) -> None:
        """Report progress, which earns time."""
        if self.pool.stopped:
            raise Unusable("it was given up")
        self.left = self.pool.timeout + count / _SLOWEST
        self.pool.earn(count / _SLOWEST, self.left)


class TransferPool:
    """Does the work of one direction. A job that fails or is given up results in None.

    `patience` drains while the caller is waiting, and is refilled by bytes moved and by prompt answers. That bounds the
    time lost to a cache which answers everything, but slowly.
    """

    def __init__(self, timeout: float, trouble: Callable[[str, bool], None], awaited: bool) -> None:
        self.timeout, self.awaited, self.stopped = timeout, awaited, False
        self._trouble, self._patience, self._strikes = trouble, timeout, 0
        self._jobs: set[Job] = set()
        self._queues: dict[int, deque[Job]] = {SMALL_THREADS: deque(), LARGE_THREADS: deque()}
        self._threads = dict.fromkeys(self._queues, 0)
        self._lock = threading.Condition()
        self._watched = False

    def run(self, work: Callable[[Job], T], size: int = 0) -> Future[T | None]:
        job, lane = Job(self, work, size), LARGE_THREADS if size > LARGE else SMALL_THREADS
        with self._lock:
            if self.stopped:
                return ready(None)
            self._jobs.add(job)
            self._queues[lane].append(job)
            hire, watch = self._threads[lane] < lane, not self._watched
            self._threads[lane] += hire
            self._watched = True
        try:
            if watch:
                threading.Thread(target=self._watch, daemon=True).start()
            if hire:
                threading.Thread(target=self._work, args=(lane,), daemon=True).start()
        except RuntimeError as error:  # the system allows no more threads
            self._give_up(str(error))
        return job.future

    def sizes(self) -> list[int]:
        with self._lock:
            return [job.size for job in self._jobs if job.size]

    def earn(self, seconds: float, most: float) -> None:
        self._patience = max(self._patience, min(self._patience + seconds, most))

    def finish(self, seconds: float) -> bool:
        """Wait for the jobs, and tell whether they ended in that time."""
        self.awaited = True
        with self._lock:
            return self._lock.wait_for(lambda: not self._jobs, seconds)

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
            jobs, self._jobs = self._jobs, set()
            for queue in self._queues.values():
                queue.clear()
            self._lock.notify_all()
        for job in jobs:
            _settle(job.future, None)

    def _give_up(self, why: str) -> None:
        if not self.stopped:
            self._trouble(why, True)
            self.stop()

    def _work(self, lane: int) -> None:
        while True:
            with self._lock:
                if not self._queues[lane]:
                    self._threads[lane] -= 1
                    return
                job = self._queues[lane].popleft()
            # What follows from the result is queued before the job ends, so `finish` sees no gap.
            _settle(job.future, self._attempt(job))
            with self._lock:
                self._jobs.discard(job)
                if not self._jobs:
                    self._lock.notify_all()

    def _attempt(self, job: Job) -> Any:
        started, job.left = time.monotonic(), self.timeout
        try:
            result = job.work(job)
        except Exception as error:  # libraries and helper programs fail in ways that no list foresees
            self._strikes += not isinstance(error, Unusable)
            why = str(error) or type(error).__name__
            if self._strikes >= _STRIKES:
                self._give_up(why)
            elif not self.stopped:
                self._trouble(why, False)
            return None
        self._strikes = 0
        if time.monotonic() - started < _PROMPT:
            self.earn(_PROMPT, self.timeout)
        return result

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK)  # Ticks are counted, not the clock read: a suspended process is not a stalled cache.
            with self._lock:
                if not (jobs := list(self._jobs)):
                    self._watched = False
                    return
            self._patience -= _TICK * self.awaited
            for job in jobs:
                if job.left is not None:
                    job.left -= _TICK
            if self._patience < 0 or any(job.left is not None and job.left < 0 for job in jobs):
                self._give_up(f"it stalled or was too slow for {self.timeout:g} s, the setting remote_timeout")


def promise() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # Callers share futures, so none may cancel one.
    return future


def _settle(future: Future[T], result: T) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_result(result)


def ready(result: T) -> Future[T]:
    _settle(future := promise(), result)
    return future


def after(futures: Sequence[Future[T]], step: Callable[[list[T]], U | Future[U]]) -> Future[U]:
    """Call `step` with the results once all are there. No thread waits meanwhile, so none can starve another."""
    result, left, lock = promise(), len(futures) + 1, threading.Lock()

    def arrive(_: object) -> None:
        nonlocal left
        with lock:
            left -= 1
            if left:
                return
        outcome = step([future.result() for future in futures])
        if isinstance(outcome, Future):
            outcome.add_done_callback(lambda done: _settle(result, done.result()))
        else:
            _settle(result, outcome)

    for future in futures:
        future.add_done_callback(arrive)
    arrive(None)
    return result
