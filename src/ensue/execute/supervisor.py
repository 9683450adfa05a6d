"""Starts a task's first process, follows all that it starts, keeps their output, and ends them when told to.

While a task runs, a timer's signal handler drains the pipes, watches the clock and listens to the engine.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import os
import select
import sys
import time
from typing import Any

from ensue.execute import channel as channels
from ensue.execute import launcher
from ensue.execute.channel import Channel
from ensue.execute.output import Log, Pipe
from ensue.trace.recorder import Recorder

TICK = 0.02
_LINGER = 0.25  # for children that outlive the task, such as the `tee` of a process substitution, to finish
_LEASHED = 0.25  # seconds; by then a compiler or an interpreter has opened most of its files
_NEVER = float("inf")


class Supervisor:
    """The processes of one worker. Call `begin`, then `run`, then `end`, for each task."""

    def __init__(self, engine: Channel, grace: float, host_end: int | None, seat: int) -> None:
        self._engine, self._grace, self._host_end, self._seat = engine, grace, host_end, seat
        self.hosts: dict[bool, Channel] = {}  # By whether they are traced.
        self.ending = ""  # Why Ensue ended the task, if it did.
        self.orphaned = False  # The engine has died.
        self._output, self._stdout = Pipe(), Pipe()
        self._launchers: dict[tuple[bool, bool], tuple[int, Channel]] = {}
        self._tracer: Any = None
        self._log = Log("", [])
        self._captured: list[bytes] = []
        self._group = 0
        self._free_at = 0.0
        self._stop_at, self._kill_at = _NEVER, _NEVER
        self._ticking = False
        self._listener = select.poll()
        self._listener.register(engine, select.POLLIN)
        signal.signal(signal.SIGALRM, self._tick)

    def begin(self, log: Log, timeout: float) -> None:
        now = time.monotonic()
        self._log, self._captured = log, []
        self.ending, self._stop_at, self._kill_at = "", now + timeout if timeout else _NEVER, _NEVER
        self._free_at = now + _LEASHED

    def run(
        self, request: Any, forked: bool, traced: bool, recorder: Recorder, cwd: str, spin: bool, ready: str
    ) -> int:
        """Have a launcher start the request, and return its wait status.

        An untraced host stays alive, and counts as done once the file `ready` exists.
        """
        pid, channel = self._launcher(forked, traced)
        os.set_blocking(self._output.writer, True)  # an earlier task may have changed it
        if traced:
            self._tracer.leash.hold(pid, self._seat)
        channel.send(request)
        signal.setitimer(signal.ITIMER_REAL, TICK, TICK)
        if traced:
            try:
                return self._tracer.follow(pid, recorder, cwd, self._linger, spin) or 0
            finally:
                self._tracer.leash.drop()
        return self._wait(channel, ready)

    def end(self) -> bytes:
        """Finish the log, and return what the task printed as its result."""
        signal.setitimer(signal.ITIMER_REAL, 0, 0)
        self._drain(last=True)
        return b"".join(self._captured)

    def keep_host(self, traced: bool) -> None:
        """Stay with a host that has finished its import, until the engine lets go of it."""
        self._log = Log("", [])
        if traced:  # the host's own threads still stop for the tracer
            import fcntl

            signal.signal(signal.SIGIO, lambda *_: sys.exit())
            # Python holds a signal that comes just before a wait until the wait ends, so each must end soon.
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
            fcntl.fcntl(self._engine, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self._engine, fcntl.F_SETFL, os.O_ASYNC)
            if not self._listener.poll(0):
                with contextlib.suppress(ChildProcessError):
                    self._tracer.follow(0, None, "", lambda: None)
        self._engine.receive()

    def close(self) -> None:
        self._signal(signal.SIGKILL)

    def _wait(self, channel: Channel, ready: str) -> int:
        self._group = channel.receive() or 0
        while ready and not select.select([channel], [], [], 0.002)[0]:
            if os.path.exists(ready):
                return 0
        status = channel.receive()
        self._signal(signal.SIGKILL)
        self._group = 0
        if status is None:
            raise ChildProcessError("the process that starts tasks has died")
        return int(status)

    def _launcher(self, forked: bool, traced: bool) -> tuple[int, Channel]:
        if (forked, traced) not in self._launchers:
            if traced:
                from ensue.trace import syscalls, tracer

                self._tracer = self._tracer or tracer.Tracer()
            mine, theirs = channels.pair()
            if forked:
                self.hosts[traced].send(os.getpid(), [theirs.fileno(), self._output.writer])
            elif not os.fork():
                os.dup2(self._output.writer, 1)
                os.dup2(self._output.writer, 2)
                channels.close_all_but([theirs.fileno(), self._stdout.writer, self._host_end or 0])
                if traced:
                    syscalls.install_filter()
                theirs.send(os.getpid())
                launcher.serve(theirs, traced, launcher.spawner(self._stdout.writer))
            theirs.close()
            if (pid := mine.receive()) is None:
                raise ChildProcessError("the process that imported the build file has died")
            if traced:
                tracer.seize(pid)
            self._launchers[forked, traced] = pid, mine
        return self._launchers[forked, traced]

    def give_up(self, why: str) -> None:
        """End the task and the launchers, after something went wrong on this side."""
        self.ending = why
        self._signal(signal.SIGKILL)
        for pid, channel in self._launchers.values():
            channel.close()
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self._launchers.clear()
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, 0x40000000 if self._tracer else 0)
                if os.WIFSTOPPED(status):
                    os.kill(pid, signal.SIGKILL)
        self._tracer, self._group = None, 0

    def _linger(self) -> None:
        if not self.ending:
            self._kill_at = time.monotonic() + _LINGER

    def _tick(self, *_: object) -> None:
        if self._ticking:
            return
        self._ticking = True
        try:
            self._drain()
            now, order = time.monotonic(), ""
            if self._tracer and now >= self._free_at:
                self._tracer.leash.let_go()
            if not self.orphaned and self._listener.poll(0):
                order = self._engine.receive()
                self.orphaned = order is None
            if not self.ending and (order or self.orphaned or now >= self._stop_at):
                self.ending = "timeout" if now >= self._stop_at else "stopped"
                self._kill_at = min(self._kill_at, now + self._grace)
                self._signal(signal.SIGTERM)
            if order == "kill" or now >= self._kill_at:
                self._kill_at = now
                self._signal(signal.SIGKILL)
        finally:
            self._ticking = False

    def _signal(self, number: int) -> None:
        if self._group:
            with contextlib.suppress(OSError):
                os.killpg(self._group, number)
        elif self._tracer:
            self._tracer.signal(number)

    def _drain(self, last: bool = False) -> None:
        result = self._stdout.drain()
        if result:
            self._captured.append(result)
        self._log.write(result + self._output.drain(), last)
