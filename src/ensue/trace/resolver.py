"""Follows a raw path to the file that the kernel will reach, noting the links on the way."""

from __future__ import annotations

import os
import stat as modes
import struct

from ensue.trace.scope import Scope

Stop = tuple[str, "os.stat_result | None"]  # a real path, and what is there
_MAX_LINKS = 40


class Resolver:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._folders: dict[str, list[Stop]] = {}
        self.reset()

    def reset(self) -> None:
        root = self._scope.root
        self._folders = {"": [("", None)], root: [(root, None)]}

    def trail(self, path: str, follow: bool, links: int = 0) -> list[Stop]:
        """Return all on which the meaning of an absolute path rests. The last stop is its end."""
        head, _, name = path.rpartition("/")
        above = self._folders.get(head)
        if above is None:
            above = self._folders[head] = self.trail(head, True, links)
        folder = above[-1][0]
        if name == "..":
            # `a/../b` fails if `a` is not there.
            real, trail = folder.rpartition("/")[0], above[:-1] + [(folder, _lstat(folder))]
        else:
            real, trail = folder if name in ("", ".") else f"{folder}/{name}", above[:-1]
        # What /proc/self means here is not what it means to the task.
        stat = None if self._scope.is_kernel(real) else _lstat(real)
        trail.append((real, stat))
        if follow and stat and modes.S_ISLNK(stat.st_mode) and links < _MAX_LINKS:
            target = os.readlink(real)
            trail += self.trail(target if target[0] == "/" else f"{folder}/{target}", True, links + 1)
        return trail


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path or "/")
    except OSError:
        return None


def interpreter(program: str) -> str | None:
    """Return what the kernel loads to run a program: its `#!` line's program or ELF loader, "" for none.

    None means that the kernel would not run it. The task never opens these itself, so no system call shows them.
    """
    try:
        with open(program, "rb", buffering=0) as file:
            start = file.read(256)
            if start.startswith(b"#!"):
                return os.fsdecode(b"".join(start[2:].partition(b"\n")[0].split()[:1])) or None
            if not start.startswith(b"\x7fELF\x02\x01"):
                return None
            (table,), (size, count) = struct.unpack_from("<Q", start, 32), struct.unpack_from("<HH", start, 54)
            headers = os.pread(file.fileno(), size * count, table)
            for index in range(count):
                kind, _, offset, _, _, length = struct.unpack_from("<IIQQQQ", headers, index * size)
                if kind == 3:
                    return os.fsdecode(os.pread(file.fileno(), min(length, 4096), offset).rstrip(b"\0"))
    except (OSError, struct.error, OverflowError):
        return None
    return ""
