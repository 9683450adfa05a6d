"""Keeps the processes that imported the build file and its libraries, for later runs."""

from __future__ import annotations

import select

from ensue.execute import channel as channels
from ensue.execute.job import Report
from ensue.execute.messages import PING
from ensue.execute.pool import Host
from ensue.frontends.preloaded import NothingPreloaded
from ensue.observe.bundles import Bundle

_PATIENCE = 2.0  # Seconds.
_MOST_LIBRARY_HOSTS = 3  # Two shells, or two functions of a notebook, may each need their own.


class HostKeeper(NothingPreloaded):
    """Holds the newest host, the newest few library hosts, and a standby. It is all that `--watch` keeps."""

    keeps_hosts = True

    def __init__(self) -> None:
        self.hosts: dict[str, tuple[Host, Report]] = {}
        self.library_hosts: dict[str, tuple[Host, Report]] = {}
        self._bundles: dict[str, Bundle] = {}
        self._standby: tuple[str, Host] | None = None

    def standby(self, key: str) -> Host | None:
        if self._standby is None or self._standby[0] != key:
            return None
        (_, host), self._standby = self._standby, None
        return host

    def keep_standby(self, key: str, host: Host) -> None:
        if self._standby:
            _let_go(self._standby[1])
        self._standby = key, host

    def keep_host(self, key: str, host: Host, report: Report) -> bool:
        is_library_host = "libraries_are_usable" in report.reply
        kept, most = (self.library_hosts, _MOST_LIBRARY_HOSTS) if is_library_host else (self.hosts, 1)
        if key in kept or len(kept) == most:
            replaced = key if key in kept else next(iter(kept))
            old, _ = kept.pop(replaced)
            self._bundles.pop(replaced, None)
            if old is not host:
                _let_go(old)
        kept[key] = host, report
        if "bundle" in report.reply:
            self._bundles[key] = Bundle(*report.reply.pop("bundle"))
        return True

    def bundles(self) -> dict[str, Bundle]:
        return self._bundles

    def host(self, key: str) -> tuple[Host, Report] | None:
        found = self.hosts.get(key) or self.library_hosts.get(key)
        return found if found and _responds(found[0]) else None

    @property
    def has_libraries(self) -> bool:
        return any(report.reply["libraries_are_usable"] for _, report in self.library_hosts.values())


def _let_go(host: Host) -> None:
    """Closing its channels ends it, once no run uses it."""
    host.channel.close()
    host.lifeline.close()


def _responds(host: Host) -> bool:
    """A dead host's channel stays open, since its worker holds the other end."""
    mine, theirs = channels.pair()
    try:
        host.channel.send(PING, [theirs.fileno()])
        mine.socket.settimeout(_PATIENCE)
        return mine.receive() is not None and not select.select([host.lifeline], [], [], 0)[0]
    except OSError:
        return False
    finally:
        mine.close()
        theirs.close()
