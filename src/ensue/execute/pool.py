"""The engine's side of its workers."""

from __future__ import annotations

import contextlib
import gc
import os
import select
from collections.abc import Callable

from ensue.execute import channel as channels
from ensue.execute.job import WORKER_FAILED, Job, Report, Site


class Slot:
    """One worker process."""

    def __init__(self, site: Site, locks: int, host_end: int | None = None, seat: int = 0) -> None:
        from ensue.execute import worker  # A run that executes nothing does not pay for the tracer.

        self.channel, theirs = channels.pair()
        self._hosts: dict[bool, Host] = {}  # Those that the worker knows, by whether they are traced.
        self._env: dict[str, str] | None = None
        gc.freeze()  # A collection in the fork would copy every page, and close descriptors that it has reused.
        self.pid = os.fork()
        if not self.pid:
            worker.become(site, theirs, host_end, locks, os.getppid() + seat)
        theirs.close()

    def knows_another_host(self, job: Job, host: Host | None) -> bool:
        return host is not None and self._hosts.get(job.traced, host) is not host

    def send(self, job: Job, host: Host | None) -> None:
        descriptors = []
        if host and job.traced not in self._hosts:
            self._hosts[job.traced] = host
            descriptors.append(host.channel.fileno())
        if job.env is self._env:
            job = job._replace(env={})
        else:
            self._env = job.env
        with contextlib.suppress(ConnectionError):  # `report` says so.
            self.channel.send(tuple(job), descriptors)

    def report(self) -> Report:
        answer = self.channel.receive()
        report = Report.from_flat(answer) if answer else Report(1, 0.0, "its worker process was killed")
        if answer is None or report.ending.startswith(WORKER_FAILED):
            self.close()
        return report

    def close(self) -> None:
        self.channel.close()
        if self.pid:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.pid, 0)
        self.pid = 0


class Host:
    """A process that has imported the build file. It lives for as long as any process holds both its channels."""

    def __init__(self, channel: channels.Channel, lifeline: channels.Channel, slot: Slot | None = None) -> None:
        """`lifeline` leads to the worker that traced the import, and `slot` is that worker if it is our child."""
        self.channel, self.lifeline, self.slot = channel, lifeline, slot

    @staticmethod
    def start(site: Site, job: Job) -> Host:
        """Begin the import. The slot's next report is about it."""
        channel, theirs = channels.pair()
        os.set_inheritable(theirs.fileno(), True)
        slot = Slot(site._replace(jobserver=()), 0, theirs.fileno())  # It may outlive the run.
        theirs.close()
        slot.send(job, None)
        return Host(channel, slot.channel, slot)

    def close(self) -> None:
        self.channel.close()
        self.lifeline.close()
        if self.slot:
            self.slot.close()


class Pending:
    """A report that is still to come. To the scheduler it is a future."""

    __slots__ = ("_callback", "_report")

    def add_done_callback(self, callback: Callable[[Pending], object]) -> None:
        self._callback = callback

    def set_result(self, report: Report) -> None:
        self._report = report
        self._callback(self)

    def result(self) -> Report:
        return self._report


class Pool:
    """Runs jobs on this machine. Reports arrive from inside `wait`, which is also where the engine sleeps."""

    def __init__(self, site: Site, locks: int) -> None:
        self.site, self._locks = site, locks
        self._idle: list[Slot] = []
        self._dismissed: list[Slot] = []
        self._busy: dict[int, tuple[Slot, Pending]] = {}
        self._poll = select.poll()
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._poll.register(self._woken, select.POLLIN)

    def __len__(self) -> int:
        return len(self._busy)

    def _send(self, job: Job, host: Host | None) -> Slot:
        while self._idle and self._idle[-1].knows_another_host(job, host):  # The build file was imported anew.
            self._idle.pop().close()
        slot = self._idle.pop() if self._idle else Slot(self.site, self._locks, seat=len(self._busy))
        slot.send(job, host)
        return slot

    def _receive(self, slot: Slot) -> Report:
        report = slot.report()
        if slot.pid:
            self._idle.append(slot)
        return report

    def submit(self, job: Job, host: Host | None) -> Pending:
        slot, pending = self._send(job, host), Pending()
        self._busy[slot.channel.fileno()] = slot, pending
        self._poll.register(slot.channel, select.POLLIN)
        return pending

    def call(self, job: Job, host: Host | None) -> Report:
        """Run a short job at once, whatever else is running."""
        return self._receive(self._send(job, host))

    def wake(self) -> None:
        """End a `wait` early. Any thread may call this."""
        with contextlib.suppress(OSError):
            os.write(self._waker, b"!")

    def wait(self, seconds: float) -> None:
        for descriptor, _ in self._poll.poll(seconds * 1000):
            if descriptor == self._woken:
                os.read(descriptor, 4096)
            else:
                self._poll.unregister(descriptor)
                slot, pending = self._busy.pop(descriptor)
                pending.set_result(self._receive(slot))

    def stop(self, at_once: bool) -> None:
        for slot, _ in self._busy.values():
            with contextlib.suppress(OSError):
                slot.channel.send("kill" if at_once else "stop")

    def dismiss(self) -> None:
        """Let idle workers end now, while the engine still has other things to do."""
        for slot in self._idle:
            slot.channel.close()
        self._dismissed += self._idle
        self._idle = []

    def close(self) -> None:
        slots = [*self._dismissed, *self._idle, *(slot for slot, _ in self._busy.values())]
        for slot in slots:
            slot.channel.close()
        for slot in slots:
            slot.close()
        self._idle, self._busy = [], {}
        waker, self._waker = self._waker, -1
        os.close(waker)
        os.close(self._woken)
