"""Outputs that are declared temporary: when one must be made again, and when it can go.

While one is absent, `View` shows it to every decision as its task last left it.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from itertools import islice
from typing import NamedTuple

from ensue import observations, paths
from ensue.engine.context import Context
from ensue.engine.events import Mode
from ensue.engine.manifest import inputs_of
from ensue.plan.task import Task, TaskResult, TaskState
from ensue.project.context import Project
from ensue.reasons import Reason, Why
from ensue.records import Outcome

_SUCCESSES = (Outcome.EXECUTED, Outcome.FROM_CACHE, Outcome.UP_TO_DATE)


def declared_by(task: Task) -> tuple[str, ...]:
    return tuple(output.path for output in task.spec.outputs if output.temporary)


def _unready(project: Project, task: Task, candidates: Iterable[str]) -> str:
    """Return the first of these paths that is a temporary output of an earlier task, and is absent or being made."""
    graph = project.graph
    for path in candidates:
        producer = graph.temporary.get(path)
        if producer and graph.is_upstream(producer, task):
            if not os.path.lexists(path) or graph[producer].state not in (TaskState.DONE, TaskState.UNWANTED):
                return path
    return ""


def unready_among(project: Project, task: Task, observed: Iterable[str]) -> str:
    """Return such an output that some observations looked at, or whose folder they listed."""
    if not project.graph.temporary:
        return ""
    candidates = []
    for key in observed:
        path = observations.path_in(key)
        candidates.append(path)
        if key[0] == observations.LISTED:
            candidates += [paths.child(path, name) for name in project.graph.temporary_in.get(path, ())]
    return _unready(project, task, candidates)


def wanted_by(project: Project, task: Task) -> tuple[Task, Reason] | None:
    """Return a task that must run again before this one can, since this one may read its temporary output."""
    graph = project.graph
    if not graph.temporary:
        return None
    given = [path for _, path, _ in inputs_of(task, graph, project.root)]
    for folder in [path for path in given if os.path.isdir(path)]:
        given += [path for path in graph.temporary if paths.under(path, folder)]
    record = project.history.record(task.name)
    path = _unready(project, task, given) or unready_among(project, task, record.entry.observed if record else ())
    return (graph[graph.temporary[path]], Reason(Why.OUTPUT_WANTED, path, task.name)) if path else None


def asked_for(task: Task) -> Reason | None:
    """A task that the user names is to leave all its outputs."""
    absent = [path for path in declared_by(task) if not os.path.lexists(path)]
    return Reason(Why.OUTPUT_MISSING, absent[0]) if absent else None


class Sweeper:
    """Removes each temporary output as soon as all that needs it has succeeded, unless it is edited or asked for.

    Each output waits for one of its tasks at a time, so one with many users costs no more than they do.
    """

    def __init__(self, context: Context, chosen: Collection[str], certified: Collection[str]) -> None:
        self._context, self._project, self._graph = context, context.project, context.project.graph
        self._chosen, self._certified = chosen, certified
        # The tasks to look at in the next sweep. An earlier run may have left some outputs.
        self._finished = [name for path, name in self._graph.temporary.items() if os.path.lexists(path)]
        self._waiting: dict[str, list[_Wait]] = {}  # By the task that they wait for.
        self._removed: set[str] = set()
        self._indexed = 0  # How many of the graph's loaded tasks are in the next two.
        self._late_users: dict[str, list[str]] = {}  # For each task, its users that the plan does not list.
        self._readers: dict[str, list[str]] = {}  # For each file or folder, the tasks that are known to look at it.

    def finished(self, task: Task, result: TaskResult) -> None:
        if self._graph.temporary:
            self._finished.append(task.name)
            for reason in result.reasons:
                if reason.kind is Why.OUTPUT_WANTED:
                    self._readers.setdefault(reason.subject, []).append(reason.detail)
        if result.returned:
            self._late_users.setdefault(result.returned, []).append(task.name)

    def sweep(self, is_last: bool = False) -> None:
        """An output that had to be made again for a task that was not known to read it stays until the last sweep."""
        if self._context.request.mode is Mode.DRY or not self._graph.temporary:
            return
        if is_last:
            self._finished += [self._graph.temporary[path] for path in self._removed]
            self._removed.clear()
        finished, self._finished = self._finished, []
        for name in dict.fromkeys(finished):
            waits = self._waiting.pop(name, [])
            for path in declared_by(self._graph[name]):
                if name not in self._chosen and path not in self._removed and os.path.lexists(path):
                    waits.append(_Wait(path, [name], {name}))
            for wait in waits:
                self._go_on(wait)

    def _go_on(self, wait: _Wait) -> None:
        self._index_new_tasks()
        producer = self._graph.temporary[wait.path]
        while wait.tasks:
            task = self._graph[wait.tasks[-1]]
            if not _has_succeeded(task, self._certified):
                while task.state is TaskState.DELEGATED:
                    task = self._graph[task.returned]
                self._waiting.setdefault(task.name, []).append(wait)
                return
            is_holder = task.name == producer or _passes_on(self._project, task.name, wait.path)
            if is_holder and task.name in self._chosen:
                return
            wait.tasks.pop()
            # A task whose own temporary output is absent may have to run again for those that need it.
            if is_holder or not all(map(os.path.lexists, declared_by(task))):
                wait.add([*task.users, *self._late_users.get(task.name, ())])
            if task.name == producer:
                if not wait.tasks:  # Nothing uses it, so it is somebody's result.
                    return
                for place in (wait.path, *paths.parents(wait.path)):
                    wait.add(self._readers.get(place, ()))
        if self._graph[producer].state in (TaskState.DONE, TaskState.UNWANTED):  # It may be being made again.
            self._remove(wait.path, producer)

    def _index_new_tasks(self) -> None:
        loaded = self._graph.loaded
        new, self._indexed = list(islice(reversed(loaded.values()), len(loaded) - self._indexed)), len(loaded)
        for task in new:
            for name in task.needs if task.parent else ():
                self._late_users.setdefault(name, []).append(task.name)
            if task.state is not TaskState.UNWANTED:
                record = self._project.history.record(task.name)
                seen = [observations.path_in(key) for key in record.entry.observed] if record else []
                for path in {*seen, *(path for _, path in task.spec.inputs)}:
                    if paths.inside(path):
                        self._readers.setdefault(path, []).append(task.name)

    def _remove(self, path: str, producer: str) -> None:
        project = self._project
        held = project.locks.take_all([producer])  # The tasks of another run share this lock while they read.
        if held is None:
            return
        try:
            project.history.catch_up()
            record = project.history.record(producer)
            if record and path in record.entry.temporary and path not in record.precious:
                if project.files.fresh(path)[1] == record.entry.outputs.get(path):
                    self._context.workspace.remover.remove_derived(path)
                    self._removed.add(path)
        finally:
            project.locks.release_all(held)


class _Wait(NamedTuple):
    """A temporary output that is present, and the tasks that must succeed before it can go."""

    path: str
    tasks: list[str]
    seen: set[str]

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.seen:
                self.seen.add(name)
                self.tasks.append(name)


def _passes_on(project: Project, name: str, path: str) -> bool:
    """Tell whether a task's result may hold the path."""
    record = project.history.record(name)
    value = record.entry.value if record else None
    if value is None:
        return False
    if value.dynamic:
        final = project.graph[name].source.result
        if final is None or final.value is None:
            return final is None or any(output.path == path for output in final.outputs)
        value = final.value
    return any(paths.normal(one, project.root) == path for one in value.paths)


def _has_succeeded(task: Task, certified: Collection[str]) -> bool:
    if task.state is TaskState.UNWANTED:
        return task.name in certified
    return task.state is TaskState.DONE and task.final_result.outcome in _SUCCESSES
