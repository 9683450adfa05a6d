"""Reservations on a cluster. The scheduler counts all its cores together; a task then waits for room on one worker."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ensue.cluster.connection import Connection, Worker
from ensue.engine.resources import Grant
from ensue.spec import Resources


class Placement(NamedTuple):
    """Room on one worker."""

    worker: Worker
    slot: int
    resources: Resources
    gpus: list[str]


def _offer_of(worker: Worker) -> Resources:
    return Resources(worker.facts.threads, worker.facts.memory, len(worker.facts.gpus))


class ClusterCapacity:
    def __init__(self, connection: Connection, most_jobs: int) -> None:
        """`most_jobs` limits the cores in use, unless it is 0."""
        self._connection, self._most_jobs = connection, most_jobs
        self._reserved: Counter[int] = Counter()  # How many tasks have asked for each number of cores.
        self._placements: list[Placement] = []
        self._waiting: dict[object, Resources] = {}  # In the order of their coming.

    @property
    def jobs(self) -> int:
        """This changes as workers come and go."""
        threads = max(1, sum(worker.facts.threads for worker in self._connection.workers))
        return min(threads, self._most_jobs or threads)

    @property
    def free_cores(self) -> int:
        jobs = self.jobs
        return jobs - sum(min(cpus, jobs) * count for cpus, count in self._reserved.items())

    def excess(self, wanted: Resources) -> str:
        offers = [_offer_of(worker) for worker in self._connection.workers]
        if not offers or any(wanted.memory <= one.memory and wanted.gpus <= one.gpus for one in offers):
            return ""
        best = max(offers, key=lambda one: (wanted.gpus <= one.gpus, one.memory, one.gpus))
        return (
            f"reserves {_in_words(wanted, wanted)}, but the largest worker has {_in_words(best, wanted)}; reserve less"
        )

    def has_room_besides_cores(self, wanted: Resources) -> bool:
        return True

    def take(self, wanted: Resources) -> Grant:
        self._reserved[wanted.cpus] += 1
        return Grant(min(self._scaled(wanted).cpus, self.jobs), [])

    def give_back(self, wanted: Resources, grant: Grant) -> None:
        self._reserved[wanted.cpus] -= 1

    def _scaled(self, wanted: Resources) -> Resources:
        """No task gets more cores than one worker has that it fits on."""
        offers = [_offer_of(worker) for worker in self._connection.workers]
        cpus = [one.cpus for one in offers if wanted.memory <= one.memory and wanted.gpus <= one.gpus]
        return wanted._replace(cpus=min(wanted.cpus, max(cpus, default=wanted.cpus)))

    def place(self, who: object, wanted: Resources, suits: Callable[[Worker], bool]) -> Placement | None:
        """Find room, first come first served, so that smaller tasks do not keep a large one waiting for ever."""
        self._waiting[who] = wanted
        if next(iter(self._waiting)) is not who:
            return None
        wanted = self._scaled(wanted)
        rooms = [self._room(worker, wanted) for worker in self._connection.workers if suits(worker)]
        placement = min(filter(None, rooms), key=lambda one: one.slot / one.worker.facts.threads, default=None)
        if placement:
            del self._waiting[who]
            self._placements.append(placement)
        return placement

    def _room(self, worker: Worker, wanted: Resources) -> Placement | None:
        facts, here = worker.facts, [one for one in self._placements if one.worker is worker]
        # Two workers on one machine may see the same GPUs.
        busy = {gpu for one in self._placements if one.worker.facts.host == facts.host for gpu in one.gpus}
        gpus = [gpu for gpu in facts.gpus if gpu not in busy][: wanted.gpus]
        cpus = wanted.cpus + sum(one.resources.cpus for one in here)
        memory = wanted.memory + sum(one.resources.memory for one in here)
        if cpus > facts.threads or memory > facts.memory or len(gpus) < wanted.gpus:
            return None
        slot = min(set(range(len(here) + 1)) - {one.slot for one in here})
        return Placement(worker, slot, wanted, gpus)

    def leave(self, who: object, placement: Placement | None) -> None:
        self._waiting.pop(who, None)
        if placement:
            self._placements.remove(placement)


def _in_words(amounts: Resources, wanted: Resources) -> str:
    """Describe those amounts of which some are wanted."""
    words = []
    if wanted.memory:
        words.append(f"{amounts.memory / 2**30:.1f}G of memory")
    if wanted.gpus:
        words.append(f"{amounts.gpus} gpus")
    return " and ".join(words)
