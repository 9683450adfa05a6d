"""The counts and times of a build, and the placeholders of NINJA_STATUS that show them."""

from __future__ import annotations

from ensue.ninja.errors import NinjaError

_HOUR = 3600
# Earlier durations are checked against this build's once it has run so long, and has finished this share of its edges.
_SECONDS_BEFORE_CHECK = 15
_SHARE_BEFORE_CHECK = 0.05
_LARGEST_PLAUSIBLE_RATIO = 10


class Progress:
    """How far a build has come. Times are seconds since Ninja started, and `expected` is an edge's last duration."""

    def __init__(self, rate_window: int) -> None:
        """The current rate is taken over the last `rate_window` edges."""
        self.total = 0
        self.started = 0
        self.finished = 0
        self.running = 0
        self._now = 0.0
        self._seconds_spent = 0.0  # by the finished edges, added up
        self._timed_edges = 0  # the edges that have an expected duration
        self._timed_seconds = 0.0
        self._timed_edges_left = 0
        self._timed_seconds_left = 0.0
        self._rate_window = rate_window
        self._recent_ends: list[float] = []

    def add(self, expected: float | None) -> None:
        self._change_plan(1, expected)

    def remove(self, expected: float | None) -> None:
        self._change_plan(-1, expected)

    def start(self, now: float) -> None:
        self.started += 1
        self.running += 1
        self._now = now

    def finish(self, now: float, seconds: float, expected: float | None) -> None:
        """Count an edge as finished. The caller lowers `running` after it has shown the edge's line."""
        self.finished += 1
        self._now = now
        self._seconds_spent += seconds
        if expected is not None:
            self._timed_edges_left -= 1
            self._timed_seconds_left -= expected
        self._recent_ends.append(now)
        del self._recent_ends[: -self._rate_window]

    def format(self, template: str) -> str:
        """Fill in the placeholders. Raises NinjaError for one that is unknown."""
        parts = []
        while True:
            literal, percent, rest = template.partition("%")
            parts.append(literal)
            if not percent:
                return "".join(parts)
            parts.append(self._placeholder(rest[:1]))
            template = rest[1:]

    def _change_plan(self, count: int, expected: float | None) -> None:
        self.total += count
        if expected is not None:
            self._timed_edges += count
            self._timed_edges_left += count
            self._timed_seconds += count * expected
            self._timed_seconds_left += count * expected

    def _placeholder(self, letter: str) -> str:
        counts = {"s": self.started, "t": self.total, "r": self.running, "f": self.finished}
        if letter in counts:
            return str(counts[letter])
        if letter == "u":
            return str(self.total - self.started)
        if letter == "%":
            return "%"
        if letter == "p":
            return f"{100 * self.finished // max(self.total, 1):3}%"
        if letter == "P":
            return f"{int(100 * self._share_done()):3}%"
        if letter == "o":
            return _rate(self.finished, self._now)
        if letter == "c":
            ends = self._recent_ends
            return _rate(len(ends), ends[-1] - ends[0]) if ends else "?"
        if letter in ("e", "E", "w", "W"):
            return self._time(letter)
        raise NinjaError(f"unknown placeholder '%{letter}' in $NINJA_STATUS", fatal=True)

    def _time(self, letter: str) -> str:
        """Format the time that has passed (e, w) or that remains (E, W), in seconds (e, E) or as on a clock (w, W)."""
        share = self._share_done()
        remaining = self._now / share - self._now if share else None
        seconds = self._now if letter in ("e", "w") else remaining
        if seconds is None:
            return "?"
        if letter in ("e", "E"):
            return f"{seconds:.3f}"
        minutes, rest = divmod(int(seconds), 60)
        if max(self._now, remaining or 0) >= _HOUR:
            return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
        return f"{minutes:02}:{rest:02}"

    def _share_done(self) -> float:
        """Estimate the share of the work that is done. An edge without a known duration counts as an average one."""
        known_edges = self.finished
        known_seconds = self._seconds_spent
        if self._trusts_expectations():
            known_edges += self._timed_edges_left
            known_seconds += self._timed_seconds_left
        if known_edges == 0 or known_seconds == 0:
            return 0.0
        unknown_seconds = (self.total - known_edges) * known_seconds / known_edges
        return self._seconds_spent / (known_seconds + unknown_seconds)

    def _trusts_expectations(self) -> bool:
        """Tell whether earlier durations help. They do not if, say, only the last build came from a cache."""
        if self._timed_edges_left == 0 or self._timed_seconds_left <= 0:
            return False
        if self._now < _SECONDS_BEFORE_CHECK or self.finished < self.total * _SHARE_BEFORE_CHECK:
            return True
        actual = self._seconds_spent / self.finished
        expected = self._timed_seconds / self._timed_edges
        return max(actual, expected) < _LARGEST_PLAUSIBLE_RATIO * min(actual, expected)


def _rate(count: int, seconds: float) -> str:
    return f"{count / seconds:.1f}" if seconds > 0 else "?"
