"""Which paths count, and what they are called in observations. docs/inputs.md lists what is left out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import lru_cache

from ensue import paths

_KERNEL = ("/proc/", "/sys/", "/dev/")
_MACHINE = (
    "/etc/ld.so.cache /etc/machine-id /var/lib/dbus/machine-id /etc/hostname /etc/hosts /etc/resolv.conf /etc/passwd "
    "/etc/group /etc/nsswitch.conf /etc/mtab /run/nscd /run/systemd /run/user /var/cache/fontconfig"
).split()
_IN_HOME = (
    ".ccache .config/go/telemetry .nv/ComputeCache .triton/cache .npm/_cacache .npm/_logs "
    ".npm/_update-notifier-last-checked"
).split()
_IN_CACHE_HOME = "matplotlib fontconfig ccache sccache go-build pip uv".split()
_IN_CARGO_HOME = ".global-cache .global-cache-journal .package-cache .package-cache-mutate".split()
_NAMED_BY_VARIABLES = ("CCACHE_DIR", "CCACHE_TEMPDIR", "SCCACHE_DIR", "GOCACHE")
_JAVA_COUNTERS = "/tmp/hsperfdata_"  # Every Java program lists the others that are running there.
HOOK = f"{paths.PACKAGE}/trace/hook"
_MOST_NAMES = 4096  # A task asks about each of its paths several times.
_KINDS = tuple(f"{paths.PACKAGE}/{name}/" for name in ("tensor", "models"))


def tool_caches(env: Mapping[str, str]) -> list[str]:
    """Return where well-known tools keep caches that change no result, for a task with these variables."""
    home = env.get("HOME") or os.path.expanduser("~")
    cache_home, cargo_home = env.get("XDG_CACHE_HOME") or f"{home}/.cache", env.get("CARGO_HOME") or f"{home}/.cargo"
    found = [f"{home}/{name}" for name in _IN_HOME] + [f"{cache_home}/{name}" for name in _IN_CACHE_HOME]
    found += [f"{cargo_home}/{name}" for name in _IN_CARGO_HOME]
    return found + [env[name] for name in _NAMED_BY_VARIABLES if env.get(name)]


class Scope:
    def __init__(self, root: str, private: Iterable[str], patterns: Iterable[str], in_python: bool) -> None:
        """`private` are the folders of Ensue and of tools.

        `in_python`: the task runs inside Ensue's code, which is not its input."""
        self.root, self.in_python = root, in_python
        self.places = paths.Places(root)
        folders = [*_MACHINE, HOOK, *map(os.path.realpath, private)]
        self._left_out = tuple(folder + "/" for folder in folders if not paths.under(root, folder))
        self._left_out += (_JAVA_COUNTERS,)
        self._ours = paths.PACKAGE + "/" if in_python else "\0"
        self._ignored = paths.matcher(patterns)
        self.local = lru_cache(_MOST_NAMES)(self._local)

    def is_kernel(self, real: str) -> bool:
        if not (real + "/").startswith(_KERNEL) or real.startswith("/dev/shm/"):  # The latter holds plain files.
            return False
        return not paths.under(real, self.root) and not paths.under(self.root, real)

    def _local(self, real: str) -> str | None:
        """Return the path relative to the project if it is a project file, else absolute; None if it does not count."""
        slashed = real + "/"
        if slashed.startswith(self._left_out) or self.is_kernel(real):
            return None
        if slashed.startswith(self._ours) and not slashed.startswith(_KINDS):
            return None
        path = self.places.portable(real)
        if not path or path[0] == "/":
            path = real or "/"
        return None if paths.is_never_observed(path) or self._ignored(path) else path
