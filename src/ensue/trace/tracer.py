"""Follows a task's processes, and has each call that names a file recorded before it goes ahead.

ptrace always reports new processes, their ends and their signals. Calls arrive in one of two ways, as the launcher's
filter decides: as seccomp notifications, or as ptrace stops, which cost more. docs/tracing.md says when each is used.

The tracer calls `waitpid(-1)`, so it needs a process to itself. That process blocks SIGCHLD, and calls the `on_`
methods from its event loop.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import os
import select
import struct
import time
from collections.abc import Callable
from fcntl import ioctl
from functools import partial

from ensue.trace import probe, restart, syscalls
from ensue.trace.affinity import Affinity
from ensue.trace.background import Background
from ensue.trace.calltable import ARCH, CALLS
from ensue.trace.decode import Reader, Registers
from ensue.trace.dispatch import Dispatcher
from ensue.trace.recorder import ENDED, MARKER, READY, Recorder
from ensue.trace.syscalls import PTRACE_CONT, libc

_EVENT_FORK, _EVENT_CLONE, _EVENT_STOP = 1, 3, 128
_WAIT = syscalls.WAIT_FOR_THREADS | os.WNOHANG
_SPINS = 300  # about 0.15 ms
# The event loop gets its turn after this much, so that a busy task's output is read and the task can be stopped.
_EVENTS_AT_ONCE = 100
_BURST_SECONDS = 0.002

_NOTIF_RECV, _NOTIF_SEND = 0xC0502100, 0xC0182101
_EMPTY_NOTIFICATION = bytes(80)
_SENDER = struct.Struct("QI").unpack_from  # the notification's id, and the thread's
_REGISTERS = struct.Struct("16xI12x6Q").unpack_from
_REPLY = struct.Struct("Q12xI")
_GO_AHEAD = 1

Poll = Callable[[], list[tuple[int, int]]]


def refusal() -> str:
    """Return why nothing can be traced here, or nothing if tracing works."""
    return probe.support().refusal


class Tracer:
    """The ptrace parent of one worker's launchers, and of the one task that runs under them at a time."""

    def __init__(self) -> None:
        self.events = syscalls.child_signal_descriptor()  # Call `on_events` when this is readable.
        self.background = Background()
        self.affinity = Affinity()
        self.live: set[int] = set()  # the task's threads
        self.status: int | None = None  # the wait status of the task's first process, once it has ended
        self.done = False  # All of the task is gone, or it has marked itself as ready.
        self.dispatcher: Dispatcher | None = None
        self.notified = False  # Calls may arrive as notifications. Whoever registers a listener sets this.
        self._launcher = 0
        self._root = 0
        self._expects_stops = False
        self._spins = 0
        self._ended: dict[int, int] = {}  # Threads may be reported as ended before they are reported as born.
        self._counted_as_gone: set[int] = set()  # Their ends are still to be reported, perhaps during the next task.
        self._answered: dict[int, Registers] = {}  # each thread's last notification
        self._reader = Reader()
        self._notification = bytearray(_EMPTY_NOTIFICATION)
        self._reply = bytearray(_REPLY.size)
        self._info = ctypes.create_string_buffer(syscalls.SYSCALL_INFO_SIZE)
        signal.signal(signal.SIGALRM, lambda *_: None)  # It only ends a wait: see `_serve_burst`.

    def begin(self, launcher: int, recorder: Recorder, cwd: str) -> None:
        """Take for a task the process that the launcher has forked ahead, or else the one that it starts next."""
        ahead = self._root if self.has_forked else 0
        self.expect_fork(launcher)
        self.dispatcher, self._root = Dispatcher(recorder, cwd, self._reader, self.affinity), ahead

    @property
    def has_forked(self) -> bool:
        """Whether the process that `expect_fork` waits for is there."""
        return self._root in self.live

    def expect_fork(self, launcher: int) -> None:
        """Follow the process that the launcher starts next, but record nothing of it until `begin`."""
        self.status, self.done = None, False
        self._launcher, self._root = launcher, 0
        self._ended.clear()
        self._answered.clear()

    def expect_stops(self, seat: int, spin: bool) -> None:
        """Prepare for a task whose calls arrive as ptrace stops.

        With `spin`, a core is idle. Looking for the next stop for a moment is then cheaper than being woken for it.
        """
        self._expects_stops = True
        self._spins = _SPINS if spin else 0
        self.affinity.pin_with_tracer(self._launcher, seat)

    def end(self) -> None:
        """Record nothing more. Processes that stay, as a host does, are still served."""
        self.dispatcher = None
        self._expects_stops = False
        self._reader.forget_all()
        self.affinity.end()
        self.background.stop()

    def has_other_processes(self) -> bool:
        """Tell whether anything but the task's first process is alive."""
        return not self.live <= threads_of(self._root)

    def signal(self, number: int) -> None:
        for pid in list(self.live):
            with contextlib.suppress(OSError):
                if number == signal.SIGKILL or _is_first_thread(pid):
                    os.kill(pid, number)

    def on_notification(self, listener: int, poll: Poll | None = None) -> None:
        """Serve a call. With the event loop's `poll`, go on for as long as nothing but further calls arrives.

        The loop turns once for each system call of a task, so all that it needs is in local variables.
        """
        notification, reply, answered = self._notification, self._reply, self._answered
        dispatcher, launcher, only_calls = self.dispatcher, self._launcher, [(listener, select.POLLIN)]
        while True:
            notification[:] = _EMPTY_NOTIFICATION
            try:
                ioctl(listener, _NOTIF_RECV, notification)
            except OSError:
                return  # A signal has taken the thread out of its call.
            ident, pid = _SENDER(notification)
            answered[pid] = registers = _REGISTERS(notification)
            if dispatcher and pid != launcher:
                if dispatcher.may_block:
                    self._in_background(dispatcher, pid, registers, partial(_let_go, listener, ident, reply))
                    return
                dispatcher.handle(pid, registers)
            _let_go(listener, ident, reply)
            if not poll or poll() != only_calls:
                return

    def on_events(self, _: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.events, 128)
        for _ in range(_EVENTS_AT_ONCE):
            pid, status = os.waitpid(-1, _WAIT)
            if not pid:
                return
            self._on_event(pid, status)
            if status == syscalls.SECCOMP_STOP and self._expects_stops:
                self._serve_burst()
                break
        os.kill(os.getpid(), signal.SIGCHLD)  # There may be more events, whose signal has been used up.

    def _serve_burst(self) -> None:
        """Calls come in bursts. For a moment, wait for them directly, which costs a third less than the event loop."""
        found = ctypes.c_int()
        pointer, until = ctypes.byref(found), time.monotonic() + _BURST_SECONDS
        signal.setitimer(signal.ITIMER_REAL, _BURST_SECONDS, _BURST_SECONDS)
        try:
            while (
                self.status is None and self.dispatcher and not self.dispatcher.may_block and time.monotonic() < until
            ):
                pid = 0
                for _ in range(0 if self.affinity.pinned else self._spins):
                    pid, status = os.waitpid(-1, _WAIT)
                    if pid:
                        break
                if not pid:  # Unlike `os.waitpid`, this returns when the timer's signal arrives.
                    pid, status = libc.waitpid(-1, pointer, syscalls.WAIT_FOR_THREADS), found.value
                if pid > 0:
                    self._on_event(pid, status)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _on_event(self, pid: int, status: int) -> None:
        if status == syscalls.SECCOMP_STOP:
            self._on_call(pid)
        elif os.WIFSTOPPED(status):
            self._on_stop(pid, status >> 16, os.WSTOPSIG(status))
        else:
            self._on_exit(pid, status)

    def _on_call(self, pid: int) -> None:
        dispatcher, info = self.dispatcher, self._info
        if (
            dispatcher
            and pid != self._launcher
            and libc.ptrace(syscalls.PTRACE_GET_SYSCALL_INFO, pid, len(info), info) > 0
        ):
            registers = syscalls.CALL_IN_SYSCALL_INFO.unpack_from(info)
            if registers[0] not in CALLS or syscalls.SYSCALL_INFO_ARCH.unpack_from(info)[0] != ARCH:
                dispatcher.recorder.troubles.add("foreign")
            elif dispatcher.may_block:
                self._in_background(dispatcher, pid, registers, lambda: libc.ptrace(PTRACE_CONT, pid, None, None))
                return
            else:
                dispatcher.handle(pid, registers)
            if dispatcher.for_tracer:
                self._on_marker(pid)
        libc.ptrace(PTRACE_CONT, pid, None, None)

    def _on_marker(self, pid: int) -> None:
        """Act on what a stopped thread has said, if it has said anything."""
        word = self.dispatcher.for_tracer.pop(pid, "") if self.dispatcher else ""
        if word == READY:
            self._on_ready(pid)
        elif word == ENDED:
            self._end_early(pid)

    def _end_early(self, pid: int) -> None:
        """Count a process as gone now. The kernel takes milliseconds to free the memory of a large one."""
        threads = threads_of(pid) if len(self.live) > 1 else {pid}
        if len(threads) > 1:  # The others must do nothing more.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for thread in threads:
            self._on_exit(thread, 0)
        self._counted_as_gone |= threads

    def _on_ready(self, pid: int) -> None:
        """A host has finished its import. Its later children must be free for the tracers of other workers to take."""
        self.affinity.release()
        libc.ptrace(syscalls.PTRACE_SETOPTIONS, pid, None, syscalls.TRACE_SECCOMP | syscalls.KILL_ON_EXIT)
        self.status, self.done, self.dispatcher = 0, True, None

    def _in_background(self, dispatcher: Dispatcher, pid: int, call: Registers, resume: Callable[[], object]) -> None:
        def translate() -> Callable[[], None]:
            translation = dispatcher.translate(pid, call)

            def finish() -> None:
                dispatcher.apply(pid, translation)
                resume()

            return finish

        self.background.start(translate)

    def _on_stop(self, pid: int, event: int, number: int) -> None:
        if _EVENT_FORK <= event <= _EVENT_CLONE:
            self._on_birth(pid, event)
        elif event == _EVENT_STOP:  # This is a new thread, or one that job control has stopped and that must stay so.
            self.affinity.born(pid)
            self._on_marker(pid)
            libc.ptrace(PTRACE_CONT if number == signal.SIGTRAP else syscalls.PTRACE_LISTEN, pid, None, None)
        else:
            if self.notified:
                self._on_signal(pid)
            libc.ptrace(PTRACE_CONT, pid, None, number)

    def _on_birth(self, parent: int, event: int) -> None:
        message = ctypes.c_ulong()
        libc.ptrace(syscalls.PTRACE_GETEVENTMSG, parent, None, ctypes.byref(message))
        born = message.value
        self.affinity.born(born, parent, is_thread=event == _EVENT_CLONE)
        libc.ptrace(PTRACE_CONT, parent, None, None)
        self._note_birth(parent, born)

    def _note_birth(self, parent: int, born: int) -> None:
        if parent == self._launcher:
            self._root = born
            self.status = self._ended.get(born)
        # Ids are used again, so one that has ended may be alive once more. Or it only waits for its parent to reap it.
        if born and (born not in self._ended or (born != self._root and _is_alive(born))):
            self.live.add(born)
        self._check_done()

    def _on_signal(self, pid: int) -> None:
        registers = restart.interrupted_call(pid)
        if registers is None:
            return
        dispatcher = self.dispatcher
        if registers == self._answered.get(pid) and dispatcher and not dispatcher.may_block:  # It may have gone ahead.
            request = restart.request_of(pid, registers)
            if request and restart.waits_for_a_fifo(pid, request):
                return
            if request and request.name and request.name.text.startswith(MARKER):
                # A marker that arrived twice could mute the thread for good. Recording too much is the safe error.
                dispatcher.recorder.muted.pop(pid, None)
        restart.repeat(pid)

    def _on_exit(self, pid: int, status: int) -> None:
        if pid == self._launcher:
            raise ChildProcessError("the process that starts tasks has died")
        self.live.discard(pid)
        self.affinity.died(pid)
        self._answered.pop(pid, None)
        self._reader.forget(pid)
        if pid in self._counted_as_gone:
            self._counted_as_gone.remove(pid)
        else:
            self._ended[pid] = status
        if pid == self._root and self.status is None:
            self.status = status
        self._check_done()

    def _check_done(self) -> None:
        if self.status is not None:
            # A thread that calls exec takes the id of its process, and its own id ends unreported.
            self.live = set(filter(_exists, self.live))
            self.done = self.done or not self.live


def _let_go(listener: int, ident: int, reply: bytearray) -> None:
    """`reply` is only a buffer. Given bytes instead, `ioctl` would first raise and catch an error of its own."""
    _REPLY.pack_into(reply, 0, ident, _GO_AHEAD)
    try:
        ioctl(listener, _NOTIF_SEND, reply)
    except OSError:
        pass  # The thread was killed meanwhile.


def threads_of(pid: int) -> set[int]:
    try:
        return set(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return {pid}


def _exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _is_alive(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state = file.read().rpartition(b") ")[2][:1]
    except OSError:
        return False
    return state not in (b"Z", b"X")


def _is_first_thread(pid: int) -> bool:
    """Tell a process from its other threads, so that each process is asked to stop just once."""
    with open(f"/proc/{pid}/status", "rb") as status:
        return b"\nTgid:\t%d\n" % pid in status.read()
