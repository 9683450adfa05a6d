"""Reservations: which cores, memory, GPUs and named pools the running tasks have taken."""

import os
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from ensue import machine
from ensue.errors import suggestion
from ensue.spec import Resources

SUBMITTED = "submitted"  # The pool of the tasks whose `wrap` hands them to another machine.
_MOST_SUBMITTED = 100


class Grant(NamedTuple):
    cpus: int
    gpus: list[str]
    lane: int = 0  # Set if other tasks may share it: see `engine.room`.


class Capacity(Protocol):
    """What an executor has to offer."""

    @property
    def jobs(self) -> int:
        """How many cores there are in all."""

    @property
    def free_cores(self) -> int: ...

    def excess(self, wanted: Resources) -> str:
        """Say how a reservation can never be met, if so. More cores than there are will be scaled down."""

    def has_room_besides_cores(self, wanted: Resources) -> bool: ...

    def take(self, wanted: Resources) -> Grant: ...

    def give_back(self, wanted: Resources, grant: Grant) -> None: ...


class LocalCapacity:
    def __init__(self, jobs: int) -> None:
        self.jobs = self.free_cores = jobs or machine.cores()
        self.most_load: float | None = None
        self._memory_taken = 0
        self._gpus_taken: set[str] = set()

    def excess(self, wanted: Resources) -> str:
        if wanted.memory and wanted.memory > machine.memory():
            asked, there = wanted.memory / 2**30, machine.memory() / 2**30
            return f"reserves {asked:.1f}G of memory, but this machine has {there:.1f}G; reserve less"
        if wanted.gpus and wanted.gpus > len(machine.gpus()):
            return (
                f"reserves {wanted.gpus} gpus, but this machine offers {len(machine.gpus())}; see CUDA_VISIBLE_DEVICES"
            )
        return ""

    def has_room_besides_cores(self, wanted: Resources) -> bool:
        if self.most_load and self.free_cores < self.jobs and os.getloadavg()[0] > self.most_load:
            return False
        if wanted.memory and self._memory_taken + wanted.memory > machine.memory():
            return False
        return not wanted.gpus or len(self._gpus_taken) + wanted.gpus <= len(machine.gpus())

    def take(self, wanted: Resources) -> Grant:
        cpus = min(wanted.cpus, self.jobs)
        gpus = [one for one in machine.gpus() if one not in self._gpus_taken][: wanted.gpus] if wanted.gpus else []
        self.free_cores -= cpus
        self._memory_taken += wanted.memory
        self._gpus_taken.update(gpus)
        return Grant(cpus, gpus)

    def give_back(self, wanted: Resources, grant: Grant) -> None:
        self.free_cores += grant.cpus
        self._memory_taken -= wanted.memory
        self._gpus_taken.difference_update(grant.gpus)


def misspelt_pool(name: str, sizes: Mapping[str, int]) -> str:
    """Return a warning if the settings do not give a pool, but do give one of nearly the same name."""
    near = "" if name in sizes else suggestion(name.lower(), sizes)
    return f"the pool '{name}' is not under [resources], so it has size 1.{near}" if near else ""


class Pools:
    """Named pools, which hold across executors. One whose size is not given has room for one."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = {SUBMITTED: _MOST_SUBMITTED, **sizes}
        self._taken: dict[str, int] = {}

    def excess(self, wanted: Resources) -> str:
        for name, amount in wanted.pools:
            if amount > self._sizes.get(name, 1):
                size = self._sizes.get(name, 1)
                return f"takes {amount} of the pool '{name}', which has {size}; set its size under [resources]"
        return ""

    def has_room(self, wanted: Resources) -> bool:
        return all(self._taken.get(name, 0) + amount <= self._sizes.get(name, 1) for name, amount in wanted.pools)

    def take(self, wanted: Resources) -> None:
        for name, amount in wanted.pools:
            self._taken[name] = self._taken.get(name, 0) + amount

    def give_back(self, wanted: Resources) -> None:
        for name, amount in wanted.pools:
            self._taken[name] -= amount
