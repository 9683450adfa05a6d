"""Finds out whether tracing works here, by tracing a child that examines one path."""

import contextlib
import ctypes
import os
import sys
from functools import cache
from typing import NamedTuple

from ensue.trace import seccomp, syscalls
from ensue.trace.calltable import ARCH, CALLS, MACHINE
from ensue.trace.decode import Reader
from ensue.trace.syscalls import libc

_CANARY = "/canary"


class Support(NamedTuple):
    refusal: str  # why nothing can be traced; empty if tracing works
    fstats: tuple[seccomp.Fstat, ...] = ()  # those of the C library and of the dynamic loader


def notifications_help() -> bool:
    """Tell whether to try seccomp's notifications first.

    Before Linux 6.6 they are no faster than ptrace. On other processors than x86-64 the tracer cannot make the kernel
    repeat a call that a signal has interrupted.
    """
    major, minor = (part.partition("-")[0] for part in os.uname().release.split(".")[:2])
    recent = minor.isdigit() and (int(major), int(minor)) >= (6, 6)
    return recent and MACHINE == "x86_64" and os.environ.get("ENSUE_TRACER") != "ptrace"


@cache
def support() -> Support:
    """The engine asks this before it forks its workers, which inherit the answer."""
    if not ARCH or sys.platform != "linux":
        return Support(f"there is no tracer for {sys.platform} on {MACHINE}")
    gate, opener = os.pipe()
    pid = _start_canary(gate, opener)
    refusal = "seccomp is refused, or system calls cannot be seen"
    try:
        syscalls.seize(pid)
        os.write(opener, b"!")
    except OSError as error:
        refusal = str(error.strerror)
    os.close(opener)
    os.close(gate)
    calls = _calls_of(pid)
    if not any(path == _CANARY for path, _ in calls):
        return Support(refusal)
    return Support("", tuple({offsets for path, offsets in calls if not path}))


def _start_canary(gate: int, opener: int) -> int:
    program = seccomp.program(notify=False)
    pid = os.fork()
    if pid:
        return pid
    try:
        os.close(opener)
        if os.read(gate, 1):
            syscalls.install_filter(program)
            os.access(_CANARY, os.F_OK)
            os.fstat(gate)
            ctypes.CDLL("/proc/self/exe", os.RTLD_NOLOAD)  # The loader opens and examines it, and loads nothing.
    finally:
        os._exit(0)


def _calls_of(pid: int) -> list[tuple[str, seccomp.Fstat]]:
    """Let a traced child run to its end, and return each path that it named, with the offsets of that call."""
    calls: list[tuple[str, seccomp.Fstat]] = []
    info = ctypes.create_string_buffer(syscalls.SYSCALL_INFO_SIZE)
    while True:
        status = os.waitpid(pid, 0)[1]
        if not os.WIFSTOPPED(status):
            return calls
        if status == syscalls.SECCOMP_STOP and libc.ptrace(syscalls.PTRACE_GET_SYSCALL_INFO, pid, len(info), info) > 0:
            call = syscalls.CALL_IN_SYSCALL_INFO.unpack_from(info)
            address = call[CALLS[call[0]].path]
            (code,) = syscalls.CODE_IN_SYSCALL_INFO.unpack_from(info)
            offsets = seccomp.Fstat(code & seccomp.PAGE_MASK, address & seccomp.PAGE_MASK)
            with contextlib.suppress(OSError):
                calls.append((Reader().text(pid, address), offsets))
        libc.ptrace(syscalls.PTRACE_CONT, pid, None, None)
