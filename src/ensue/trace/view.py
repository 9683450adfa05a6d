"""Resolves paths as a process with its own mounts or root does, and finds the files of this machine behind them.

A path is first followed, link by link, inside /proc/PID/root. The mount table of the process then tells the file system
and the place in it, and the tracer's own table tells where that place is on the host. docs/tracing.md has the cases.
"""

import os
import re
import stat as modes
from typing import NamedTuple

from ensue.trace import access, mounts
from ensue.trace.access import Access
from ensue.trace.calltable import AT_FDCWD
from ensue.trace.decode import O_PATH, Name, Request
from ensue.trace.programs import MAX_INTERPRETERS, interpreter
from ensue.trace.recorder import MARKER
from ensue.trace.resolver import MAX_LINKS, same_mounts

_KERNEL = frozenset("proc sysfs devpts devtmpfs mqueue cgroup cgroup2 nsfs".split())
# If the task has mounted one of these, it starts empty, or what it holds comes from an image that the task has read.
_SELF_CONTAINED = frozenset("tmpfs ramfs squashfs erofs iso9660 ext2 ext3".split())
_PROCESS_LINK = re.compile(r"/(self|thread-self|\d+)(?:/task/\d+)?/(cwd|root|exe|fd/\d+)")
_SEEK = MARKER + "m"


class Untraceable(Exception):
    """The tracer cannot tell which file of this machine a path leads to."""


class Translation(NamedTuple):
    request: Request | None
    accesses: list[Access]
    program: str = ""  # the path of what is executed, as the task sees it


class Place(NamedTuple):
    """Where a path leads."""

    paths: list[str]  # on the host: none for a file system of the task's own, and one for each layer of an overlay
    layered: bool = False  # these are lower layers, which no call changes
    inside: str | None = None  # the path without links, as the process sees it


class Namespaces:
    """What is known about the mounts of one task. It is made just before the first call that could change them."""

    def __init__(self) -> None:
        self.host = mounts.of_process(os.getpid())
        self.project = os.getcwd()
        self.mounted: set[str] = set()  # the types of the file systems that the task has mounted
        # The kernel keeps an overlay's layers as they were spelt, which meant something only at the time of the mount.
        self.layers: dict[str, list[str]] = {}

    def translate(self, pid: int, request: Request) -> Translation:
        view = View(self, pid)
        try:
            if request.action == "mount":
                self.mounted.add(request.file_system)
                for folder in mounts.overlay_layers(request.options):
                    paths = view.resolve(Name(AT_FDCWD, folder), True).paths
                    self.layers[folder] = list({*self.layers.get(folder, ()), *paths})
            if request.name is None:
                return Translation(request, view.passed)
            if view.is_host and not request.name.confined:
                return Translation(request, [access.on_host(pid, request, request.name, None)])
            return view.translate(request, request.name)
        except Untraceable:
            return Translation(Request("hidden"), view.passed)


class View:
    """The files as one process sees them, at the moment of one call."""

    def __init__(self, namespaces: Namespaces, pid: int) -> None:
        self._namespaces = namespaces
        self._pid = pid
        self._table = mounts.of_process(pid)
        self._root = f"/proc/{pid}/root"
        self._chroot = os.readlink(self._root).rstrip("/")  # The texts of its links in /proc start with this.
        self.is_host = not self._chroot and self._table.text == namespaces.host.text
        self.passed: list[Access] = []  # the links and folders on which the resolved paths rest

    def translate(self, request: Request, name: Name) -> Translation:
        if name.text.startswith(MARKER):
            return Translation(request._replace(name=self._translate_marker(name)), [])
        place = self.resolve(name, request.follow)
        if request.action == "execute":
            reads = self._reads_to_execute(place)
            return Translation(request, self.passed + reads, name.text or place.inside or "")
        targets = self.resolve(request.target, False) if request.target else None
        if place.layered:
            found = [_in_lower_layer(request, path) for path in place.paths]
        elif targets is None:
            found = [Access(request.action, path, request.follow, request.flags) for path in place.paths]
        elif targets.layered or not targets.paths:
            found = []  # No rename or link leads from the host into another file system.
        elif place.paths:
            found = [Access(request.action, place.paths[0], request.follow, request.flags, targets.paths[0])]
        else:  # A file without a name gets one.
            found = [Access("make", targets.paths[0])] if request.action == "link" else []
        return Translation(request, self.passed + found)

    def _translate_marker(self, name: Name) -> Name:
        """A search for a module names a folder. Unless that is one folder of the host, its calls count instead."""
        if not name.text.startswith(_SEEK):
            return name
        folder, _, module = name.text.removeprefix(_SEEK).rpartition("\n")
        paths = self.resolve(Name(AT_FDCWD, folder), True).paths
        if len(paths) != 1:
            return Name(AT_FDCWD, MARKER)
        return Name(AT_FDCWD, f"{_SEEK}{paths[0]}\n{module}")

    def _reads_to_execute(self, place: Place) -> list[Access]:
        reads = []
        for _ in range(MAX_INTERPRETERS):
            reads += [Access("read", path, True) for path in place.paths]
            loader = interpreter(self._root + place.inside) if place.inside else None
            if not loader:
                break
            place = self.resolve(Name(AT_FDCWD, loader), True)
        return reads

    def resolve(self, name: Name, follow: bool) -> Place:
        names = name.text.split("/")[::-1]
        if name.text.startswith("/") and not name.confined:
            return self._walk("", names, follow, "")
        link = "cwd" if name.folder == AT_FDCWD else f"fd/{name.folder}"
        start = self._behind(f"/proc/{self._pid}/{link}")
        if start.inside is None:
            return _below(start, names)
        return self._walk(start.inside, names, follow, start.inside if name.confined else "")

    def _walk(self, here: str, names: list[str], follow: bool, root: str) -> Place:
        """Follow a stack of names from a folder without links."""
        links = 0
        while names and links <= MAX_LINKS:
            name = names.pop()
            if name in ("", "."):
                continue
            if name == "..":
                self._pass(here)
                here = here if here == root else here.rpartition("/")[0]
                continue
            folder, here = here, f"{here}/{name}"
            if not names and not follow:
                break
            target = self._link_at(here)
            if isinstance(target, Place):
                if target.inside is None:
                    return _below(target, names)
                here = target.inside
            elif target:
                self._pass(here)
                links += 1
                here = root if target[0] == "/" else folder
                names += target.split("/")[::-1]
        return self.place(here)

    def _pass(self, inside: str) -> None:
        self.passed += [Access("examine", path) for path in self.place(inside).paths]

    def _link_at(self, inside: str) -> str | Place | None:
        """Return the text of a link, or the place behind one of a process's links in /proc, or None for no link."""
        mount = self._table.locate(inside)
        if mount and mount.file_system == "proc":
            found = _PROCESS_LINK.fullmatch(mount.within(inside))
            if not found:
                return None
            own = f"/proc/{self._pid}"
            process = f"{self._root}{mount.point}/{found[1]}" if found[1].isdigit() else own
            link = f"{process}/{found[2]}"
            if os.path.isdir(link) and not same_mounts(process, own):
                raise Untraceable
            return self._behind(link)
        try:
            return os.readlink(self._root + inside)
        except PermissionError:
            # FUSE admits nobody from outside the user namespace of its mount. A container's runtime may look at such a
            # mount, but if the container runs in it, one of its links could lead to a file of the host unseen.
            if mount and mount.file_system.startswith("fuse") and not self._has_host_root():
                raise Untraceable from None
        except OSError:
            pass
        return None

    def _behind(self, link: str) -> Place:
        """Return where a link in /proc leads. Its text is only a hint: the file may be gone, or out of sight."""
        text = os.readlink(link)
        if not text.startswith("/"):
            return Place([])  # a pipe or a socket
        inside = text.rstrip("/").removeprefix(self._chroot)
        try:
            stat = os.stat(link)
        except PermissionError:  # FUSE again
            return Place([], inside=inside)
        if _is_at(stat, f"{self._root}{inside or '/'}"):
            return Place([], inside=inside)
        if _is_at(stat, text):  # It was opened on the host and handed in.
            return Place([text.rstrip("/")])
        if stat.st_nlink and (modes.S_ISREG(stat.st_mode) or modes.S_ISDIR(stat.st_mode)):
            if not _is_at(stat, "/proc"):
                raise Untraceable
        return Place([])

    def _has_host_root(self) -> bool:
        try:
            return os.path.samefile(self._root, "/")
        except OSError:
            return False

    def place(self, inside: str) -> Place:
        """Return what lies behind a path that has no links. Outside a chroot, this touches no file system."""
        known = self._namespaces
        mount = self._table.locate(inside)
        if mount is None:
            if not _is_at(os.stat(self._root), self._chroot):
                raise Untraceable
            return Place([self._chroot + inside], inside=inside)
        if mount.file_system in _KERNEL:
            return Place([], inside=inside)
        within = mount.within(inside)
        paths = known.host.paths_to(mount.device, within)
        if paths:  # If the host shows it in several places, the one in the project is the one that others use.
            in_project = [path for path in paths if (path + "/").startswith(known.project + "/")]
            return Place([(in_project or paths)[0] or "/"], inside=inside)
        if mount.file_system == "overlay":
            return Place([layer.rstrip("/") + within or "/" for layer in self._lower_layers(mount)], True, inside)
        if mount.file_system.startswith("fuse") and any(name.startswith("fuse") for name in known.mounted):
            return Place([], inside=inside)  # Its server is part of the task, so what the server reads counts.
        if mount.file_system in _SELF_CONTAINED and mount.file_system in known.mounted:
            return Place([], inside=inside)
        raise Untraceable

    def _lower_layers(self, mount: mounts.Mount) -> list[str]:
        paths = []
        for folder, is_upper in mounts.overlay_layers(mount.options).items():
            on_host = self._namespaces.layers.get(folder)
            # The kernel writes to an upper layer in ways that no call shows.
            if on_host is None or (is_upper and on_host):
                raise Untraceable
            paths += on_host
        return paths

    def open_file(self, text: str) -> list[str]:
        """Return the host's path for the text of a link in /proc/PID/fd, if it has one."""
        try:
            place = self.place(text.removeprefix(self._chroot))
        except Untraceable:
            return []
        return [] if place.layered else place.paths


def _below(place: Place, names: list[str]) -> Place:
    return Place(["/".join([path, *filter(None, reversed(names))]) or "/" for path in place.paths])


def _is_at(stat: os.stat_result, path: str) -> bool:
    try:
        return os.path.samestat(stat, os.lstat(path))
    except OSError:
        return False


def _in_lower_layer(request: Request, path: str) -> Access:
    """A change to a file of a lower layer copies it, which is a read."""
    if request.action == "list":
        return Access("list", path)
    opens_content = request.action == "open" and not request.flags & (O_PATH | os.O_DIRECTORY)
    if opens_content or request.action in ("read", "truncate", "chmod", "rename", "link"):
        return Access("read", path)
    return Access("examine", path)
