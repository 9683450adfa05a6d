"""Removes what tasks made, and nothing else."""

from __future__ import annotations

import contextlib
import os

from ensue import paths
from ensue.engine.locks import log_path
from ensue.engine.session import Session
from ensue.engine.targets import named, planned_ancestor
from ensue.errors import Mistake


def orphans(session: Session) -> list[str]:
    """Return the tasks that history knows and the graph no longer has. The session must be a dry one."""
    graph, history = session.world.graph, session.history
    session.perform(list(graph.plan["specs"]))
    parents = {record.parent for name in history.tables["task"] if (record := history.record(name))}
    for node in session.nodes:
        if node.broken and not node.awaited and node.name in parents:
            raise Mistake(
                f"part of the graph is unknown until '{node.name}' has run, so no task is surely gone; run it first"
            )
    return [name for name in history.names() if name not in graph]


def clean(session: Session, only_orphans: bool) -> int:
    """Return the number of paths removed."""
    history, workspace, request = session.history, session.workspace, session.request
    specs = session.world.graph.plan["specs"]
    if only_orphans:
        names = orphans(session)
    elif request.targets:
        names = [name for target in request.targets for name in named(target, request.here, session.world)]
    else:
        names = [name for name in history.names() if name in specs or planned_ancestor(name, session.world)]
    removed = 0
    folders: set[str] = set()
    for name in names:
        if not session.locks.take(name):
            session.listener.say(f"'{name}' is running, so its outputs stay")
            continue
        history.refresh()
        record = history.record(name)
        owned = history.owned(name, record)
        there = [path for path in owned if os.path.lexists(path) and not os.path.isdir(path)]
        for path in workspace.clear(name, record, take_edits=False):
            session.listener.say(f"{path} has been edited, so it stays")
        if aside := workspace.waiting(name):
            session.listener.say(f"what '{name}' made is in no cache, so it waits in {aside}")
        removed += sum(not os.path.lexists(path) for path in there)
        folders.update(one for path in owned for one in (path, *paths.parents(path)))
        if only_orphans:
            history.write(name, None)
            with contextlib.suppress(OSError):
                os.unlink(log_path(name))
        session.locks.release(name)
    workspace.prune(folders)
    return removed
