"""Starts a task's first process, follows all that it starts, keeps their output, and ends them when told to.

While a task runs, one event loop serves the tracer, drains the pipes, listens to the engine and watches the clock.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import os
import select
import time
from collections.abc import Callable
from typing import Any

from ensue.errors import EnsueError
from ensue.execute import command, leftovers
from ensue.execute.inbox import Inbox
from ensue.execute.job import Job, Site
from ensue.execute.launcher import NOT_STARTED, Launcher
from ensue.execute.launchers import Kind, Launchers
from ensue.execute.leftovers import Leftovers
from ensue.execute.messages import FORK_AHEAD
from ensue.execute.output import Capture, Log, Streams
from ensue.trace import probe, syscalls
from ensue.trace.compilers import Compilers
from ensue.trace.recorder import Recorder
from ensue.trace.tracer import Tracer

_NEVER = float("inf")
_LOOK_FOR_READY = 0.002  # seconds between looks for the file with which an untraced host says that it is ready
_SAY_WHY_AFTER = 1.0  # seconds of waiting for what a task has left behind


class Supervisor:
    """The processes of one worker. Call `begin`, then `run`, then `end`, for each task."""

    def __init__(self, inbox: Inbox, site: Site, host_end: int | None, seat: int) -> None:
        """Workers with neighbouring `seat`s prefer different cores."""
        self.ending = ""  # why Ensue ended the task, if it did
        self._inbox, self._grace, self._seat = inbox, site.grace, seat
        self._streams = Streams()
        self._launchers = Launchers(self._streams, inbox.hosts, host_end, site)
        self._tracer: Tracer | None = None
        self._compilers, self._epoch = Compilers(), ""
        self._group = 0  # the process group of an untraced task
        self._forked_ahead_by: Launcher | None = None
        self._merged = False
        self._terminal: int | None = None
        self._outputs: list[str] = []
        self._stop_at = self._kill_at = _NEVER
        self._poll = select.poll()
        self._only_calls: list[tuple[int, int]] = []  # what `poll` says if just the task's listener is ready
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._watch(inbox.fileno(), self._on_order)
        for descriptor in self._streams.descriptors():
            self._watch(descriptor, self._streams.drain)
        # The tracer reads this signal from a descriptor. It is blocked now so that every later thread blocks it too.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])

    def expect_a_command(self) -> None:
        if not probe.support().refusal:
            self._launcher(Kind(forked=False, traced=True))

    def expect_a_fork(self) -> None:
        """Have the process for the next job forked from the traced host now."""
        try:
            launcher, tracer = self._launcher(Kind(forked=True, traced=True)), self._tracer
            assert tracer
            if launcher.listener is not None:  # With ptrace stops, the process must inherit its core.
                self._forked_ahead_by = launcher
                tracer.expect_fork(launcher.pid)
                launcher.start(FORK_AHEAD, merged=False, terminal=None)
                self._serve(lambda: tracer.has_forked or tracer.done)
                self._serve(self._inbox.has_news)
        except OSError as error:  # The job, if one comes, meets it again and reports it.
            self.give_up(str(error))

    def _settle_fork_ahead(self, launcher: Launcher, tracer: Tracer) -> None:
        """Kill the process that was forked ahead, unless it is this launcher's."""
        forked_by, self._forked_ahead_by = self._forked_ahead_by, None
        tracer.on_events(tracer.events)  # It may have been killed while it waited.
        if forked_by is not launcher:
            tracer.signal(signal.SIGKILL)
            self._serve(lambda: not tracer.live)

    def release_host(self, needs_tracer: bool) -> bool:
        """Close the listener of a host that is ready, since a fork can have no listener while it inherits one.

        The host can then name no file any more. Returns False if it needs to, or has left a process that may.
        """
        for kind, launcher in self._launchers.made.items():
            if self._tracer and launcher.listener is not None:
                if needs_tracer or self._tracer.has_other_processes():
                    return False
                self._unwatch(launcher.listener)
                os.close(launcher.listener)
                self._launchers.made[kind] = launcher._replace(listener=None)
        return True

    def begin(self, job: Job, log: Log, spill_path: str) -> None:
        """`spill_path` is where a command's standard output goes if that is its result, and is large."""
        prints_its_result = job.kind == "command" and not job.outputs and not job.merged
        self._streams.begin(log, Capture(spill_path) if prints_its_result else None)
        if job.epoch != self._epoch:
            self._compilers, self._epoch = Compilers(), job.epoch
        self._merged = job.merged
        self._terminal = self._streams.terminal() if job.colour else None
        self._outputs = [path for path, _ in job.outputs]
        self.ending = ""
        self._stop_at = time.monotonic() + job.timeout if job.timeout else _NEVER
        self._kill_at = _NEVER

    def run(
        self, request: Any, forked: bool, traced: bool, recorder: Recorder, cwd: str, spin: bool, ready: str
    ) -> int:
        """Have a launcher start the request, and return its wait status.

        An untraced host stays alive, and counts as done once the file `ready` exists.
        """
        hides_readlink = False
        if traced and not forked:
            program, argv, _, env, _ = request
            hides_readlink = self._compilers.may_hide_readlink(
                program, argv, env, cwd, recorder.observations.scope.places
            )
        kind = Kind(forked, traced, hides_readlink)
        launcher = self._launcher(kind)

        def attempt(request: Any) -> tuple[int, str]:
            if not forked:
                request = self._launchers.shortened(kind, request)
            if traced:
                status = self._run_traced(kind, request, recorder, cwd, spin)
            else:
                status = self._run_untraced(launcher, request, recorder, ready)
            if forked or status != NOT_STARTED or self.ending:
                return status, ""
            launcher.ask_for_error()
            return status, self._receive(launcher)

        status, error = attempt(request)
        if error:
            # bash has its own ways with a script that lacks a `#!` line, and its own messages and exit statuses.
            status, error = attempt(command.through_bash(request, recorder))
        self.ending = self.ending or error
        if hides_readlink:
            self._compilers.links.note(recorder)
        return status

    def end(self) -> tuple[bytes, dict[str, Any]]:
        """Finish the log, and return what the task printed as its result: see `Capture.finish`."""
        streams = self._streams
        streams.drain()
        streams.log.close()
        try:
            return streams.capture.finish() if streams.capture else (b"", {})
        except EnsueError as error:
            self.ending = self.ending or str(error)
            return b"", {}

    def keep_host(self, traced: bool) -> None:
        """Stay with a host that has finished its import, and serve its threads, until the engine lets go of it."""
        self._streams.begin(Log("", []), None)
        self._stop_at = self._kill_at = _NEVER
        self.ending = ""
        with contextlib.suppress(ChildProcessError):
            self._serve(lambda: self._inbox.is_orphaned)
        while not self._inbox.is_orphaned:
            self._inbox.read()

    def close(self) -> None:
        self._signal(signal.SIGKILL)

    def give_up(self, why: str) -> None:
        """End the task and the launchers, after something went wrong on this side."""
        self.ending = why
        self._signal(signal.SIGKILL)
        for launcher in self._launchers.made.values():
            self._unwatch(launcher.channel.fileno())
            self._unwatch(launcher.listener)
        self._launchers.kill()
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, syscalls.WAIT_FOR_THREADS if self._tracer else 0)
                if os.WIFSTOPPED(status):
                    os.kill(pid, signal.SIGKILL)
        if self._tracer:
            self._tracer.end()
            self._tracer.live.clear()
        self._group = 0

    def _launcher(self, kind: Kind) -> Launcher:
        if kind in self._launchers.made:
            return self._launchers.made[kind]
        if kind.traced and not self._tracer:
            self._tracer = Tracer()
            self._watch(self._tracer.events, self._tracer.on_events)
            self._watch(self._tracer.affinity.timer, self._tracer.affinity.on_timer)
            self._watch(self._tracer.background.finished, self._tracer.background.on_finished)
        launcher = self._launchers.make(kind)
        if self._tracer and launcher.listener is not None:
            self._tracer.notified = True
            self._watch(launcher.listener, self._tracer.on_notification)
            # `poll` is cheaper if the descriptor that is ready comes first, and it keeps the order of registration.
            for descriptor, handler in list(self._handlers.items()):
                if descriptor != launcher.listener:
                    self._unwatch(descriptor)
                    self._watch(descriptor, handler)
        return launcher

    def _run_traced(self, kind: Kind, request: Any, recorder: Recorder, cwd: str, spin: bool) -> int:
        launcher, tracer = self._launchers.made[kind], self._tracer
        assert tracer
        if self._forked_ahead_by:
            self._settle_fork_ahead(launcher, tracer)
        tracer.begin(launcher.pid, recorder, cwd)
        if launcher.listener is None:
            tracer.expect_stops(self._seat, spin)
        else:
            self._only_calls = [(launcher.listener, select.POLLIN)]
            if self._launchers.starts_commands(kind):
                tracer.affinity.pin_beside_tracer(launcher.pid)
        launcher.start(request, self._merged, self._terminal)
        self._serve(lambda: tracer.status is not None)
        tracer.affinity.release()
        if not tracer.done:
            self._outwait(recorder, lambda: list(tracer.live), lambda: tracer.done)
            self._serve(lambda: tracer.done)
        tracer.end()
        return tracer.status or 0

    def _run_untraced(self, launcher: Launcher, request: Any, recorder: Recorder, ready: str) -> int:
        launcher.start(request, self._merged, self._terminal)
        self._group = group = launcher.channel.receive() or 0
        while ready and not select.select([launcher.channel], [], [], 0)[0]:
            if os.path.exists(ready):
                return 0
            self._serve(lambda: False, _LOOK_FOR_READY)
        status: int = self._receive(launcher)
        if group and leftovers.members_of(group):
            self._outwait(recorder, lambda: leftovers.members_of(group), lambda: False)
        self._signal(signal.SIGKILL)
        self._group = 0
        return status

    def _outwait(self, recorder: Recorder, members: Callable[[], list[int]], gone: Callable[[], bool]) -> None:
        """Wait for what the task has left behind while that may still be part of its work. Then have it killed."""
        left, said_why = Leftovers(recorder.observations.scope, self._outputs), False
        dispatcher = self._tracer.dispatcher if self._tracer else None
        while True:
            self._serve(gone, leftovers.LOOK_EVERY)
            pids = members()
            if not pids:
                return
            if self.ending:  # It has been told to stop, and gets its time of grace.
                continue
            if not left.worth_waiting_for(pids, dispatcher.namespaces if dispatcher else None):
                break
            if left.writers and left.waited > _SAY_WHY_AFTER and not said_why:
                self._streams.log.note(f"waiting for {left.writers[0].program}, which writes {left.writers[0].path}")
                said_why = True
        self._kill_at = time.monotonic()
        self._signal(signal.SIGKILL)
        for writer in left.writers:
            if writer.is_output:
                self.ending = (
                    f"it left {writer.program} running with {writer.path} open for writing, and that was ended after "
                    f"{leftovers.IDLE_LIMIT:g} s without progress; make the command wait for it, or redirect its output"
                )

    def _receive(self, launcher: Launcher) -> Any:
        messages = []
        self._watch(launcher.channel.fileno(), lambda _: messages.append(launcher.channel.receive()))
        self._serve(lambda: bool(messages))
        self._unwatch(launcher.channel.fileno())
        if messages[0] is None:
            raise ChildProcessError("the process that starts tasks has died")
        return messages[0]

    def _serve(self, finished: Callable[[], bool], seconds: float = _NEVER) -> None:
        """Run the event loop until a condition holds, or for some time."""
        poll, handlers = self._poll.poll, self._handlers
        until = time.monotonic() + seconds
        while not finished():
            timeout = None
            if until != _NEVER or self._stop_at != _NEVER or self._kill_at != _NEVER:
                now = time.monotonic()
                self._keep_time(now)
                if now >= until:
                    return
                timeout = min(min(until, self._stop_at, self._kill_at) - now, 3600) * 1000
            ready = poll(timeout)
            if timeout is None and self._tracer and ready == self._only_calls:
                # A call changes no condition and sets no deadline, so the tracer may serve a whole series of them.
                self._tracer.on_notification(ready[0][0], poll)
                continue
            for descriptor, events in ready:
                if events & select.POLLIN:
                    handlers[descriptor](descriptor)
                elif descriptor == self._inbox.fileno():
                    self._on_order(descriptor)
                else:  # No process is left under this listener's filter, and reading from it would block.
                    self._unwatch(descriptor)

    def _keep_time(self, now: float) -> None:
        if now >= self._stop_at:
            self._stop("timeout")
        if now >= self._kill_at:
            self._kill_at = now + leftovers.LOOK_EVERY  # A process may be born just as its parent is killed.
            self._signal(signal.SIGKILL)

    def _on_order(self, descriptor: int) -> None:
        order = self._inbox.read()
        if self._inbox.is_orphaned:
            self._unwatch(descriptor)
        if order in ("stop", "kill"):
            self._stop("stopped")
        if order == "kill":
            self._kill_at = time.monotonic()

    def _stop(self, why: str) -> None:
        self._stop_at = _NEVER
        if not self.ending:
            self.ending = why
            self._kill_at = min(self._kill_at, time.monotonic() + self._grace)
            self._signal(signal.SIGTERM)

    def _signal(self, number: int) -> None:
        if self._group:
            with contextlib.suppress(OSError):
                os.killpg(self._group, number)
        elif self._tracer:
            self._tracer.signal(number)

    def _watch(self, descriptor: int, handler: Callable[[int], None]) -> None:
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, select.POLLIN)

    def _unwatch(self, descriptor: int | None) -> None:
        if descriptor in self._handlers:
            del self._handlers[descriptor]
            self._poll.unregister(descriptor)
            self._only_calls = []  # Its number may be used again.
