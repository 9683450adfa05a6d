"""What this machine has, and which of it running tasks have reserved."""

from __future__ import annotations

import contextlib
import os
from functools import cache
from typing import Any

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
    return of_data([text for name, _, text in rows if name.strip() in ("model name", "flags", "Features", "CPU part")])[
        :32
    ]


Shape = tuple[int, int, int]  # cores, bytes of memory, GPUs


def shape_of(options: dict[str, Any]) -> Shape:
    return options.get("cpus", 1), options.get("memory", 0), options.get("gpus", 0)


class Capacity:
    def __init__(self, jobs: int) -> None:
        self.jobs = jobs or cores()
        self.free_cores = self.jobs
        self._memory_taken = 0
        self._gpus_taken: set[str] = set()

    def excess(self, shape: Shape) -> str:
        """Say how a reservation is larger than the machine, if it is."""
        if shape[0] > self.jobs and shape[0] > cores():
            return f"reserves {shape[0]} cpus, but this machine has {cores()}; reserve fewer, or pass -j{shape[0]}"
        if shape[1] and shape[1] > memory():
            asked, there = shape[1] / 2**30, memory() / 2**30
            return f"reserves {asked:.1f}G of memory, but this machine has {there:.1f}G; reserve less"
        if shape[2] and shape[2] > len(gpus()):
            return f"reserves {shape[2]} gpus, but this machine offers {len(gpus())}; see CUDA_VISIBLE_DEVICES"
        return ""

    def cores_for(self, shape: Shape) -> int:
        return min(shape[0], self.jobs)

    def has_room_besides_cores(self, shape: Shape) -> bool:
        if shape[1] and self._memory_taken + shape[1] > memory():
            return False
        return not shape[2] or len(self._gpus_taken) + shape[2] <= len(gpus())

    def take(self, shape: Shape) -> list[str]:
        """Reserve, and return the GPUs granted."""
        self.free_cores -= self.cores_for(shape)
        self._memory_taken += shape[1]
        granted = [one for one in gpus() if one not in self._gpus_taken][: shape[2]] if shape[2] else []
        self._gpus_taken.update(granted)
        return granted

    def give_back(self, shape: Shape, granted: list[str]) -> None:
        self.free_cores += self.cores_for(shape)
        self._memory_taken -= shape[1]
        self._gpus_taken.difference_update(granted)
