"""Reservations on a cluster. The scheduler counts all its cores together; a task then waits for room on one worker."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ensue.cluster.connection import Connection, Worker
from ensue.cluster.scaling import fits, less
from ensue.engine.resources import Grant
from ensue.spec import Resources

_UNLIMITED = 1 << 20


class Placement(NamedTuple):
    """Room on one worker."""

    worker: Worker
    slot: int
    resources: Resources
    gpus: list[str]


class Growth(NamedTuple):
    """How far a cluster can grow whose workers are started as tasks need them."""

    workers: int
    cores_each: int


def offer_of(worker: Worker) -> Resources:
    return Resources(worker.facts.threads, worker.facts.memory, len(worker.facts.gpus))


class ClusterCapacity:
    """The engine's thread uses this. `snapshot`, `retire` and `refuse` are for the thread that starts workers."""

    def __init__(self, connection: Connection, most_cores: int, growth: Growth | None) -> None:
        """`most_cores` limits the cores in use, unless it is 0."""
        self._connection, self._most_cores, self._growth = connection, most_cores, growth
        self._reserved: Counter[int] = Counter()  # How many tasks have asked for each number of cores.
        self._lock = threading.Lock()  # For the next two.
        self._placements: list[Placement] = []
        self._waiting: dict[object, Resources] = {}  # In the order of their coming.
        self._refusals: list[tuple[Callable[[Resources], bool], str]] = []
        self.shortage = ""  # Why no more workers will come.

    @property
    def jobs(self) -> int:
        """This changes as workers come and go."""
        threads = _UNLIMITED if self._growth else sum(worker.facts.threads for worker in self._connection.workers)
        return max(1, min(threads, self._most_cores or threads))

    @property
    def free_cores(self) -> int:
        jobs = self.jobs
        return jobs - sum(min(cpus, jobs) * count for cpus, count in self._reserved.items())

    def excess(self, wanted: Resources) -> str:
        offers = [offer_of(worker) for worker in self._connection.workers]
        if self._growth or not offers or any(fits(wanted._replace(cpus=0), offer) for offer in offers):
            return ""
        best = max(offers, key=lambda one: (wanted.gpus <= one.gpus, one.memory, one.gpus))
        return f"reserves {in_words(wanted, wanted)}, but the largest worker has {in_words(best, wanted)}; reserve less"

    def obstacle(self, wanted: Resources) -> str:
        """Say why a waiting task will never find room, if so."""
        if excess := self.excess(wanted):
            return f"it {excess}"
        if any(fits(wanted, offer_of(worker)) for worker in self._connection.workers if not worker.is_draining):
            return ""
        return self._refusal_of(wanted) or self.shortage

    def _refusal_of(self, wanted: Resources) -> str:
        return next((why for applies, why in self._refusals if applies(wanted)), "")

    def has_room_besides_cores(self, wanted: Resources) -> bool:
        """A cluster that grows takes as many tasks as it could run at its full size. Those that wait make it grow."""
        if not self._growth:
            return True
        workers, cores = self._growth
        taken = sum(min(cpus, cores) * count for cpus, count in self._reserved.items())
        return taken < workers * cores

    def take(self, wanted: Resources) -> Grant:
        self._reserved[wanted.cpus] += 1
        return Grant(min(self._scaled(wanted).cpus, self.jobs), [])

    def give_back(self, wanted: Resources, grant: Grant) -> None:
        self._reserved[wanted.cpus] -= 1

    def _scaled(self, wanted: Resources) -> Resources:
        """No task gets more cores than one worker has that it fits on."""
        offers = [] if self._growth else [offer_of(worker) for worker in self._connection.workers]
        cpus = [offer.cpus for offer in offers if fits(wanted._replace(cpus=0), offer)]
        return wanted._replace(cpus=min(wanted.cpus, max(cpus, default=wanted.cpus)))

    def candidates(self, wanted: Resources) -> list[Worker]:
        """Return the workers that are large enough for a reservation."""
        wanted = self._scaled(wanted)
        return [one for one in self._connection.workers if fits(wanted, offer_of(one)) and not one.is_draining]

    def place(self, who: object, wanted: Resources, workers: list[Worker]) -> Placement | None:
        """Find room on one of these workers, or else wait in line.

        A worker is kept for the first task in line that it is large enough for, so that smaller tasks do not keep a
        large one waiting for ever.
        """
        with self._lock:
            self._waiting[who] = wanted = self._scaled(wanted)
            line = list(self._waiting)
            earlier = {self._waiting[other] for other in line[: line.index(who)]}
            rooms = [
                self._room(worker, wanted)
                for worker in workers
                if not worker.is_draining and not any(fits(other, offer_of(worker)) for other in earlier)
            ]
            placement = min(filter(None, rooms), key=self._cost, default=None)
            if placement:
                del self._waiting[who]
                self._placements.append(placement)
            return placement

    def _cost(self, placement: Placement) -> tuple[float, ...]:
        """Tasks are spread over a fixed cluster. On one that grows, they leave the larger workers free to go."""
        facts = placement.worker.facts
        if self._growth:
            return len(facts.gpus), facts.threads, facts.memory
        return (placement.slot / facts.threads,)

    def _room(self, worker: Worker, wanted: Resources) -> Placement | None:
        here = [one for one in self._placements if one.worker is worker]
        neighbours = [one for one in self._placements if _gpu_owner(one.worker) == _gpu_owner(worker)]
        busy = {gpu for one in neighbours for gpu in one.gpus}
        gpus = [gpu for gpu in worker.facts.gpus if gpu not in busy][: wanted.gpus]
        if len(gpus) < wanted.gpus or not fits(wanted, less(offer_of(worker), _total(here))):
            return None
        slot = min(set(range(len(here) + 1)) - {one.slot for one in here})
        return Placement(worker, slot, wanted, gpus)

    def leave(self, who: object, placement: Placement | None) -> None:
        with self._lock:
            self._waiting.pop(who, None)
            if placement:
                self._placements.remove(placement)

    def snapshot(self) -> tuple[list[Resources], dict[Worker | None, Resources]]:
        """Return what the waiting tasks want, and what is taken of each busy worker."""
        with self._lock:
            waiting = [wanted for wanted in self._waiting.values() if not self._refusal_of(wanted)]
            by_worker: dict[Worker, list[Placement]] = {}
            for placement in self._placements:
                by_worker.setdefault(placement.worker, []).append(placement)
            return waiting, {worker: _total(placements) for worker, placements in by_worker.items()}

    def retire(self, worker: Worker) -> bool:
        """Give a worker no more tasks, unless it has one now."""
        with self._lock:
            if any(placement.worker is worker for placement in self._placements):
                return False
            worker.is_draining = True
            return True

    def refuse(self, applies: Callable[[Resources], bool], why: str) -> None:
        """No worker can be started for some reservations."""
        self._refusals.append((applies, why))


def _total(placements: list[Placement]) -> Resources:
    taken = [one.resources for one in placements]
    return Resources(sum(one.cpus for one in taken), sum(one.memory for one in taken), sum(one.gpus for one in taken))


def _gpu_owner(worker: Worker) -> tuple[str, str]:
    """Two workers on one machine may see the same GPUs, unless SLURM has given each its own."""
    return worker.facts.host, worker.facts.variables.get("SLURM_JOB_ID", "")


def in_words(amounts: Resources, wanted: Resources) -> str:
    """Describe those amounts, other than cores, of which some are wanted."""
    words = []
    if wanted.memory:
        words.append(f"{amounts.memory / 2**30:.1f}G of memory")
    if wanted.gpus:
        words.append(f"{amounts.gpus} gpus")
    return " and ".join(words)
