"""A process's table of mounts, as /proc/PID/mountinfo gives it."""

import os
import re
from functools import lru_cache
from typing import NamedTuple

_ESCAPE = re.compile(r"\\([0-7]{3})")


class Mount(NamedTuple):
    """Paths here have no final slash, so the root is the empty string."""

    ident: int
    parent: int
    device: str  # the same for all mounts of one file system, in all namespaces
    source: str  # the folder of the file system that this mount shows
    point: str  # where the process sees that folder
    file_system: str
    options: str

    def within(self, path: str) -> str:
        """Return the place in the file system of a path that lies on this mount."""
        return self.source + path[len(self.point) :]


class MountTable:
    """Answers which mount a path lies on, and where a file system can be seen."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.mounts = [_parse(line) for line in text.split("\n") if line]
        known = {mount.ident for mount in self.mounts}
        # By parent and mount point. The parent is 0 for a mount that lies on one which the process cannot see.
        self._on: dict[tuple[int, str], Mount] = {}
        for mount in self.mounts:
            has_parent = mount.parent in known and mount.parent != mount.ident
            self._on[mount.parent if has_parent else 0, mount.point] = mount

    def locate(self, path: str) -> Mount | None:
        """Return the mount on which a path without links lies, passing each mount point as the kernel would.

        After a chroot to a plain folder, the table lacks the mount of the root, for which this returns None.
        """
        mount = self._on.get((0, ""))
        here = ""
        for name in path.split("/")[1:]:
            here = f"{here}/{name}"
            while (mount.ident if mount else 0, here) in self._on:
                mount = self._on[mount.ident if mount else 0, here]
        return mount

    def paths_to(self, device: str, place: str) -> list[str]:
        """Return each path at which this table shows a place of a file system."""
        found = []
        for mount in self.mounts:
            if mount.device == device and (place + "/").startswith(mount.source + "/"):
                path = mount.point + place[len(mount.source) :]
                if self.locate(path) is mount:
                    found.append(path)
        return found


def of_process(pid: int) -> MountTable:
    try:
        with open(f"/proc/{pid}/mountinfo", "rb", buffering=0) as file:
            return _table(file.readall())
    except PermissionError:
        raise
    except OSError as error:  # The kernel says EINVAL of a process that is ending.
        raise ProcessLookupError(error.strerror) from None


@lru_cache(maxsize=8)
def _table(data: bytes) -> MountTable:
    return MountTable(os.fsdecode(data))


def _parse(line: str) -> Mount:
    before, _, after = line.partition(" - ")
    ident, parent, device, source, point = map(_unescape, before.split(" ")[:5])
    file_system, _, options = map(_unescape, after.split(" ", 2))
    return Mount(int(ident), int(parent), device, source.rstrip("/"), point.rstrip("/"), file_system, options)


def _unescape(field: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 8)), field)


def overlay_layers(options: str) -> dict[str, bool]:
    """Return the folders that an overlay's options name, each with whether changes go to it."""
    layers: dict[str, bool] = {}
    for option in options.split(","):
        key, _, value = option.partition("=")
        if key in ("lowerdir", "lowerdir+", "datadir+", "upperdir"):
            layers |= {folder: key == "upperdir" for folder in value.split(":") if folder}
    return layers
