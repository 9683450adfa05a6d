"""Finds the tasks that the user means."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from ensue import paths
from ensue.errors import Mistake, suggestion
from ensue.graph.names import is_pattern, matching, without_keys
from ensue.project.context import Project

_MOST_SUGGESTED = 20_000


def _by_path(target: str, here: str, project: Project) -> list[str]:
    producers = project.graph.producers
    for path in (paths.normal(os.path.join(start, target), project.root) for start in (here, ".")):
        if is_pattern(target):
            found = [producers.files[one] for one in matching(path, producers.files)]
        elif path in producers.files:
            found = [producers.files[path]]
        else:
            owner = project.history.owners.get(path)
            found = [owner] if owner else list(producers.of(path))
            found += [name for _, name in producers.below(path)]
        if found := [name for name in found if project.ownership.planned_ancestor(name)]:
            return found
    return []


def subproject_at(here: str, project: Project) -> str:
    """Return the folder of the sub-project that the caller is in, if any."""
    if here == ".":
        return ""
    return next((one for one in (here, *paths.parents(here)) if one in project.graph.plan.includes), "")


def defaults(here: str, project: Project) -> list[str]:
    """Return the tasks that run when none is named. In a sub-project, those are its own."""
    graph = project.graph
    if folder := subproject_at(here, project):
        return [name for name in graph.plan.defaults if paths.under(graph[name].spec.options.folder, folder)]
    return graph.plan.defaults


def _has_keys_now(name: str, recorded: Iterable[str]) -> bool:
    """A task that another adds may be on record both with and without the keys in its name."""
    return "," in name and any(other != name for other in matching(name, recorded))


def named(target: str, here: str, project: Project) -> list[str]:
    """Return the tasks that a name, a pattern or an output path stands for. Some may be tasks that others add."""
    if folder := subproject_at(here, project):
        with contextlib.suppress(Mistake):
            return named(f"{folder}/{target}", ".", project)
    plan, past, ancestor_of = project.graph.plan, project.history.recorded, project.ownership.planned_ancestor
    if target in plan.tasks or (target in past and ancestor_of(target) and not _has_keys_now(target, past)):
        return [target]
    if target in plan.stand_ins:
        return [plan.stand_ins[target]]
    found = [name for name in matching(target, plan.tasks) if name not in plan.hidden]
    found += [name for name in matching(target, past) if name not in plan.tasks and ancestor_of(name)]
    found += [plan.stand_ins[name] for name in plan.stand_ins if without_keys(name) == target]
    if found := found or _by_path(target, here, project):
        return list(dict.fromkeys(found))
    known = [name for name in plan.tasks if name not in plan.hidden][:_MOST_SUGGESTED]
    near = suggestion(target, dict.fromkeys([*known, *list(project.graph.producers.files)[:_MOST_SUGGESTED]]))
    raise Mistake(f"there is no task or output '{target}'.{near or ' `ensue list` shows the tasks.'}")
