"""Keeps the process that imported the build file, with its libraries, for later runs."""

from __future__ import annotations

import os
import select

from ensue.execute import channel as channels
from ensue.execute.job import Report
from ensue.execute.pool import Host
from ensue.plan.stored import Plan
from ensue.project.history import History

_PATIENCE = 2.0  # Seconds.


class HostKeeper:
    """Holds the newest host."""

    def __init__(self) -> None:
        self._kept: tuple[str, Host, Report] | None = None

    @property
    def has_one(self) -> bool:
        return self._kept is not None

    def keep(self, key: str, host: Host, report: Report) -> None:
        if self._kept:  # Closing its channels ends it.
            self._kept[1].channel.close()
            self._kept[1].lifeline.close()
        self._kept = key, host, report

    def find(self, key: str) -> tuple[Host, Report] | None:
        if self._kept and self._kept[0] == key and _responds(self._kept[1]):
            return self._kept[1], self._kept[2]
        return None


class OnlyHosts:
    """What `--watch` hands from one run to the next."""

    def __init__(self) -> None:
        self._hosts = HostKeeper()

    def history(self) -> History | None:
        return None

    def plan(self, path: str) -> Plan | None:
        return None

    def untraced_because(self) -> str | None:
        return None

    def host(self, key: str) -> tuple[Host, Report] | None:
        return self._hosts.find(key)

    def keep_host(self, key: str, host: Host, report: Report) -> bool:
        self._hosts.keep(key, host, report)
        return True


def _responds(host: Host) -> bool:
    """Ask for a launcher, and drop it. A dead host's channel stays open, since its worker holds the other end."""
    mine, theirs = channels.pair()
    try:
        host.channel.send(os.getpid(), [theirs.fileno(), theirs.fileno()])
        mine.socket.settimeout(_PATIENCE)
        return mine.receive() is not None and not select.select([host.lifeline], [], [], 0)[0]
    except OSError:
        return False
    finally:
        mine.close()
        theirs.close()
