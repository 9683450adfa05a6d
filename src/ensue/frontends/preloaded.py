"""What a process that outlives one run can hand to the next: the daemon and `--watch` do."""

from __future__ import annotations

from typing import Protocol

from ensue.execute.job import Report
from ensue.execute.pool import Host
from ensue.execute.spare import Spare
from ensue.observe.bundles import Bundle
from ensue.plan.stored import Plan
from ensue.project.history import History


class Preloaded(Protocol):
    """Each part only saves a run some loading, and must be what the run would have loaded itself."""

    keeps_hosts: bool

    def history(self) -> History | None: ...

    def plan(self, path: str) -> Plan | None: ...

    def untraced_because(self) -> str | None:
        """Return why this machine cannot trace, nothing if it can, and None if that is not known yet."""

    def spare(self) -> Spare | None:
        """Return a worker that has been started ahead of the run."""

    def host(self, key: str) -> tuple[Host, Report] | None:
        """Return a live host that was kept under this key, with the report of its import."""

    def standby(self, key: str) -> Host | None:
        """Hand over the standby that was kept under this key: see `Host.standby`. Another run may have claimed it."""

    def keep_standby(self, key: str, host: Host) -> None:
        """Take a standby in place of the last one."""

    def keep_host(self, key: str, host: Host, report: Report) -> bool:
        """Offer a host or a library host at the end of a run. Unless it is taken, the run closes it."""

    def bundles(self) -> dict[str, Bundle]:
        """Return what the kept library hosts have observed, by their keys."""

    def note_import(self, seconds: float) -> None:
        """Hear how long an import of the build file took."""


class NothingPreloaded:
    keeps_hosts = False

    def history(self) -> History | None:
        return None

    def plan(self, path: str) -> Plan | None:
        return None

    def untraced_because(self) -> str | None:
        return None

    def spare(self) -> Spare | None:
        return None

    def host(self, key: str) -> tuple[Host, Report] | None:
        return None

    def standby(self, key: str) -> Host | None:
        return None

    def keep_standby(self, key: str, host: Host) -> None:
        host.close()

    def keep_host(self, key: str, host: Host, report: Report) -> bool:
        return False

    def bundles(self) -> dict[str, Bundle]:
        return {}

    def note_import(self, seconds: float) -> None:
        pass
