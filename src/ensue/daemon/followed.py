"""A session that leaves a footprint, and passes its host on to the next."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from ensue import paths, settings
from ensue.daemon.footprint import Footprint
from ensue.daemon.hosts import KeepingPlanner, KeptHost
from ensue.engine.execution import Execution
from ensue.engine.graph import Node
from ensue.engine.planner import Planner
from ensue.engine.session import Session
from ensue.engine.world import World
from ensue.execute.job import Job, Report
from ensue.fingerprint import certificate
from ensue.fingerprint.files import Files, entries_of, module_entries
from ensue.fingerprint.signature import UNKNOWN, of_path
from ensue.graph import sources


class Follower:
    """What lasts from one session to the next."""

    def __init__(self) -> None:
        self.footprint = Footprint()
        self.host: KeptHost | None = None
        self.planned = self.begun = False  # ever: the build file was read, and the call's names were found in it
        for path in (paths.BUILD_FILE, *settings.FILES):  # a mistake in the settings comes before any session
            self.footprint.saw(path, of_path(path))

    def keep(self, host: KeptHost) -> None:
        if self.host:
            self.host.release()
        self.host = host

    def session(self, chosen: settings.Settings, *parts: Any) -> Session:
        kind: Callable[..., Session] = _FollowedSession
        if chosen.cluster:
            from ensue.cluster import session_class

            kind = type("FollowedOnCluster", (session_class(chosen.cluster), _FollowedSession), {})
        return kind(self, chosen, *parts)


class _NotingFiles(Files):
    footprint: Footprint

    def _look(self, path: str) -> tuple[int, str]:
        found = super()._look(path)
        self.footprint.saw(path, *found)
        return found

    def is_as(self, path: str, token: object) -> bool:
        return token in super()._look(path)


class _NotingWorld(World):
    footprint: Footprint
    _purpose = ""

    def state(self, key: str) -> str:
        outer, self._purpose = self._purpose, key
        try:
            return super().state(key)
        finally:
            self._purpose = outer

    def listing(self, folder: str) -> tuple[str, ...] | None:
        self.footprint.listed(folder, entries := super().listing(folder), self._purpose)
        return entries


class _FollowedSession(Session):
    files: _NotingFiles

    def __init__(self, follower: Follower, *parts: Any) -> None:
        self._follower, self._footprint, self._since = follower, follower.footprint, time.time_ns()
        super().__init__(*parts)
        self._footprint.ignored.update(self.settings.ignore)
        self._owned_before = [dict(self.history.tables[table]) for table in ("owns", "left")]

    def new_files(self, by_mtime: Callable[[str], bool] | None) -> Files:
        files = _NotingFiles(by_mtime)
        files.footprint = self._footprint
        return files

    def new_world(self) -> World:
        world = _NotingWorld(self.root, self.files, self.history, self.store, self.settings.ignore)
        world.footprint = self._footprint
        return world

    def new_planner(self, *parts: Any) -> Planner:
        return KeepingPlanner(self._follower.host, self._follower.keep, *parts)

    def _pass(self, goals: list[str], force: bool) -> None:
        self._follower.begun = True
        super()._pass(goals, force)

    def submit(self, node: Node, job: Job, execution: Execution, then: Callable[[Report], None]) -> None:
        def note(report: Report) -> None:
            self._note(report)
            then(report)

        self._footprint.ignored.update(job.ignore)
        super().submit(node, job, execution, note)

    def _note(self, report: Report) -> None:
        """A process saw these files before the engine did."""
        footprint = self._footprint
        for key, token in (pair for seen in report.phases.values() for pair in seen.items()):
            kind, name = key[0], key[1:]
            if kind in "rs" and name not in footprint.signatures:
                footprint.saw(name, token if type(token) is int else self._signature(name, token))
            elif kind == "d":
                footprint.listed(name, token, key)
            elif kind == "m":
                folder, _, module = name.rpartition("/")
                now = self.files.listing(folder := folder or "/")[1]
                then = {*(now or ())} - {*module_entries(now, module)} | {*(token or ())}
                footprint.listed(folder, now if now is None else tuple(sorted(then)), key)
        footprint.wrote(report.written)

    def _signature(self, path: str, state: str) -> int:
        signature = of_path(path)
        return signature if self.files.is_as(path, state) else UNKNOWN

    def finished(self, node: Node) -> None:
        if node.outcome != "up-to-date":
            before = [path for table in self._owned_before for path in table.get(node.name, ())]
            made = [*before, *self.history.owned(node.name, node.record), *(one[1] for one in node.spec.outputs)]
            self._footprint.wrote(path for path in made if path[0] != "\0")
        super().finished(node)

    def __exit__(self, *error: object) -> None:
        try:
            self._sum_up(failed=error[0] is not None)
        finally:
            super().__exit__(*error)

    def _sum_up(self, failed: bool) -> None:
        self._follower.planned |= hasattr(self.world, "graph") and bool(self.planner.hosts or not self.planner.imports)
        for report in self.planner.imports:
            self._note(report)
            for key in (key for seen in report.phases.values() for key in seen if key[0] == "g" and failed):
                sources.find(key, lambda folder: self._list_late(folder, key), lambda path: False)  # noqa: B023
        for node in self.world.graph.nodes.values() if failed and hasattr(self.world, "graph") else ():
            for _, path in node.spec.inputs:
                if not os.path.exists(path):
                    self.world.content(path)
        for path in self.files.settle():
            self._footprint.doubt(path)
        if (head := certificate.read_head(self._call)) and head["serial"] == self.run:
            self._footprint.keep_only(head["folders"])

    def _list_late(self, folder: str, purpose: str) -> tuple[str, ...] | None:
        """List what the `glob` of a failed import listed. What has appeared since the run began is still news."""
        entries = entries_of(folder)
        old = entries and tuple(one for one in entries if _changed_at(paths.child(folder, one)) < self._since)
        self._footprint.listed(folder, old, purpose)
        return entries


def _changed_at(path: str) -> int:
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return 0
