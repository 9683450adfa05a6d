"""When a task may go on from what it made before: `Changes`, and output folders that resume."""

from typing import NamedTuple

from ensue import paths
from ensue.engine.check import Checker, Decision
from ensue.engine.manifest import differing_labels, inputs_of
from ensue.fingerprint import states
from ensue.fingerprint.states import FOLDER
from ensue.formats import labels
from ensue.plan.task import Task
from ensue.project.context import Project
from ensue.records import Manifest, Record, Unfinished


class FileChanges(NamedTuple):
    """The arguments of `Changes`."""

    added: list[str]
    modified: list[str]
    removed: list[str]
    incremental: bool


def input_files(project: Project, task: Task, manifest: Manifest) -> dict[str, str]:
    """Return the state of each of a task's input files, by its argument, a NUL and its path."""
    found: dict[str, str] = {}
    for leaf, path, _ in inputs_of(task, project.graph, project.root):
        state, argument = manifest[labels.of_input(leaf, path)], leaf.partition(".")[0]
        files = (project.find_set(states.tree_in(state)) or {}) if states.tree_in(state) else {path: state}
        found |= {f"{argument}\0{one}": its for one, its in files.items() if its != FOLDER}
    return found


def file_changes(task: Task, decision: Decision, checker: Checker, is_forced: bool) -> FileChanges:
    """Say how a task's input files differ from its last run's. After any other change, every file is added."""
    project = checker.observer.project
    now, record = input_files(project, task, decision.manifest), project.history.record(task.name)
    before = project.find_set(record.files) if record and record.files and not is_forced else None
    if (
        record
        and before is not None
        and _only_files_differ(task, record, decision, checker, before.keys() != now.keys())
    ):
        added, removed = _paths(now.keys() - before.keys()), _paths(before.keys() - now.keys())
        modified = _paths({key for key in now if before.get(key, now[key]) != now[key]})
        if (added or modified or removed) and not set(added) & set(removed):
            return FileChanges(added, modified, removed, True)
    return FileChanges(_paths(set(now)), [], [], False)


def _paths(keys: set[str]) -> list[str]:
    return sorted({key.partition("\0")[2] for key in keys})


def _only_files_differ(task: Task, record: Record, decision: Decision, checker: Checker, came_or_went: bool) -> bool:
    if record.due or checker.observer.project.history.has_unfinished(task.name):
        return False
    others = {label for label in differing_labels(record.manifest, decision.manifest) if not labels.is_input(label)}
    if came_or_went:
        others.discard(labels.STRUCTURE)
    view = checker.observer.view(task)
    return not (others or checker.misfits(task, view, record.entry, decision, decision.key)) and not (
        checker.output_changes(view, record)
    )


def resumable(task: Task, decision: Decision, checker: Checker, despite_edits: bool) -> tuple[Unfinished, bool]:
    """Return what an unfinished try left in the folders that resume, and whether its inputs have changed since."""
    history = checker.observer.project.history
    left, record, view = history.unfinished(task.name), history.record(task.name), checker.observer.view(task)
    is_same = left.key == decision.key and checker.observer.holds(view, left.observed)
    if is_same and record and record.key == left.key and record.entry.environment:
        differing = checker.variables.differing_from(record.entry) or frozenset()
        is_same = differing.isdisjoint(
            checker.counting_variables(task, view, record.entry, decision.manifest, differing)
        )
    if not is_same and not despite_edits:
        return Unfinished(), False
    folders = [output.path for output in task.spec.outputs if output.resume]
    kept = {path: state for path, state in left.outputs.items() if any(paths.under(path, one) for one in folders)}
    return Unfinished(kept, observed=left.observed if is_same else {}), not is_same and bool(kept)
