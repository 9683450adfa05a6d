"""Follows a raw path to the file that the kernel will reach, noting the links on the way."""

from __future__ import annotations

import os
import re
import stat as modes

from ensue.trace.scope import Scope

Stop = tuple[str, "os.stat_result | None"]  # a real path, and what is there
MAX_LINKS = 40

_DEVICE_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}
_PROCESS_LINK = re.compile(r"/proc/(self|thread-self|\d+)(?:/task/\d+)?/(cwd|root|exe|fd/\d+)")


class Resolver:
    """Resolves paths among this machine's own mounts. It remembers folders until `reset` is called."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._folders: dict[str, list[Stop]] = {}
        self.pid: int | str = "self"  # the process that /proc/self stands for
        # How many of a process's links in /proc were followed. A path that passes one may mean another file next time.
        self.process_links = 0
        self.lost = False  # One of them led to a file that has no path here.
        self.reset()

    def reset(self) -> None:
        root = self._scope.root
        self._folders = {"": [("", None)], root: [(root, None)]}

    def trail(self, path: str, follow: bool, links: int = 0) -> list[Stop]:
        """Return all on which the meaning of an absolute path rests. The last stop is its end."""
        head, _, name = path.rpartition("/")
        *trail, (folder, _) = self._folders.get(head) or self._folder_trail(head, links)
        if name == "..":
            trail.append((folder, _lstat(folder)))  # `a/../b` fails if `a` is not there.
            real = folder.rpartition("/")[0]
        elif name in ("", "."):
            real = folder
        else:
            real = f"{folder}/{name}"
        target = None
        if self._scope.is_kernel(real):
            trail.append((real, None))
            if follow:
                target = self._kernel_link(real)
        else:
            stat = _lstat(real)
            trail.append((real, stat))
            if follow and stat and modes.S_ISLNK(stat.st_mode):
                target = os.readlink(real)
        if target and links < MAX_LINKS:
            trail += self.trail(target if target[0] == "/" else f"{folder}/{target}", True, links + 1)
        return trail

    def is_real(self, folder: str) -> bool:
        """Tell whether an absolute path passes no link."""
        return len(self._folders.get(folder) or self._folder_trail(folder, 0)) == 1

    def _folder_trail(self, folder: str, links: int) -> list[Stop]:
        before = self.process_links
        trail = self.trail(folder, True, links)
        if self.process_links == before:
            self._folders[folder] = trail
        return trail

    def _kernel_link(self, real: str) -> str | None:
        """Return the path that a link in /dev or /proc leads to for the traced process, if it leads to a named file."""
        found = _PROCESS_LINK.fullmatch(real)
        if not found:
            return _DEVICE_LINKS.get(real)
        self.process_links += 1
        process = f"/proc/{found[1] if found[1].isdigit() else self.pid}"
        link = f"{process}/{found[2]}"
        try:
            target, stat = os.readlink(link), os.stat(link)
        except OSError:
            return None
        if not stat.st_nlink or not (modes.S_ISREG(stat.st_mode) or modes.S_ISDIR(stat.st_mode)):
            return None
        if modes.S_ISDIR(stat.st_mode) and found[1].isdigit() and not same_mounts(process, "/proc/self"):
            self.lost = True
            return None
        there = _lstat(target) if target[0] == "/" else None
        if there and os.path.samestat(stat, there):
            return target
        # A file that was opened under a name that has since been removed was seen then.
        self.lost |= target[0] == "/" and not target.endswith(" (deleted)")
        return None


def same_mounts(process: str, other: str) -> bool:
    """Tell whether two processes, given by their folders in /proc, are in one mount namespace."""
    try:
        return os.readlink(f"{process}/ns/mnt") == os.readlink(f"{other}/ns/mnt")
    except OSError:
        return False


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path or "/")
    except OSError:
        return None
