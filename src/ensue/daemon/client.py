"""The caller's side of the daemon. It runs before anything else is loaded, so it imports next to nothing.

The caller sends a question. The answer is (DECLINED, why), (ANSWERED, what to print), or (RUNNING, a process id); after
the last, the caller sends its streams and receives an exit status. Until it has sent them, nothing has happened, and it
may still turn to the plain path.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import os
import sys
import time

from ensue import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ensue.execute.channel import Channel

BEGAN = time.time_ns()  # This is among the first modules to be loaded.
DECLINED, ANSWERED, RUNNING = range(3)
PATIENCE = 5.0  # seconds that either side waits for the other to speak


def address(root: str) -> str:
    """It is outside the project, since a socket's path must be short, and tools that copy a folder choke on one."""
    place = os.stat(root)
    return f"/tmp/ensue-daemon-{os.getuid()}/{place.st_dev:x}-{place.st_ino:x}"


def flushed(status: int) -> int:
    """Write out what a command has printed, and return its exit status."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except BrokenPipeError:
        return status or 141
    return status


def in_task() -> bool:
    """What a task's own `ensue` reads must be seen by whatever observes the task."""
    return "_ensue_hook" in sys.modules


def _has_makes_descriptors() -> bool:
    """Before version 4.4, Make hands its jobserver on as descriptors, which mean something only in this process."""
    flags = os.environ.get("MAKEFLAGS", "")
    return "--jobserver-" in flags and "--jobserver-auth=fifo:" not in flags


def peer(channel: Channel) -> tuple[int, int]:
    """Return the process and the user at the other end, on the kernel's word."""
    from _socket import SO_PEERCRED, SOL_SOCKET

    process, user, _ = memoryview(channel.socket.getsockopt(SOL_SOCKET, SO_PEERCRED, 12)).cast("I")
    return process, user


def connect(root: str) -> Channel | None:
    if not os.access(path := address(root), os.W_OK):
        return None
    from _socket import AF_UNIX, socket

    from ensue.execute.channel import Channel

    channel = Channel(socket(AF_UNIX))
    try:
        channel.socket.settimeout(PATIENCE)
        channel.socket.connect(path)
        if peer(channel)[1] == os.getuid():
            return channel
    except OSError:
        pass
    channel.close()
    return None


def interpreter() -> tuple[Any, ...]:
    """Return what Python settles as it starts, which a fork of the daemon cannot change."""
    encodings = sys.getfilesystemencoding(), sys.stderr.encoding, sys.stderr.write_through  # type: ignore[union-attr]
    return paths.PACKAGE, sys.executable, sys.version, sys.path, tuple(sys.flags), sys.warnoptions, encodings


def ask(channel: Channel, argv: list[str], root: str) -> Any:
    os.umask(mask := os.umask(0o077))
    question = {"argv": argv, "root": root, "here": os.getcwd(), "umask": mask, "interpreter": interpreter()}
    channel.send(question | {"variables": dict(os.environb)})
    return channel.receive()


def call(argv: list[str], root: str) -> int | None:
    """Have the daemon carry out a command. None means that it has not, and that the caller must."""
    if in_task() or _has_makes_descriptors() or not (channel := connect(root)):
        return None
    try:
        if not (answer := ask(channel, argv, root)):
            return None
        kind, detail, notices = answer
        sys.stderr.write(notices + (detail if kind == ANSWERED else ""))
        return 0 if kind == ANSWERED else _attend(channel, detail) if kind == RUNNING else None
    except OSError:
        return None
    except KeyboardInterrupt:
        return 130
    finally:
        channel.close()


def _attend(channel: Channel, runner: int) -> int:
    """Stand in for the runner, as the process that the user's terminal and tools can see."""

    def forward(number: int, _: object = None) -> None:
        received.append(number)
        try:
            os.kill(runner, number)
        except ProcessLookupError:
            pass

    def suspend(*_: object) -> None:
        forward(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        forward(signal.SIGCONT)

    received: list[int] = []
    channel.socket.settimeout(None)
    channel.send("go", [0, 1, 2])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTSTP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, suspend if number == signal.SIGTSTP else forward)
    status: int | None = channel.receive()
    if status is None and {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}.isdisjoint(received):
        # It may have deployed something already, so repeating the call is for the user to decide.
        os.write(2, b"ensue: the process that was running this command was killed; run it again\n")
        return 137
    return 130 if status is None else status
