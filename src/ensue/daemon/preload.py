"""The engine's files, decoded ahead of time.

The server keeps them current. A run is a fork of the server, so it may change its copies without harm.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ensue.certificate import check
from ensue.certificate.check import Head
from ensue.daemon.hosts import HostKeeper
from ensue.execute.channel import Channel
from ensue.execute.job import Report
from ensue.execute.pool import Host
from ensue.fingerprint.signature import of_path
from ensue.formats import frames
from ensue.frontends.preloaded import NothingPreloaded
from ensue.observe.bundles import Bundle
from ensue.paths import HISTORY
from ensue.plan.stored import PLANS, Plan
from ensue.project.history import History

_MOST_CALLS = 8


class Heads:
    """The certificates of the latest calls."""

    def __init__(self) -> None:
        self._known: dict[bytes, tuple[object, Head | None]] = {}
        with contextlib.suppress(OSError):
            stored = os.scandir(os.path.dirname(check.path_for(b"")))
            for entry in sorted(stored, key=os.path.getmtime)[-_MOST_CALLS:]:
                for fields in frames.read(entry.path)[:1]:
                    if isinstance(fields, dict):  # Of a damaged file, only a later frame may be left.
                        self.of(fields["call"])

    def of(self, call: bytes) -> Head | None:
        signed, known = (of_path(check.path_for(call)), of_path(HISTORY)), self._known.pop(call, None)
        self._known[call] = known if known and known[0] == signed else (signed, check.read_head(call))
        if len(self._known) > _MOST_CALLS:
            del self._known[next(iter(self._known))]
        return self._known[call][1]

    def folders(self) -> list[check.Folder]:
        return [folder for call in list(self._known) if (head := self.of(call)) for folder in head.folders]


class Preloader:
    """The server's copies."""

    def __init__(self) -> None:
        from ensue.trace.probe import support

        self.refusal = support().refusal
        self.hosts = HostKeeper()
        self.plan_path = ""  # Of the plan that the last run used.
        with contextlib.suppress(OSError, ValueError):
            self.plan_path = max(os.scandir(PLANS), key=os.path.getmtime).path
        self.history: History | None = None
        self.plan: Plan | None = None
        self._history_signature = self._plan_signature = -1
        self.refresh()

    def has_current_history(self) -> bool:
        return self._history_signature == of_path(HISTORY)

    def has_current_plan(self, path: str) -> bool:
        return self.plan is not None and self.plan.path == path and self._plan_signature == of_path(path)

    def hear(self, message: tuple[Any, ...], descriptors: list[int]) -> None:
        """Take what a run's `ForOneRun` has sent."""
        if message[0] == "plan":
            self.plan_path = message[1]
            return
        host = Host(Channel(descriptors[0]), Channel(descriptors[1]))
        if message[0] == "standby":
            self.hosts.keep_standby(message[1], host)
        else:
            self.hosts.keep_host(message[1], host, Report.from_flat(message[2]))

    def refresh(self) -> None:
        if not self.has_current_history():
            self._history_signature, self.history = of_path(HISTORY), History()
            _ = self.history.owners
        if not self.has_current_plan(self.plan_path):
            self._plan_signature, self.plan = of_path(self.plan_path), Plan.read(self.plan_path)
            if self.plan:
                self.plan.preload()


class ForOneRun(NothingPreloaded):
    """Hands a fork's copies to its run, each only once, and tells the server what to keep for the next."""

    keeps_hosts = True

    def __init__(self, preloader: Preloader, server: Channel) -> None:
        self._preloader, self._server = preloader, server

    def history(self) -> History | None:
        history, self._preloader.history = self._preloader.history, None
        return history if self._preloader.has_current_history() else None

    def plan(self, path: str) -> Plan | None:
        with contextlib.suppress(OSError):
            self._server.send(("plan", path))
        plan = self._preloader.plan if self._preloader.has_current_plan(path) else None
        self._preloader.plan = None
        return plan

    def untraced_because(self) -> str | None:
        return self._preloader.refusal

    def host(self, key: str) -> tuple[Host, Report] | None:
        return self._preloader.hosts.host(key)

    def bundles(self) -> dict[str, Bundle]:
        return self._preloader.hosts.bundles()

    def standby(self, key: str) -> Host | None:
        return self._preloader.hosts.standby(key)

    def keep_standby(self, key: str, host: Host) -> None:
        self._hand_over(("standby", key), host)

    def keep_host(self, key: str, host: Host, report: Report) -> bool:
        self._hand_over(("host", key, report.flat()), host)
        return True

    def _hand_over(self, message: tuple[Any, ...], host: Host) -> None:
        with contextlib.suppress(OSError):
            self._server.send(message, [host.channel.fileno(), host.lifeline.fileno()])
        host.channel.close()
        host.lifeline.close()


class ForOneCall(ForOneRun):
    """Each call of `ensue.run` imports the project's own code anew, so only library hosts are kept."""

    def keep_host(self, key: str, host: Host, report: Report) -> bool:
        return "libraries_are_usable" in report.reply and super().keep_host(key, host, report)
