"""How a worker process on a cluster asks for a task's files. `cluster.slot` answers."""

from __future__ import annotations

from _socket import AF_UNIX, socket

from ensue import paths
from ensue.execute.channel import Channel

SOCKET = f"{paths.STATE}/supply"  # It is relative to the root, since the path of a socket must be short.


class SupplyClient:
    """One job's connection. The other side closes it when the job has ended."""

    def __init__(self) -> None:
        self._channel: Channel | None = None

    def fetch(self, real: str, action: str, is_observed: bool) -> bool:
        try:
            if self._channel is None:
                self._channel = Channel(socket(AF_UNIX))
                self._channel.socket.connect(SOCKET)
            self._channel.send((real, action, is_observed))
        except ConnectionError:
            return False
        return bool(self._channel.receive())
