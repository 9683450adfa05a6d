"""Gets the project ready for one execution of a task, and writes the job that a worker is given."""

import os
from typing import NamedTuple

from ensue import paths
from ensue.engine import incremental, state
from ensue.engine.check import Checker, Decision
from ensue.engine.context import Context
from ensue.engine.manifest import inputs_of
from ensue.engine.resources import Grant
from ensue.engine.state import StateStart
from ensue.execute import environment
from ensue.execute.job import Job, Result
from ensue.fingerprint import signature
from ensue.fingerprint.states import FOLDER, UNKNOWN
from ensue.plan.task import Task
from ensue.project.aliases import Aliases
from ensue.project.locks import log_path
from ensue.project.removal import Claim, Move
from ensue.reasons import Reason, Why
from ensue.records import Observed, Record, States, Unfinished
from ensue.spec import Command

RESUMED = "it was resumed after an edit"


class Continuation(NamedTuple):
    """What a run goes on from, if it is not a full one."""

    kept: States = {}
    observed: Observed = {}  # What the kept files rest on.
    sets: tuple[str, ...] = ()
    refusal: str = ""  # Why its result is not to be stored.
    changes: incremental.FileChanges | None = None


class Preparation(NamedTuple):
    """What was done before an execution, which its record needs to know."""

    record: Record | None  # The last one.
    is_traced: bool
    continuation: Continuation
    state: StateStart
    by_products: dict[str, Claim]  # Its own, from earlier runs.
    superseded: dict[str, Claim]  # Other tasks' by-products that it must not use.
    present: dict[str, int]  # The signatures of what is in its output folders.
    moves: list[Move]
    has_given_up_files: bool = False  # They are the user's now, and so appear in other tasks' listings.


def prepare(
    context: Context, task: Task, decision: Decision, checker: Checker, start: StateStart, is_forced: bool
) -> Preparation:
    """Clear what the task made last time, apart from what it goes on from."""
    project, workspace, history = context.project, context.workspace, context.project.history
    record, is_traced = history.record(task.name), checker.manifests.is_traced(task)
    _claim_what_a_killed_run_left(context, task, is_traced)
    continuation = _continuation(context, task, decision, checker, start, is_forced)
    by_products: dict[str, Claim] = {}
    given_up: dict[str, Claim] = {}
    if record or history.has_unfinished(task.name):
        workspace.clear_outputs(task.name, spare={*continuation.kept, *(record.entry.amended if record else ())})
        by_products = project.ownership.by_products(task.name)
        if record and (given_up := _now_the_users(context, task, record, {*by_products, *continuation.kept})):
            record = _give_up(context, task, record, given_up)
        for path in (*continuation.kept, *(path for _, path in task.spec.inputs)):
            by_products.pop(path, None)
        if not task.spec.options.service:  # It may still be running, and writing its log.
            workspace.remove_logs(task.name)
    workspace.prepare(task, spare=continuation.kept)
    superseded = project.ownership.superseded_for(task)
    if by_products or superseded:
        _hide_what_the_guard_cannot(context, task, by_products, superseded, is_traced)
    _journal_start(context, task, decision, continuation)
    present = folder_signatures(context, task, is_traced)
    if not is_traced and task.spec.output_folders:
        # Nothing journals what it creates, so after a kill that is whatever was not there before.
        history.journal(task.name, Unfinished(present=tuple(present)))
    moves = workspace.remover.take_moves()
    return Preparation(record, is_traced, continuation, start, by_products, superseded, present, moves, bool(given_up))


def _now_the_users(context: Context, task: Task, record: Record, still_own: set[str]) -> dict[str, Claim]:
    """Return the task's undeclared files that have become the user's, as by a commit."""
    ownership, found = context.project.ownership, {}
    for path in (*record.entry.outputs, *record.earlier):
        if path in still_own or path in record.entry.amended or ownership.is_output_of(task.name, path):
            continue
        claim = ownership.claim(task.name, path)
        if claim and ownership.producer(path) == task.name and os.path.lexists(path):
            found[path] = claim
    return found


def _give_up(context: Context, task: Task, record: Record, files: dict[str, Claim]) -> Record:
    """Listings leave out a task's own files. These must count as sources before the task looks at them."""
    outputs = {path: one for path, one in record.entry.outputs.items() if path not in files}
    record = record._replace(
        entry=record.entry._replace(outputs=outputs),
        earlier={path: one for path, one in record.earlier.items() if path not in files},
        overwritten=record.overwritten | {path: claim.state for path, claim in files.items() if not claim.precious},
        due=record.due or Reason(Why.INTERRUPTED),
    )
    history = context.project.history
    history.write(task.name, record, history.unfinished(task.name))
    return record


def _claim_what_a_killed_run_left(context: Context, task: Task, is_traced: bool) -> None:
    history = context.project.history
    present = history.unfinished(task.name).present
    if present is not None:
        new = folder_signatures(context, task, is_traced).keys() - {*present, *history.owners}
        history.journal(task.name, Unfinished(dict.fromkeys(new, UNKNOWN)))


def _continuation(
    context: Context, task: Task, decision: Decision, checker: Checker, start: StateStart, is_forced: bool
) -> Continuation:
    changes = incremental.file_changes(task, decision, checker, is_forced) if task.spec.options.changes else None
    record = context.project.history.record(task.name)
    if changes and changes.incremental and record:
        entry = record.entry
        return Continuation(entry.outputs, entry.observed, entry.sets, "it ran on changed files only", changes)
    if any(output.resume for output in task.spec.outputs):
        left, is_despite_edits = incremental.resumable(task, decision, checker, context.request.resume)
        return Continuation(start.kept | left.outputs, left.observed, (), RESUMED if is_despite_edits else "", changes)
    return Continuation(start.kept, changes=changes)


def _journal_start(context: Context, task: Task, decision: Decision, continuation: Continuation) -> None:
    """A run that changes files in place must leave a sign of that, and one that can resume must leave its key."""
    resumes = any(output.resume for output in task.spec.outputs)
    if not resumes and not continuation.kept:
        return
    history = context.project.history
    others = {path: one for path, one in history.unfinished(task.name).outputs.items() if os.path.lexists(path)}
    left = Unfinished(others | continuation.kept, decision.key, continuation.observed if resumes else {})
    if continuation.refusal == RESUMED:  # No later try may take this work for that of the present inputs.
        left = left._replace(key=UNKNOWN)
    history.write(task.name, history.record(task.name), left)


def _hide_what_the_guard_cannot(
    context: Context, task: Task, own: dict[str, Claim], superseded: dict[str, Claim], is_traced: bool
) -> None:
    """The guard removes an old by-product as the task asks for it. Where it would not know, set them aside now."""
    project, remover = context.project, context.workspace.remover
    record = project.history.record(task.name)
    folders = list(record.hide_first) if record else []
    if not is_traced:
        folders.append(".")
    if own:  # The guard hears only of paths in the project.
        aliases = Aliases([(one.path, one.is_folder) for one in task.spec.outputs], project.root)
        folders += aliases.declared_by_real.values()
    hidden = {path: claim for path, claim in own.items() if any(paths.under(path, one) for one in folders)}
    if not is_traced:
        inputs = [path for _, path, _ in inputs_of(task, project.graph, project.root)]
        hidden |= {path: claim for path, claim in superseded.items() if any(paths.under(path, one) for one in inputs)}
    for path in sorted(hidden, reverse=True):
        if hidden[path].state == FOLDER:
            remover.remove_folder(path)
        else:
            remover.set_aside(path, hidden[path])


def folder_signatures(context: Context, task: Task, is_traced: bool) -> dict[str, int]:
    """Sign what is in the output folders, to find files that no traced process wrote, such as a container's."""
    producers, found = context.project.graph.producers, []
    for top in task.spec.output_folders:
        is_shared = len(producers.of(top)) > 1 or top in producers.above
        if top == "." or (is_traced and is_shared):
            continue
        for folder, folders, names in os.walk(top):
            folders[:] = [name for name in folders if not paths.is_unlisted(folder, name)]
            found += [f"{folder}/{name}" for name in folders + names if not paths.is_unlisted(folder, name)]
    return dict(zip(found, signature.of_names(found), strict=True)) if found else {}


def refusal_in_advance(task: Task, checker: Checker, continuation: Continuation) -> str:
    """Say why the result will not be stored, if that is known before it runs."""
    if task.spec.options.always:
        return "it always runs"
    if not task.spec.options.cache:
        return "it has cache=False"
    if checker.observer.probe.is_nested():
        return "it ran inside another task"
    return continuation.refusal


def _from_cwd(path: str, cwd: str) -> str:
    return path if os.path.isabs(path) else os.path.relpath(path, cwd)


def job_for(
    context: Context, task: Task, checker: Checker, prepared: Preparation, results: list[Result], grant: Grant
) -> Job:
    project, spec, options = context.project, task.spec, task.spec.options
    cpus = min(grant.cpus, options.cpus or 1) or 1  # A service may have reserved none.
    if options.submitter:
        cpus = options.cpus or 1
    env = environment.for_task(context.environment, options, cpus, grant.gpus)
    state_paths = list(prepared.state.logs)
    if state_paths and state.go_cache_of(task) in state_paths:
        env = {**env, "GOCACHE": os.path.abspath(state.go_cache_of(task))}
    leftovers = prepared.superseded | prepared.by_products
    named = context.secrets.named_by(task)
    job = Job(
        kind="command" if isinstance(spec.action, Command) else "function",
        name="" if options.effect else task.name,
        action=spec.action[0],
        env=env,
        traced=prepared.is_traced,
        log=log_path(task.name),
        tree=spec.tree,
        results=results,
        blobs={digest: project.graph.blob(digest) for digest in spec.blobs},
        variables=[os.environ.get(one.name, one.default) for one in spec.variables],
        secrets=context.secrets.of(task, named),
        short_secrets=context.secrets.short,
        names_a_secret=bool(named),
        cwd=options.cwd,
        folder=options.folder,
        wrap=options.wrap,
        cpus=cpus,
        lane=grant.lane,
        merged=options.merged or options.service,
        timeout=options.timeout,
        ignore=[*project.settings.ignore, *options.ignore],
        outputs=[(output.path, output.is_folder) for output in spec.outputs],
        temporary=[output.path for output in spec.outputs if output.temporary],
        transient=options.transient,
        kept=list(prepared.continuation.kept),
        resumes=any(output.resume for output in spec.outputs),
        epoch=f"{project.run} {project.epoch}",
        state=state_paths,
        leftovers={path: tuple(claim) for path, claim in leftovers.items()},
        overwritten=prepared.record.overwritten if prepared.record else {},
        # With a wrapper such as `srun`, its files may take a moment to appear. And only the engine can tell from a
        # trace whether a short secret is to be sought.
        capture=not options.wrap and not context.secrets.has_short,
        refusal=refusal_in_advance(task, checker, prepared.continuation),
    )
    if isinstance(spec.action, Command):
        return job
    changes = prepared.continuation.changes
    if changes and options.folder:
        added, modified, removed = ([_from_cwd(path, options.cwd) for path in one] for one in changes[:3])
        changes = changes._replace(added=added, modified=modified, removed=removed)
    return job._replace(
        caller=checker.observer.probe.machine.environment,
        changes={options.changes: tuple(changes)} if changes else {},
        covered=context.hosts.code(spec.action.reference).covered,
    )
