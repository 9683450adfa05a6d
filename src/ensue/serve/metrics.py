"""What the server counts, and its text for Prometheus."""

from __future__ import annotations

from collections import Counter

from ensue.store import eviction
from ensue.store.local import Store


class Metrics:
    """The counts since the server started."""

    def __init__(self) -> None:
        self.requests: Counter[tuple[str, str, int]] = Counter()  # by namespace, method and status
        self.received_bytes = 0
        self.sent_bytes = 0
        self.damaged_files = 0

    def render(self, store: Store) -> str:
        lines = ["# TYPE ensue_requests_total counter"]
        for (namespace, method, status), count in sorted(self.requests.items()):
            lines.append(f'ensue_requests_total{{namespace="{namespace}",method="{method}",status="{status}"}} {count}')
        for name, kind, value in (
            ("ensue_received_bytes_total", "counter", self.received_bytes),
            ("ensue_sent_bytes_total", "counter", self.sent_bytes),
            ("ensue_damaged_total", "counter", self.damaged_files),
            ("ensue_stored_bytes", "gauge", eviction.estimate(store)),
            ("ensue_limit_bytes", "gauge", store.limit),
        ):
            lines.append(f"# TYPE {name} {kind}")
            lines.append(f"{name} {value}")
        return "\n".join(lines) + "\n"
