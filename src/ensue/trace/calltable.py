"""Every Linux system call that names a file, and what the tracer makes of it.

The table follows the kernel's own up to `HIGHEST`. A newer call fails with ENOSYS, as it would on an older kernel, so
that no file can be reached by a call that nobody has judged. These calls name a file and are left out on purpose:

    connect, sendto, sendmsg     A Unix socket leads to another running program, which is no input.
    mq_open, mq_unlink, bpf      Their names lie in file systems of the kernel's own.
    memfd_create                 Its name is only a label.
    swapon, swapoff, quotactl    They manage devices, and give the task none of a file's content.
    fspick, mount_setattr        They change the options of a mount, and not what a path leads to.
    unshare, clone, clone3       A new namespace shows the same files until a call below changes it.
    getcwd                       It tells where the project lies, and nothing about a file.

Calls on a descriptor, such as read, ftruncate, mmap and ioctl, need no entry, because the open was seen. The exceptions
are those that work through a descriptor that was opened only for reading: getdents, fchmod, fchown and their like.
"""

import os
from typing import Literal, NamedTuple

Action = Literal[
    "open",  # reads, changes or examines, as its flags say
    "open2",  # the same, with its flags in a structure
    "create",
    "read",
    "truncate",
    "chmod",
    "touch",  # changes times, owner or extended attributes. They are no input, but the file's signature changes too
    "examine",
    "execute",
    "list",
    "chdir",
    "mkdir",
    "make",  # creates a link, a FIFO or a device
    "bind",  # creates a socket file, whose path is inside an address
    "remove",
    "rename",
    "link",
    "mount",
    "fsopen",  # this and the next are parts of `mount` in the newer interface
    "fsconfig",
    "enter",  # changes what paths mean in some other way
    "hidden",  # reaches a file that the tracer cannot name, so the trace is partial
    "debug",  # cannot work under the tracer
    "seccomp",  # the same, if it asks for notifications
    "cores",  # asks which cores a process has: see `affinity`
    "choose cores",
]
# Whether a link at the end of the path is followed.
Follow = Literal["always", "never", "unless AT_SYMLINK_NOFOLLOW", "if AT_SYMLINK_FOLLOW"]

AT_FDCWD = -100 & 0xFFFFFFFF
AT_SYMLINK_NOFOLLOW, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x400, 0x1000
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2


class Call(NamedTuple):
    """One system call. The fields from `folder` on give the places of its arguments, counted from 1; 0 means none."""

    name: str
    x86_64: int | None
    aarch64: int | None  # These come from the kernel's generic table. No test has run on such a machine.
    action: Action
    folder: int = 0  # The descriptor at which a relative path starts. Without a path, the call is on that descriptor.
    path: int = 0
    flags: int = 0
    follow: Follow = "always"
    target_folder: int = 0
    target: int = 0


_BY_FLAG: Follow = "unless AT_SYMLINK_NOFOLLOW"
_CALLS = [
    Call("open", 2, None, "open", 0, 1, 2),
    Call("openat", 257, 56, "open", 1, 2, 3),
    Call("openat2", 437, 437, "open2", 1, 2, 3),
    Call("creat", 85, None, "create", 0, 1),
    Call("uselib", 134, None, "read", 0, 1),
    Call("execve", 59, 221, "execute", 0, 1),
    Call("execveat", 322, 281, "execute", 1, 2, 5, _BY_FLAG),
    Call("getdents", 78, None, "list", 1),
    Call("getdents64", 217, 61, "list", 1),
    Call("chdir", 80, 49, "chdir", 0, 1),
    Call("fchdir", 81, 50, "chdir", 1),
    # Whatever these ask about a path, it counts by what is there.
    Call("stat", 4, None, "examine", 0, 1),
    Call("lstat", 6, None, "examine", 0, 1, 0, "never"),
    Call("newfstatat", 262, 79, "examine", 1, 2, 4, _BY_FLAG),
    Call("statx", 332, 291, "examine", 1, 2, 3, _BY_FLAG),
    Call("access", 21, None, "examine", 0, 1),
    Call("faccessat", 269, 48, "examine", 1, 2),
    Call("faccessat2", 439, 439, "examine", 1, 2, 4, _BY_FLAG),
    Call("readlink", 89, None, "examine", 0, 1, 0, "never"),
    Call("readlinkat", 267, 78, "examine", 1, 2, 0, "never"),
    Call("statfs", 137, 43, "examine", 0, 1),
    Call("getxattr", 191, 8, "examine", 0, 1),
    Call("lgetxattr", 192, 9, "examine", 0, 1, 0, "never"),
    Call("getxattrat", 464, 464, "examine", 1, 2, 3, _BY_FLAG),
    Call("listxattr", 194, 11, "examine", 0, 1),
    Call("llistxattr", 195, 12, "examine", 0, 1, 0, "never"),
    Call("listxattrat", 465, 465, "examine", 1, 2, 3, _BY_FLAG),
    Call("file_getattr", 468, 468, "examine", 1, 2, 5, _BY_FLAG),
    Call("inotify_add_watch", 254, 27, "examine", 0, 2),
    Call("fanotify_mark", 301, 263, "examine", 4, 5),
    Call("name_to_handle_at", 303, 264, "examine", 1, 2, 5, "if AT_SYMLINK_FOLLOW"),
    # These change a file's content, or its mode, which is part of its state.
    Call("truncate", 76, 45, "truncate", 0, 1),
    Call("chmod", 90, None, "chmod", 0, 1),
    Call("fchmod", 91, 52, "chmod", 1),
    Call("fchmodat", 268, 53, "chmod", 1, 2),
    Call("fchmodat2", 452, 452, "chmod", 1, 2, 4, _BY_FLAG),
    # These change the time of a file's last change, and nothing that counts.
    Call("utime", 132, None, "touch", 0, 1),
    Call("utimes", 235, None, "touch", 0, 1),
    Call("futimesat", 261, None, "touch", 1, 2),
    Call("utimensat", 280, 88, "touch", 1, 2, 4, _BY_FLAG),
    Call("chown", 92, None, "touch", 0, 1),
    Call("lchown", 94, None, "touch", 0, 1, 0, "never"),
    Call("fchown", 93, 55, "touch", 1),
    Call("fchownat", 260, 54, "touch", 1, 2, 5, _BY_FLAG),
    Call("setxattr", 188, 5, "touch", 0, 1),
    Call("lsetxattr", 189, 6, "touch", 0, 1, 0, "never"),
    Call("fsetxattr", 190, 7, "touch", 1),
    Call("setxattrat", 463, 463, "touch", 1, 2, 3, _BY_FLAG),
    Call("removexattr", 197, 14, "touch", 0, 1),
    Call("lremovexattr", 198, 15, "touch", 0, 1, 0, "never"),
    Call("fremovexattr", 199, 16, "touch", 1),
    Call("removexattrat", 466, 466, "touch", 1, 2, 3, _BY_FLAG),
    Call("file_setattr", 469, 469, "touch", 1, 2, 5, _BY_FLAG),
    # These add or remove names.
    Call("mkdir", 83, None, "mkdir", 0, 1, 0, "never"),
    Call("mkdirat", 258, 34, "mkdir", 1, 2, 0, "never"),
    Call("mknod", 133, None, "make", 0, 1, 0, "never"),
    Call("mknodat", 259, 33, "make", 1, 2, 0, "never"),
    Call("symlink", 88, None, "make", 0, 2, 0, "never"),
    Call("symlinkat", 266, 36, "make", 2, 3, 0, "never"),
    Call("bind", 49, 200, "bind"),
    Call("unlink", 87, None, "remove", 0, 1, 0, "never"),
    Call("unlinkat", 263, 35, "remove", 1, 2, 0, "never"),
    Call("rmdir", 84, None, "remove", 0, 1, 0, "never"),
    Call("rename", 82, None, "rename", 0, 1, 0, "never", 0, 2),
    Call("renameat", 264, 38, "rename", 1, 2, 0, "never", 3, 4),
    Call("renameat2", 316, 276, "rename", 1, 2, 5, "never", 3, 4),
    Call("link", 86, None, "link", 0, 1, 0, "never", 0, 2),
    Call("linkat", 265, 37, "link", 1, 2, 5, "if AT_SYMLINK_FOLLOW", 3, 4),
    # After one of these, a path may mean something else to the task than to the tracer. See `view`.
    Call("mount", 165, 40, "mount", 0, 1, 4),
    Call("fsopen", 430, 430, "fsopen"),
    Call("fsconfig", 431, 431, "fsconfig"),
    Call("open_tree", 428, 428, "enter", 1, 2, 3, _BY_FLAG),
    Call("open_tree_attr", 467, 467, "enter", 1, 2, 3, _BY_FLAG),
    Call("fsmount", 432, 432, "enter"),
    Call("move_mount", 429, 429, "enter"),
    Call("umount2", 166, 39, "enter"),
    Call("chroot", 161, 51, "enter", 0, 1),
    Call("pivot_root", 155, 41, "enter", 0, 1),
    Call("setns", 308, 268, "enter"),
    # These get around the tracer, or in its way.
    Call("open_by_handle_at", 304, 265, "hidden"),
    Call("acct", 163, 89, "hidden"),
    Call("ptrace", 101, 117, "debug"),
    Call("clone", 56, 220, "debug", 0, 0, 1),  # only with CLONE_UNTRACED, as LeakSanitizer has it
    Call("seccomp", 317, 277, "seccomp", 0, 0, 2),
    Call("sched_setaffinity", 203, 122, "choose cores"),
    Call("sched_getaffinity", 204, 123, "cores"),
]
HIGHEST = 469
# A ring would hide the opens that are sent through it, so this call fails, and programs fall back on plain calls.
IO_URING_SETUP = 425

MACHINE = os.uname().machine
ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}.get(MACHINE, 0)  # as seccomp names it; 0 if there is no table
CALLS: dict[int, Call] = {
    getattr(call, MACHINE): call for call in _CALLS if ARCH and getattr(call, MACHINE) is not None
}
