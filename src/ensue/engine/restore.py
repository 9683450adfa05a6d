"""Gives a task a record without running it: from a cache entry, from its old name, or from what is on the disk."""

from __future__ import annotations

from ensue.engine import incremental
from ensue.engine.check import Checker, Decision
from ensue.engine.context import Context
from ensue.engine.record import earlier_files, learned_needs, origin_now, secrets_in_earlier_files
from ensue.errors import EnsueError
from ensue.fingerprint import states
from ensue.fingerprint.states import MISSING
from ensue.graph.names import without_keys
from ensue.observe.view import View
from ensue.plan.task import Task
from ensue.project.context import Project
from ensue.records import Entry, Outcome, Record


def restore(context: Context, task: Task, decision: Decision, entry: Entry) -> Record | None:
    """Put an entry's outputs in place, and record that. Returns None, having touched nothing, if a file is lost."""
    project, workspace = context.project, context.workspace
    last = project.history.record(task.name)
    old = project.ownership.by_products(task.name) if last or project.history.has_unfinished(task.name) else {}
    times = workspace.restore(task, entry)
    if times is None:
        return None
    if moves := workspace.remover.take_moves():
        workspace.announce(workspace.remover.settle(moves))
    earlier = earlier_files(project, old, entry.outputs) if old else {}
    record = record_of_reuse(project, task, decision, entry, times)
    if earlier or (last and (last.hide_first or last.overwritten)):
        record = record._replace(
            earlier=earlier,
            precious=last.precious.intersection(earlier) if last else frozenset(),
            hide_first=last.hide_first if last else (),
            overwritten=last.overwritten if last else {},
            secrets_at=secrets_in_earlier_files(last, earlier),
        )
    project.history.write(task.name, record)
    return record


def record_of_reuse(
    project: Project, task: Task, decision: Decision, entry: Entry, times: dict[str, int] | None = None
) -> Record:
    last = project.history.record(task.name) if decision.is_vouched else None
    has_read_the_same = last is not None and last.entry.observed == entry.observed
    files = ""
    if task.spec.options.changes:
        files = project.history.intern(incremental.input_files(project, task, decision.manifest))
    return Record(
        key=decision.key,
        manifest=decision.manifest,
        entry=entry._replace(inline={}),
        outcome=Outcome.FROM_CACHE,
        reasons=tuple(map(str, decision.reasons)),
        parent=task.parent,
        files=files,
        times=times or {},
        after=last.after if last and has_read_the_same else learned_needs(project, task, entry.observed),
    )


def predict(project: Project, task: Task, entry: Entry) -> None:
    """For a dry run: have later decisions see the files as a restore would leave them."""
    for path in project.ownership.claims(task.name):
        if path not in entry.outputs and project.ownership.is_output_of(task.name, path):
            project.files.assume(path, MISSING)
    for path, state in entry.outputs.items():
        project.files.assume(path, state)


class FormerNames:
    """A task that only has a new name takes over the record of its old one."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._by_key: dict[str, str] | None = None

    def find(self, task: Task, key: str) -> str | None:
        history, graph = self._project.history, self._project.graph
        if self._by_key == {} or self._project.ownership.claims(task.name):
            return None
        if self._by_key is None:
            gone = [name for name in history.recorded if name not in graph]
            self._by_key = {record.key: name for name in gone if (record := history.record(name))}
        # One that has changed as well is known by its output files.
        by_output = (history.owners.get(output.path) for output in task.spec.outputs if not output.is_folder)
        old = self._by_key.get(key) or next(filter(None, by_output), None)
        if old is None or old in graph or history.has_unfinished(old) or old not in history.recorded:
            return None
        return old


def take_over(context: Context, task: Task, old_name: str, record: Record) -> None:
    context.workspace.pass_logs(old_name, task.name)
    context.project.history.write(task.name, record)
    if record.entry.outputs or old_name == without_keys(task.name):
        context.project.history.write(old_name, None)


def check_acceptable(project: Project, task: Task) -> None:
    record = project.history.record(task.name)
    if not task.spec.outputs and not (record and record.entry.value):
        raise EnsueError("it has no outputs and no earlier result to accept; run it")
    for output in task.spec.outputs:
        if project.files.fresh(output.path)[1] == MISSING:
            raise EnsueError(f"its output {output.path} is missing, so there is nothing to accept; run it")


def accept(context: Context, task: Task, decision: Decision, checker: Checker) -> Record:
    """Take what is there as the task's current result. Whatever a task did not make is rescued when it has to go."""
    project, view = context.project, checker.observer.view(task)
    last = project.history.record(task.name)
    old = last.entry if last and last.outcome is not Outcome.FAILED else None
    claims, by_products = project.ownership.claims(task.name), project.ownership.by_products(task.name)
    found = {path for path in claims if project.ownership.is_output_of(task.name, path)}
    found.update(path for path in by_products if not last or path not in last.earlier)
    for output in task.spec.outputs:
        found.add(output.path)
        if output.is_folder and not old and len(project.graph.producers.of(output.path)) == 1:
            found.update(view.tree(output.path))
    outputs = {path: state for path in sorted(found) if (state := project.files.fresh(path)[1]) != MISSING}
    entry = old or Entry({}, (), {}, None, origin_now(project, "", 0.0))
    entry = _as_observed_now(checker, view, entry)._replace(
        outputs=outputs, place="", unsought_places=(), amended={}, left_outside={}
    )
    precious = [
        path
        for path, state in outputs.items()
        if states.is_file(state) and (path not in claims or claims[path].state != state or claims[path].precious)
    ]
    record = record_of_reuse(project, task, decision, entry)._replace(
        outcome=Outcome.ACCEPTED,
        note=f"it was accepted by run {project.run}",
        files="",
        earlier=earlier_files(project, by_products, outputs),
        precious=frozenset(precious),
    )
    project.history.write(task.name, record)
    return record


def _as_observed_now(checker: Checker, view: View, entry: Entry) -> Entry:
    observer, project = checker.observer, checker.observer.project
    sets = []
    for digest in entry.sets:
        shared_view, keys = observer.view(None), project.find_set(digest) or {}
        sets.append(project.history.intern({key: observer.probe.state(shared_view, key) for key in keys}))
    observed = {key: observer.probe.state(view, key) for key in entry.observed}
    return entry._replace(observed=observed, sets=tuple(sets), environment=checker.variables.digest, unread=())
