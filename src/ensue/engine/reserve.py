"""What a task must have before its process starts: its arguments, its state, room, and the locks between runs."""

import os
from collections import Counter
from typing import NamedTuple

from ensue.engine import state, temporary, waits
from ensue.engine.context import Context
from ensue.engine.executor import Executor
from ensue.engine.resources import SUBMITTED, Grant, LocalCapacity, misspelt_pool
from ensue.engine.room import LANE_SECONDS
from ensue.engine.waits import Steps
from ensue.errors import EnsueError
from ensue.execute.job import Result
from ensue.plan.task import Task, TaskState
from ensue.project.locks import Held, state_lock, worker_lock
from ensue.reasons import Reason, Why
from ensue.spec import Resources

_MOST_SHARED_LOCKS = 64  # The kernel keeps locks in a list. A task with more needs is only checked after it has run.
_MOST_REDOS = 3
_ONE_CORE = Resources()


class Reservation(NamedTuple):
    results: list[Result]  # One for each handle among its arguments.
    grant: Grant
    held: Held


def resources_of(task: Task) -> Resources:
    options = task.spec.options
    if options.service:  # It mostly waits, and must not keep the tasks of a small machine from running.
        return Resources(options.cpus or 0, options.memory, options.gpus or 0, tuple(options.resources.items()))
    if options.cpus is None and not options.memory and not options.gpus and not options.resources:
        return _ONE_CORE
    return Resources(options.cpus or 1, options.memory, options.gpus or 0, tuple(options.resources.items()))


class Reserver:
    def __init__(self, context: Context) -> None:
        self._context, self._project = context, context.project
        self._redos: Counter[tuple[str, Reason]] = Counter()
        self._has_said: set[str] = set()
        self._pools_met: set[str] = set()
        self._touched: set[str] = set()  # The tasks that other runs have worked on since this one last looked at them.

    def redo(self, task: Task, reason: Reason) -> Steps[None]:
        """Have a finished task executed again, for the sake of another."""
        if task.state is TaskState.DONE:
            self._redos[task.name, reason] += 1
            if self._redos[task.name, reason] > _MOST_REDOS:
                raise EnsueError(f"what '{task.name}' makes cannot be kept ({reason}); see that the disk has room")
        yield waits.Redo(task, reason)
        if task.result and not task.result.is_usable:
            raise EnsueError(f"it needs '{task.name}' to run again, which did not succeed")

    def reserve(self, task: Task, executor: Executor, is_first_try: bool = False) -> Steps[Reservation | None]:
        """Wait for all that the task needs. None means that something has changed, and it must be decided anew."""
        results = (yield from self._arguments(task)) if task.spec.needs else []
        if results is None:
            return None
        if task.spec.options.state and (absent := state.absent_sharer(self._project, task)):
            yield from self.redo(*absent)
            return None
        if absent := temporary.wanted_by(self._project, task):
            yield from self.redo(*absent)
            return None
        if task.spec.options.resources:
            self._check_pool_names(task)
        state_paths = state.state_paths(self._project, task)
        resources = self._resources(task, executor, state_paths)
        may_queue = is_first_try and resources == _ONE_CORE and self._may_queue(task, executor)
        grant: Grant = yield waits.Reserve(executor.capacity, resources, may_queue)
        held = yield from self.lock(task, state_paths, self._needs_with_outputs(task))
        if held is None:
            return None
        is_trimmed = any(tag == "file" and not os.path.exists(item) for tag, item in results)
        is_gone = is_trimmed or temporary.wanted_by(self._project, task) is not None
        if is_gone or (task.spec.options.state and state.absent_sharer(self._project, task)):
            self._project.locks.release_all(held)
            yield waits.Release()
            return None
        return Reservation(results, grant, held)

    def _check_pool_names(self, task: Task) -> None:
        for name in sorted(task.spec.options.resources.keys() - self._pools_met):
            self._pools_met.add(name)
            if warning := misspelt_pool(name, self._project.settings.resources):
                self._context.listener.say(f"{task.spec.where}: {warning}")

    def _arguments(self, task: Task) -> Steps[list[Result] | None]:
        cache, needs = self._context.cache, [need for _, need in self._project.graph.arguments_of(task)]
        if self._project.settings.remote:
            yield from cache.download_values(need.final_result for need in needs)
        results = []
        for need in needs:
            result = cache.result_of(need.final_result)
            if result is None:
                yield from self.redo(need.source, Reason(Why.VALUE_LOST))
                return None
            results.append(result)
        return results

    def _resources(self, task: Task, executor: Executor, state_paths: list[str]) -> Resources:
        resources, producers = resources_of(task), self._project.graph.producers
        if task.spec.options.submitter:  # It only waits here. What it reserves is on another machine.
            resources = Resources(1 if self._project.settings.jobs else 0, pools=(*resources.pools, (SUBMITTED, 1)))
        if state_paths:
            resources = resources._replace(pools=(*resources.pools, *((state_lock(path), 1) for path in state_paths)))
        # Alone, what appears in a shared folder is its own; and no task that is not yet known to use a marked folder
        # can be at work there when it is emptied.
        shares_a_folder = any(len(producers.of(folder)) > 1 for folder in task.spec.output_folders)
        marked = [path for path in state_paths if path not in task.spec.options.state]
        if (shares_a_folder and not executor.checker.manifests.is_traced(task)) or any(
            state.read_log(self._project, path).is_stale for path in marked
        ):
            return resources._replace(cpus=executor.capacity.jobs)
        return resources

    def _may_queue(self, task: Task, executor: Executor) -> bool:
        """Its old outputs are cleared as it joins a lane, so it must be one that is cheap to bring back.

        With one job there are no lanes: tasks may then count on being collected before the next one starts.
        """
        options, record = task.spec.options, self._project.history.record(task.name)
        if options.always or not options.cache or options.changes or options.wrap or task.spec.output_folders:
            return False
        if record and (record.note or record.entry.origin.seconds > LANE_SECONDS / 2):
            return False
        return isinstance(executor.capacity, LocalCapacity) and executor.capacity.jobs > 1

    def _needs_with_outputs(self, task: Task) -> list[str]:
        if len(task.needs) > _MOST_SHARED_LOCKS:
            return []
        sources = (self._project.graph[name].source for name in task.needs)
        return [one.name for one in sources if one.result and one.result.outputs and one.state is TaskState.DONE]

    def lock(self, task: Task, state_paths: list[str], readers_of: list[str]) -> Steps[Held | None]:
        """Take the task's locks. None means that another run is or was at work, and that it must be decided anew."""
        locks = self._project.locks
        # The task of a run that was killed, or of a worker that was lost, may still be writing.
        is_on_a_worker = self._project.settings.shared_disk and locks.is_held(worker_lock(task.name))
        held = None if is_on_a_worker else locks.take_all([task.name, *map(state_lock, state_paths)], readers_of)
        if held is None:
            if task.name not in self._has_said:
                self._has_said.add(task.name)
                self._context.listener.say(f"waiting for another run, which is working on '{task.name}' or its inputs")
            yield waits.Release()
            yield waits.Pause()
            return None
        self._catch_up()
        if task.name in self._touched or (self._touched and self.replaced_input(task)):
            locks.release_all(held)
            self._touched.discard(task.name)
            yield waits.Release()
            return None
        return held

    def _catch_up(self) -> None:
        history = self._project.history
        history.catch_up()
        if history.touched_by_others:
            self._touched |= history.touched_by_others
            history.touched_by_others.clear()
            self._project.forget()

    def replaced_input(self, task: Task, look_again: bool = False) -> Task | None:
        """Return a task before this one whose outputs another run, with other parameters, has replaced."""
        if look_again:
            self._catch_up()
        graph, history = self._project.graph, self._project.history
        for name in self._touched:
            other = graph.loaded.get(name)
            if not other or not other.result or not other.result.outputs or not graph.is_upstream(name, task):
                continue
            record = history.record(name)
            is_ours = record and (record.key, record.entry.origin) == (other.result.key, other.result.origin)
            if other.result.is_usable and (not is_ours or history.has_unfinished(name)):
                return other
        return None
