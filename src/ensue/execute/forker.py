"""Makes the processes that one launcher's requests run in. Forking a large process is slow, so it can be done ahead."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NoReturn

from ensue.execute import channel as channels
from ensue.execute.channel import Channel
from ensue.execute.job import Job, Setting
from ensue.execute.messages import FORK_AHEAD


class Forker:
    """Each new process calls `settle`, and then `run` with its job and the path for its reply.

    `take_on` hears of each new setting. That is before the fork if the request has come, so that it lasts for others.
    """

    def __init__(
        self, settle: Callable[[], None], take_on: Callable[[Setting], None], run: Callable[[Job, str], NoReturn]
    ) -> None:
        self._settle, self._take_on, self._run = settle, take_on, run
        self._setting: tuple[bytes, Setting] | None = None  # Encoded and decoded.
        self._waiting: tuple[int, Channel] | None = None  # The process that was forked ahead, and the way to it.

    def start(self, request: Any) -> int:
        """Return the id of the process for a `fork_request`, or for the next one."""
        if request == FORK_AHEAD:
            return self._fork_ahead()
        if self._waiting and (pid := self._hand_over(*self._waiting, request)):
            return pid
        setting = self._prepare(request[0])
        pid = os.fork()
        if not pid:
            self._settle()
            self._run(*setting.job(request[1]))
        return pid

    def _prepare(self, encoded: bytes) -> Setting:
        if self._setting is None or self._setting[0] != encoded:
            self._setting = encoded, Setting.decode(encoded)
            self._take_on(self._setting[1])
        return self._setting[1]

    def _fork_ahead(self) -> int:
        mine, theirs = channels.pair()
        pid = os.fork()
        if pid:
            theirs.close()
            self._waiting = pid, mine
            return pid
        mine.close()
        self._settle()
        request = theirs.receive()
        if request is None:
            os._exit(0)
        (stderr,) = theirs.descriptors
        os.dup2(stderr, 2)
        os.close(stderr)
        theirs.close()
        self._run(*self._prepare(request[0]).job(request[1]))

    def _hand_over(self, pid: int, channel: Channel, request: Any) -> int:
        """Give a request to the process that waits for one. Returns 0 if that has been killed."""
        self._waiting = None
        try:
            channel.send(request, [2])  # Each request has its own standard error.
        except ConnectionError:
            return 0
        finally:
            channel.close()
        return pid
