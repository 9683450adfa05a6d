"""Gives cores, memory and pools to the tasks that wait for them, in the order of their ranks.

A worker would be idle while the engine records one task and prepares the next. So where tasks are quick, several share
one reservation, called a *lane*. They all go to one worker, which runs them in turn.
"""

from __future__ import annotations

import time
from heapq import heappop, heappush
from typing import Generic, TypeVar

from ensue.engine.resources import Capacity, Grant, Pools
from ensue.engine.waits import Reserve

T = TypeVar("T")

LANE_SECONDS = 0.03  # The work that a lane may hold. A more urgent task waits so long at most.
LONGEST_LANE = 16
_DECAY = 0.8  # How much of the longest recent duration is remembered with each further task.


class _Reservation(Generic[T]):
    """One grant, and the tasks that hold it. Only the first is running."""

    def __init__(self, wanted: Reserve, grant: Grant) -> None:
        self.wanted, self.grant = wanted, grant
        self.holders: list[T] = []
        self.last_progress = time.monotonic()


class Room(Generic[T]):
    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        self._queues: dict[Reserve, list[tuple[float, int, T]]] = {}  # Heaps, none of them empty.
        self.waiting = 0
        self.held: dict[T, _Reservation[T]] = {}
        self._lanes: list[_Reservation[T]] = []
        self._count = 0
        self._task_seconds = LANE_SECONDS  # How long a task in a lane may be expected to take.

    def excess(self, wanted: Reserve) -> str:
        """Say why there will never be room, if so."""
        return wanted.capacity.excess(wanted.resources) or self._pools.excess(wanted.resources)

    def add(self, task: T, wanted: Reserve, rank: float) -> None:
        self.waiting += 1
        self._count += 1
        heappush(self._queues.setdefault(wanted, []), (-rank, self._count, task))

    def highest_rank(self) -> float:
        return -min([queue[0][0] for queue in self._queues.values()])

    def running(self) -> list[T]:
        return [task for task, reservation in self.held.items() if reservation.holders[0] is task]

    def admit(self) -> tuple[T, Grant] | None:
        """Give room to the first task that fits."""
        saving_up: list[Capacity] = []  # Smaller tasks must not keep a large one waiting for ever.
        passed_over: list[Capacity] = []  # Nor must the tasks of a lane, which never give their core back.
        for wanted in sorted(self._queues, key=lambda one: self._queues[one][0][:2]):
            capacity, resources, may_queue = wanted
            if capacity in saving_up or not self._pools.has_room(resources):
                continue
            if capacity.has_room_besides_cores(resources):
                if min(resources.cpus, capacity.jobs) <= capacity.free_cores:
                    return self._hand_over(self._reserve(wanted))
                saving_up.append(capacity)
            if may_queue and capacity not in passed_over and (lane := self._shortest_lane()):
                return self._hand_over(lane)
            passed_over.append(capacity)
        return None

    def _reserve(self, wanted: Reserve) -> _Reservation[T]:
        self._pools.take(wanted.resources)
        reservation: _Reservation[T] = _Reservation(wanted, wanted.capacity.take(wanted.resources))
        if wanted.may_queue:
            self._count += 1
            reservation.grant = reservation.grant._replace(lane=self._count)
            self._lanes.append(reservation)
        return reservation

    def _shortest_lane(self) -> _Reservation[T] | None:
        """Return a lane that can take another task, if there is one."""
        length = min(LONGEST_LANE, int(LANE_SECONDS / self._task_seconds))
        found, stalled_before = None, time.monotonic() - LANE_SECONDS
        for lane in self._lanes:
            if len(lane.holders) < length and lane.last_progress > stalled_before:
                found, length = lane, len(lane.holders)
        return found

    def _hand_over(self, reservation: _Reservation[T]) -> tuple[T, Grant]:
        queue = self._queues[reservation.wanted]
        task = heappop(queue)[2]
        if not queue:
            del self._queues[reservation.wanted]
        self.waiting -= 1
        reservation.holders.append(task)
        self.held[task] = reservation
        return task, reservation.grant

    def release(self, task: T) -> None:
        reservation = self.held.pop(task)
        reservation.holders.remove(task)
        if reservation.holders:
            reservation.last_progress = time.monotonic()
            return
        capacity, resources, is_lane = reservation.wanted
        capacity.give_back(resources, reservation.grant)
        self._pools.give_back(resources)
        if is_lane:
            self._lanes.remove(reservation)

    def note_duration(self, seconds: float) -> None:
        """Learn how long a task in a lane has taken. One that was slow keeps lanes short for a while."""
        self._task_seconds = min(LANE_SECONDS, max(seconds, _DECAY * self._task_seconds))
