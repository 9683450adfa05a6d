"""Orders the work: each task after those that it needs, the longest path first, within the executors' means.

This is the only code that changes a task's state or sets its result. What a task's steps do is not its concern.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from typing import Any, Protocol

from ensue.engine import waits
from ensue.engine.resources import Pools
from ensue.engine.room import Room
from ensue.engine.waits import Steps
from ensue.errors import EnsueError, Mistake
from ensue.fingerprint.digest import of_bytes
from ensue.graph.order import upstream
from ensue.plan import validate
from ensue.plan.graph import Graph
from ensue.plan.task import Task, TaskResult, TaskState
from ensue.reasons import Reason, Why
from ensue.records import Outcome, Value

AHEAD = 1024  # Tasks that are decided but not yet started. More would only take memory.
MANY = 15_000  # Beyond so many tasks, saving memory is worth decoding each spec twice.
_BETWEEN_LOOKS = 32  # Decisions between two looks at the workers.
_TICK = 0.05
_URGENT = 1e9  # The rank of a task that another is waiting to have redone.


class Work(Protocol):
    """What is to be done for each task."""

    def known_result(self, task: Task) -> TaskResult | None:
        """Return the result of a task that is known to be up to date, with all that it needs."""

    def estimate(self, task: Task) -> float:
        """Guess a task's duration. Raises Mistake for a task that surely cannot run."""

    def learned_needs(self, task: Task) -> Sequence[str]:
        """Return tasks that should finish first, though they need not succeed."""

    def steps(self, task: Task, forced: Reason | None) -> Steps[TaskResult]: ...

    def finished(self, task: Task, result: TaskResult, earlier: TaskResult | None) -> None:
        """A task's own work is over. `earlier` is what it had come to before it was redone."""

    def tick(self, finished: int, total: int, running: list[Task], seconds_of_work: float) -> None: ...


class Loop(Protocol):
    """Where the scheduler sleeps."""

    stops_asked: int  # How often the user has asked the run to stop.

    def wait(self, seconds: float) -> None: ...

    def wake(self) -> None:
        """End a `wait` early. Any thread may call this."""

    def recall(self) -> None:
        """Have the workers hand back the tasks that they have not started."""

    def stop_tasks(self, at_once: bool) -> None: ...


class _Entry:
    """The scheduler's notes on a task that is wanted and not done."""

    __slots__ = (
        "blockers",
        "earlier",
        "estimate",
        "followers",
        "forced",
        "has_run",
        "rank",
        "started",
        "steps",
        "task",
        "waiters",
    )

    def __init__(self, task: Task, estimate: float) -> None:
        self.task, self.estimate = task, estimate
        self.rank = self.started = 0.0
        self.has_run = False
        self.blockers = 0
        self.waiters: list[_Entry] = []  # These wait until it is done.
        self.followers: tuple[_Entry, ...] = ()  # These wait only until its own work is over.
        self.steps: Steps[TaskResult] | None = None
        self.forced: Reason | None = None
        self.earlier: TaskResult | None = None


class Schedule:
    def __init__(
        self,
        graph: Graph,
        work: Work,
        loop: Loop,
        pools: Pools,
        keep_going: bool,
        clock: Callable[[], float],
        most_failures: int = 0,
    ) -> None:
        self._graph, self._work, self._loop = graph, work, loop
        self._room: Room[_Entry] = Room(pools)
        self._clock, self._failures = clock, 0
        self._most_failures = most_failures if keep_going else 1  # 0 is no limit.
        self.wanted: dict[str, Task] = {}  # Those that were decided, or were to be.
        self._entries: dict[str, _Entry] = {}
        self._learned: dict[str, list[str]] = {}
        self._ready: list[tuple[float, int, _Entry]] = []  # A heap.
        self._woken: deque[tuple[_Entry, waits.Future | None]] = deque()  # Other threads add to it.
        self._paused: list[_Entry] = []
        self._culprits: dict[str, str] = {}  # The failed task behind each one that has no result.
        self._awaiting = self._count = self._finished = 0
        self._work_left = 0.0
        self._halted: Reason | None = None

    @property
    def backlog(self) -> int:
        return self._room.waiting + len(self._ready)

    def want(self, names: Iterable[str], rank: float = 0.0) -> None:
        """Add tasks, and all that they need, to the work."""
        new = self._discover(names)
        for entry in reversed(new):
            entry.rank = max(entry.rank, rank) + entry.estimate
            for name in (*entry.task.needs, *self._learned.get(entry.task.name, ())):
                if need := self._entries.get(name):
                    need.rank = max(need.rank, entry.rank)
                    need.waiters.append(entry)
                    entry.blockers += 1
        for entry in new:
            if not entry.blockers:
                self._make_ready(entry)

    def _discover(self, names: Iterable[str]) -> list[_Entry]:
        """Return entries for the tasks that were not wanted so far, each after those that it needs."""
        graph, new = self._graph, []
        todo: list[tuple[str, _Entry | None]] = [(name, None) for name in names]
        todo.reverse()
        while todo:
            name, entry = todo.pop()
            if entry:
                new.append(entry)
                self.wanted[name] = entry.task
                continue
            task = graph[name]
            if task.state is not TaskState.UNWANTED:
                continue
            if task.result is None and (known := self._work.known_result(task)):
                task.state, task.result = TaskState.DONE, known
                continue
            task.state = TaskState.BLOCKED
            entry = self._entries[name] = _Entry(task, self._work.estimate(task))
            self._work_left += entry.estimate
            todo.append((name, entry))
            todo += [(need, None) for need in (*task.needs, *self._accept_learned(task))]
            if len(self._entries) > MANY:
                task.drop_spec()
        return new

    def _accept_learned(self, task: Task) -> list[str]:
        """Return the learned needs of a task that close no cycle."""
        names = [name for name in self._work.learned_needs(task) if name in self._graph]
        if not names:
            return names

        def edges(one: Task) -> list[Task]:
            earlier = (*one.needs, *self._learned.get(one.name, ()), one.parent, one.returned)
            return [self._graph[name] for name in earlier if name]

        is_safe = not task.parent  # A task that another has added may be what its learned need waits for.
        names = [
            name
            for name in names
            if task not in upstream([self._graph[name]], edges) and (is_safe or self._graph[name].parent == task.parent)
        ]
        self._learned[task.name] = names
        return names

    def redo(self, task: Task, reason: Reason | None) -> None:
        """Decide a finished task again."""
        task.result = earlier = task.result or self._work.known_result(task)
        self._finished -= task.name in self.wanted
        task.state = TaskState.UNWANTED
        self.want([task.name], _URGENT)
        entry = self._entries[task.name]
        entry.forced, entry.earlier = reason, earlier

    def _make_ready(self, entry: _Entry) -> None:
        entry.task.state = TaskState.READY
        self._count += 1
        heappush(self._ready, (-entry.rank, self._count, entry))

    def run(self) -> None:
        """Work until every wanted task is done, or the run is halted and nothing is running."""
        loop, stops_heeded, next_tick = self._loop, 0, 0.0
        while True:
            if loop.stops_asked > stops_heeded:
                stops_heeded, self._halted = loop.stops_asked, Reason(Why.RUN_INTERRUPTED)
                loop.stop_tasks(at_once=stops_heeded > 1)
            is_busy = self._advance()
            if loop.stops_asked > stops_heeded:
                continue
            is_waiting = not self._halted and (self._paused or self._awaiting or self._room.waiting)
            if not (is_busy or self._room.held or is_waiting):
                break
            if self._room.held or not is_busy:
                loop.wait(0 if is_busy else _TICK if self._paused else 2 * _TICK)
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK
                self._tick()
        self._account_for_the_rest()

    def _tick(self) -> None:
        paused, self._paused = self._paused, []
        self._woken += [(entry, None) for entry in paused]
        entries = self._room.running()
        under_way = sum(self._clock() - entry.started for entry in entries)
        running = [entry.task for entry in entries]
        self._work.tick(self._finished, len(self.wanted), running, max(0.0, self._work_left - under_way))

    def _advance(self) -> bool:
        """Do some of what can be done without waiting, and tell whether there is more."""
        for _ in range(_BETWEEN_LOOKS):
            is_halted = self._halted or self._loop.stops_asked
            may_decide = self._ready and self._room.waiting + self._awaiting < AHEAD
            if self._woken:
                entry, future = self._woken.popleft()
                self._awaiting -= future is not None
                if not is_halted or entry in self._room.held:
                    self._resume(entry, future=future)
            elif is_halted:
                return False
            elif may_decide and not self._is_outranked():
                self._begin(heappop(self._ready)[2])
            elif not self._dispatch():
                if not may_decide:
                    return False
                self._begin(heappop(self._ready)[2])
        return True

    def _is_outranked(self) -> bool:
        """Tell whether a task that waits for room comes before the next one to be decided."""
        return bool(self._room.waiting) and self._room.highest_rank() >= -self._ready[0][0]

    def _dispatch(self) -> bool:
        """Start the first task for which there is room."""
        admitted = self._room.admit() if self._room.waiting else None
        if admitted is None:
            return False
        entry, grant = admitted
        entry.task.state = TaskState.RUNNING
        if not entry.has_run:  # A task's time includes its failed tries.
            entry.started, entry.has_run = self._clock(), True
        self._resume(entry, answer=grant)
        return True

    def _release(self, entry: _Entry) -> None:
        if entry in self._room.held:
            self._room.release(entry)
            entry.task.state = TaskState.ACTIVE

    def _begin(self, entry: _Entry) -> None:
        task = entry.task
        task.state, entry.started = TaskState.ACTIVE, self._clock()
        if blocker := self._blocker_of(task):
            self._conclude(entry, self._passed_over(task, blocker))
        else:
            entry.steps = self._work.steps(task, entry.forced)
            self._resume(entry)

    def _blocker_of(self, task: Task) -> Task | None:
        for name in task.needs:
            need = self._graph[name]
            if need.source.result and not need.source.result.is_usable:
                return need
            if need.source.result and need.source.result.excused and not self._can_do_without(task, need):
                return need
        return None

    def _can_do_without(self, task: Task, need: Task) -> bool:
        """A handle can stand for None, but the path of a failed task's output cannot."""
        if any(need.name in self._graph.producers.of(path) for _, path in task.spec.inputs):
            return False
        idents = (*(ident for _, ident in task.spec.needs), *task.spec.options.after)
        return need.spec.ident in idents

    def _passed_over(self, task: Task, blocker: Task) -> TaskResult:
        outcome = blocker.final_result.outcome
        if outcome in (Outcome.WOULD_RUN, Outcome.MAY_RUN):
            verb = "would" if outcome is Outcome.WOULD_RUN else "may"
            return TaskResult(Outcome.MAY_RUN, [Reason(Why.NEEDS_DUE, blocker.source.name, verb)])
        culprit = self._culprits[task.name] = self._culprits.get(blocker.source.name, blocker.source.name)
        return TaskResult(Outcome.SKIPPED, [Reason(Why.NEEDS_FAILED, culprit)])

    def _resume(self, entry: _Entry, answer: Any = None, future: waits.Future | None = None) -> None:
        """Run a task's steps until they must wait, or end."""
        assert entry.steps
        try:
            wait = _send(entry.steps, answer, future)
            while self._serve_at_once(entry, wait):
                wait = entry.steps.send(None)
        except StopIteration as end:
            return self._conclude(entry, end.value)
        except EnsueError as error:
            return self._conclude(entry, _failure(str(error), isinstance(error, Mistake)))
        except OSError as error:
            cause = error.strerror or str(error)
            return self._conclude(entry, _failure(f"{cause}: {error.filename}" if error.filename else cause))
        self._park(entry, wait)

    def _serve_at_once(self, entry: _Entry, wait: waits.Wait) -> bool:
        if isinstance(wait, waits.Release):
            self._release(entry)
        elif isinstance(wait, waits.Fail):
            if wait.task.result and not wait.task.has_failed:
                self._set_result(wait.task, wait.task.result._replace(outcome=Outcome.FAILED, error=wait.error), None)
        else:
            return False
        return True

    def _park(self, entry: _Entry, wait: Any) -> None:
        if isinstance(wait, waits.Reserve):
            self._release(entry)
            if excess := self._room.excess(wait):
                return self._conclude(entry, _failure(f"it {excess}"))
            self._room.add(entry, wait, entry.rank)
        elif isinstance(wait, waits.Pause):
            self._paused.append(entry)
        elif isinstance(wait, waits.Await | waits.Redo):
            self._release(entry)
            if isinstance(wait, waits.Redo) and wait.task.state in (TaskState.DONE, TaskState.UNWANTED):
                self.redo(wait.task, wait.reason)
            if wait.task.state in (TaskState.DONE, TaskState.DELEGATED):
                self._woken.append((entry, None))
            else:
                self._entries[wait.task.name].followers += (entry,)
        else:
            self._awaiting += 1
            wait.add_done_callback(lambda future: self._wake(entry, future))

    def _wake(self, entry: _Entry, future: waits.Future) -> None:
        self._woken.append((entry, future))
        self._loop.wake()

    def _conclude(self, entry: _Entry, result: TaskResult) -> None:
        """A task's own work is over, though it may still wait for the task that it has returned."""
        task = entry.task
        if entry.steps:
            entry.steps.close()
        entry.steps = None
        self._release(entry)
        self._finished += 1
        self._work_left -= entry.estimate
        started, seconds = entry.started, self._clock() - entry.started
        if result.span:  # The time that it has waited in a lane is not its own.
            started, seconds = self._clock() - (time.monotonic() - result.span[0]), result.span[1]
            self._room.note_duration(seconds)
        result = result._replace(started=started, seconds=seconds, span=None, reasons=tuple(result.reasons))
        self._set_result(task, result, entry.earlier)
        self._woken += [(follower, None) for follower in entry.followers]
        if result.returned:
            task.state = TaskState.DELEGATED
            self.want([result.returned], entry.rank)
            if goal := self._entries.get(result.returned):
                return goal.waiters.append(entry)
        self._finish(entry)

    def _set_result(self, task: Task, result: TaskResult, earlier: TaskResult | None) -> None:
        if result.outcome is Outcome.FAILED and task.spec.options.optional:
            result = result._replace(excused=True, due=True, value=value_of_none(), outputs=(), unsigned=False)
        task.result = result
        self._work.finished(task, result, earlier)
        if result.outcome is Outcome.FAILED and not result.excused:
            self._failures += 1
            if self._failures == self._most_failures:
                self._halted = self._halted or Reason(Why.RUN_STOPPED, task.name)
                self._loop.recall()

    def _finish(self, first: _Entry) -> None:
        done = [first]
        for entry in done:  # A task that returned this one is done with it.
            task = entry.task
            task.state, task.source = TaskState.DONE, self._graph[task.returned].source if task.returned else task
            del self._entries[task.name]
            if self._finished > MANY:
                task.drop_spec()
            for waiter in entry.waiters:
                if waiter.task.state is TaskState.DELEGATED:
                    done.append(waiter)
                    continue
                waiter.blockers -= 1
                if not waiter.blockers:
                    self._make_ready(waiter)

    def _account_for_the_rest(self) -> None:
        graph = self._graph
        if self._entries and not self._halted:
            loop = validate.cycle(
                self._entries, lambda name: [*graph[name].needs, *filter(None, [graph[name].returned])]
            )
            raise validate.cycle_mistake(loop, lambda name: graph[name].spec.where)
        for task in self.wanted.values() if self._entries else ():
            entry = self._entries.get(task.name)
            if entry is None:
                continue
            if entry.steps:
                entry.steps.close()
            if task.state is not TaskState.DELEGATED:
                blocker = self._blocker_of(task)
                is_behind_failure = blocker is not None and blocker.source.has_failed
                skipped = TaskResult(Outcome.SKIPPED, [self._halted] if self._halted else [])
                task.result = self._passed_over(task, blocker) if blocker and is_behind_failure else skipped


def _send(steps: Steps[TaskResult], answer: Any, future: waits.Future | None) -> waits.Wait:
    if future is not None:
        try:
            answer = future.result()
        except Exception as error:
            return steps.throw(error)
    return steps.send(answer)


def value_of_none() -> Value:
    from ensue import values

    packed = values.pack(None)
    data = b"".join(packed.chunks)
    return Value(packed.digest, of_bytes(data), len(data), data, plain=True)


def _failure(error: str, is_mistake: bool = False) -> TaskResult:
    return TaskResult(Outcome.FAILED, error=error, mistake=is_mistake)
