"""`ensue affected`: the tasks that some files lead to."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator

from ensue import observations, paths
from ensue.cli.display import Quiet
from ensue.cli.invocation import Invocation
from ensue.engine.build import Build
from ensue.engine.events import Mode
from ensue.errors import Mistake
from ensue.formats import labels
from ensue.records import Observed, Record
from ensue.spec import Function
from ensue.text import counted, printable


def affected(invocation: Invocation) -> int:
    if not invocation.targets:
        raise Mistake("name the files that have changed, as in `ensue affected src/a.h`")
    request = invocation.request(mode=Mode.DRY)
    with Quiet() as display, invocation.build(request, display) as build:
        project = build.open().project
        plan = project.graph.plan
        files = [paths.normal(os.path.join(request.here, path), project.root) for path in request.targets]
        found = with_users(build, readers_of(build, files))
        for name in plan.tasks:
            if name in found:
                for shown in project.graph[name].shown_as(False):
                    print(printable(shown))
        if unknown := [name for name in plan.tasks if name not in found and not project.history.record(name)]:
            display.say(f"for {counted(len(unknown), 'task')} that never ran here, only declared inputs are known")
    return 0


def readers_of(build: Build, files: list[str]) -> list[str]:
    """Return the tasks that declare, have read or are defined in one of these files, or in one below these folders."""
    project, search = build.project, _Search(build, files)
    found = [name for name in project.graph.plan.tasks if search.is_declared_by(name)]
    for name in list(project.history.recorded):
        record = project.history.record(name)
        if record and project.ownership.planned_ancestor(name) and search.was_used_by(record):
            found.append(name)
    return list(dict.fromkeys(found))


def with_users(build: Build, names: list[str]) -> set[str]:
    """Return these tasks of the plan, or those that add them, and all that follow."""
    project = build.project
    users = defaultdict(list)
    for name in project.graph.plan.tasks:
        record = project.history.record(name)
        for need in (*project.graph[name].needs, *(record.after if record else ())):
            users[need].append(name)
    found = {ancestor for name in names if (ancestor := project.ownership.planned_ancestor(name))}
    todo = list(found)
    while todo:
        new = set(users[todo.pop()]) - found
        found |= new
        todo += new
    return found


class _Search:
    def __init__(self, build: Build, files: list[str]) -> None:
        self._build, self._files = build, set(files)
        self._above = {folder for path in files for folder in (*paths.parents(path), ".")}
        self._folders = {os.path.dirname(path) or "." for path in files}
        self._sets: dict[str, bool] = {}

    def _is_named(self, path: str) -> bool:
        if "." in self._files and paths.inside(path):
            return True
        return path in self._files or not self._files.isdisjoint(paths.parents(path))

    def _is_in_input(self, path: str) -> bool:
        return self._is_named(path) or path in self._above

    def is_declared_by(self, name: str) -> bool:
        spec = self._build.project.graph[name].spec
        sources = [spec.where.rpartition(":")[0]]
        if isinstance(spec.action, Function):
            sources += self._build.hosts.code(spec.action.reference).covered
        return any(map(self._is_named, sources)) or any(self._is_in_input(path) for _, path in spec.inputs)

    def was_used_by(self, record: Record) -> bool:
        return (
            any(map(self._is_in_input, _inputs_in(record)))
            or self._is_observed(record.entry.observed)
            or any(map(self._is_in_set, record.entry.sets))
        )

    def _is_in_set(self, digest: str) -> bool:
        if digest not in self._sets:
            self._sets[digest] = self._is_observed(self._build.project.history.find_set(digest) or {})
        return self._sets[digest]

    def _is_observed(self, observed: Observed) -> bool:
        for key in observed:
            path = observations.path_in(key)
            if path and self._is_named(path):
                return True
            if key[0] == observations.LISTED and path in self._folders:  # The file may be new, or gone.
                return True
        return False


def _inputs_in(record: Record) -> Iterator[str]:
    return (labels.input_in(label)[1] for label in record.manifest if labels.is_input(label))
