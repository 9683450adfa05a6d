"""This machine's cores, shared through a jobserver with the builds that tasks start and with a calling `make -j`."""

from __future__ import annotations

import contextlib
import os

from ensue import machine
from ensue.engine.resources import Grant, LocalCapacity
from ensue.execute import jobserver
from ensue.execute.jobserver import Jobserver, OwnJobserver
from ensue.spec import Options, Resources


def local_capacity(jobs: int, may_serve: bool) -> LocalCapacity:
    """Join the caller's jobserver, or else start one. `jobs` is 0 unless the user has given a number."""
    if not jobs:  # As with Make, a number of jobs of its own overrides the caller's jobserver.
        with contextlib.suppress(jobserver.JobserverError):  # Make passes it on only to lines that start with +.
            if joined := jobserver.join(os.environ.get("MAKEFLAGS", "")):
                return JobserverCapacity(joined, jobs)
    if may_serve:
        with contextlib.suppress(OSError):
            return JobserverCapacity(OwnJobserver(jobs or machine.cores()), jobs)
    return LocalCapacity(jobs)


class JobserverCapacity(LocalCapacity):
    """Each task that reserves cores also takes slots of the jobserver."""

    def __init__(self, server: Jobserver, jobs: int) -> None:
        super().__init__(jobs)
        self.server = server
        self._slots_in_use = 0  # Any others that are held are for the task that is about to start.
        self._plain: dict[str, str] = {}
        self._offered: dict[str, str] = {}

    def _slots_for(self, wanted: Resources) -> int:
        """Another's jobserver may never have more than one slot to give."""
        return min(wanted.cpus, self.jobs if isinstance(self.server, OwnJobserver) else 1)

    def has_room_besides_cores(self, wanted: Resources) -> bool:
        """A free slot can be seen only by taking it, so that is done only for a task that then starts."""
        if not super().has_room_besides_cores(wanted):
            return False
        if min(wanted.cpus, self.jobs) > self.free_cores:
            return True
        while self.server.slots_held < self._slots_in_use + self._slots_for(wanted):
            if not self.server.acquire():
                self._release_unused()
                return False
        return True

    def take(self, wanted: Resources) -> Grant:
        self._slots_in_use += self._slots_for(wanted)
        assert self.server.slots_held >= self._slots_in_use
        return super().take(wanted)

    def give_back(self, wanted: Resources, grant: Grant) -> None:
        super().give_back(wanted, grant)
        self._slots_in_use -= self._slots_for(wanted)
        self._release_unused()

    def _release_unused(self) -> None:
        while self.server.slots_held > self._slots_in_use:
            self.server.release()

    def offer(self, env: dict[str, str], options: Options) -> dict[str, str]:
        """Return a command's variables with the jobserver in them, unless it has a number of jobs of its own.

        A wrapper may lead to another machine or a container, from where the jobserver cannot be reached.
        """
        if options.cpus is not None or options.wrap or options.service or "MAKEFLAGS" in options.set_variables:
            return env
        if env is not self._plain:  # Most tasks share one dict, which a worker is then sent only once.
            self._plain = self._offered = env
            own = env.get("MAKEFLAGS", "")
            if not jobserver.gives_jobs(own):
                self._offered = {**env, "MAKEFLAGS": self.server.makeflags(own, self.jobs)}
        return self._offered

    def close(self) -> None:
        self.server.close()
