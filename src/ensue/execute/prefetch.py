"""Lets the engine hash a host's libraries while they are still being imported, since it has nothing else to do then.

This only warms what `Files` knows. Which files count is decided afterwards, from the trace.
"""

import contextlib
import os
import select

from ensue.execute.channel import Channel
from ensue.fingerprint.files import Files

_AT_ONCE = 32


class Announcer:
    """The worker's side. It uses the host's end of the channel on which requests go the other way."""

    def __init__(self, host_end: int) -> None:
        self._engine = Channel(os.dup(host_end))
        self._paths: list[str] = []

    def add(self, path: str) -> None:
        self._paths.append(path)
        if len(self._paths) == _AT_ONCE:
            with contextlib.suppress(ConnectionError):
                self._engine.send(self._paths)
            self._paths = []


def hash_until_report(announcements: Channel, worker: Channel, files: Files) -> None:
    waiting = select.poll()
    waiting.register(announcements, select.POLLIN)
    waiting.register(worker, select.POLLIN)
    while worker.fileno() not in dict(waiting.poll()) and (announced := announcements.receive()):
        for path in announced:
            files.look(path)
