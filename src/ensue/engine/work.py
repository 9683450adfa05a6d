"""One pass over the graph, as the scheduler sees it: each task's steps, and who hears of its result."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from ensue.engine.attempts import result_of
from ensue.engine.context import Context
from ensue.engine.events import Dependencies, Progress
from ensue.engine.manifest import missing_input
from ensue.engine.reserve import resources_of
from ensue.engine.temporary import Sweeper
from ensue.engine.update import NOTHING_CHANGED, Updater
from ensue.engine.waits import Steps
from ensue.errors import EnsueError, Mistake
from ensue.observe.view import Consulted
from ensue.plan.graph import StaleExtension
from ensue.plan.task import Task, TaskResult
from ensue.reasons import Reason, Why
from ensue.records import Key, Outcome, Value

_NEW_TASK_SECONDS = 0.01  # So new tasks go in the order declared; an input's size proved a poor guess for C files.


def extension_of(context: Context, value: Value, is_unsigned: bool) -> bytes:
    """Return the description of the tasks that a task returned."""
    found = context.cache.locate(value, is_unsigned)
    if found is None:
        raise StaleExtension
    if found[0] == "data":
        return bytes(found[1])
    with open(found[1], "rb") as file:
        return file.read()


class BuildWork:
    def __init__(
        self,
        context: Context,
        updater: Updater,
        certified: Collection[str],
        forced: Collection[str],
        hears: list[Dependencies],
        jobs: int,
        sweeper: Sweeper,
    ) -> None:
        """`certified` are known to be up to date, and `forced` are to be executed whatever holds."""
        self._context, self._project, self._updater = context, context.project, updater
        self._certified, self._forced, self._hears, self._jobs = certified, forced, hears, jobs
        self._consulted: dict[str, Consulted] = {}
        self._sweeper = sweeper
        self._has_begun = False
        self._likely_restores: list[Key] = []  # The last keys of the tasks whose outputs are gone.
        self.has_redone_differently = False  # Tasks that used the first result of a redone task may be due.
        self.has_met_missing_dependency = False  # A lenient task may have read an output before it was up to date.

    def _is_forced(self, task: Task) -> bool:
        forces_added_tasks = self._forced and not self._context.request.targets and not self._project.graph.plan.goal
        return task.name in self._forced or bool(task.parent and forces_added_tasks)

    def known_result(self, task: Task) -> TaskResult | None:
        if task.name not in self._certified or self._is_forced(task):
            return None
        record = self._project.history.record(task.name)
        if record is None or (record.entry.value and record.entry.value.dynamic):
            return None
        return result_of(task, record, Outcome.UP_TO_DATE, NOTHING_CHANGED)

    def estimate(self, task: Task) -> float:
        if not self._has_begun:
            self._check_early(task)
        record = self._project.history.record(task.name)
        if record and not self._has_begun and not os.access(next(iter(record.entry.outputs), "."), os.F_OK):
            self._likely_restores.append(record.key)
        return record.entry.origin.seconds if record else _NEW_TASK_SECONDS

    def _check_early(self, task: Task) -> None:
        """Name a plan's mistakes while nothing has run yet."""
        options, history = task.spec.options, self._project.history
        if (options.memory or options.gpus) and not options.submitter:
            most = resources_of(task)._replace(memory=max([options.memory, *options.later_memory]))
            if excess := self._updater.executor_for(task).capacity.excess(most):
                raise Mistake(f"{task.spec.where}: '{task.name}' {excess}")
        for leaf, path in () if task.needs or options.lenient else task.spec.inputs:
            if not os.access(path, os.F_OK) and (history.owners.get(path) or "") not in self._project.graph:
                raise missing_input(task, leaf, path, self._updater.executor_for(task).checker.observer.view(task))

    def learned_needs(self, task: Task) -> Sequence[str]:
        record = self._project.history.record(task.name)
        return record.after if record else ()

    def steps(self, task: Task, forced: Reason | None) -> Steps[TaskResult]:
        """Bring a task up to date, and add the tasks that it returns to the graph."""
        if not self._has_begun:
            self._has_begun = True
            self._context.cache.expect_lookups(self._likely_restores)
            self._likely_restores = []
        self._sweeper.sweep()
        if not forced and self._forced and self._is_forced(task) and task.result is None:
            forced = Reason(Why.FORCED)
        while True:
            result, self._consulted[task.name] = yield from self._updater.update(task, forced)
            if not result.is_usable or result.value is None or not result.value.dynamic:
                return result
            try:
                data = extension_of(self._context, result.value, result.unsigned)
                return result._replace(returned=self._project.graph.extend(task, data).name)
            except StaleExtension:
                if forced:
                    raise EnsueError(
                        "it returns a task that the build file does not declare the same way twice"
                    ) from None
                forced = Reason(Why.EXTENSION_LOST)

    def finished(self, task: Task, result: TaskResult, earlier: TaskResult | None) -> None:
        if earlier and result.outcome is not Outcome.UP_TO_DATE:
            is_same_value = earlier.value and result.value and earlier.value.digest == result.value.digest
            self.has_redone_differently |= bool(result.outputs or result.trace_digest) or not is_same_value
        if result.after and result.outcome is not Outcome.UP_TO_DATE and task.spec.options.lenient:
            self.has_met_missing_dependency = True
        consulted = self._consulted.pop(task.name, None) or Consulted()
        for one in self._hears:
            one.decided(task, result, consulted)
        self._sweeper.finished(task, result)
        self._context.listener.finished(task, result)

    def tick(self, finished: int, total: int, running: list[Task], seconds_of_work: float) -> None:
        self._sweeper.sweep()
        transfers = self._context.cache.transfers()
        self._context.listener.tick(Progress(finished, total, running, seconds_of_work / self._jobs, transfers))
