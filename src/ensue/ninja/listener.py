"""Turns the engine's events into Ninja's output."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator

from ensue.engine.events import Listener, Progress
from ensue.execute.job import exit_code
from ensue.ninja import showincludes
from ensue.ninja.manifest import CONSOLE_POOL, Edge, Manifest
from ensue.ninja.status import StatusPrinter
from ensue.ninja.tasks import name_of
from ensue.plan.task import Task, TaskResult
from ensue.project.locks import log_path
from ensue.records import Outcome

INTERRUPTED = 130
_PIECE = 1 << 16


class NinjaListener(Listener):
    def __init__(self, manifest: Manifest, status: StatusPrinter) -> None:
        self._manifest, self._status = manifest, status
        self._expected: set[Edge] = set()
        self._running: dict[Edge, int] = {}  # With how many bytes of its log have been shown.
        self.stop: Callable[[], None] = lambda: None  # It stops the build that is being listened to.
        self.has_worked = False
        self.failures: list[int] = []  # The exit code of each edge that has failed.

    def expect(self, edges: Iterable[Edge]) -> None:
        """Count edges in the total, until they prove to be up to date."""
        for edge in edges:
            if edge not in self._expected:
                self._expected.add(edge)
                self._status.edge_added(edge)

    def say(self, text: str) -> None:
        self._status.warning(text)

    def started(self, task: Task) -> None:
        edge = self._manifest.producers[task.name]
        if edge not in self._running:  # Otherwise the engine is starting it again.
            self.expect([edge])
            self._status.edge_started(edge)
        self._running[edge] = 0

    def tick(self, progress: Progress) -> None:
        for edge in self._running:
            if edge.pool == CONSOLE_POOL:
                self._status.console_printed(self._unshown(edge))

    def finished(self, task: Task, result: TaskResult) -> None:
        edge = self._manifest.producers[task.name]
        if result.outcome in (Outcome.UP_TO_DATE, Outcome.SKIPPED):
            if result.outcome is Outcome.UP_TO_DATE and edge in self._expected:
                self._expected.remove(edge)
                self._status.edge_removed(edge)
            return
        if exit_code(result.status) == INTERRUPTED:  # Ninja takes this for a Ctrl-C that only the command has seen.
            self.stop()
            return
        self.has_worked = True
        for reason in result.reasons:
            self._status.explain(edge, f"{task.name}: {reason}")
        if edge not in self._running:
            self.started(task)
        code = 0
        if result.outcome is Outcome.FAILED:
            code = exit_code(result.status) or 1
            self.failures.append(code)
        self._status.edge_finished(edge, code, self._output(edge, result))
        self._expected.remove(edge)
        del self._running[edge]
        if result.error and not result.status:
            self._status.error(f"{task.name}: {result.error}")
        for producer in result.after:
            self._warn_of_missing_dependency(edge, self._manifest.producers[producer])

    def _output(self, edge: Edge, result: TaskResult) -> Iterable[bytes]:
        if not result.logged:
            return ()
        if edge.pool == CONSOLE_POOL:
            self._status.console_printed(self._unshown(edge))
            return ()
        if edge.deps == "msvc":
            return [showincludes.split_output(b"".join(self._unshown(edge)), edge.msvc_deps_prefix)[1]]
        return self._unshown(edge)

    def _unshown(self, edge: Edge) -> Iterator[bytes]:
        path = log_path(name_of(edge))
        if not os.path.exists(path):
            return
        with open(path, "rb") as file:
            file.seek(self._running[edge])
            while data := file.read(_PIECE):
                self._running[edge] += len(data)
                yield data

    def _warn_of_missing_dependency(self, reader: Edge, producer: Edge) -> None:
        needed = name_of(producer)
        escaped = needed.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        self._status.warning(
            f"'{name_of(reader)}' ({reader.file}:{reader.line}) reads a file that '{needed}' "
            f"({producer.file}:{producer.line}) makes, without depending on it. It will be built after that from "
            f"now on; to say so in the build file, add `|| {escaped}` to its build line"
        )
