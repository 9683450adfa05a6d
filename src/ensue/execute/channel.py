"""Messages between Ensue's own processes, over a socket pair that nobody else can reach."""

from __future__ import annotations

import marshal
import os
from _socket import AF_UNIX, CMSG_SPACE, MSG_WAITALL, SCM_RIGHTS, SOL_SOCKET, socket, socketpair

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

_HEADER = 8  # bytes, which give the size of the message
_ROOM_FOR_DESCRIPTORS = CMSG_SPACE(4 * 8)


class Channel:
    """One end of a socket pair. A message is anything that `marshal` takes, but None, and may carry descriptors."""

    def __init__(self, end: socket | int) -> None:
        self.socket = socket(fileno=end) if isinstance(end, int) else end
        self.descriptors: list[int] = []  # those that came with the last message

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        self.send_encoded(marshal.dumps(message), descriptors)

    def send_encoded(self, body: bytes, descriptors: Sequence[int] = ()) -> None:
        data = len(body).to_bytes(_HEADER, "little") + body
        if descriptors:
            numbers = b"".join(one.to_bytes(4, "little") for one in descriptors)
            data = data[self.socket.sendmsg([data], [(SOL_SOCKET, SCM_RIGHTS, numbers)]) :]
        if data:
            self.socket.sendall(data)

    def receive(self) -> Any:
        """Return the next message, or None once the other end is gone."""
        try:
            head, extra, _, _ = self.socket.recvmsg(_HEADER, _ROOM_FOR_DESCRIPTORS, MSG_WAITALL)
            self.descriptors = [one for _, _, data in extra for one in memoryview(data).cast("i")]
            for descriptor in self.descriptors:
                os.set_inheritable(descriptor, False)
            size, body = int.from_bytes(head, "little"), b""
            while len(body) < size:
                piece = self.socket.recv(size - len(body), MSG_WAITALL)
                if not piece:
                    return None
                body += piece
        except ConnectionError:
            return None
        return marshal.loads(body) if body else None

    def close(self) -> None:
        self.socket.close()


def pair() -> tuple[Channel, Channel]:
    one, other = socketpair(AF_UNIX)
    return Channel(one), Channel(other)


def close_all_but(kept: Iterable[int]) -> None:
    """Call this after a fork: a descriptor left open here would keep its other end from ever seeing it closed."""
    start = 3
    highest = max(map(int, os.listdir("/dev/fd")))
    for descriptor in sorted({*kept, highest + 1}):
        if descriptor > start:
            os.closerange(start, descriptor)
        start = max(start, descriptor + 1)
