"""The long-lived process from which one worker's tasks start."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import errno
import os
from collections.abc import Callable
from typing import Any, NoReturn

from ensue.execute.channel import Channel

_OPENED = {0: os.O_RDONLY, 1: os.O_WRONLY | os.O_CREAT | os.O_TRUNC}
_RESET = [signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT]


def serve(channel: Channel, traced: bool, start: Callable[[Any], int]) -> NoReturn:
    """Start one process for each request. A tracer sees it end; without one, the launcher reports that."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN if traced else signal.SIG_DFL)
        while (request := channel.receive()) is not None:
            pid = start(request)
            if not traced:
                channel.send(pid)
                channel.send(os.waitpid(pid, 0)[1] if pid else 127 << 8)
    except OSError as error:
        os.write(2, f"cannot start a process: {error.strerror}\n".encode())
    finally:
        os._exit(0)


def spawner(stdout: int) -> Callable[[Any], int]:
    """Return what starts commands. Their output goes to this process's own, or to `stdout` where it is the result."""
    root = here = os.getcwd()

    def start(request: Any) -> int:
        nonlocal here
        program, argv, files, env, cwd, capture = request
        if not cwd == here == root:  # any other folder may have been made anew
            os.chdir(here := cwd)
        actions: list[Any] = [(os.POSIX_SPAWN_DUP2, stdout, 1)] if capture else []
        actions += [(os.POSIX_SPAWN_OPEN, number, path, _OPENED[number], 0o666) for number, path in files.items()]
        try:
            return os.posix_spawn(program, argv, env, file_actions=actions, setpgroup=0, setsigdef=_RESET)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.ENOMEM):
                raise
            os.write(2, os.fsencode(f"cannot start {program}: {error.strerror}\n"))
            return 0

    return start
