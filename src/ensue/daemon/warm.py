"""The engine's files, decoded ahead of time. The server refreshes them; each fork uses its own copy up."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ensue import ledger
from ensue.daemon.hosts import KeepingPlanner, KeptHost
from ensue.engine.graph import Plan
from ensue.engine.history import History
from ensue.engine.planner import PLANS, Planner
from ensue.engine.session import Session
from ensue.fingerprint import certificate
from ensue.fingerprint import files as digests
from ensue.fingerprint.files import Files
from ensue.fingerprint.signature import of_path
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
                for head in ledger.read(entry.path)[:1]:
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


class _ReadyFiles(Files):
    def __init__(self) -> None:
        super().__init__()
        self._shard("")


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
        self._prefix: tuple[int, int] | None = None  # the size and checksum of the history file, as it was decoded
        self.refresh()

    def _has_changed(self, part: str, path: str) -> bool:
        before, self._signatures[part] = self._signatures.get(part), (path, of_path(path))
        return before != self._signatures[part]

    def refresh(self) -> None:
        if self._has_changed("history", HISTORY):
            self._follow_history()
        if self._has_changed("digests", digests._MEMO):
            self.files: Files = _ReadyFiles()
        if self._has_changed("plan", self.plan_path):
            stored = Planner.read(self.plan_path)
            self.plan = stored and (_ReadyPlan(stored[0]), stored[1])

    def _follow_history(self) -> None:
        """Decode only what was appended, if the rest is as it was. The file may have been replaced or damaged."""
        prefix, self._prefix = self._prefix, None
        try:
            with open(HISTORY, "rb", buffering=0) as file:
                data = memoryview(file.read())
        except OSError:
            data = memoryview(b"")
        if prefix and len(data) >= prefix[0] and ledger.crc32(data[: prefix[0]]) == prefix[1]:
            self.history.refresh()
        else:
            prefix = 0, 0
            self.history: History = History()
        _ = self.history.owners
        if not self._has_changed("history", HISTORY):
            self._prefix = len(data), ledger.crc32(data[prefix[0] :], prefix[1])
        else:  # it was written meanwhile, so what has been decoded is not known
            del self._signatures["history"]

    def sessions(self, keep: Callable[[KeptHost], None], used: Callable[[str], None]) -> type[Session]:
        """Return the kind of session for a fork. It tells `keep` of a new host, and `used` of its plan's path."""
        warm = self
        unused: dict[str, Any] = {"files": self.files, "history": self.history, self.plan_path: self.plan}

        class WarmPlanner(KeepingPlanner):
            @staticmethod
            def read(path: str) -> Stored | None:
                used(path)
                ready = unused.pop(path, None)
                return ready if ready and not warm._has_changed("plan", path) else Planner.read(path)

        class WarmSession(Session):
            def new_files(self, by_mtime: Callable[[str], bool] | None) -> Files:
                files: Files = unused.pop("files", None) or Files()
                files.by_mtime = by_mtime
                return files

            def new_history(self) -> History:
                ready = unused.pop("history", None)
                return ready if ready and not warm._has_changed("history", HISTORY) else History()

            def new_planner(self, *parts: Any) -> Planner:
                return WarmPlanner(warm.host, keep, *parts)

            @cached_property
            def untraced_because(self) -> str:
                return warm.refusal if self.settings.trace else super().untraced_because

        return WarmSession
