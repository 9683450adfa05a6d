"""Keeps history, the trash and the cache within their bounds, at the end of a run."""

from __future__ import annotations

import os

from ensue.engine.summary import Summary
from ensue.paths import HISTORY
from ensue.project import trash
from ensue.project.context import Project
from ensue.project.workspace import Workspace
from ensue.records import Outcome
from ensue.store.capture import VALUES

_UNCACHED_VALUES = "results that were in no cache"


def tidy_project(project: Project, workspace: Workspace, summary: Summary) -> None:
    history = project.history
    history.catch_up()
    has_values = os.path.isdir(VALUES) and any(
        task.result and task.result.outcome is Outcome.EXECUTED and task.result.value for task in summary.decided
    )
    if (history.wants_compacting() or has_values) and project.locks.alone():
        if history.wants_compacting():
            history.compact()
        if os.path.isdir(VALUES) and history.path == HISTORY:  # Only that history names values.
            _trash_old_values(project, workspace)
    if workspace.has_trashed:
        trash.trim(project.settings.trash_size)


def _trash_old_values(project: Project, workspace: Workspace) -> None:
    """Take away the values that are kept in the project and that no record names any more."""
    unused = set(os.listdir(VALUES))
    for name in project.history.recorded if unused else ():
        record = project.history.record(name)
        if record and record.entry.value:
            unused.discard(record.entry.value.blob)
    for blob in unused:
        workspace.remover.throw_away(f"{VALUES}/{blob}", _UNCACHED_VALUES)
        workspace.has_trashed = True


def trim_cache(project: Project) -> None:
    if project.store.added:
        from ensue.store.eviction import keep_bounded

        keep_bounded(project.store)
