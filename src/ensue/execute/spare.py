"""A worker that is forked before the engine is imported, so that both load their code at the same time."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import fcntl
import gc
import os

from ensue.execute import channel as channels
from ensue.execute.channel import Channel
from ensue.execute.job import Site


class Spare:
    """It imports a worker's code, tries the tracer, and then waits to be told which run it serves."""

    def __init__(self) -> None:
        self._channel, theirs = channels.pair()
        gc.freeze()  # A collection in the fork would copy every page.
        self._pid = os.fork()
        if not self._pid:
            try:
                self._channel.close()
                _wait_for_a_run(theirs)
            finally:
                os._exit(0)
        theirs.close()
        self._refusal: str | None = None

    def untraced_because(self) -> str | None:
        """Return why this machine cannot trace, nothing if it can, and None if the spare has died."""
        if self._refusal is None and self._pid:
            self._refusal = self._channel.receive()
        return self._refusal

    def assign(
        self, site: Site, locks: int, host_end: int | None, seat: int, early: bool
    ) -> tuple[int, Channel] | None:
        """Make it the worker that a fork at this moment would be. Returns None if it is gone, or already taken."""
        if not self._pid or self.untraced_because() is None:
            return None
        numbers = [number for number in (locks, host_end, *site.jobserver) if number]
        inherited = [(number, os.get_inheritable(number)) for number in numbers]
        try:
            self._channel.send((tuple(site), locks, host_end, seat, early, inherited), numbers)
        except ConnectionError:
            return None
        pid, self._pid = self._pid, 0
        return pid, self._channel

    def close(self) -> None:
        """End it, unless it has become a worker."""
        if self._pid:
            self._channel.close()
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
            self._pid = 0


def _wait_for_a_run(engine: Channel) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in (0, 1, 2):  # Whoever reads the engine's output must not have to wait for this process.
        os.dup2(nothing, number)
    from ensue.execute import worker
    from ensue.trace.probe import support

    engine.send(support().refusal)
    if message := engine.receive():
        fields, locks, host_end, seat, early, inherited = message
        site = Site(*fields)
        os.chdir(site.root)
        worker.become(site, _with_the_engines_numbers(engine, inherited), host_end, locks, seat, early)


def _with_the_engines_numbers(engine: Channel, inherited: list[tuple[int, bool]]) -> Channel:
    """Give each received descriptor the number that it has in the engine, by which commands' variables name it.

    The channel may have one of those numbers, so a new one is returned.
    """
    first_free = max([number for number, _ in inherited], default=2) + 1
    channel, *received = [
        fcntl.fcntl(one, fcntl.F_DUPFD_CLOEXEC, first_free) for one in (engine.fileno(), *engine.descriptors)
    ]
    engine.close()
    for descriptor, (number, is_inheritable) in zip(received, inherited, strict=True):
        os.dup2(descriptor, number, is_inheritable)
    return Channel(channel)
