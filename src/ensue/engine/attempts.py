"""Executes a task that is due, and says whether it must start again."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from ensue.engine import run, state, waits
from ensue.engine.check import Decision
from ensue.engine.context import Context
from ensue.engine.events import Dependencies
from ensue.engine.executor import Executor
from ensue.engine.record import Conclusion, Recording, files_in_output_folders, trace_digest, vain_reads
from ensue.engine.reserve import Reserver
from ensue.engine.waits import Steps
from ensue.errors import EnsueError
from ensue.execute.job import HANDED_BACK, Report
from ensue.observe import diagnose
from ensue.observe.view import Consulted
from ensue.plan.task import Task, TaskResult
from ensue.project.removal import Move
from ensue.reasons import Reason, Why
from ensue.records import Outcome, Record

_MOST_RESTARTS = 4
_MOST_LOSSES = 3  # A task that kills its worker must not go on to kill them all.


class Updated(NamedTuple):
    result: TaskResult
    consulted: Consulted


class Attempts:
    """What one task's update remembers when it is decided anew."""

    def __init__(self, forced: Reason | None) -> None:
        self.forced = forced
        self.reasons: list[Reason] = []  # Why it was first due.
        self.failures = self.restarts = self.losses = 0
        self.was_handed_back = False

    @property
    def is_first(self) -> bool:
        return not (self.failures or self.restarts or self.losses or self.was_handed_back)


def result_of(
    task: Task,
    record: Record,
    outcome: Outcome,
    reasons: Sequence[Reason],
    logged: bool = False,
    is_as_before: bool = False,
) -> TaskResult:
    entry = record.entry
    return TaskResult(
        outcome,
        reasons,
        entry.origin,
        entry.value,
        task.spec.outputs,
        record.key,
        trace_digest(record) if task.spec.options.state else "",
        entry.unsigned,
        record.secret,
        record.due is not None,
        record.after,
        logged=logged,
        is_as_before=is_as_before,
    )


def _take_next_memory(task: Task) -> None:
    options = task.spec.options
    if options.later_memory:
        options = options._replace(memory=options.later_memory[0], later_memory=options.later_memory[1:])
        task.replace_spec(task.spec._replace(options=options))


class Runner:
    def __init__(self, context: Context, reserver: Reserver, hears: list[Dependencies]) -> None:
        self._context, self._project, self._reserver, self._hears = context, context.project, reserver, hears
        self._vain_reads: dict[str, list[Task]] = {}
        self.has_revealed_files = False  # By-products have become sources, which may concern any task.
        self.misled: set[str] = set()  # The tasks that ran on state which has since proved stale.

    def execute(self, task: Task, decision: Decision, executor: Executor, attempts: Attempts) -> Steps[Updated | None]:
        """Return None if the task must be decided anew."""
        context, checker = self._context, executor.checker
        if not (yield from self._undo_amendments(task)):
            return None
        reservation = yield from self._reserver.reserve(task, executor, attempts.is_first)
        if reservation is None:
            return None
        try:
            start = state.begin(context, task, decision, checker)
            if start is None:
                return None
            is_forced = attempts.forced is not None
            prepared = run.prepare(context, task, decision, checker, start, is_forced)
            self.has_revealed_files |= prepared.has_given_up_files
            job = run.job_for(context, task, checker, prepared, reservation.results, reservation.grant)
            context.listener.started(task)
            execution = yield from executor.execute(task, job)
            if execution.report.ending == HANDED_BACK:
                context.workspace.announce(context.workspace.remover.settle(prepared.moves))
                attempts.was_handed_back = True
                yield waits.Release()
                return None
            if execution.was_lost:
                self._after_loss(task, prepared, execution.report, attempts)
                yield waits.Release()
                return None
            recording = Recording(context, task, decision, checker, prepared, job)
            conclusion = recording.conclude(execution, is_forced, attempts.restarts)
        finally:
            self._project.locks.release_all(reservation.held)
        for one in self._hears:
            one.wrote([*execution.report.trace.written, *execution.report.interventions.removed])
            one.wrote([*conclusion.record.entry.outputs, *(prepared.record.entry.outputs if prepared.record else ())])
        yield from self._blame_earlier_readers(task, conclusion.record)
        if self._is_to_start_again(task, conclusion, attempts):
            yield waits.Release()
            return None
        outcome = Outcome.FAILED if conclusion.error else Outcome.EXECUTED
        report = execution.report
        span = (report.began, report.seconds) if job.lane else None
        result = result_of(task, conclusion.record, outcome, decision.reasons)._replace(logged=report.logged, span=span)
        if conclusion.undeclared:
            result = result._replace(undeclared=conclusion.undeclared)
        if conclusion.error:
            is_mistake = bool(execution.report.reply.get("mistake"))
            result = result._replace(origin=None, error=conclusion.error, hints=conclusion.hints, mistake=is_mistake)
            result = result._replace(status=execution.report.status)
        return Updated(result, conclusion.consulted)

    def _after_loss(self, task: Task, prepared: run.Preparation, report: Report, attempts: Attempts) -> None:
        """Nothing is recorded of a lost execution: as after a crash, the journal says what it has left."""
        workspace, error = self._context.workspace, diagnose.error_of(task, report)
        moves = [*prepared.moves, *(Move(*move) for move in report.interventions.moves)]
        workspace.announce(workspace.remover.settle(moves))
        self._project.forget()
        attempts.losses += 1
        if report.ending == "stopped":
            raise EnsueError(error)
        if attempts.losses == _MOST_LOSSES:
            raise EnsueError(f"{error}, on the last of {attempts.losses} tries; the worker's own log may say why")
        self._context.listener.say(f"'{task.name}' starts again: {error}")
        _take_next_memory(task)  # A job that goes over its memory may be killed whole, with its worker.

    def _undo_amendments(self, task: Task) -> Steps[bool]:
        """Put back the files that the task changed last time, as the tasks before it made them."""
        project, record = self._project, self._project.history.record(task.name)
        for path, before in record.entry.amended.items() if record else ():
            claim = project.ownership.upstream_claim(path, task) if before else None
            current = project.ownership.current_claim(path) if os.path.lexists(path) else claim
            if claim is None or current is None or project.files.fresh(path)[1] == claim.state:
                continue
            entries = (one for one in project.store.entries(claim.key) if one.outputs.get(path) == claim.state)
            if not any(self._context.workspace.restore_files({path: claim.state}, entry) for entry in entries):
                yield from self._reserver.redo(project.graph[claim.task], Reason(Why.OUTPUT_WANTED, path, task.name))
                return False
        return True

    def _blame_earlier_readers(self, task: Task, record: Record) -> Steps[None]:
        """A task that looked for a file before its producer had made it lacks a dependency too."""
        for path in files_in_output_folders(self._project, task, record) if self._vain_reads else ():
            for reader in self._vain_reads.pop(path, ()):
                if reader is not task:
                    yield waits.Fail(reader, diagnose.lacks_dependency(reader.name, path, task.name))
        for path in vain_reads(record):
            if any(name != task.name for name in self._project.graph.producers.of(path)):
                self._vain_reads.setdefault(path, []).append(task)

    def _is_to_start_again(self, task: Task, conclusion: Conclusion, attempts: Attempts) -> bool:
        say, retries = self._context.listener.say, task.spec.options.retries
        self._mark_misled(conclusion)
        again = conclusion.again
        if not again and not task.spec.options.effect and self._reserver.replaced_input(task, look_again=True):
            again = "another run replaced one of its inputs"
        if again:
            attempts.restarts += 1
            if attempts.restarts >= _MOST_RESTARTS:
                raise EnsueError(f"{again}, on the last of {attempts.restarts} tries")
            say(f"'{task.name}' starts again: {again}")
        elif conclusion.error and attempts.failures < retries and conclusion.record.due != Reason(Why.INTERRUPTED):
            attempts.failures += 1
            say(f"'{task.name}' failed: {conclusion.error}; try {attempts.failures + 1} of {retries + 1}")
            _take_next_memory(task)
        else:
            return False
        return True

    def _mark_misled(self, conclusion: Conclusion) -> None:
        history = self._project.history
        for name in conclusion.misled:
            record = history.record(name)
            if record and not record.due and record.entry.on_kept_state:
                history.write(name, record._replace(due=Reason(Why.STATE_WAS_STALE, record.entry.on_kept_state)))
                self.misled.add(name)
