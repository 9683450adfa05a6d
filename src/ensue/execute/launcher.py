"""The long-lived process from which one worker's tasks start, and the worker's handle on it.

A launcher carries the seccomp filter, which is too costly to install for each task.
"""

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import errno
import os
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ensue.execute.channel import Channel
from ensue.trace import syscalls

_OPEN_FLAGS = {0: os.O_RDONLY, 1: os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 2: os.O_RDWR}
_RESET = [signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT]
NOT_STARTED = 127 << 8  # the wait status of a process whose program could not be started


class Launcher(NamedTuple):
    """The worker's side of a launcher."""

    pid: int
    channel: Channel
    listener: int | None  # where the notifications of its filter arrive, if it sends any

    def start(self, request: Any, merged: bool, terminal: int | None) -> None:
        """Standard error goes to the descriptor `terminal`, if given; with `merged`, to the pipe of standard output."""
        self.channel.send((request, merged), () if terminal is None else (terminal,))

    def ask_for_error(self) -> None:
        """Have it send why its last request could not be started, or an empty text if it could."""
        self.channel.send((None, False))


def connect(channel: Channel, stderr: int, notifying_filter: bytes, stopping_filter: bytes) -> Launcher:
    """Set up a process that is about to call `serve`. It installs the first of the filters that the kernel takes."""
    pid = channel.receive()
    with contextlib.suppress(ConnectionError):
        channel.send((notifying_filter, stopping_filter), [stderr])
    if pid is None or channel.receive() is None:
        raise ChildProcessError("the process that starts tasks has died")
    return Launcher(pid, channel, channel.descriptors[0] if channel.descriptors else None)


def serve(channel: Channel, traced: bool, start: Callable[[Any], int]) -> NoReturn:
    """Start one process for each request. A tracer sees it end; without one, the launcher reports that.

    The caller has sent its process id, and has made the worker's pipe its standard output.
    """
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN if traced else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        stderr = _set_up(channel)
        error, was_merged = "", None
        while (message := channel.receive()) is not None:
            request, merged = message
            if request is None:
                channel.send(error)
                continue
            if channel.descriptors:
                os.dup2(channel.descriptors[0], 2)
                os.close(channel.descriptors[0])
                was_merged = None
            elif merged != was_merged:
                os.dup2(1 if merged else stderr, 2)
                was_merged = merged
            pid, error = _try_to_start(start, request)
            if not traced:
                channel.send(pid)
                channel.send(os.waitpid(pid, 0)[1] if pid else NOT_STARTED)
    except OSError as failure:
        os.write(2, f"cannot start a process: {failure.strerror}\n".encode())
    finally:
        os._exit(0)


def _set_up(channel: Channel) -> int:
    """The other side of `connect`. Nothing here may name a file, since no tracer is listening yet."""
    notifying_filter, stopping_filter = channel.receive()
    (stderr,) = channel.descriptors
    listeners = []
    if notifying_filter:
        with contextlib.suppress(OSError):  # A process can have only one listener, and some containers take it.
            listeners.append(syscalls.install_notifying_filter(notifying_filter))
    if stopping_filter and not listeners:
        syscalls.install_filter(stopping_filter)
    channel.send(True, listeners)
    for listener in listeners:
        os.close(listener)
    return stderr


def _try_to_start(start: Callable[[Any], int], request: Any) -> tuple[int, str]:
    try:
        return start(request), ""
    except CannotExecute as error:
        return 0, str(error)


class CannotExecute(Exception):
    """A process was made, but it could not open its redirections or run its program."""


class Spawner:
    """Starts commands. A request is a program, its arguments, redirections, variables and folder.

    The variables are None if they are those of the request before.
    """

    def __init__(self) -> None:
        self._root = self._cwd = os.getcwd()
        self._env: dict[bytes, bytes] = {}

    def start(self, request: Any) -> int:
        program, argv, redirections, variables, cwd = request
        if variables is not None:
            self._env = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        env = self._env
        if cwd != self._root or self._cwd != self._root:  # Any other folder may have been made anew.
            os.chdir(cwd)
            self._cwd = cwd
        opens = [
            (os.POSIX_SPAWN_OPEN, number, path, _OPEN_FLAGS[number], 0o666) for number, path in redirections.items()
        ]
        try:
            if 2 in redirections:  # Only a terminal takes standard error. A new session that opens one controls it.
                return os.posix_spawn(program, argv, env, file_actions=opens, setsid=True, setsigdef=_RESET)
            return os.posix_spawn(program, argv, env, file_actions=opens, setpgroup=0, setsigdef=_RESET)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.ENOMEM):
                raise
            raise CannotExecute(f"cannot start {program}: {error.strerror}") from None
