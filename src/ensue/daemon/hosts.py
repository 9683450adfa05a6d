"""Keeps the process that imported the build file, with its libraries, for later runs."""

from __future__ import annotations

import os
import select
from collections.abc import Callable
from typing import Any

from ensue.engine.planner import Imported, Planner
from ensue.execute import channel as channels
from ensue.execute import environment
from ensue.execute.channel import Channel
from ensue.execute.job import Report
from ensue.execute.pool import Host
from ensue.fingerprint.digest import of_data

_PATIENCE = 2.0  # seconds


class KeptHost(Host):
    """It lives for as long as any process holds both channels."""

    def __init__(self, key: str, report: Report, channel: Channel, lifeline: Channel) -> None:
        self.key, self.report, self.channel, self.lifeline = key, report, channel, lifeline

    def close(self) -> None:
        """The end of a run is not its end."""

    def release(self) -> None:
        self.channel.close()
        self.lifeline.close()

    def responds(self) -> bool:
        """Ask for a launcher, and drop it. A dead host's channel stays open, since its worker holds the other end."""
        mine, theirs = channels.pair()
        try:
            self.channel.send(os.getpid(), [theirs.fileno(), theirs.fileno()])
            mine.socket.settimeout(_PATIENCE)
            return mine.receive() is not None and not select.select([self.lifeline], [], [], 0)[0]
        except OSError:
            return False
        finally:
            mine.close()
            theirs.close()


class KeepingPlanner(Planner):
    def __init__(self, kept: KeptHost | None, keep: Callable[[KeptHost], None], *parts: Any) -> None:
        super().__init__(*parts)
        self._kept, self._keep = kept, keep

    def _key(self) -> str:
        """All variables count, even those that no task's key holds: the import may have put one in a global."""
        os.umask(mask := os.umask(0o077))
        site = tuple(self._pool.site._replace(run=""))
        return of_data((self._path, self._world.graph.plan.stamp, site, mask, sorted(environment.callers().items())))

    def _import(self, traced: bool, plan: str) -> Imported:
        kept = self._kept
        if kept and not plan and traced == self.traced and kept.key == self._key():
            self.learn(imported := Imported(kept, kept.report))
            if not imported.moved and kept.responds():
                self.hosts[traced] = imported
                return imported
        return super()._import(traced, plan)

    def close(self) -> None:
        imported = self.hosts.get(self.traced)
        if imported and (host := imported.host) and host is not self._kept and not imported.moved:
            if hasattr(self._world, "graph") and self._world.graph.plan["codes"]:  # commands need no host
                del self.hosts[self.traced]
                self._keep(KeptHost(self._key(), imported.report, host.channel, host.slot.channel))
        super().close()
