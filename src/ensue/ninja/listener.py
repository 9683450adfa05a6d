"""Turns the engine's events into Ninja's output."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator

from ensue.engine.events import Listener, Progress
from ensue.execute.job import exit_code
from ensue.ninja import advice, showincludes, targets
from ensue.ninja.buildfile import BuildFile
from ensue.ninja.manifest import CONSOLE_POOL, Edge
from ensue.ninja.status import StatusPrinter
from ensue.plan.task import Task, TaskResult
from ensue.project.locks import log_path
from ensue.reasons import Why
from ensue.records import Outcome

INTERRUPTED = 130
_PIECE = 1 << 16


class NinjaListener(Listener):
    def __init__(self, build_file: BuildFile, status: StatusPrinter) -> None:
        self._file, self._status = build_file, status
        self._expected: set[str] = set()
        self._decided: set[str] = set()
        self._running: dict[Edge, int] = {}  # With how many bytes of its log have been shown.
        self._made_elsewhere: list[Edge] = []  # The cache has their results only for another checkout.
        self.stop: Callable[[], None] = lambda: None  # It stops the build that is being listened to.
        self.worked: dict[str, Outcome] = {}  # The edges that were not up to date.
        self.writers: dict[str, TaskResult] = {}  # The first result of each edge that has written undeclared files.
        self.failures: list[int] = []  # The exit code of each edge that has failed.

    def expect(self, names: Iterable[str]) -> None:
        """Count edges in the total, until they prove to be up to date."""
        for name in names:
            if name not in self._decided:
                self._count(name)

    def _count(self, name: str) -> None:
        if name not in self._expected:
            self._expected.add(name)
            self._status.edge_added(self._file.edge(name))

    def withdraw(self, up_to_date: Collection[str]) -> None:
        for name in [name for name in self._expected if name in up_to_date]:
            self._uncount(name)

    def _uncount(self, name: str) -> None:
        if name in self._expected:
            self._expected.remove(name)
            self._status.edge_removed(self._file.edge(name))

    def say(self, text: str) -> None:
        self._status.warning(text)

    def started(self, task: Task) -> None:
        edge = self._file.edge(task.name)
        if edge not in self._running:  # Otherwise the engine is starting it again.
            self._count(task.name)
            self._status.edge_started(edge)
        self._running[edge] = 0

    def tick(self, progress: Progress) -> None:
        for edge in self._running:
            if edge.pool == CONSOLE_POOL:
                self._status.console_printed(self._unshown(edge))

    def finished(self, task: Task, result: TaskResult) -> None:
        self._decided.add(task.name)
        if result.outcome is Outcome.UP_TO_DATE:
            return self._uncount(task.name)
        if result.outcome is Outcome.SKIPPED:
            return
        if exit_code(result.status) == INTERRUPTED:  # Ninja takes this for a Ctrl-C that only the command has seen.
            return self.stop()
        edge = self._file.edge(task.name)
        self.worked[task.name] = result.outcome
        if result.undeclared:
            self.writers.setdefault(task.name, result)
        if self._file.options.explain:
            self._explain(edge, result)
        if edge not in self._running:
            self.started(task)
        code = 0
        if result.outcome is Outcome.FAILED:
            code = exit_code(result.status) or 1
            self.failures.append(code)
        self._status.edge_finished(edge, code, self._output(edge, result))
        self._expected.remove(task.name)
        del self._running[edge]
        if result.error and not result.status:
            self._status.error(f"{task.name}: {result.error}")
        for producer in result.after:
            self._status.warning(advice.on_missing_dependency(edge, self._file.edge(producer)))
        if any(reason.kind is Why.MADE_ELSEWHERE for reason in result.reasons):
            self._made_elsewhere.append(edge)

    def advise(self) -> None:
        """Say, once the build is over, how the next checkout could restore what this one had to build."""
        if not self._made_elsewhere:
            return
        executed = [self._file.edge(name) for name, outcome in self.worked.items() if outcome is Outcome.EXECUTED]
        for text in advice.on_other_checkouts(self._made_elsewhere, executed):
            self._status.note(text)

    def _explain(self, edge: Edge, result: TaskResult) -> None:
        """Where the engine can only say that an edge never ran or always runs, name its dirty inputs as Ninja does."""
        dirty = [path for path in targets.files_behind(self._file.manifest, edge) if self._is_dirty(path)]
        for reason in result.reasons:
            if dirty and reason.kind in (Why.NEVER_RAN, Why.ALWAYS):
                for path in dirty:
                    self._status.explain(edge, f"{path} is dirty")
            else:
                self._status.explain(edge, f"{edge.name}: {reason}")

    def _is_dirty(self, path: str) -> bool:
        producer = self._file.manifest.producers.get(path)
        return producer is not None and (producer.name in self.worked or not os.path.lexists(path))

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
        path = log_path(edge.name)
        if not os.path.exists(path):
            return
        with open(path, "rb") as file:
            file.seek(self._running[edge])
            while data := file.read(_PIECE):
                self._running[edge] += len(data)
                yield data
