"""Runs a task again and compares, leaving its outputs and its record as they were."""

from __future__ import annotations

import os
from itertools import zip_longest

from ensue.engine import incremental, run, state
from ensue.engine.check import Decision
from ensue.engine.collect import Collected, collect
from ensue.engine.context import Context
from ensue.engine.executor import Executor
from ensue.engine.reserve import Reserver
from ensue.engine.waits import Steps
from ensue.fingerprint import states
from ensue.fingerprint.files import CHUNK
from ensue.fingerprint.states import FOLDER
from ensue.plan.task import Task
from ensue.project.removal import Claim, Move
from ensue.records import Record


def trial(context: Context, task: Task, decision: Decision, executor: Executor, reserver: Reserver) -> Steps[list[str]]:
    """Return how the new result differs from the recorded one."""
    project, workspace, checker = context.project, context.workspace, executor.checker
    state_paths = state.state_paths(project, task)
    state.distrust(project, state_paths)  # A tool that keeps its state would have nothing to do.
    reservation = None
    while reservation is None:
        reservation = yield from reserver.reserve(task, executor)
    try:
        record = project.history.record(task.name)
        assert record
        start = state.begin(context, task, decision, checker) or state.StateStart()
        aside = _set_aside(context, task, record)
        workspace.prepare(task)
        is_traced = checker.manifests.is_traced(task)
        changes = incremental.file_changes(task, decision, checker, True) if task.spec.options.changes else None
        continuation = run.Continuation(refusal="it is a trial", changes=changes)
        present = run.folder_signatures(context, task, is_traced)
        prepared = run.Preparation(record, is_traced, continuation, start, {}, {}, present, [])
        job = run.job_for(context, task, checker, prepared, reservation.results, reservation.grant)
        job = job._replace(log=project.scratch("verify"))
        execution = yield from executor.execute(task, job)
        collected = collect(context, task, decision, checker, prepared, job, execution.report)
        found = _differences(task, record, collected, {move.path: move.target for move in aside})
        _put_back(context, task, record, collected, aside)
    finally:
        project.locks.release_all(reservation.held)
    return found


def _set_aside(context: Context, task: Task, record: Record) -> list[Move]:
    """After a crash from here on, the next run finds the outputs missing, and restores or remakes them."""
    ownership, remover = context.project.ownership, context.workspace.remover
    by_products = ownership.by_products(task.name)
    for path, made in sorted(record.entry.outputs.items(), reverse=True):
        if path in record.entry.amended or not (path in by_products or ownership.is_output_of(task.name, path)):
            continue
        if made == FOLDER:
            remover.remove_folder(path)
        else:
            remover.set_aside(path, Claim(task.name, context.project.files.fresh(path)[1], record.key))
    return remover.take_moves()


def _put_back(context: Context, task: Task, record: Record, collected: Collected, aside: list[Move]) -> None:
    project, remover = context.project, context.workspace.remover
    for path, made in sorted(collected.capture.outputs.items(), reverse=True):
        if made == FOLDER and path not in record.entry.outputs:
            remover.remove_folder(path)
        elif made != FOLDER and path not in collected.files.amended:
            remover.discard(path, Claim(task.name, made, record.key, path in collected.precious))
    trial_files = remover.take_moves()
    remover.settle(aside)
    for path, made in record.entry.outputs.items():
        if made == FOLDER:
            context.workspace.make_folder(path)
    context.workspace.announce(remover.settle(collected.moves))
    for move in remover.settle(trial_files):
        if move.task:  # What the trial made goes to the trash without a notice: the user never had it.
            context.workspace.has_trashed = True
        else:
            context.workspace.announce([move])
    project.history.write(task.name, record)


def _differences(task: Task, record: Record, collected: Collected, aside: dict[str, str]) -> list[str]:
    if collected.error:
        return [f"it failed this time: {collected.error}"]
    old, capture, found = record.entry.outputs, collected.capture, []
    for path in sorted(old.keys() | capture.outputs.keys()):
        before, now = old.get(path), capture.outputs.get(path)
        if before == now or (now is None and path not in aside and os.path.lexists(path)):
            continue
        if not before or not now:
            how = "made only once"
        elif not (states.is_file(before) and states.is_file(now)) or states.digest_in(before) == states.digest_in(now):
            how = "in kind or mode"
        elif capture.secret or path not in aside:
            how = "it contains a secret" if capture.secret else "in content"
        else:
            how = _first_difference(aside[path], path)
        found.append(f"{path} differs: {how}")
    if (capture.value and capture.value.digest) != (record.entry.value and record.entry.value.digest):
        found.append("its result differs")
    if found and task.spec.traits.device:
        found.append("the low bits of a tensor program vary with sharding and the number of cores")
    return found


def _first_difference(old: str, new: str) -> str:
    offset = line = 0
    with open(old, "rb") as first, open(new, "rb") as second:
        pieces = zip_longest(iter(lambda: first.read(CHUNK), b""), iter(lambda: second.read(CHUNK), b""), fillvalue=b"")
        for a, b in pieces:
            same = len(a) if a == b else len(os.path.commonprefix([a, b]))
            offset, line = offset + same, line + a.count(b"\n", 0, same)
            if a != b:
                start = max(same - 20, a.rfind(b"\n", 0, same) + 1)
                was, now = (repr(one[start : same + 30].partition(b"\n")[0])[1:] for one in (a, b))
                return f"first at byte {offset + 1}, line {line + 1}: {was} then, {now} now"
    return "it changed while it was compared"
