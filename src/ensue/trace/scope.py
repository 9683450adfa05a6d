"""Which paths count, and what they are called in observations. docs/inputs.md lists what is left out."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ensue import paths

_KERNEL = ("/proc/", "/sys/", "/dev/")
_MACHINE = (
    "/etc/ld.so.cache /etc/machine-id /var/lib/dbus/machine-id /etc/hostname /etc/hosts /etc/resolv.conf /etc/passwd "
    "/etc/group /etc/nsswitch.conf /etc/mtab /run/nscd /run/systemd /run/user /var/cache/fontconfig"
).split()
_IN_HOME = (
    ".cache/matplotlib .cache/fontconfig .cache/ccache .cache/sccache .cache/pip .cache/uv .config/go/telemetry "
    ".nv/ComputeCache .triton/cache"
).split()
HOOK = f"{paths.PACKAGE}/trace/hook"
_KINDS = tuple(f"{paths.PACKAGE}/{name}/" for name in ("tensor", "models"))


class Scope:
    def __init__(self, root: str, private: Iterable[str], patterns: Iterable[str], in_python: bool) -> None:
        """`private` are Ensue's own folders. `in_python`: the task runs inside Ensue's code, which is not its input."""
        self.root = root
        self.places = paths.Places(root)
        home = os.path.realpath(os.path.expanduser("~"))
        folders = [*_MACHINE, *(f"{home}/{name}" for name in _IN_HOME), HOOK, *map(os.path.realpath, private)]
        self._left_out = tuple(folder + "/" for folder in folders if not paths.under(root, folder))
        self._ours = paths.PACKAGE + "/" if in_python else "\0"
        self._ignored = paths.matcher(patterns)

    def is_kernel(self, real: str) -> bool:
        if not (real + "/").startswith(_KERNEL) or real.startswith("/dev/shm/"):  # The latter holds plain files.
            return False
        return not paths.under(real, self.root) and not paths.under(self.root, real)

    def local(self, real: str) -> str | None:
        """Return the path relative to the project if it is a project file, else absolute; None if it does not count."""
        slashed = real + "/"
        if slashed.startswith(self._left_out) or self.is_kernel(real):
            return None
        if slashed.startswith(self._ours) and not slashed.startswith(_KINDS):
            return None
        path = self.places.portable(real)
        if not path or path[0] == "/":
            path = real or "/"
        return None if paths.ignored_by_name(path) or self._ignored(path) else path
