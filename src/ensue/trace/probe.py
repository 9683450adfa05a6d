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
    fstat_offset: int | None = None  # where in its page the empty path lies that the C library's `fstat` passes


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
    addresses = _paths_named_by(pid)
    if _CANARY not in addresses:
        return Support(refusal)
    return Support("", addresses[""] & seccomp.PAGE_MASK if "" in addresses else None)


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
    finally:
        os._exit(0)


def _paths_named_by(pid: int) -> dict[str, int]:
    """Let a traced child run to its end, and return each path that it named, with its address."""
    addresses: dict[str, int] = {}
    info = ctypes.create_string_buffer(syscalls.SYSCALL_INFO_SIZE)
    while True:
        status = os.waitpid(pid, 0)[1]
        if not os.WIFSTOPPED(status):
            return addresses
        if status == syscalls.SECCOMP_STOP and libc.ptrace(syscalls.PTRACE_GET_SYSCALL_INFO, pid, len(info), info) > 0:
            call = syscalls.CALL_IN_SYSCALL_INFO.unpack_from(info)
            address = call[CALLS[call[0]].path]
            with contextlib.suppress(OSError):
                addresses[Reader().text(pid, address)] = address
        libc.ptrace(syscalls.PTRACE_CONT, pid, None, None)
