"""Carries what a task prints to its log, with secrets masked before they touch the disk."""

from __future__ import annotations

import contextlib
import fcntl
import os

from ensue.formats import frames

_SET_PIPE_SIZE = 1031
_MOST_AT_ONCE = 256  # reads, so that a task that never stops printing can still be stopped


class Pipe:
    """A pipe that outlives tasks. Nothing of one task is left to write to it when the next starts."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        with contextlib.suppress(OSError):
            fcntl.fcntl(self.writer, _SET_PIPE_SIZE, 1 << 20)

    def drain(self) -> bytes:
        pieces: list[bytes] = []
        with contextlib.suppress(BlockingIOError):
            while len(pieces) < _MOST_AT_ONCE:
                pieces.append(os.read(self.reader, 1 << 16))
        return b"".join(pieces)


class Log:
    def __init__(self, path: str, secrets: list[str]) -> None:
        self._path = path
        self._secrets = sorted({os.fsencode(secret) for secret in secrets if secret}, key=len, reverse=True)
        self._held = b""
        self._file = -1
        self.used = False

    def write(self, data: bytes, last: bool = False) -> None:
        data, self._held = self._held + data, b""
        for secret in self._secrets:
            data = data.replace(secret, b"***")
        if not last:  # the end may be the start of a secret
            cut = max((n for s in self._secrets for n in range(1, len(s)) if data.endswith(s[:n])), default=0)
            data, self._held = data[: len(data) - cut], data[len(data) - cut :]
        if data and self._path:
            with contextlib.suppress(OSError):  # a full disk must not block the task
                if not self.used:
                    self._file, self.used = frames.create(self._path), True
                frames.write_all(self._file, data)
        if last and self.used:
            os.close(self._file)
