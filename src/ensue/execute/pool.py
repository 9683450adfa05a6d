"""The engine's side of its workers."""

from __future__ import annotations

import contextlib
import gc
import marshal
import os
import select
import sys
import time
from _socket import MSG_DONTWAIT
from collections.abc import Callable
from importlib import import_module

from ensue.execute import channel as channels
from ensue.execute.job import HANDED_BACK, WORKER_FAILED, Job, Order, Report, Site
from ensue.execute.spare import Spare

_WORKER = "ensue.execute.worker"
_STALLED_SECONDS = 0.05  # The jobs behind one that has run so long are recalled, for other workers to take.
_QUICKEST_JOB = 0.0005  # Seconds.
# A worker that is sending a large report reads nothing. So a lane's jobs must all fit into the socket's buffer.
_LARGEST_QUEUED = 4096 if sys.platform == "linux" else 0
_KILLED = Report(1, 0.0, "its worker process was killed")
_AHEAD = Job("ahead", "", None, {}, True, "")


def _next_report(worker: channels.Channel) -> Report:
    answer = worker.receive()
    return Report.from_flat(answer) if answer else _KILLED


def _fork_worker(site: Site, locks: int, host_end: int | None, seat: int, early: bool) -> tuple[int, channels.Channel]:
    if not early:
        import_module(_WORKER)  # A run that executes nothing does not pay for the tracer.
    channel, theirs = channels.pair()
    gc.freeze()  # A collection in the fork would copy every page, and close descriptors that it has reused.
    pid = os.fork()
    if not pid:
        try:
            import_module(_WORKER).become(site, theirs, host_end, locks, seat, early)
        finally:
            os._exit(1)
    theirs.close()
    return pid, channel


class Slot:
    """One worker process."""

    def __init__(
        self,
        site: Site,
        locks: int,
        host_end: int | None = None,
        seat: int = 0,
        early: bool = False,
        spare: Spare | None = None,
    ) -> None:
        """An `early` one imports its code and sets up the tracer by itself, while the engine is still deciding."""
        how = site, locks, host_end, os.getpid() + seat, early
        self.pid, self.channel = (spare and spare.assign(*how)) or _fork_worker(*how)
        self._hosts: dict[bool, Host] = {}  # Those that the worker knows, by whether they are traced.
        self._env: dict[str, str] | None = None
        self._caller: dict[str, str] | None = None
        self.pending: dict[int, Pending] = {}  # For a pool: the jobs that are out, by their numbers, in order.
        self.lane = 0
        self.last_heard = 0.0

    def knows_another_host(self, job: Job, host: Host | None) -> bool:
        return host is not None and self._hosts.get(job.traced, host) is not host

    def fork_ahead(self, host: Host) -> None:
        """Have the process of the first traced job forked now, unless this worker has met a traced host before."""
        if True not in self._hosts:
            self.send(_AHEAD, host)

    def send(self, job: Job, host: Host | None, number: int = 0) -> bool:
        """Returns False if the job is too large to wait behind others."""
        env, caller = {} if job.env is self._env else job.env, {} if job.caller is self._caller else job.caller
        body = marshal.dumps(tuple(job._replace(env=env, caller=caller, number=number)))
        if self.pending and len(body) > _LARGEST_QUEUED:
            return False
        self._env, self._caller = job.env, job.caller or self._caller
        descriptors = []
        if host and job.traced not in self._hosts:
            self._hosts[job.traced] = host
            descriptors.append(host.channel.fileno())
        with contextlib.suppress(ConnectionError):  # `report` says so.
            self.channel.send_encoded(body, descriptors)
        return True

    def order(self, order: Order) -> None:
        with contextlib.suppress(OSError):
            self.channel.send(order)

    def report(self) -> Report:
        report = _next_report(self.channel)
        if report is _KILLED or report.ending.startswith(WORKER_FAILED):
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
    def start(site: Site, job: Job, libraries: Host | None = None, spare: Spare | None = None) -> Host:
        """Begin the import, in a fork of `libraries` if that is given. The slot's next report is about it."""
        channel, theirs = channels.pair()
        os.set_inheritable(theirs.fileno(), True)
        if job is _AHEAD:
            theirs.socket.send(b"!")  # See `claim`.
        slot = Slot(site._replace(jobserver=()), 0, theirs.fileno(), spare=spare)  # It may outlive the run.
        theirs.close()
        slot.send(job, libraries)
        return Host(channel, slot.channel, slot)

    @staticmethod
    def standby(site: Site, libraries: Host) -> Host:
        """Fork a library host, with all that it takes to trace the fork, for a later run to `claim`."""
        return Host.start(site._replace(run="standby"), _AHEAD, libraries)

    def claim(self, job: Job) -> bool:
        """Begin the import in a standby. Several runs may hold it, and only the one that gets its byte may use it."""
        try:
            if not self.channel.socket.recv(1, MSG_DONTWAIT):
                return False
            self.lifeline.send(tuple(job))
        except OSError:
            return False
        return True

    def report(self) -> Report:
        """Wait for the import."""
        return self.slot.report() if self.slot else _next_report(self.lifeline)

    def close(self) -> None:
        self.channel.close()
        self.lifeline.close()
        if self.slot:
            self.slot.close()


class Pending:
    """A report that is still to come. To the scheduler it is a future."""

    def __init__(self, report: Report | None = None) -> None:
        self._report = report
        self._callback: Callable[[Pending], object] | None = None

    def add_done_callback(self, callback: Callable[[Pending], object]) -> None:
        self._callback = callback
        if self._report:
            callback(self)

    def set_result(self, report: Report) -> None:
        self._report = report
        if self._callback:
            self._callback(self)

    def result(self) -> Report:
        assert self._report
        return self._report


class Pool:
    """Runs jobs on this machine. Reports arrive from inside `wait`, which is also where the engine sleeps."""

    def __init__(self, site: Site, locks: int, spare: Spare | None = None) -> None:
        self.site, self._locks, self.spare = site, locks, spare
        self._idle: list[Slot] = []
        self._dismissed: list[Slot] = []
        self._busy: dict[int, Slot] = {}  # By descriptor.
        self._count = 0
        self._poll = select.poll()
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._poll.register(self._woken, select.POLLIN)

    def __len__(self) -> int:
        return len(self._busy)

    def expect_work(self) -> None:
        """Start a worker now, on another core, for traced commands that will probably follow."""
        if not self._idle and not self._busy:
            self._idle.append(Slot(self.site, self._locks, early=True, spare=self.spare))

    def expect_a_function(self, host: Host | None) -> None:
        """Start a worker now, on another core. With a traced host, it also forks the process for a function."""
        if not self._idle and not self._busy:
            from ensue.trace.probe import support

            support()  # The worker inherits the answer.
            self._idle.append(Slot(self.site, self._locks, spare=self.spare))
        if self._idle and host:
            self._idle[-1].fork_ahead(host)

    def _idle_slot(self, job: Job, host: Host | None) -> Slot:
        while self._idle and self._idle[-1].knows_another_host(job, host):  # The build file was imported anew.
            self._idle.pop().close()
        return self._idle.pop() if self._idle else Slot(self.site, self._locks, seat=len(self._busy), spare=self.spare)

    def _slot_of(self, lane: int) -> Slot | None:
        for slot in self._busy.values():
            if slot.lane == lane:
                return slot
        return None

    def submit(self, job: Job, host: Host | None) -> Pending:
        slot = self._slot_of(job.lane) if job.lane else None
        if slot is None:
            slot = self._idle_slot(job, host)
            slot.lane, slot.last_heard = job.lane, time.monotonic()
            self._busy[slot.channel.fileno()] = slot
            self._poll.register(slot.channel, select.POLLIN)
        self._count += 1
        if slot.knows_another_host(job, host) or not slot.send(job, host, self._count):
            return Pending(Report(1, 0.0, HANDED_BACK))
        slot.pending[self._count] = Pending()
        return slot.pending[self._count]

    def call(self, job: Job, host: Host | None) -> Report:
        """Run a short job at once, whatever else is running."""
        slot = self._idle_slot(job, host)
        slot.send(job, host)
        report = slot.report()
        if slot.pid:
            self._idle.append(slot)
        return report

    def wake(self) -> None:
        """End a `wait` early. Any thread may call this."""
        with contextlib.suppress(OSError):
            os.write(self._waker, b"!")

    def wait(self, seconds: float) -> None:
        lengths = [len(slot.pending) for slot in self._busy.values()]
        if seconds and max(lengths, default=0) > 1:
            # While every worker has work in hand, reports are left to gather. Each waking disturbs a running task.
            time.sleep(_QUICKEST_JOB * (min(lengths) - 1))
            seconds = min(seconds, _STALLED_SECONDS)
        while events := self._poll.poll(seconds * 1000):
            seconds = 0
            for descriptor, _ in events:
                if descriptor == self._woken:
                    os.read(descriptor, 4096)
                else:
                    self._receive(descriptor)
        for slot in self._busy.values():
            if len(slot.pending) > 1 and time.monotonic() - slot.last_heard > _STALLED_SECONDS:
                slot.order("recall")
                slot.last_heard = time.monotonic()

    def _receive(self, descriptor: int) -> None:
        slot = self._busy[descriptor]
        report, slot.last_heard = slot.report(), time.monotonic()
        slot.pending.pop(report.number or next(iter(slot.pending))).set_result(report)
        while slot.pending and not slot.pid:
            slot.pending.popitem()[1].set_result(Report(1, 0.0, HANDED_BACK))
        if not slot.pending:
            self._poll.unregister(descriptor)
            del self._busy[descriptor]
            if slot.pid:
                self._idle.append(slot)

    def recall(self) -> None:
        """Have no further job started."""
        for slot in self._busy.values():
            if len(slot.pending) > 1:
                slot.order("recall")

    def stop(self, at_once: bool) -> None:
        for slot in self._busy.values():
            slot.order("kill" if at_once else "stop")

    def dismiss(self) -> None:
        """Let idle workers end now, while the engine still has other things to do."""
        for slot in self._idle:
            slot.channel.close()
        self._dismissed += self._idle
        self._idle = []

    def close(self) -> None:
        slots = [*self._dismissed, *self._idle, *self._busy.values()]
        for slot in slots:
            slot.channel.close()
        for slot in slots:
            slot.close()
        self._idle, self._busy = [], {}
        waker, self._waker = self._waker, -1
        os.close(waker)
        os.close(self._woken)
