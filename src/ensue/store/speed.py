"""Judges whether the line to a shared cache is fast enough to wait for.

All transfers of one direction share that line, so they are judged together. Each of sixty is slow on any line.

An upload makes this harder, because sockets and client libraries take its bytes long before the server has them. Such
bytes are *unconfirmed* until the server answers, and the line gets the time that it needs to carry them. `window` keeps
them few, so that a dead server is still noticed soon.
"""

from __future__ import annotations

SLOWEST = 128 << 10  # bytes a second; below this, doing the work here is likely to be quicker
PROMPT = 1.0  # seconds within which an answer counts as progress, however small it is
_MARGIN = 4  # The line may become this many times slower than it has been, without being taken for stalled.


class SpeedMonitor:
    """A budget of seconds, which waiting uses up and progress refills. It is not safe for threads by itself."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # Up to `timeout`, this is how much longer we will wait. Any more is time that recent bytes account for.
        self._budget = timeout
        self._unconfirmed = 0
        self._confirmed = 0
        self._seconds_sending = 0.0

    def is_busy(self) -> bool:
        """Tell whether the line is moving enough bytes to explain why some transfer has to wait."""
        return self._budget > self._timeout

    def is_too_slow(self) -> bool:
        return self._budget < 0

    def window(self) -> float:
        """Return how many bytes may be unconfirmed: as many as the line can be trusted to carry in one timeout."""
        return self._trusted_rate() * self._timeout

    def record_progress(self, count: int, unconfirmed: int = 0) -> None:
        """Count bytes that moved. `unconfirmed` is how many of them add to what is waiting in buffers."""
        self._unconfirmed += unconfirmed
        self._budget = max(self._budget, min(self._budget + count / SLOWEST, self._largest_budget()))

    def record_end(self, unconfirmed: int, confirmed: int) -> None:
        """Count the end of a transfer, which had that many bytes in buffers and is known to have delivered so many."""
        self._unconfirmed -= unconfirmed
        self._confirmed += confirmed
        self._budget = min(self._budget, self._largest_budget())

    def record_answer(self, seconds: float) -> None:
        """Count a request that succeeded after that long."""
        if seconds < PROMPT and not self.is_busy():
            self._budget = min(self._budget + PROMPT, self._timeout)

    def record_time(self, seconds: float, awaited: bool) -> None:
        """Count time in which transfers were under way. Slowness costs nothing while nobody is waiting for them."""
        if self._unconfirmed:
            self._seconds_sending += seconds
        if awaited or self.is_busy():
            self._budget -= seconds

    def _trusted_rate(self) -> float:
        # The first second says little, because buffers on the way take bytes faster than the line can.
        measured = self._confirmed / max(self._seconds_sending, 1.0)
        return max(SLOWEST, measured / _MARGIN)

    def _largest_budget(self) -> float:
        return self._timeout + PROMPT + self._unconfirmed / self._trusted_rate()
