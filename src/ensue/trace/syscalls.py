"""The system calls that name files, and the seccomp filter that hands them to the tracer."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

NONE = -1
# name: what it does, and which arguments hold the folder descriptor, the path and the flags
_CALLS = {
    "open": ("open", NONE, 0, 1),
    "openat": ("open", 0, 1, 2),
    "openat2": ("open2", 0, 1, 2),
    "creat": ("create", NONE, 0, NONE),
    "truncate": ("write", NONE, 0, NONE),
    "chmod": ("write", NONE, 0, NONE),
    "fchmodat": ("write", 0, 1, NONE),
    "fchmodat2": ("write", 0, 1, NONE),
    "execve": ("execute", NONE, 0, NONE),
    "execveat": ("execute", 0, 1, NONE),
    "stat": ("examine", NONE, 0, NONE),
    "access": ("examine", NONE, 0, NONE),
    "faccessat": ("examine", 0, 1, NONE),
    "faccessat2": ("examine", 0, 1, 3),
    "newfstatat": ("examine", 0, 1, 3),
    "statx": ("examine", 0, 1, 2),
    "lstat": ("examine_link", NONE, 0, NONE),
    "readlink": ("examine_link", NONE, 0, NONE),
    "readlinkat": ("examine_link", 0, 1, NONE),
    "getdents": ("list", 0, NONE, NONE),
    "getdents64": ("list", 0, NONE, NONE),
    "chdir": ("move", NONE, 0, NONE),
    "fchdir": ("move", 0, NONE, NONE),
    "mkdir": ("make", NONE, 0, NONE),
    "mkdirat": ("make", 0, 1, NONE),
    "mknod": ("make", NONE, 0, NONE),
    "mknodat": ("make", 0, 1, NONE),
    "symlink": ("make_link", NONE, 1, NONE),
    "symlinkat": ("make_link", 1, 2, NONE),
    "unlink": ("remove", NONE, 0, NONE),
    "rmdir": ("remove", NONE, 0, NONE),
    "unlinkat": ("remove", 0, 1, NONE),
    # The second path follows the first, in the same form.
    "rename": ("rename", NONE, 0, NONE),
    "renameat": ("rename", 0, 1, NONE),
    "renameat2": ("rename", 0, 1, NONE),
    "link": ("link", NONE, 0, NONE),
    "linkat": ("link", 0, 1, NONE),
    "sched_getaffinity": ("cores", NONE, NONE, NONE),
    "sched_setaffinity": ("cores", NONE, NONE, NONE),
    "ptrace": ("debug", NONE, NONE, NONE),
}
_NUMBERS = {
    "x86_64": """open 2 stat 4 lstat 6 access 21 execve 59 truncate 76 getdents 78 chdir 80 fchdir 81 rename 82 mkdir 83
        rmdir 84 creat 85 link 86 unlink 87 symlink 88 readlink 89 chmod 90 ptrace 101 mknod 133 getdents64 217
        openat 257 mkdirat 258 mknodat 259 newfstatat 262 unlinkat 263 renameat 264 linkat 265 symlinkat 266
        readlinkat 267 fchmodat 268 faccessat 269 renameat2 316 seccomp 317 execveat 322 statx 332 openat2 437
        faccessat2 439 fchmodat2 452 sched_setaffinity 203 sched_getaffinity 204""",
    # From the kernel's generic table. No test has run on such a machine.
    "aarch64": """mknodat 33 mkdirat 34 unlinkat 35 symlinkat 36 linkat 37 renameat 38 truncate 45 faccessat 48 chdir 49
        fchdir 50 fchmodat 53 openat 56 getdents64 61 readlinkat 78 newfstatat 79 ptrace 117 execve 221 renameat2 276
        seccomp 277 execveat 281 statx 291 openat2 437 faccessat2 439 fchmodat2 452
        sched_setaffinity 122 sched_getaffinity 123""",
}
_IO_URING_SETUP = 425
_AT_EMPTY_PATH = 0x1000

_machine = os.uname().machine
_words = _NUMBERS.get(_machine, "").split()
_numbers = dict(zip(_words[::2], map(int, _words[1::2]), strict=True))
ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}.get(_machine, 0)
TABLE = {number: _CALLS[name] for name, number in _numbers.items() if name in _CALLS}

# PyDLL keeps the interpreter lock, which saves a third of the cost of each call.
libc = ctypes.PyDLL(None, use_errno=True)


def _program() -> list[tuple[int, int, int, int]]:
    load, equal, any_bit, give = 0x20, 0x15, 0x45, 0x06
    allow, trace = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x7FF00000)
    # A foreign ABI has other numbers. Its calls all stop, and the tracer reports the trace as partial.
    steps = [(load, 0, 0, 4), (equal, 1, 0, ARCH), trace, (load, 0, 0, 0), (any_bit, 0, 1, 0x40000000), trace]
    # io_uring would hide opens. Programs that try it fall back on plain calls.
    steps += [(equal, 0, 1, _IO_URING_SETUP), (give, 0, 0, 0x00050000 | errno.ENOSYS)]
    for number, (action, _, _, flags) in TABLE.items():
        if action == "examine" and flags != NONE:  # with AT_EMPTY_PATH it is `fstat`, on a file already seen
            steps += [
                (equal, 0, 4, number),
                (load, 0, 0, 16 + 8 * flags),
                (any_bit, 0, 1, _AT_EMPTY_PATH),
                allow,
                trace,
            ]
        else:
            steps += [(equal, 0, 1, number), trace]
    return [*steps, allow]


def install_filter() -> None:
    """Make this process and its descendants stop at each call of the table. It cannot be undone."""
    steps = _program()
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_filter, keep_speculation = 38, 1, 4
    if libc.prctl(no_new_privileges, 1, 0, 0, 0) or libc.syscall(
        _numbers["seccomp"], set_filter, keep_speculation, program
    ):
        raise OSError(ctypes.get_errno(), "seccomp is refused")


def allow_tracer(pid: int) -> None:
    """Let a process that is not an ancestor trace this one, where Yama would forbid it."""
    libc.prctl(0x59616D61, pid, 0, 0, 0)
