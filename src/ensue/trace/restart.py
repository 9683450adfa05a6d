"""Keeps a signal from failing a call that was only waiting for the tracer. This is for x86-64.

A thread that waits for a seccomp notification to be taken can be woken by a signal. If the handler lacks SA_RESTART,
its `stat` or `open` then fails with EINTR, which never happens untraced, and a shell takes that for a missing file.
ptrace stops the thread before the handler runs, and there the tracer has the kernel repeat the call afterwards.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat as modes

from ensue.trace import access
from ensue.trace.calltable import CALLS
from ensue.trace.decode import Reader, Registers, Request, decode
from ensue.trace.syscalls import PTRACE_GETREGS, PTRACE_POKEUSER, libc

_ERESTARTSYS = -512 & 0xFFFFFFFFFFFFFFFF  # "Repeat the call if the handler has SA_RESTART."
_ERESTARTNOINTR = -513  # "Repeat the call in any case."
# Places in the kernel's `user_regs_struct`.
_RESULT = 10
_NUMBER_AND_ARGUMENTS = (15, 14, 13, 12, 7, 9, 8)


def interrupted_call(pid: int) -> Registers | None:
    """Return the traced call that a signal has interrupted in a stopped thread, if there is one."""
    saved = (ctypes.c_uint64 * 27)()
    if libc.ptrace(PTRACE_GETREGS, pid, None, saved) or saved[_RESULT] != _ERESTARTSYS:
        return None
    registers = tuple(saved[place] for place in _NUMBER_AND_ARGUMENTS)
    return registers if registers[0] in CALLS else None


def repeat(pid: int) -> None:
    libc.ptrace(PTRACE_POKEUSER, pid, ctypes.c_long(8 * _RESULT), ctypes.c_long(_ERESTARTNOINTR))


def request_of(pid: int, registers: Registers) -> Request | None:
    with contextlib.suppress(OSError):
        return decode(Reader(), pid, registers)
    return None


def waits_for_a_fifo(pid: int, request: Request) -> bool:
    """Tell whether a call really blocks. Such a call must stay interruptible, as it is untraced."""
    if request.action != "open" or not request.name or request.flags & (os.O_NONBLOCK | os.O_RDWR):
        return False
    try:
        path = access.on_host(pid, request, request.name, None).path
        return modes.S_ISFIFO(os.stat(f"/proc/{pid}/root{path}").st_mode)
    except OSError:
        return False
