"""The system calls that Ensue itself makes in order to trace, and that Python's library does not offer."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import ctypes
import os
import struct
import time

# PyDLL keeps the interpreter lock, which saves a third of the cost of each call. No other thread runs meanwhile.
libc = ctypes.PyDLL(None, use_errno=True)
blocking_libc = ctypes.CDLL(None, use_errno=True)

PTRACE_POKEUSER = 6
PTRACE_CONT = 7
PTRACE_GETREGS = 12
PTRACE_SETOPTIONS = 0x4200
PTRACE_GETEVENTMSG = 0x4201
PTRACE_SEIZE = 0x4206
PTRACE_INTERRUPT = 0x4207
PTRACE_LISTEN = 0x4208
PTRACE_GET_SYSCALL_INFO = 0x420E

TRACE_CHILDREN = 0x0E  # follow fork, vfork and clone
TRACE_SECCOMP = 0x80
KILL_ON_EXIT = 0x100000  # no task outlives its tracer

WAIT_FOR_THREADS = 0x40000000  # __WALL
SECCOMP_STOP = 7 << 16 | signal.SIGTRAP << 8 | 0x7F  # the wait status of a thread that the filter has stopped
SYSCALL_INFO_SIZE = 88
SYSCALL_INFO_ARCH = struct.Struct("4xI")
CODE_IN_SYSCALL_INFO = struct.Struct("8xQ")  # the address of the instruction after the call
CALL_IN_SYSCALL_INFO = struct.Struct("24x7Q")  # the call's number and its six arguments

_TIMER = struct.Struct("4l")  # the seconds and nanoseconds of its period, and of its first end
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_SET_MODE_FILTER = 1
_KEEP_SPECULATION, _NEW_LISTENER, _WAIT_KILLABLE = 4, 8, 32
_PR_SET_NO_NEW_PRIVS = 38
_PR_SET_PTRACER = 0x59616D61
_NOTIF_SET_FLAGS, _SYNC_WAKE_UP = 0x40082104, 1


def seize(pid: int) -> None:
    """Become the tracer of a process and of all that it starts."""
    if libc.ptrace(PTRACE_SEIZE, pid, None, TRACE_CHILDREN | TRACE_SECCOMP | KILL_ON_EXIT):
        raise OSError(ctypes.get_errno(), "ptrace is refused")


def interrupt(pid: int) -> None:
    """Have a traced thread stop before it runs any more of its own code."""
    libc.ptrace(PTRACE_INTERRUPT, pid, None, None)


def allow_tracer(pid: int) -> None:
    """Let a process that is not an ancestor trace this one, where Yama would forbid it."""
    libc.prctl(_PR_SET_PTRACER, pid, 0, 0, 0)


def install_filter(program: bytes) -> None:
    """Apply a seccomp filter to this process and its descendants. It cannot be undone."""
    _install(program, _KEEP_SPECULATION)


def install_notifying_filter(program: bytes) -> int:
    """Apply a filter that sends notifications, and return the descriptor on which they arrive."""
    listener = _install(program, _KEEP_SPECULATION | _NEW_LISTENER | _WAIT_KILLABLE)
    # With this flag, task and tracer hand one core back and forth and never wait for another to wake up.
    libc.ioctl(listener, _NOTIF_SET_FLAGS, _SYNC_WAKE_UP)
    return listener


def _install(program: bytes, flags: int) -> int:
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    result: int = libc.syscall(_SECCOMP[os.uname().machine], _SET_MODE_FILTER, flags, header)
    if result < 0:
        raise OSError(ctypes.get_errno(), "seccomp is refused")
    return result


def child_signal_descriptor() -> int:
    """Return a descriptor that is readable while a SIGCHLD is pending. The caller must block that signal."""
    mask = (1 << signal.SIGCHLD - 1).to_bytes(128, "little")
    descriptor: int = libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def timer_descriptor() -> int:
    """Return a descriptor that is readable from the end of the time given to `set_timer` until that is called again."""
    descriptor: int = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def set_timer(descriptor: int, seconds: float) -> None:
    """With 0, the timer is stopped."""
    libc.timerfd_settime(descriptor, 0, _TIMER.pack(0, 0, int(seconds), int(seconds % 1 * 1e9)), None)
