"""Runs on the state that an incremental tool keeps: what they inherit, and when that state cannot be trusted.

Such a tool skips work, and so does not read all that its result rests on. A run therefore inherits the observations of
the earlier ones. If one of those has changed and the tool does not look at it again, it has missed the change.
"""

import contextlib
import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ensue import observations, paths, variables
from ensue.engine.check import Checker, Decision
from ensue.engine.context import Context
from ensue.engine.kept_outputs import Leftovers
from ensue.engine.manifest import differing_labels, state_sharers
from ensue.fingerprint import states
from ensue.fingerprint.states import FOLDER, MISSING, UNKNOWN
from ensue.formats import labels
from ensue.observations import EXAMINED, OF_FILES, READ, VARIABLE
from ensue.observe.classify import SortedFiles
from ensue.plan.task import Task
from ensue.project import state_log
from ensue.project.context import Project
from ensue.project.file_kinds import MarkedFolders
from ensue.project.locks import state_lock, tag
from ensue.project.state_log import StateLog, StateRun
from ensue.reasons import Reason, Why
from ensue.records import Entry, Observed, Origin, States


class StateStart(NamedTuple):
    """How a task's state stood as it began."""

    logs: dict[str, StateLog] = {}  # By path.
    last: StateRun | None = None  # Its own last run there.
    changed: Observed = {}  # What those of that run's observations that no longer hold find now.
    has_other_settings: bool = False  # Its command, its arguments or a variable differ from that run's.
    kept: States = {}  # What that run made, which stays in place.
    is_after_an_edit: bool = False  # Anything differs from that run, or that run failed.


def go_cache_of(task: Task) -> str:
    return f"{paths.TOOL_CACHES}/go-{tag(task.name)}"


def state_paths(project: Project, task: Task) -> list[str]:
    """Return the state that a task declares, and the folders that it marked as state when it last ran."""
    record = project.history.record(task.name)
    if not record or not record.entry.state:
        return task.spec.options.state
    marked = MarkedFolders()
    own = [
        path
        for path in record.entry.state
        if path == go_cache_of(task) or marked.around(path) == path or not os.path.lexists(path)
    ]
    return sorted({*task.spec.options.state, *own})


def _declared_outputs(project: Project) -> Collection[str]:
    producers = project.graph.producers
    return producers.files.keys() | producers.folders.keys() if producers.folders else producers.files


def read_log(project: Project, path: str) -> StateLog:
    return state_log.read(path, _declared_outputs(project))


def _write_log(project: Project, path: str, log: StateLog) -> None:
    state_log.write(path, log, _declared_outputs(project))


def absent_sharer(project: Project, task: Task) -> tuple[Task, Reason] | None:
    """Return a task before this one whose work the state lacks, since it was restored or the state was emptied."""
    for path in task.spec.options.state:
        sharers = state_sharers(task, project.graph, path)
        log = read_log(project, path) if sharers else StateLog()
        absent = [one for one in sharers if log.is_stale or not _has_run(one, log)]
        for sharer in absent:
            if not any(project.graph.is_upstream(other.name, sharer) for other in absent):
                return sharer, Reason(Why.STATE_WANTED, path, task.name)
    return None


def _has_run(task: Task, log: StateLog) -> bool:
    run = log.runs.get(task.name)
    return run is not None and run.trace_digest == task.final_result.trace_digest


def distrust(project: Project, folders: Iterable[str]) -> None:
    """Have these emptied before the next task runs on them."""
    for path in folders:
        _write_log(project, path, read_log(project, path)._replace(is_stale=True))


def begin(context: Context, task: Task, decision: Decision, checker: Checker) -> StateStart | None:
    """Get a task's state ready. None means that it has proved unfit, and that the task must be decided anew."""
    project, logs = context.project, {}
    for path in state_paths(project, task):
        log = read_log(project, path)
        if log.is_stale:
            _empty(context, task, path, log)
        logs[path] = StateLog() if log.is_stale else log
    if not logs:
        return StateStart()
    last = next((log.runs[task.name] for log in logs.values() if task.name in log.runs), None)
    start = StateStart(logs)
    if not last and not task.spec.options.effect:
        # Nothing would be inherited, though the tool may skip what a task that is gone has read, as after a rename.
        if orphaned := [path for path, log in logs.items() if _is_orphaned(project, task, path, log)]:
            distrust(project, orphaned)
            return None
    if last:
        kept = _outputs_to_keep(context, task, last, list(logs))
        if kept is None and not task.spec.options.always:
            distrust(project, logs)
            return None
        changed, has_other_settings = _changes_since(task, last, decision, checker)
        is_after_an_edit = bool(changed) or has_other_settings or last.key != decision.key or not last.trace_digest
        start = StateStart(logs, last, changed, has_other_settings, kept or {}, is_after_an_edit)
    for path, log in logs.items():  # If the run is killed, nothing will say what it had read.
        _write_log(project, path, log._replace(is_known=False))
    return start


def _is_orphaned(project: Project, task: Task, path: str, log: StateLog) -> bool:
    """Tell whether a task that is gone has worked on this state. A renamed one leaves no record under its old name."""
    absent = [name for name in log.runs if name not in project.graph]
    if any(not project.history.record(name) for name in absent):
        return True
    # The plan of `ensue.run` has a goal, and `ensue do` declares no state. Neither knows the tasks of other calls.
    knows_all_tasks = path in task.spec.options.state and not project.graph.plan.goal
    return knows_all_tasks and any(not project.ownership.planned_ancestor(name) for name in absent)


def clean(context: Context, task: Task) -> None:
    """Empty a task's state for `ensue clean`, unless it may hold files of the user's or a task is at work on it."""
    project = context.project
    for path in state_paths(project, task):
        log = read_log(project, path)
        held = project.locks.take_all([state_lock(path)]) if log.runs and not log.is_foreign else None
        if held and not task.spec.options.always:
            _empty(context, task, path, log)
            _write_log(project, path, StateLog())
        if held:
            project.locks.release_all(held)


def _empty(context: Context, task: Task, path: str, log: StateLog) -> None:
    """Take the state away, apart from the outputs in it and the files that Git tracks."""
    project, remover, outputs = context.project, context.workspace.remover, _declared_outputs(context.project)
    may_be_users = log.is_foreign and not MarkedFolders().around(path) and not paths.under(path, paths.STATE)
    spared = {one for one in outputs if paths.under(one, path)} | set(project.git.tracked_below(path))
    above_spared = {folder for one in spared for folder in paths.parents(one)}
    todo = [path]
    for one in todo:
        if one in spared or not os.path.lexists(one):
            continue
        if os.path.isdir(one) and (one == path or one in above_spared):
            todo += [f"{one}/{name}" for name in os.listdir(one)]
        elif may_be_users:
            remover.rescue(one)
        else:
            remover.throw_away(one, task.name)
    if path not in task.spec.options.state:  # A tool marks only a folder that it makes itself.
        remover.remove_folder(path)
    project.forget()


def _outputs_to_keep(context: Context, task: Task, last: StateRun, folders: list[str]) -> States | None:
    """The tool expects its outputs as it left them. Returns None if they cannot be had that way."""
    project, workspace = context.project, context.workspace
    kept, wanted = {}, {}
    for path, state in last.outputs.items():
        now = project.files.fresh(path)[1]
        if now == state and (state == FOLDER or workspace.remover.is_held(state, last.key)):
            kept[path] = state
        elif not any(paths.under(path, folder) for folder in folders):  # Tools do look for the files in their folder.
            wanted[path] = state
    for path in list(wanted):
        if not project.ownership.is_output_of(task.name, path) and project.files.state(path) != MISSING:
            if not project.ownership.current_claim(path):  # This by-product has become the user's.
                del wanted[path]
    if not wanted:
        return kept
    for entry in project.store.entries(last.key):
        if entry.outputs == last.outputs and workspace.restore_files(wanted, entry):
            return kept | wanted
    return None


def _changes_since(task: Task, last: StateRun, decision: Decision, checker: Checker) -> tuple[Observed, bool]:
    view, probe = checker.observer.view(task), checker.observer.probe
    changed = {key: probe.state(view, key) for key in probe.differences(view, last.observed, len(last.observed))}
    differing = [label for label in differing_labels(last.manifest, decision.manifest) if label != labels.STRUCTURE]
    if any(not labels.is_input(label) and not labels.is_state(label) for label in differing):
        return changed, True
    names = frozenset(variables.differing(last.environment, checker.variables.snapshot))
    entry = Entry(last.observed, (), {}, None, Origin("", "", "", 0.0))
    counting = names & checker.counting_variables(task, view, entry, decision.manifest, names)
    return changed, bool(counting) or any(key[0] == VARIABLE for key in changed)


def inherited(start: StateStart) -> Observed:
    """Return the earlier runs' observations, as they stood when this one began."""
    found = {**start.last.observed, **start.changed} if start.last else {}
    return {key: state for key, state in found.items() if state != UNKNOWN}


def objection(context: Context, task: Task, start: StateStart, files: SortedFiles, seen: Observed) -> str:
    """Say why a run that succeeded cannot be trusted, if so. `seen` is all that it observed by itself."""
    if task.spec.options.effect:  # It does what it would do by hand, and may not be safe to repeat.
        return ""
    for path in files.state:
        log = start.logs.get(path) or _log_of_new_state(context.project, path)
        if read_log(context.project, path).is_stale:
            return f"another task has found {path} stale"
        if not log.is_known and path in files.used_old_state:
            return f"nothing is known of how {path} was made"
    if not start.last:
        return ""
    if path := _neglected_output(task, start, start.last, files):
        return f"its tool did not check its earlier output {path}"
    if start.is_after_an_edit and not task.spec.options.state:
        leftovers = Leftovers(start.kept, task.spec.output_folders, files.state, files.trace)
        if path := leftovers.unproven(output.path for output in task.spec.outputs):
            return f"its tool may no longer make {path}, and the task names no state(…)"
    others = [run for log in start.logs.values() for name, run in log.runs.items() if name != task.name]
    for key, now in start.changed.items():
        was_seen = _has_seen(seen, key) or any(run.observed.get(key) == now for run in others)
        if not was_seen and _must_be_seen_again(key, start.last.observed[key]):
            return f"its tool did not notice that {observations.path_in(key) or key[1:]} has changed"
    if files.used_old_state and (path := _backdated(context.project, start.changed, start.last.ended)):
        return f"{path} has changed but is dated before its last run, which a tool that goes by times would miss"
    for key, state in start.last.observed.items() if start.has_other_settings else ():
        if key[0] == READ and key[1] != "/" and states.is_file(state) and key not in seen:
            return f"its tool did not read {key[1:]} again, though its command or variables have changed"
    return ""


def _backdated(project: Project, changed: Observed, last_ended: int) -> str:
    """Return a changed file that looks older than the state. That one step has read it says nothing of the others."""
    places = paths.Places(project.root)
    for key, now in changed.items():
        if key[0] in (READ, EXAMINED) and states.is_file(now):
            with contextlib.suppress(OSError):
                if os.stat(path := places.local(key[1:])).st_mtime_ns < last_ended:
                    return path
    return ""


def _neglected_output(task: Task, start: StateStart, last: StateRun, files: SortedFiles) -> str:
    """Return a kept file that a run from empty might not leave as it is: it was only added to, or may be unwanted."""
    folders, declared = task.spec.output_folders, {output.path for output in task.spec.outputs}
    for path in start.kept:
        if path in files.trace.appended and (path in declared or any(paths.under(path, one) for one in folders)):
            return path
    leftovers = Leftovers(start.kept, folders, files.state, files.trace)
    return leftovers.without_a_sign(last.observed, start.changed, start.has_other_settings, start.is_after_an_edit)


def to_store(task: Task, start: StateStart, files: SortedFiles, entry: Entry) -> Entry:
    """Return the entry for the cache. If a run from empty might leave other files, no lookup may find that it fits.

    Its bytes are held all the same, so that the next run on this state may overwrite them. A folder that is only
    marked has not been vouched for by the user, so no result that rests on its old files goes any further.
    """
    used_unnamed_state = bool(files.used_old_state.difference(task.spec.options.state, [go_cache_of(task)]))
    if used_unnamed_state or Leftovers(start.kept, task.spec.output_folders, files.state, files.trace).rests_on_signs:
        return entry._replace(observed={**entry.observed, observations.NEVER_HOLDS: ""})
    return entry


def _log_of_new_state(project: Project, path: str) -> StateLog:
    """A task has just been found to use a marked folder. A task that is still running may have made that."""
    project.history.catch_up()
    owner = project.history.owners.get(f"{path}/CACHEDIR.TAG")
    log = read_log(project, path)
    if owner and project.history.has_unfinished(owner) and log.is_foreign and not log.runs:
        return StateLog()
    return log


def _has_seen(seen: Observed, key: str) -> bool:
    if key[0] == EXAMINED:
        return key in seen or READ + key[1:] in seen
    if key[0] in (observations.PROGRAM, observations.PLACED_PROGRAM):
        return observations.PROGRAM + key[1:] in seen or observations.PLACED_PROGRAM + key[1:] in seen
    return key in seen


def _must_be_seen_again(key: str, before: str) -> bool:
    """Tools examine many files that they have no need to read."""
    return key[0] != VARIABLE and (key[0] != EXAMINED or before == MISSING)


def needs_own_go_cache(task: Task, start: StateStart, programs: Collection[str], seen: Observed) -> bool:
    """Go's cache misses changes to the C headers that cgo includes, so such a task gets a cache that is its state."""
    if "go" not in programs or go_cache_of(task) in start.logs or task.spec.options.always:
        return False
    for key in seen:
        if key[0] in OF_FILES and key[1] != "/" and key.endswith(".go") and os.path.isfile(key[1:]):
            with open(key[1:], "rb") as source:
                if b'import "C"' in source.read():
                    return True
    return False


def end(
    context: Context, task: Task, start: StateStart, files: SortedFiles, run: StateRun, has_succeeded: bool
) -> None:
    """Write down a run that has ended. `run.observed` is only what it observed by itself."""
    last = start.last
    if last and has_succeeded:
        run = run._replace(observed={**inherited(start), **run.observed})
    elif last:  # What it did not get to must still be checked next time.
        run = run._replace(observed={**last.observed, **run.observed})
        run = run._replace(manifest=last.manifest, environment=last.environment, ended=last.ended)
    for path in files.state:
        log = start.logs.get(path) or _log_of_new_state(context.project, path)
        is_known = log.is_known or path not in files.used_old_state
        runs = {**log.runs, task.name: run}
        _write_log(
            context.project, path, StateLog(runs, is_known, log.is_foreign, read_log(context.project, path).is_stale)
        )


def kept_state(context: Context, task: Task, start: StateStart, files: SortedFiles) -> str:
    """Return a state that held more than the work of the tasks before this one, each from empty."""
    graph = context.project.graph
    for path in sorted(files.state):
        if path not in start.logs and path in files.used_old_state:
            return path
        for name, run in start.logs.get(path, StateLog()).runs.items():
            if not (run.from_empty and name in graph and graph.is_upstream(name, task)):
                return path
    return ""


def misled_tasks(project: Project, task: Task, folders: Iterable[str]) -> list[str]:
    """Return the other tasks whose last results may rest on state that has proved stale."""
    runs = [pair for path in folders for pair in read_log(project, path).runs.items()]
    return [name for name, run in runs if name != task.name and not run.from_empty]
