"""Builds the seccomp filter, a small program in classic BPF that picks the calls that the tracer must see."""

from __future__ import annotations

import errno
import struct
from typing import NamedTuple

from ensue.trace.calltable import ARCH, AT_EMPTY_PATH, CALLS, HIGHEST, IO_URING_SETUP, Call

# An operation, how many instructions to skip if its test holds, how many if it does not, and an operand.
Instruction = tuple[int, int, int, int]

_LOAD, _AND, _IF_EQUAL, _IF_GREATER, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x45, 0x06
_ALLOW: Instruction = (_RETURN, 0, 0, 0x7FFF0000)
_STOP: Instruction = (_RETURN, 0, 0, 0x7FF00000)
_NOTIFY: Instruction = (_RETURN, 0, 0, 0x7FC00000)
_NO_SUCH_CALL: Instruction = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)
_LOAD_NUMBER: Instruction = (_LOAD, 0, 0, 0)
_LOAD_ARCH: Instruction = (_LOAD, 0, 0, 4)
_LOAD_CODE_ADDRESS: Instruction = (_LOAD, 0, 0, 8)
_X32 = 0x40000000
_CLONE_UNTRACED = 0x00800000
PAGE_MASK = 0xFFF


class Fstat(NamedTuple):
    """Identifies a library's `fstat` by where in their pages two things lie. That is the same in every process."""

    code: int  # the instruction that makes the call
    path: int  # the empty path that it passes


def program(
    notify: bool, fstats: tuple[Fstat, ...] = (), readlink: bool = True, for_host: bool = False, cores: bool = True
) -> bytes:
    """Return a filter that sends notifications, or else stops the task for ptrace.

    `fstats` come from `probe`. Without `readlink`, that call passes unseen: see `compilers`.
    The forks of a host must be able to add filters once nobody listens to this one.
    Without `cores`, the calls that ask for cores or choose them pass unseen, so no task may be pinned.
    """
    # A foreign ABI has other numbers. All its calls stop, and the tracer reports the trace as partial.
    steps = [_LOAD_ARCH, (_IF_EQUAL, 1, 0, ARCH), _STOP, _LOAD_NUMBER, (_IF_ANY_BIT, 0, 1, _X32), _STOP]
    steps += [(_IF_EQUAL, 0, 1, IO_URING_SETUP), _NO_SUCH_CALL, (_IF_GREATER, 0, 1, HIGHEST), _NO_SUCH_CALL]
    unneeded = set() if cores else {"cores", "choose cores"}
    if for_host or not notify:  # Only notifications keep a task from asking for its own.
        unneeded.add("seccomp")
    trap = _NOTIFY if notify else _STOP
    for number, call in CALLS.items():
        if call.action in unneeded or (call.name == "readlink" and not readlink):
            continue
        body = [trap]
        if call.name == "newfstatat":
            body = [*(step for fstat in fstats for step in _allow_fstat(call, fstat)), trap]
        elif call.name == "clone":
            body = [_load_argument(call.flags), (_IF_ANY_BIT, 0, 1, _CLONE_UNTRACED), trap, _ALLOW]
        steps += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, _ALLOW])


def _allow_fstat(call: Call, fstat: Fstat) -> list[Instruction]:
    """Let a library's `fstat` pass where that is `newfstatat` with an empty path, as in glibc 2.33 to 2.38.

    The flag AT_EMPTY_PATH does not prove that the path is empty, and a filter cannot read it. But the library always
    passes the same constant.
    """
    return [
        _load_argument(call.flags),
        (_IF_EQUAL, 0, 7, AT_EMPTY_PATH),
        _LOAD_CODE_ADDRESS,
        (_AND, 0, 0, PAGE_MASK),
        (_IF_EQUAL, 0, 4, fstat.code),
        _load_argument(call.path),
        (_AND, 0, 0, PAGE_MASK),
        (_IF_EQUAL, 0, 1, fstat.path),
        _ALLOW,
    ]


def _load_argument(place: int) -> Instruction:
    return _LOAD, 0, 0, 8 + 8 * place
