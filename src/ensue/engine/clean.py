"""Removes what tasks made, and nothing else."""

from __future__ import annotations

import os

from ensue import paths
from ensue.engine import restore, state, targets
from ensue.engine.build import Build
from ensue.errors import Mistake
from ensue.project import trash


def orphans(build: Build) -> list[str]:
    """Return the tasks that history knows and the graph no longer has. The build must be a dry one."""
    project, history = build.project, build.project.history
    build.request = build.request._replace(as_if_just_run=True)  # Or nothing after an `always` task would be known.
    build.perform(list(project.graph.plan.tasks))
    graph, former_names = project.graph, restore.FormerNames(project)
    parents = {history.last_parent(name) for name in history.recorded}
    renamed = set()
    for task in build.summary.decided:
        if task.result and not task.result.is_usable and task.name in parents:
            raise Mistake(
                f"part of the graph is unknown until '{task.name}' has run, so no task is surely gone; run it first"
            )
        if task.result and task.name not in history.recorded:
            renamed.add(former_names.find(task, task.result.key))
    return [name for name in history.names() if name not in graph and name not in renamed]


def clean(build: Build, only_orphans: bool) -> int:
    """Return the number of files removed."""
    project, request = build.project, build.request
    if only_orphans:
        names = orphans(build)
    elif request.targets:
        names = [name for target in request.targets for name in targets.named(target, request.here, project)]
    else:
        names = [name for name in project.history.names() if project.ownership.planned_ancestor(name)]
    removed = 0
    folders: set[str] = set()
    for name in names:
        held = project.locks.take_all([name])
        if held is None:
            build.listener.say(f"'{name}' is running, so its outputs stay")
            continue
        project.history.catch_up()
        made = list(project.ownership.claims(name))
        there = [path for path in made if os.path.lexists(path) and not os.path.isdir(path)]
        _clean_task(build, name, forget=only_orphans)
        removed += sum(not os.path.lexists(path) for path in there)
        above = {folder for path in made for folder in paths.parents(path)}
        folders.update(made, above & build.workspace.made_folders.paths)
        project.locks.release_all(held)
    for folder in sorted(filter(paths.inside, folders), reverse=True):
        build.workspace.remover.remove_folder(folder)
    if build.workspace.has_trashed:
        trash.trim(project.settings.trash_size)
    return removed


def _clean_task(build: Build, name: str, forget: bool) -> None:
    project, workspace = build.project, build.workspace
    for path in workspace.clean(name):
        build.listener.say(f"{path} has been edited, so it stays")
    if name in project.graph:
        state.clean(build.context, project.graph[name])
    workspace.announce(workspace.remover.take_moves())
    if forget:
        project.history.write(name, None)
        workspace.remove_logs(name)
