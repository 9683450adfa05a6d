"""This machine's cores, when Ensue runs under a `make -j` and shares its job slots."""

from __future__ import annotations

from ensue.engine.resources import Grant, LocalCapacity
from ensue.execute.jobserver import Jobserver
from ensue.spec import Resources


class JobserverCapacity(LocalCapacity):
    """Each task that reserves cores also takes one of the jobserver's slots."""

    def __init__(self, jobserver: Jobserver) -> None:
        super().__init__(0)
        self._jobserver = jobserver
        self._has_spare_slot = False

    def has_room_besides_cores(self, wanted: Resources) -> bool:
        """A free slot can be seen only by taking it, so that is done only for a task that then starts."""
        if not super().has_room_besides_cores(wanted):
            return False
        if not wanted.cpus or min(wanted.cpus, self.jobs) > self.free_cores:
            return True
        self._has_spare_slot = self._has_spare_slot or self._jobserver.acquire()
        return self._has_spare_slot

    def take(self, wanted: Resources) -> Grant:
        if wanted.cpus:
            assert self._has_spare_slot
            self._has_spare_slot = False
        return super().take(wanted)

    def give_back(self, wanted: Resources, grant: Grant) -> None:
        super().give_back(wanted, grant)
        if wanted.cpus:
            self._jobserver.release()

    def close(self) -> None:
        self._jobserver.close()
