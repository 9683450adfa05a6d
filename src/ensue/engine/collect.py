"""Reads what one execution left in the project: sorts its files, and captures its outputs and its value."""

import contextlib
import functools
import os
import time
from typing import NamedTuple

from ensue import observations, paths
from ensue.engine import run
from ensue.engine.check import Checker, Decision
from ensue.engine.context import Context
from ensue.engine.run import Preparation
from ensue.engine.secrets import masked
from ensue.execute.job import Job, Report
from ensue.fingerprint import signature, states
from ensue.fingerprint.states import MISSING
from ensue.observe import diagnose
from ensue.observe.classify import SortedFiles, Start, sort_files
from ensue.plan.task import Task
from ensue.project.removal import Claim, Move
from ensue.reasons import Reason, Why
from ensue.records import Value
from ensue.spec import Command
from ensue.store.capture import Capture, Captured
from ensue.store.scanner import Scanner

# These hand the work to another process, whose writes no trace shows.
_CLIENTS = frozenset("docker podman nerdctl kubectl srun sbatch qsub bsub ssh systemd-run gradle bazel".split())


class Collected(NamedTuple):
    files: SortedFiles
    capture: Capture
    error: str  # Why the task failed, if it did.
    precious: frozenset[str]
    unnamable: set[str]  # The paths that hold a secret.
    moves: list[Move]


def collect(
    context: Context, task: Task, decision: Decision, checker: Checker, prepared: Preparation, job: Job, report: Report
) -> Collected:
    project, options = context.project, task.spec.options
    if options.effect or not prepared.is_traced:
        project.forget()
    for path in (*report.interventions.removed, *report.interventions.copies):
        project.files.forget(path)
    error = ""
    if report.status or report.ending or report.reply:
        error = masked(diagnose.error_of(task, report), job.secrets + job.short_secrets)
    if options.depfile and not error:
        error = _read_depfile(context, task, prepared, report)
    start = Start(decision.given.paths, prepared.continuation.kept, list(prepared.state.logs))
    files = sort_files(checker.observer.view(task), report.trace, start)
    if files.wrote_outside:
        project.forget()
    if options.effect:
        files.made, files.edited, files.amended = [], [], {}
    unseen = _unseen_files(context, task, prepared, files)
    files.made += unseen
    error = error or _missing_output(task) or _overlap(context, task, files)

    so_far = Captured(*report.captured) if report.captured else Captured(refusal=job.refusal)
    had_secret = functools.partial(context.exposure.can_have_reached, task, report.trace)
    capture = Capture(project.store, project.files, _scanner(context, task, job, report), so_far, had_secret)
    if files.edited:
        capture.refuse(str(Reason(Why.EDITED, files.edited[0])))
    for path in files.logs:
        if any(paths.under(path, folder) for folder in task.spec.output_folders):
            capture.refuse(f"it added to {path}, which was in its output folder before")
    if error:
        capture.refuse(error)
    unnamable = capture.check_names(files.trace.written)
    for path in dict.fromkeys([*(output.path for output in task.spec.outputs), *files.made]):
        if path not in unnamable:
            capture.add_output(path, keep=path not in job.temporary)
    if not error:
        _capture_value(context, task, report, capture)
    is_by_client = not prepared.is_traced or options.wrap or not _CLIENTS.isdisjoint(report.trace.programs)
    precious = _precious(prepared, files, capture, [] if is_by_client else unseen)
    moves = [
        *prepared.moves,
        *(Move(*move) for move in report.interventions.moves),
        *_keep_copies(context, job, report),
    ]
    return Collected(files, capture, error, precious, unnamable, moves)


def _scanner(context: Context, task: Task, job: Job, report: Report) -> Scanner:
    """A short secret is sought only if the task can have read it."""
    if not context.secrets.has_short:
        return Scanner(context.project.root, job.secrets, job.names_a_secret)
    names = context.exposure.variables_read(task, report.trace)
    return Scanner(context.project.root, context.secrets.of(task, names), bool(names))


def _read_depfile(context: Context, task: Task, prepared: Preparation, report: Report) -> str:
    from ensue.formats import depfile

    options, root = task.spec.options, context.project.root
    try:
        named = depfile.read(options.depfile).inputs
    except OSError as error:
        return f"its depfile {options.depfile} cannot be read: {error.strerror}"
    except depfile.DepfileError as error:
        return f"its depfile {options.depfile} cannot be read: {error}"
    report.trace.written.setdefault(options.depfile, MISSING)
    began, tokens = time.time_ns() - int(report.seconds * 1e9), report.trace.phases["task"]
    for one in named if not prepared.is_traced else ():
        as_written = os.path.join(options.cwd, one)
        # After a link, ".." leads to the parent of the link's target, so only a path without one can be tidied.
        spellings = {os.path.realpath(as_written), *([] if ".." in one.split("/") else [as_written])}
        for path in (paths.normal(spelling, root) for spelling in spellings):
            was_edited = os.path.exists(path) and began < os.stat(path).st_ctime_ns <= time.time_ns()
            tokens.setdefault(observations.READ + path, signature.UNKNOWN if was_edited else signature.of_path(path))
    return ""


def _unseen_files(context: Context, task: Task, prepared: Preparation, files: SortedFiles) -> list[str]:
    """Return what has appeared in those output folders in which no traced process wrote."""
    written = files.trace.written if prepared.is_traced else {}
    folders = [one for one in task.spec.output_folders if not any(paths.under(path, one) for path in written)]
    if not folders:
        return []
    return [
        path
        for path, signed in run.folder_signatures(context, task, prepared.is_traced).items()
        if prepared.present.get(path) != signed
        and any(paths.under(path, folder) for folder in folders)
        and context.project.ownership.producer(path) in (None, task.name)
    ]


def _missing_output(task: Task) -> str:
    for output in () if task.spec.options.lenient else task.spec.outputs:
        if not os.path.lexists(output.path) and not (task.spec.options.wrap and appears(output.path)):
            return f"it did not make its output {output.path}"
    return ""


def appears(path: str) -> bool:
    """On a network disk, a file that another machine made can seem missing until its folder is listed."""
    for _ in range(10):
        with contextlib.suppress(OSError):
            os.listdir(os.path.dirname(path) or ".")
        if os.path.lexists(path):
            return True
        time.sleep(0.2)
    return False


def _overlap(context: Context, task: Task, files: SortedFiles) -> str:
    """Name a file that another task has made too. Two may build the same index at once, each having found none."""
    ownership = context.project.ownership
    for path in (*files.made, *files.edited):
        other = ownership.producer(path)
        if not other or other == task.name or path in files.amended or not ownership.is_settled(path, other):
            continue
        if path in files.probed and not ownership.is_output_of(other, path):
            files.amended[path] = ""
        elif os.path.lexists(path) and not os.path.isdir(path) and path in files.made:
            if not task.spec.options.lenient:
                return diagnose.overlap(task, path, other)
            files.amended[path] = ""
    return ""


def _capture_value(context: Context, task: Task, report: Report, capture: Capture) -> None:
    if "value" in report.reply:
        if not capture.value:
            capture.add_value(Value(*report.reply["value"]), report.reply["file"])
    elif isinstance(task.spec.action, Command) and not task.spec.outputs:
        capture.add_text(report.stdout, context.project.scratch("text"))
    capture.learn_stored_value()


def _precious(prepared: Preparation, files: SortedFiles, capture: Capture, unseen: list[str]) -> frozenset[str]:
    """Return the outputs that may be all that is left of someone's work, and so are rescued and never deleted."""
    found = set(unseen)
    for path, state in capture.outputs.items() if files.consumed or files.trace.moved else ():
        source = files.trace.moved.get(path)
        was_moved_in = source is not None and (source in files.edited or source in files.changed)
        if states.is_file(state) and (was_moved_in or not files.consumed.isdisjoint((state, MISSING))):
            found.add(path)
    if prepared.record and prepared.record.precious:
        found.update(prepared.record.precious.intersection([*prepared.continuation.kept, *prepared.by_products]))
    return frozenset(found)


def _keep_copies(context: Context, job: Job, report: Report) -> list[Move]:
    """The guard saves every file that a task replaces. One that a task made needs no rescue."""
    remover, ownership, moves = context.workspace.remover, context.project.ownership, []
    for path, copy in report.interventions.copies.items():
        owner = context.project.history.owners.get(path)
        claim = ownership.claim(owner, path) if owner else None
        if not claim and path in job.overwritten:
            claim = Claim(job.name, job.overwritten[path])
        if claim and not claim.precious and claim.state == context.project.files.fresh(copy)[1]:
            remover.discard_copy(copy, path, claim)
        else:
            moves.append(Move("", path, copy))
    return moves + remover.take_moves()
