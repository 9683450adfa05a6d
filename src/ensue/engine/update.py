"""Brings one task up to date. To learn why a task ran, start at `Updater.update`; `Checker.decide` gives reasons.

Whenever a task must wait, its steps yield what for, and the scheduler resumes them.
"""

from collections.abc import Callable, Collection, Container
from typing import NamedTuple

from ensue.engine import restore, state, temporary, verify, waits
from ensue.engine.attempts import Attempts, Runner, Updated, result_of
from ensue.engine.cache import Lookup
from ensue.engine.check import Checker, Decision
from ensue.engine.context import Context
from ensue.engine.events import Dependencies, Mode
from ensue.engine.executor import Executor
from ensue.engine.reserve import Reserver
from ensue.engine.waits import Steps
from ensue.errors import EnsueError
from ensue.fingerprint.states import MISSING
from ensue.plan.task import Task, TaskResult
from ensue.reasons import Reason, Why
from ensue.records import Key, Outcome, Record
from ensue.text import one_result_notice

EXPENSIVE = 600  # Seconds. Before a task that took longer is repeated for an outside change, the user is asked.
NOTHING_CHANGED = (Reason(Why.NOTHING_CHANGED),)


class Pass(NamedTuple):
    """What differs between the passes of one run over the graph."""

    mode: Mode
    chosen: Collection[str] = ()  # The tasks that the targets name.
    settled: Collection[str] = ()  # Those that an earlier pass has decided. They do not run again just as a rule.
    keeps_edits: bool = False  # No output may be replaced because of an edit: `verify` is to follow.
    # It tells whether nothing that a task rests on has changed since its last record, apart from the given paths.
    vouches_for_all_but: Callable[[str, Container[str]], bool] = lambda name, outputs: False


class Updater:
    def __init__(self, context: Context, executors: list[Executor], this_pass: Pass, hears: list[Dependencies]) -> None:
        """A task runs on the first of the executors that accepts it."""
        self._context, self._project, self._executors = context, context.project, executors
        self._pass, self._mode, self._hears = this_pass, this_pass.mode, hears
        self._reserver = Reserver(context)
        self.runner = Runner(context, self._reserver, hears)
        self._former_names = restore.FormerNames(context.project)
        self._twins: dict[Key, Task] = {}  # The task that is doing each piece of work in this run.
        self._has_named_twins = False
        self.verdicts: dict[str, list[str]] = {}  # How each verified task differed.

    def executor_for(self, task: Task) -> Executor:
        if task.spec.options.interactive or task.spec.options.service:  # The last one is this machine's.
            return self._executors[-1]
        for executor in self._executors[:-1]:
            if executor.accepts(task):
                return executor
        return self._executors[-1]

    def update(self, task: Task, forced: Reason | None) -> Steps[Updated]:
        executor, attempts = self.executor_for(task), Attempts(forced)
        if self._project.graph.temporary and task.name in self._pass.chosen and self._mode in (Mode.RUN, Mode.DRY):
            attempts.forced = forced or temporary.asked_for(task)
        while True:
            if replaced := self._reserver.replaced_input(task):
                yield waits.Redo(replaced, None)
                if not replaced.final_result.is_usable:
                    raise EnsueError(f"another run replaced the outputs of '{replaced.name}', which then failed")
                continue
            decision, record = self._decide(task, executor.checker, attempts)
            if record and not decision.reasons:
                return (yield from self._up_to_date(task, decision, record, executor))
            if self._mode is Mode.DRY:
                return (yield from self._foresee(task, decision, executor.checker, attempts))
            if self._pass.keeps_edits and self._would_replace_outputs(task, record, attempts):
                raise EnsueError(f"it is due ({decision.reasons[0]}), and verify changes no output; run it first")
            if self._mode is Mode.ACCEPT:
                updated = yield from self._accept(task, decision, executor.checker)
            else:
                updated = yield from self._reuse_or_execute(task, decision, executor, attempts)
            if updated:
                return updated

    def _decide(self, task: Task, checker: Checker, attempts: Attempts) -> tuple[Decision, Record | None]:
        history = self._project.history
        record = history.record(task.name)
        may_trust = self._mode is Mode.RUN and not attempts.forced and not history.is_shared
        if record and may_trust and self._pass.vouches_for_all_but(task.name, record.entry.outputs):
            return checker.vouched(task, record), record
        declared, options = checker.declaration(task), task.spec.options
        has_had_its_turn = task.name in self._pass.settled or self._context.request.as_if_just_run
        if options.always and not has_had_its_turn and self._mode is not Mode.ACCEPT:
            return declared._replace(reasons=[Reason(Why.EFFECT if options.effect else Why.ALWAYS)]), record
        if record is None or record.key != declared.key:
            record = self._under_former_name(task, declared) or record
        if record and record.due and self._has_just_run(task, record):
            decision = checker.decide(task, declared, record._replace(due=None))  # The next run finds it due again.
        else:
            decision = checker.decide(task, declared, record)
        if decision.reasons or attempts.forced:
            reasons = [*filter(None, [attempts.forced]), *self._explained(task, decision.reasons)]
            # After a failed try, its reason would be no more than that failure.
            if attempts.is_first:
                attempts.reasons = reasons
            decision = decision._replace(reasons=attempts.reasons)
        return decision, record

    def _has_just_run(self, task: Task, record: Record) -> bool:
        """A task that stays due after it has run is not run again by a later pass of the same run."""
        is_ours = task.name in self._pass.settled and record.entry.origin.run == self._project.run
        is_ours |= task.name in self._context.request.just_run
        is_kept = record.outcome is Outcome.EXECUTED and not record.secret
        return is_ours and is_kept and record.due is not None and record.due.kind is not Why.STATE_WAS_STALE

    def _under_former_name(self, task: Task, declared: Decision) -> Record | None:
        old_name = self._former_names.find(task, declared.key)
        record = self._project.history.record(old_name) if old_name else None
        if not old_name or not record:
            return None
        record = record._replace(parent=task.parent)
        if self._mode is not Mode.DRY:
            restore.take_over(self._context, task, old_name, record)
        return record

    def _explained(self, task: Task, reasons: list[Reason]) -> list[Reason]:
        """Put the reasons of a task that Ensue added by itself in the place of "argument … changed"."""
        if not any(reason.kind is Why.ARGUMENT_CHANGED for reason in reasons):
            return reasons
        better = {
            leaf: need.result.reasons
            for leaf, need in self._project.graph.arguments_of(task)
            if need.result and need.result.outcome is not Outcome.UP_TO_DATE and need.spec.traits.explains
        }
        found: list[Reason] = []
        for reason in reasons:
            found += better.get(reason.subject, [reason]) if reason.kind is Why.ARGUMENT_CHANGED else [reason]
        return found

    def _up_to_date(self, task: Task, decision: Decision, record: Record, executor: Executor) -> Steps[Updated]:
        if self._mode is Mode.VERIFY and self._is_to_verify(task):
            trial = verify.trial(self._context, task, decision, executor, self._reserver)
            self.verdicts[task.name] = yield from trial
        elif self._context.cache.pushes and self._mode is Mode.RUN and not record.note:
            self._context.cache.push_earlier(task, decision, record.entry, executor.checker, self._context.exposure)
        return Updated(result_of(task, record, Outcome.UP_TO_DATE, NOTHING_CHANGED), decision.consulted)

    def _is_to_verify(self, task: Task) -> bool:
        chosen, traits = self._pass.chosen, task.spec.traits
        if task.spec.options.always or (chosen and task.name not in chosen and task.parent not in self.verdicts):
            return False
        return not traits.hidden or bool(traits.reports)

    def _would_replace_outputs(self, task: Task, record: Record | None, attempts: Attempts) -> bool:
        """Tell whether an edit has made it due, so that a run would put other outputs in place of those there."""
        if not record or record.due or attempts.forced or task.spec.options.always:
            return False
        outcomes = [self._project.graph[name].final_result.outcome for name in task.needs]
        if Outcome.EXECUTED in outcomes or Outcome.FROM_CACHE in outcomes:
            return False
        is_there = any(self._project.files.state(path) != MISSING for path in record.entry.outputs)
        return is_there and not all(one.kind in (Why.OUTPUT_MISSING, Why.MORE) for one in attempts.reasons)

    def _may_reuse(self, task: Task, decision: Decision, checker: Checker, attempts: Attempts) -> bool:
        options, record = task.spec.options, self._project.history.record(task.name)
        if attempts.forced or attempts.restarts or options.always or not options.cache:
            return False
        if not record or not record.due or record.key != decision.key:
            return True
        # An earlier success does not cancel a failure on the very same inputs.
        is_refuted = record.due.kind in (Why.FAILED, Why.STATE_WAS_STALE)
        return not is_refuted or bool(
            checker.misfits(task, checker.observer.view(task), record.entry, decision, record.key)
        )

    def _foresee(self, task: Task, decision: Decision, checker: Checker, attempts: Attempts) -> Steps[Updated]:
        """Say what a run would do. If the cache has the result, the tasks that follow can be decided too."""
        record, reasons = self._project.history.record(task.name), list(decision.reasons)
        result = TaskResult(Outcome.WOULD_RUN, reasons, record.entry.origin if record else None, key=decision.key)
        if self._may_reuse(task, decision, checker, attempts):
            found = yield from self._context.cache.find(task, decision, checker)
            if found.entry:
                reasons.append(Reason(Why.IN_SHARED_CACHE if found.is_shared else Why.IN_CACHE))
                restore.predict(self._project, task, found.entry)
                foreseen = restore.record_of_reuse(self._project, task, decision, found.entry)
                result = result_of(task, foreseen, Outcome.WOULD_RUN, reasons)._replace(predicted=True)
            elif found.near_miss and not record:
                reasons.append(found.near_miss)
        return Updated(result, decision.consulted)

    def _accept(self, task: Task, decision: Decision, checker: Checker) -> Steps[Updated | None]:
        if self._mode is Mode.ACCEPT and task.name not in self._pass.chosen:
            raise EnsueError(f"it is due ({decision.reasons[0]}); accept it too, or run it first")
        restore.check_acceptable(self._project, task)
        held = yield from self._reserver.lock(task, [], [])
        if held is None:
            return None
        try:
            record = restore.accept(self._context, task, decision, checker)
        finally:
            self._project.locks.release_all(held)
        reasons = [Reason(Why.ACCEPTED, str(reason)) for reason in decision.reasons]
        consulted = checker.decide(task, decision, record).consulted
        return Updated(result_of(task, record, Outcome.UP_TO_DATE, reasons), consulted)

    def _reuse_or_execute(
        self, task: Task, decision: Decision, executor: Executor, attempts: Attempts
    ) -> Steps[Updated | None]:
        """Return None if the task must be decided anew."""
        checker, record = executor.checker, self._project.history.record(task.name)
        if shared := (yield from self._from_twin(task, decision, checker)):
            return shared
        if self._may_reuse(task, decision, checker, attempts):
            found = yield from self._context.cache.find(task, decision, checker)
            if found.entry and (not found.is_shared or (yield from self._context.cache.download(found))):
                held = yield from self._reserver.lock(task, state.state_paths(self._project, task), [])
                if held is None:
                    return None
                try:
                    restored = restore.restore(self._context, task, decision, found.entry)
                finally:
                    self._project.locks.release_all(held)
                if restored:
                    return self._restored(task, decision, restored, record, found, checker)
            elif found.near_miss and not record:
                decision = decision._replace(reasons=[*decision.reasons, found.near_miss])
        if decision.is_vouched:  # An execution must know the signatures of its inputs.
            return None
        if record and record.entry.origin.seconds > EXPENSIVE and all(one.outside for one in decision.reasons):
            if not self._context.listener.confirm(task, record.entry.origin.seconds, decision.reasons):
                return (yield from self._accept(task, decision, checker))
        return (yield from self.runner.execute(task, decision, executor, attempts))

    def _from_twin(self, task: Task, decision: Decision, checker: Checker) -> Steps[Updated | None]:
        """Two tasks with one key must get one result, or a run and its replay from the cache would disagree."""
        if task.spec.outputs or task.spec.options.effect:
            return None
        twin = self._twins.setdefault(decision.key, task)
        if twin is task:
            return None
        yield waits.Await(twin)
        theirs = self._project.history.record(twin.name)
        has_worked = twin.result and twin.result.outcome in (Outcome.EXECUTED, Outcome.FROM_CACHE)
        if not twin.result or not has_worked or not theirs or theirs.entry.outputs:
            return None
        if twin.result.outcome is Outcome.EXECUTED and not self._has_named_twins and not task.spec.traits.hidden:
            self._has_named_twins = True
            self._context.listener.say(one_result_notice(twin.name))
        record = restore.record_of_reuse(self._project, task, decision, theirs.entry)
        record = record._replace(due=theirs.due, secret=theirs.secret, note=theirs.note)
        if not record.due and not self._project.ownership.claims(task.name):
            self._project.history.write(task.name, record)
        result = result_of(task, record, Outcome.FROM_CACHE, decision.reasons)._replace(value=twin.result.value)
        return Updated(result, checker.decide(task, decision, record).consulted)

    def _restored(
        self, task: Task, decision: Decision, record: Record, last: Record | None, found: Lookup, checker: Checker
    ) -> Updated:
        view = checker.observer.view(task)
        for path in record.entry.outputs:
            view.look(path)
        view.consulted.add(decision.given)
        view.consulted.add(found.consulted)
        for one in self._hears:
            one.wrote(record.entry.outputs)
        if self._context.cache.pushes and not found.is_shared:
            self._context.cache.push_earlier(task, decision, record.entry, checker, self._context.exposure)
        entry = record.entry
        is_as_before = bool(last and not last.due and (last.key, last.entry.origin) == (record.key, entry.origin))
        result = result_of(task, record, Outcome.FROM_CACHE, decision.reasons, bool(entry.log), is_as_before)
        return Updated(result, view.consulted)
