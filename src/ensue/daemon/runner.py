"""A fork of the server that takes the caller's place for one command."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import fcntl
import gc
import io
import os
import select
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from ensue.daemon.preload import ForOneRun, Preloader
from ensue.execute.channel import Channel
from ensue.frontends.preloaded import Preloaded


def become(
    question: dict[str, Any],
    caller: Channel,
    server: Channel,
    preloader: Preloader,
    command: Callable[[Preloaded], int],
) -> NoReturn:
    """The server has taken on the caller's variables already. The run needs the server no more, and outlives it."""
    try:
        gc.freeze()  # a collection would copy every page
        if _take_over(question, caller):
            status = _guarded(lambda: command(ForOneRun(preloader, server)))
            os.closerange(0, 3)  # the caller's readers wait for the end of its streams
            caller.send(status)
    finally:
        os._exit(0)


def _take_over(question: dict[str, Any], caller: Channel) -> bool:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    caller.socket.settimeout(None)
    if caller.receive() is None:
        return False
    for number, descriptor in enumerate(caller.descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The caller says nothing more, so any event is its death. The kernel then kills this process, as if they were one.
    fcntl.fcntl(caller, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(caller, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(caller, fcntl.F_SETFL, os.O_ASYNC)
    os.umask(question["umask"])
    time.tzset()
    sys.argv[1:] = question["argv"]
    sys.stdin, sys.stdout, sys.stderr = map(_stream, range(3), (sys.stdin, sys.stdout, sys.stderr))
    return not select.select([caller], [], [], 0)[0]


def _stream(number: int, like: Any) -> io.TextIOWrapper:
    """Python's own stream remembers what kind of file it was opened on."""
    binary = open(number, "wb" if number else "rb", buffering=0 if number and like.write_through else -1, closefd=False)
    by_line = number == 2 or os.isatty(number)
    return io.TextIOWrapper(binary, like.encoding, like.errors, "\n", by_line, like.write_through)


def _guarded(command: Callable[[], int]) -> int:
    try:
        return command()
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
        return 1
