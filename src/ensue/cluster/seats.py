"""Reservations on a cluster. The schedule counts all its cores together; a task then waits for a seat on one worker."""

from __future__ import annotations

from collections.abc import Callable
from operator import le
from typing import NamedTuple

from ensue.cluster.link import Link, Worker
from ensue.engine.machine import Capacity, Shape


class Seat(NamedTuple):
    worker: Worker
    lane: int
    shape: Shape
    gpus: list[str]


class Seats(Capacity):
    def __init__(self, link: Link, most: int) -> None:
        self._link, self._most = link, most
        self._taken: list[Seat] = []
        self._queue: dict[object, None] = {}
        self.jobs = self.free_cores = 0
        self.recount()

    def recount(self) -> None:
        """Workers come and go."""
        threads = max(1, sum(worker.facts.threads for worker in self._link.workers))
        jobs = min(threads, self._most or threads)
        self.jobs, self.free_cores = jobs, self.free_cores + jobs - self.jobs

    def excess(self, shape: Shape) -> str:
        # A task that must run alone asks for all the cores that there are, though it needs only its own on a worker.
        return self.too_large((1, *shape[1:]) if shape[0] == self.jobs else shape)

    def too_large(self, shape: Shape) -> str:
        offers = [(one.facts.threads, one.facts.memory, len(one.facts.gpus)) for one in self._link.workers]
        best = max(offers, key=lambda one: sum(map(le, shape, one)), default=shape)
        if all(map(le, shape, best)):
            return ""
        return f"reserves {_words(shape, shape)}, but the largest worker has {_words(best, shape)}; reserve less"

    def has_room_besides_cores(self, shape: Shape) -> bool:
        return True

    def take(self, shape: Shape) -> list[str]:
        self.free_cores -= (cores := self.cores_for(shape))
        return [""] * cores  # how many to give back, whatever the cluster's size is by then

    def give_back(self, shape: Shape, granted: list[str]) -> None:
        self.free_cores += len(granted)

    def sit(self, who: object, shape: Shape, suits: Callable[[Worker], bool]) -> Seat | None:
        """Find room, first come first served: smaller tasks must not keep a large one waiting for ever."""
        self._queue.setdefault(who)
        if next(iter(self._queue)) is not who:
            return None
        seats = [seat for worker in self._link.workers if suits(worker) and (seat := self._room(worker, shape))]
        if not seats:
            return None
        del self._queue[who]
        self._taken.append(seat := min(seats, key=lambda one: one.lane / one.worker.facts.threads))
        return seat

    def _room(self, worker: Worker, shape: Shape) -> Seat | None:
        facts, here = worker.facts, [seat for seat in self._taken if seat.worker is worker]
        # Two workers on one machine may see the same GPUs.
        busy = {gpu for seat in self._taken if seat.worker.facts.host == facts.host for gpu in seat.gpus}
        gpus = [gpu for gpu in facts.gpus if gpu not in busy][: shape[2]]
        cores, memory = (shape[index] + sum(seat.shape[index] for seat in here) for index in (0, 1))
        if cores > facts.threads or memory > facts.memory or len(gpus) < shape[2]:
            return None
        return Seat(worker, min(set(range(len(here) + 1)) - {seat.lane for seat in here}), shape, gpus)

    def leave(self, who: object, seat: Seat | None) -> None:
        self._queue.pop(who, None)
        if seat:
            self._taken.remove(seat)


def _words(amounts: Shape, asked: Shape) -> str:
    words = [f"{amounts[0]} cpus", f"{amounts[1] / 2**30:.1f}G of memory", f"{amounts[2]} gpus"]
    return " and ".join(word for word, one, least in zip(words, asked, (1, 0, 0), strict=True) if one > least)
