"""Outputs that are declared temporary: when one must be made again, and when it can go.

While one is absent, `View` shows it to every decision as its task last left it.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from ensue import observations, paths
from ensue.engine.context import Context
from ensue.engine.manifest import inputs_of
from ensue.plan.task import Task, TaskState
from ensue.project.context import Project
from ensue.reasons import Reason, Why
from ensue.records import Outcome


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


def remove_spent(context: Context, chosen: Collection[str], certified: Collection[str]) -> None:
    """Remove each temporary output whose users have all succeeded, unless it has been edited or asked for."""
    project, graph = context.project, context.project.graph
    present = [(path, name) for path, name in graph.temporary.items() if os.path.lexists(path)]
    if not present:
        return
    late_users: dict[str, list[str]] = {}  # Those that the plan does not list.
    for task in graph.loaded.values():
        for name in (*(task.needs if task.parent else ()), task.returned):
            late_users.setdefault(name, []).append(task.name)
    for path, name in present:
        users = _users(project, path, name, late_users)
        if not users or not all(_has_succeeded(graph[one], certified) for one in (name, *users)):
            continue
        if name in chosen or any(one in chosen and _passes_on(project, one, path) for one in users):
            continue
        held = project.locks.take_all([name])  # The tasks of another run share this lock while they read.
        if held is None:
            continue
        try:
            project.history.catch_up()
            record = project.history.record(name)
            if record and path in record.entry.temporary and path not in record.precious:
                if project.files.fresh(path)[1] == record.entry.outputs.get(path):
                    context.workspace.remover.remove_derived(path)
        finally:
            project.locks.release_all(held)


def _users(project: Project, path: str, producer: str, late_users: dict[str, list[str]]) -> list[str]:
    """Return the tasks that need a producer, and those that get the path from them."""
    found: dict[str, None] = {}
    holders = [producer]
    for holder in holders:  # It grows as it goes.
        for user in (*project.graph[holder].users, *late_users.get(holder, ())):
            if user not in found:
                found[user] = None
                if _passes_on(project, user, path):
                    holders.append(user)
    return list(found)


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
    if task.result is None:
        return task.name in certified
    return task.result.outcome in (Outcome.EXECUTED, Outcome.FROM_CACHE, Outcome.UP_TO_DATE)
