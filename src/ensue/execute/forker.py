"""Makes the processes that one launcher's requests run in. Forking a large process is slow, so it can be done ahead."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NoReturn

from ensue.execute import channel as channels
from ensue.execute.channel import Channel
from ensue.execute.messages import FORK_AHEAD


class Forker:
    """Each request goes through `prepare` and then `run`, and each new process first calls `settle`.

    `prepare` is called before the fork where the request is known by then, since its work lasts for later requests.
    """

    def __init__(
        self, settle: Callable[[], None], prepare: Callable[[Any], None], run: Callable[[Any], NoReturn]
    ) -> None:
        self._settle, self._prepare, self._run = settle, prepare, run
        self._waiting: tuple[int, Channel] | None = None  # The process that was forked ahead, and the way to it.

    def start(self, request: Any) -> int:
        """Return the id of the request's process."""
        if request == FORK_AHEAD:
            return self._fork_ahead()
        if pid := self._hand_over(request):
            return pid
        self._prepare(request)
        pid = os.fork()
        if not pid:
            self._settle()
            self._run(request)
        return pid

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
        self._prepare(request)
        self._run(request)

    def _hand_over(self, request: Any) -> int:
        """Give a request to the process that waits for one. Returns 0 if there is none, or if it has been killed."""
        if self._waiting is None:
            return 0
        (pid, channel), self._waiting = self._waiting, None
        try:
            channel.send(request, [2])  # Each request has its own standard error.
        except ConnectionError:
            return 0
        finally:
            channel.close()
        return pid
