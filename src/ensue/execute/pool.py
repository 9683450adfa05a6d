"""The engine's side of its workers."""

from __future__ import annotations

import contextlib
import gc
import os
import select
from collections.abc import Callable
from typing import Any

from ensue.execute import channel as channels
from ensue.execute import worker
from ensue.execute.job import Job, Report, Site


class Slot:
    def __init__(self, site: Site, locks: int, host_end: int | None = None, seat: int = 0) -> None:
        self.channel, theirs = channels.pair()
        self.hosts: set[bool] = set()
        self.job: Job | None = None
        self.then: Callable[[Report], None] | None = None
        gc.freeze()  # a collection in the fork would copy every page, and close descriptors that it has reused
        self.pid = os.fork()
        if not self.pid:
            worker.become(site, theirs, host_end, locks, os.getppid() + seat)
        theirs.close()

    def send(self, job: Job, host: Host | None) -> None:
        self.job = job
        extra = [host.channel.fileno()] if host and job.traced not in self.hosts else []
        if extra:
            self.hosts.add(job.traced)
        with contextlib.suppress(ConnectionError):  # `report` says so
            self.channel.send(tuple(job), extra)

    def report(self) -> Report:
        answer = self.channel.receive()
        self.job = None
        if answer is None or answer[2].startswith("Ensue's worker"):
            self.close()
        return Report._make(answer) if answer else Report(1, 0.0, "its worker process was killed")

    def close(self) -> None:
        self.channel.close()
        if self.pid:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.pid, 0)
        self.pid = 0


class Host:
    """A process that has imported the build file, with the worker that traced the import."""

    def __init__(self, site: Site, job: Job) -> None:
        self.channel, theirs = channels.pair()
        os.set_inheritable(theirs.fileno(), True)
        self.slot = Slot(site, 0, theirs.fileno())
        theirs.close()
        self.slot.send(job, None)

    def close(self) -> None:
        self.channel.close()
        self.slot.close()


class Pool:
    """Runs jobs on this machine. Each answer goes to the job's callback, from inside `wait`."""

    def __init__(self, site: Site, locks: int) -> None:
        self.site, self._locks = site, locks
        self._idle: list[Slot] = []
        self._dismissed: list[Slot] = []
        self._busy: dict[int, Slot] = {}
        self._poll = select.poll()
        self._woken, self.waker = os.pipe()
        os.set_blocking(self.waker, False)
        self._poll.register(self._woken, select.POLLIN)

    def __len__(self) -> int:
        return len(self._busy)

    def _slot(self) -> Slot:
        return self._idle.pop() if self._idle else Slot(self.site, self._locks, seat=len(self._busy))

    def submit(self, job: Job, host: Host | None, then: Callable[[Report], None]) -> None:
        slot = self._slot()
        slot.then = then
        slot.send(job, host)
        self._busy[slot.channel.fileno()] = slot
        self._poll.register(slot.channel, select.POLLIN)

    def call(self, job: Job, host: Host | None) -> Report:
        """Run a short job at once, whatever else is running."""
        slot = self._slot()
        slot.send(job, host)
        report = slot.report()
        self._idle += [slot] * bool(slot.pid)
        return report

    def wake(self, *_: Any) -> None:
        """End a `wait` early. Any thread may call this."""
        with contextlib.suppress(OSError):
            os.write(self.waker, b"!")

    def wait(self, seconds: float) -> None:
        for descriptor, _ in self._poll.poll(seconds * 1000):
            if descriptor == self._woken:
                os.read(descriptor, 4096)
                continue
            self._poll.unregister(descriptor)
            slot = self._busy.pop(descriptor)
            report, then = slot.report(), slot.then
            self._idle += [slot] * bool(slot.pid)
            assert then
            then(report)

    def stop(self, at_once: bool) -> None:
        for slot in self._busy.values():
            with contextlib.suppress(OSError):
                slot.channel.send("kill" if at_once else "stop")

    def dismiss(self) -> None:
        """Let idle workers end now, while the engine still has other things to do."""
        while self._idle:
            self._dismissed.append(slot := self._idle.pop())
            slot.channel.close()

    def close(self) -> None:
        slots = [*self._dismissed, *self._idle, *self._busy.values()]
        for slot in slots:
            slot.channel.close()
        for slot in slots:
            slot.close()
        self._idle, self._busy = [], {}
        waker, self.waker = self.waker, -1
        os.close(waker)
        os.close(self._woken)
