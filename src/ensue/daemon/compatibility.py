"""Whether a fork of the daemon can do just what the caller's own process would. If not, the caller does the work."""

from __future__ import annotations

import os
import sys
import time

from ensue.fingerprint.signature import of_names
from ensue.machine import limits

_STATUS = (b"Uid", b"Gid", b"Groups", b"TracerPid", b"Cap", b"NoNewPrivs", b"Seccomp", b"Cpus_allowed", b"Mems_allowed")
_NAMESPACES = ("mnt", "net", "pid", "user", "uts", "ipc")
_QUOTAS = ("cpu.max", "cpu.cfs_quota_us", "memory.max", "memory.limit_in_bytes")


def _read(process: int, name: str) -> bytes:
    with open(f"/proc/{process}/{name}", "rb", buffering=0) as file:
        return file.read()


def _inherited(process: int) -> dict[str, object]:
    """Return what tasks would inherit from a process, by the words in which a difference is told."""
    return {
        "privileges or processors": [one for one in _read(process, "status").split(b"\n") if one.startswith(_STATUS)],
        "resource limits": _read(process, "limits"),
        "namespaces": [os.readlink(f"/proc/{process}/{name}") for name in ("root", *(f"ns/{n}" for n in _NAMESPACES))],
        "priorities": (os.getpriority(os.PRIO_PROCESS, process), os.sched_getscheduler(process)),
    }


class Compatibility:
    """What the daemon itself has inherited and loaded. Make it once all modules are loaded."""

    def __init__(self, loading_since: int) -> None:
        self._inherited = _inherited(os.getpid())
        files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
        self._code = [sys.executable, os.path.realpath(sys.executable), *filter(None, files)]
        self._signatures = of_names(self._code)
        changes = [os.lstat(path).st_ctime_ns for path in self._code if os.path.exists(path)]
        self._torn = any(loading_since < change <= time.time_ns() for change in changes)

    def is_outdated(self) -> bool:
        """Tell whether Ensue, a library that it uses, or Python has changed on disk since it was loaded."""
        return self._torn or of_names(self._code) != self._signatures

    def difference(self, caller: int) -> str:
        try:
            for words, theirs in _inherited(caller).items():
                if theirs != self._inherited[words]:
                    return f"it has other {words}"
            # Desktops give each terminal a group of its own, so it is their limits that must agree.
            if _read(caller, "cgroup") != _read(os.getpid(), "cgroup"):
                if any(limits(name, process=caller) != limits(name) for name in _QUOTAS):
                    return "it has other cgroup limits"
        except OSError:
            return "it cannot see the calling process"
        return ""
