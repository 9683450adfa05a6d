"""A run in the Trace Event format, which ui.perfetto.dev and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from ensue.engine.summary import Row
from ensue.formats import frames
from ensue.report.timeline import spans


def write_trace(path: str, rows: Iterable[Row]) -> None:
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "ensue"}}]
    ends: dict[int, int] = {}
    for shared, lane in spans(rows):
        row = shared[0]
        if lane not in ends:
            events.append({"ph": "M", "pid": 1, "tid": lane + 1, "name": "thread_name", "args": {"name": "lane"}})
        # Perfetto drops a slice that overlaps another, even by what rounding added.
        start = max(round(row.started * 1e6), ends.get(lane, 0))
        ends[lane] = start + (length := round(row.seconds * 1e6))
        about = {"outcome": row.outcome.value, "reasons": row.reasons, "origin": row.origin and row.origin._asdict()}
        name = ", ".join(one.name for one in shared)
        place = {"pid": 1, "tid": lane + 1, "ts": start, "dur": length}
        events.append({"ph": "X", "name": name, "cat": row.outcome.value, **place, "args": about})
    with open(frames.create(path), "w") as file:
        json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)
