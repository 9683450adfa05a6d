"""The engine's files, decoded ahead of time. The server refreshes them; each fork uses its own copy up."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ensue.daemon.hosts import KeepingPlanner, KeptHost
from ensue.engine.graph import Plan
from ensue.engine.history import History
from ensue.engine.planner import PLANS, Planner
from ensue.engine.session import Session
from ensue.fingerprint import certificate
from ensue.fingerprint.signature import of_path
from ensue.formats import frames
from ensue.paths import HISTORY

_MOST_CALLS = 8

Stored = tuple[Plan, list[Any]]


class Heads:
    """The certificates of the latest calls."""

    def __init__(self) -> None:
        self._known: dict[bytes, tuple[object, dict[str, Any] | None]] = {}
        with contextlib.suppress(OSError):
            stored = os.scandir(os.path.dirname(certificate.path_for(b"")))
            for entry in sorted(stored, key=os.path.getmtime)[-_MOST_CALLS:]:
                for head in frames.read(entry.path)[:1]:
                    self.of(head["call"])

    def of(self, call: bytes) -> dict[str, Any] | None:
        signed, known = (of_path(certificate.path_for(call)), of_path(HISTORY)), self._known.pop(call, None)
        self._known[call] = known if known and known[0] == signed else (signed, certificate.read_head(call))
        if len(self._known) > _MOST_CALLS:
            del self._known[next(iter(self._known))]
        return self._known[call][1]

    def folders(self) -> list[certificate.Folder]:
        return [folder for call in list(self._known) if (head := self.of(call)) for folder in head["folders"]]


class _ReadyPlan(Plan):
    def __init__(self, plan: Plan) -> None:
        vars(self).update(vars(plan))
        self._ready = {name: plan.copy_of(name) for name in ("specs", "defaults", "codes", "names", "makers")}

    def copy_of(self, section: str) -> Any:
        return self._ready.pop(section) if section in self._ready else super().copy_of(section)


class Warm:
    def __init__(self) -> None:
        from ensue.trace.tracer import refusal

        self.refusal = refusal()
        self.host: KeptHost | None = None
        self.plan_path = ""
        with contextlib.suppress(OSError, ValueError):
            self.plan_path = max(os.scandir(PLANS), key=os.path.getmtime).path
        self.plan: Stored | None = None
        self._signatures: dict[str, object] = {}
        self.refresh()

    def _has_changed(self, part: str, path: str) -> bool:
        before, self._signatures[part] = self._signatures.get(part), (path, of_path(path))
        return before != self._signatures[part]

    def refresh(self) -> None:
        if self._has_changed("history", HISTORY):
            self.history = History()
            _ = self.history.owners
        if self._has_changed("plan", self.plan_path):
            stored = Planner.read(self.plan_path)
            self.plan = stored and (_ReadyPlan(stored[0]), stored[1])

    def sessions(self, keep: Callable[[KeptHost], None], used: Callable[[str], None]) -> type[Session]:
        """Return the kind of session for a fork. It tells `keep` of a new host, and `used` of its plan's path."""
        warm = self
        unused: dict[str, Any] = {"history": self.history, self.plan_path: self.plan}

        class WarmPlanner(KeepingPlanner):
            @staticmethod
            def read(path: str) -> Stored | None:
                used(path)
                ready = unused.pop(path, None)
                return ready if ready and not warm._has_changed("plan", path) else Planner.read(path)

        class WarmSession(Session):
            def new_history(self) -> History:
                ready = unused.pop("history", None)
                return ready if ready and not warm._has_changed("history", HISTORY) else History()

            def new_planner(self, *parts: Any) -> Planner:
                return WarmPlanner(warm.host, keep, *parts)

            @cached_property
            def untraced_because(self) -> str:
                return warm.refusal if self.settings.trace else super().untraced_because

        return WarmSession
