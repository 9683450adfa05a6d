"""What this machine has."""

from __future__ import annotations

import contextlib
import os
from functools import cache

from ensue.fingerprint.digest import of_data


def limits(*names: str, process: int | str = "self") -> list[list[str]]:
    """Read control files of a process's cgroup and of those above it."""
    found = []
    with contextlib.suppress(OSError), open(f"/proc/{process}/cgroup") as groups:
        for line in groups:
            _, controllers, group = line.rstrip("\n").split(":", 2)
            parts = group.split("/")
            for depth in range(len(parts)):
                folder = f"/sys/fs/cgroup/{controllers}{'/'.join(parts[: depth + 1])}"
                with contextlib.suppress(OSError):
                    found.append([word for name in names for word in _text(f"{folder}/{name}").split()])
    return [words for words in found if words and words[0].isdigit()]


def _text(path: str) -> str:
    with open(path) as file:
        return file.read()


@cache
def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = limits("cpu.max") or limits("cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([allowed, *(-(-int(quota) // int(period)) for quota, period in quotas)])


@cache
def memory() -> int:
    found = limits("memory.max") or limits("memory.limit_in_bytes")
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(int(words[0]) for words in found)])


@cache
def gpu_kinds() -> list[str]:
    import shutil
    import subprocess

    if not shutil.which("nvidia-smi"):
        return []
    asked = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return asked.stdout.splitlines() if asked.returncode == 0 else []


def gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [str(index) for index in range(len(gpu_kinds()))]
    return [one.strip() for one in visible.split(",") if one.strip() not in ("", "-1")]


@cache
def features() -> str:
    """Return a digest of the processor's model and features."""
    try:
        rows = [line.partition(":") for line in _text("/proc/cpuinfo").partition("\n\n")[0].splitlines()]
    except OSError:
        return of_data(tuple(os.uname()))[:32]
    wanted = ("model name", "flags", "Features", "CPU part")
    return of_data([text for name, _, text in rows if name.strip() in wanted])[:32]


def device() -> str:
    """Return what tells one accelerator from another, for the keys of tensor programs."""
    return str(gpu_kinds()[:1] if gpus() else [])
