"""The threads that talk to a shared cache, and the watchdog that gives up on it.

A thread can be stuck where nothing interrupts it: on a dead network disk, in a name lookup or behind a helper program.
So deadlines are kept from outside. The watchdog resolves the futures, and the threads, which are daemons, are left
behind.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ensue.store.errors import Unusable
from ensue.store.futures import pending, ready, resolve
from ensue.store.speed import SpeedMonitor

T = TypeVar("T")

# Large files have threads of their own, so that lookups and small files never wait behind them.
SMALL_THREADS = 64
LARGE_THREADS = 4
LARGE = 4 << 20
MOST_BUFFERED = 16 << 20  # No backend takes more than this of one upload ahead of the server.
_FAILURES_IN_A_ROW = 3
_TICK = 0.1


class Job:
    """One piece of work for a pool. The work reports its progress here, and is interrupted here once given up."""

    def __init__(self, pool: TransferPool, work: Callable[[Job], Any], size: int) -> None:
        self.work = work
        self.size = size
        self.future: Future[Any] = pending()
        self.silence = 0.0  # seconds without progress that the other jobs' traffic does not explain
        self.sent = 0
        self.unconfirmed = 0
        self._pool = pool

    def report_progress(self, count: int) -> None:
        """Report bytes that were received, or processed on this machine. Raises Unusable."""
        self._pool.record_progress(self, count, 0)

    def report_sent(self, count: int, buffer_size: int) -> None:
        """Report bytes that were handed to a backend which can hold back `buffer_size` of them. Raises Unusable."""
        self.sent += count
        self._pool.record_progress(self, count, min(self.sent, buffer_size) - self.unconfirmed)


class _Queue:
    """The jobs of one class of size."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.waiting: deque[Job] = deque()
        self.running: set[Job] = set()


class TransferPool:
    """Runs the transfers of one direction. A job that fails or is given up results in None.

    `on_trouble` gets the cause of each failure, and whether the pool has stopped because of it.
    """

    def __init__(self, timeout: float, on_trouble: Callable[[str, bool], None], uploads: bool) -> None:
        self.stopped = False
        self._timeout = timeout
        self._on_trouble = on_trouble
        self._uploads = uploads
        self._awaited = not uploads  # Nothing waits for an upload until `finish` is called.
        self._speed = SpeedMonitor(timeout)
        self._small = _Queue(SMALL_THREADS)
        self._large = _Queue(LARGE_THREADS)
        self._bytes_admitted = 0
        self._failures = 0
        self._has_watchdog = False
        self._lock = threading.Condition()

    def run(self, work: Callable[[Job], T], size: int = 0) -> Future[T | None]:
        """Queue work that moves about `size` bytes."""
        job = Job(self, work, size)
        with self._lock:
            if self.stopped:
                return ready(None)
            self._queue_of(job).waiting.append(job)
            admitted = self._admit()
            needs_watchdog = not self._has_watchdog
            self._has_watchdog = True
        if needs_watchdog:
            self._start_thread(self._watch)
        for one in admitted:
            self._start_thread(self._work, one)
        return job.future

    def sizes(self) -> list[int]:
        """Return the sizes of the files that are queued or under way."""
        with self._lock:
            return [job.size for job in self._jobs() if job.size]

    def finish(self, seconds: float) -> bool:
        """Wait for the jobs, and tell whether they ended in that time."""
        with self._lock:
            self._awaited = True
            return self._lock.wait_for(self._is_idle, seconds)

    def stop(self) -> None:
        """Give up all jobs, present and future."""
        with self._lock:
            self.stopped = True
            jobs = self._jobs()
            self._small = _Queue(SMALL_THREADS)
            self._large = _Queue(LARGE_THREADS)
            self._lock.notify_all()
        for job in jobs:
            resolve(job.future, None)

    def record_progress(self, job: Job, count: int, unconfirmed: int) -> None:
        """Take a job's report of progress. Raises Unusable."""
        with self._lock:
            if self.stopped:
                raise Unusable("it was given up")
            job.silence = 0.0
            job.unconfirmed += unconfirmed
            self._speed.record_progress(count, unconfirmed)

    def _queue_of(self, job: Job) -> _Queue:
        return self._large if job.size > LARGE else self._small

    def _jobs(self) -> list[Job]:
        return [*self._small.running, *self._large.running, *self._small.waiting, *self._large.waiting]

    def _is_idle(self) -> bool:
        # A job waits only while another of its queue runs.
        return not self._small.running and not self._large.running

    def _admit(self) -> list[Job]:
        """Mark as running the jobs that may start now, and return them. The caller holds the lock."""
        admitted = []
        for queue in (self._small, self._large):
            while queue.waiting and len(queue.running) < queue.threads:
                size = min(queue.waiting[0].size, MOST_BUFFERED)
                if self._uploads and queue.running and self._bytes_admitted + size > self._speed.window():
                    break
                job = queue.waiting.popleft()
                queue.running.add(job)
                self._bytes_admitted += size
                admitted.append(job)
        return admitted

    def _start_thread(self, target: Callable[..., None], *arguments: object) -> None:
        try:
            threading.Thread(target=target, args=arguments, daemon=True).start()
        except RuntimeError as error:  # The system allows no more threads.
            self._give_up(str(error))

    def _work(self, job: Job) -> None:
        """Run a job, and then those that its end makes room for."""
        while True:
            # The future's callbacks queue the work that follows before this job ends, so `finish` sees no gap.
            resolve(job.future, self._attempt(job))
            with self._lock:
                self._queue_of(job).running.discard(job)
                self._bytes_admitted -= min(job.size, MOST_BUFFERED)
                admitted = self._admit()
                if self._is_idle():
                    self._lock.notify_all()
            if not admitted:
                return
            job, *others = admitted
            for other in others:
                self._start_thread(self._work, other)

    def _attempt(self, job: Job) -> Any:
        started = time.monotonic()
        try:
            result = job.work(job)
        except Exception as error:  # Libraries and helper programs fail in ways that no list foresees.
            self._record_failure(job, error)
            return None
        with self._lock:
            self._failures = 0
            self._speed.record_end(job.unconfirmed, confirmed=job.sent)
            self._speed.record_answer(time.monotonic() - started)
        return result

    def _record_failure(self, job: Job, error: Exception) -> None:
        with self._lock:
            self._speed.record_end(job.unconfirmed, confirmed=0)
            if not isinstance(error, Unusable):
                self._failures += 1
            hopeless = self._failures >= _FAILURES_IN_A_ROW
        cause = str(error) or type(error).__name__
        if hopeless:
            self._give_up(cause)
        elif not self.stopped:
            self._on_trouble(cause, False)

    def _give_up(self, cause: str) -> None:
        if not self.stopped:
            self._on_trouble(cause, True)
            self.stop()

    def _watch(self) -> None:
        while True:
            # This counts ticks and does not read the clock, so that a suspended process is not taken for a stall.
            time.sleep(_TICK)
            with self._lock:
                if self._is_idle():
                    self._has_watchdog = False
                    return
                stalled = self._tick()
            if stalled:
                self._give_up(f"it stalled or was too slow for {self._timeout:g} s, the setting remote_timeout")

    def _tick(self) -> bool:
        """Let one tick pass, and tell whether that uses up the time of the line or of one job."""
        running = self._small.running | self._large.running
        if not self._speed.is_busy():
            for job in running:
                job.silence += _TICK
        self._speed.record_time(_TICK, self._awaited)
        return self._speed.is_too_slow() or any(job.silence > self._timeout for job in running)
