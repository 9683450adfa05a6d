"""When the tasks of a run worked, side by side."""

from __future__ import annotations

from collections.abc import Iterable
from heapq import heappop, heappush
from typing import NamedTuple

from ensue.engine.summary import WORKED, Row

_ROUNDING = 1e-4  # of a row's seconds
_COARSE_ROUNDING = 1e-3  # of an origin's


class Span(NamedTuple):
    rows: list[Row]  # several, where one task reports for others
    lane: int


def without_waits(row: Row, loading: list[tuple[float, float]]) -> Row:
    """A run stands still while it imports the build file. That is no work of a task that merely waited for it."""
    for started, seconds in loading:
        is_around = row.started <= started and started + seconds <= row.started + row.seconds + _ROUNDING
        if is_around and row.origin and row.seconds - seconds >= row.origin.seconds - _COARSE_ROUNDING:
            row = row._replace(started=row.started + seconds, seconds=round(row.seconds - seconds, 4))
    return row


def spans(rows: Iterable[Row]) -> list[Span]:
    """Give each piece of work the first lane that is free when it starts."""
    together: dict[tuple[float, float], list[Row]] = {}
    for row in rows:
        if row.outcome in WORKED:
            together.setdefault((row.started, row.seconds), []).append(row)
    found = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for started, seconds in sorted(together):
        while busy and busy[0][0] <= started + _ROUNDING:
            heappush(free, heappop(busy)[1])
        lane = heappop(free) if free else len(busy)
        heappush(busy, (started + seconds, lane))
        found.append(Span(together[started, seconds], lane))
    return found
