"""Which batch jobs the waiting tasks call for. Nothing here changes anything."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ensue.spec import Resources

OVERHEAD = 256 << 20  # Memory for Dask's and Ensue's own processes, in a job that is sized for one task.


class Demand(NamedTuple):
    new: list[Resources]  # The sizes of the jobs to add, the most urgent first.
    needed: set[str]  # The present jobs in which a waiting task will find room.


def fits(wanted: Resources, room: Resources) -> bool:
    return wanted.cpus <= room.cpus and wanted.memory <= room.memory and wanted.gpus <= room.gpus


def less(room: Resources, taken: Resources) -> Resources:
    return Resources(room.cpus - taken.cpus, room.memory - taken.memory, room.gpus - taken.gpus)


def size_for(wanted: Resources, usual: Resources) -> Resources:
    memory = max(usual.memory, wanted.memory + OVERHEAD)
    return Resources(max(usual.cpus, wanted.cpus), memory, max(usual.gpus, wanted.gpus))


def demand(waiting: Iterable[Resources], free: Mapping[str, Resources], usual: Resources) -> Demand:
    """Give each waiting task the first room that it fits. `free` is the room in each job, running or pending."""
    rooms, new_rooms = dict(free), list[Resources]()
    found = Demand([], set())
    for wanted in waiting:
        job = next((job for job, room in rooms.items() if fits(wanted, room)), None)
        index = next((index for index, room in enumerate(new_rooms) if fits(wanted, room)), None)
        if job is not None:
            rooms[job] = less(rooms[job], wanted)
            found.needed.add(job)
        elif index is not None:
            new_rooms[index] = less(new_rooms[index], wanted)
        else:
            found.new.append(size_for(wanted, usual))
            new_rooms.append(less(found.new[-1], wanted))
    return found
