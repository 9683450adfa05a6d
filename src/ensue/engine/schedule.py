"""Orders the work: each task after those it needs, the longest path first, within the machine's means."""

from __future__ import annotations

import os
import time
from collections import deque
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any

from ensue.engine.events import Progress
from ensue.engine.graph import Node, StaleExtension
from ensue.engine.machine import Shape, shape_of
from ensue.engine.manifest import missing_input
from ensue.engine.step import Redo, Room, Stepper, Steps
from ensue.errors import EnsueError, Mistake
from ensue.graph import layout

if TYPE_CHECKING:
    from ensue.engine.session import Session

_AHEAD = 1024  # tasks decided but not yet started; more would only take memory
_BETWEEN_LOOKS = 32  # decisions between two looks at the workers
_TICK = 0.1
_MANY = 15_000  # beyond so many tasks, saving memory is worth decoding each twice
LOST = "its result is no longer in the cache"


class Schedule:
    def __init__(self, session: Session) -> None:
        self._session, self._graph, self._stepper = session, session.world.graph, Stepper(session)
        self.wanted: list[Node] = []
        self._steps: dict[Node, Steps] = {}
        self._ready: list[tuple[float, int, Node]] = []
        self._woken: deque[tuple[Node, Any]] = deque()  # other threads add to it
        self._queues: dict[Shape, list[tuple[float, int, Node]]] = {}
        self._held: dict[Node, tuple[Shape, list[str]]] = {}
        self._paused: list[Node] = []
        self._running: dict[Node, None] = {}
        self._culprits: dict[Node, Node] = {}  # the failed task behind one that has no result
        self._followers: dict[Node, list[Node]] = {}  # those whose steps wait for this one's
        self._queued = self._futures = self._count = self._finished = 0
        self._work = self._next_tick = 0.0
        self._halted = ""

    @property
    def backlog(self) -> int:
        return self._queued + len(self._ready)

    def want(self, names: list[str], rank: float = 0.0) -> None:
        """Add tasks, and all that they need, to the work."""
        session, graph = self._session, self._graph
        new: list[Node] = []
        todo = [(graph[name], False) for name in reversed(names)]
        while todo:
            node, listed = todo.pop()
            if listed:
                new.append(node)
                node.seconds = self._estimate(node)
                self._shrink(node, len(new))
            elif node.waiting < 0:
                node.waiting, node.record = 0, session.history.record(node.name)
                if session.trusts(node):
                    node.done, node.outcome = True, "up-to-date"
                    continue
                todo.append((node, True))
                todo += [(graph[name], False) for name in node.needs]
        for node in reversed(new):
            node.rank, node.seconds = max(node.rank, rank) + node.seconds, 0.0
            for need in map(graph.__getitem__, node.needs):
                if not need.done:
                    need.rank = max(need.rank, node.rank)
                    need.waiters.append(node)
                    node.waiting += 1
        self.wanted += new
        for node in new:
            if not node.waiting:
                self._enqueue(self._ready, node)

    def _shrink(self, node: Node, count: int) -> None:
        if count > _MANY and self._session.request.mode == "run":
            self._graph.shrink(node)

    def _estimate(self, node: Node) -> float:
        """Guess a task's duration. While nothing has run yet, this is also where the plan's mistakes are named."""
        session, early = self._session, not self._finished
        if early and (shape := shape_of(node.spec.options)) != (1, 0, 0):
            if excess := session.capacity.excess(shape):
                raise Mistake(f"{node.spec.where}: '{node.name}' {excess}")
        for leaf, path in node.spec.inputs if early and not node.needs else ():
            if not os.access(path, os.F_OK):
                raise missing_input(node, leaf, path, session.world)
        if node.record:
            self._work += node.record.entry.origin.seconds
            return node.record.entry.origin.seconds
        return 0.01  # so new tasks go in the order declared; an input's size proved a poor guess for C files

    def _enqueue(self, heap: list[tuple[float, int, Node]], node: Node) -> None:
        self._count += 1
        heappush(heap, (-node.rank, self._count, node))

    def run(self) -> None:
        session, told = self._session, 0
        while True:
            if session.stopping > told:
                told, self._halted = session.stopping, "the run was interrupted"
                session.pool.stop(at_once=told > 1)
            busy = not self._halted and self._advance()
            if session.stopping > told:  # the signal came during `_advance`, which then stopped short
                continue
            if not (busy or self._running or (not self._halted and (self._paused or self._futures or self._woken))):
                break
            if self._running or not busy:
                session.pool.wait(0 if busy else _TICK / 2 if self._paused else _TICK)
            if (now := time.monotonic()) >= self._next_tick:
                self._next_tick = now + _TICK / 2
                self._woken += [(node, None) for node in self._paused]
                self._paused.clear()
                left = max(0.0, self._work - sum(session.clock() - node.started for node in self._running))
                share = left / session.capacity.jobs
                session.listener.tick(
                    Progress(self._finished, len(self.wanted), list(self._running), share, session.transfers())
                )
        self._account_for_the_rest()

    def _advance(self) -> bool:
        """Do some of what can be done without waiting, and tell whether there is more."""
        for _ in range(_BETWEEN_LOOKS):
            if self._halted or self._session.stopping:
                return False
            if self._woken:
                self._resume(*self._woken.popleft())
            elif self._ready and self._queued + self._futures < _AHEAD and not self._outranked():
                self._begin(heappop(self._ready)[2])
            elif not self._dispatch():
                if not self._ready or self._queued + self._futures >= _AHEAD:
                    return False
                self._begin(heappop(self._ready)[2])
        return True

    def _outranked(self) -> bool:
        return bool(self._queued) and min(heap[0][0] for heap in self._queues.values() if heap) <= self._ready[0][0]

    def _dispatch(self) -> bool:
        capacity = self._session.capacity
        if not self._queued or capacity.free_cores <= 0:
            return False
        for _, shape in sorted((heap[0][:2], shape) for shape, heap in self._queues.items() if heap):
            if capacity.has_room_besides_cores(shape):
                if capacity.cores_for(shape) > capacity.free_cores:
                    return False  # smaller tasks must not keep it waiting for ever
                node = heappop(self._queues[shape])[2]
                self._queued -= 1
                self._held[node] = shape, capacity.take(shape)
                self._resume(node, (capacity.cores_for(shape), self._held[node][1]))
                return True
        return False

    def _begin(self, node: Node) -> None:
        blocker = next((need for need in map(self._graph.__getitem__, node.needs) if need.broken), None)
        node.started = self._session.clock()
        self._graph.fill(node)
        if blocker:
            self._pass_over(node, blocker)
            return self._finish(node)
        self._steps[node] = self._life(node)
        self._resume(node, None)

    def _pass_over(self, node: Node, blocker: Node) -> None:
        node.broken = True
        if self._session.request.mode == "dry" and blocker.outcome != "failed":
            node.outcome, node.reasons = (
                "may-run",
                [f"it needs '{blocker.name}', which {blocker.outcome.partition('-')[0]} run"],
            )
        else:
            self._culprits[node] = culprit = self._culprits.get(blocker, blocker)
            node.outcome, node.reasons = "skipped", [f"it needs '{culprit.name}', which did not succeed"]

    def _life(self, node: Node) -> Steps:
        """Bring a task up to date, and then the tasks that it returns."""
        session = self._session
        while True:
            yield from self._stepper.step(node)
            value = node.record.entry.value if node.record and not node.broken else None
            if value is None or not value.grows:
                return
            try:
                goal = self._graph.extend(node, session.extension_of(node))
                break
            except StaleExtension:
                if node.force:
                    raise EnsueError(
                        "it returns a task that the build file does not declare the same way twice"
                    ) from None
                node.force = "the tasks that it returned are no longer on record"
        self._report(node)
        self.want([goal.name], node.rank)
        node.awaited = goal.name
        if not goal.done:
            goal.waiters.append(node)
            yield ...
        node.source, node.broken = goal.source, goal.broken
        if goal.broken:
            self._culprits[node] = self._culprits.get(goal, goal)

    def _resume(self, node: Node, answer: Any) -> None:
        session = self._session
        session.world.viewer, session.world.deps = node, node.deps
        if hasattr(answer, "add_done_callback"):
            self._futures -= 1
            answer = answer.result()
        try:
            wait = self._steps[node].send(answer)
        except StopIteration:
            return self._finish(node)
        except EnsueError as error:
            node.mistake = isinstance(error, Mistake)
            node.fail(str(error))
            return self._finish(node)
        except OSError as error:
            node.fail(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}")
            return self._finish(node)
        if type(wait) is tuple:
            node.started, self._running[node] = session.clock(), None
            session.listener.started(node)
            return session.submit(node, wait[0], wait[1], lambda report: self._ended(node, report))
        self._release(node)
        if type(wait) is Room:
            if wait.shape != (1, 0, 0) and (excess := session.capacity.excess(wait.shape)):
                node.fail(f"it {excess}")
                return self._finish(node)
            self._queued += 1
            self._enqueue(self._queues.setdefault(wait.shape, []), node)
        elif wait is None:
            self._paused.append(node)
        elif type(wait) is Redo:
            self._follow(node, wait.node, redo=True)
        elif type(wait) is Node:
            self._follow(node, wait, redo=False)
        elif wait is not ...:
            self._futures += 1
            wait.add_done_callback(lambda future: self._wake(node, future))

    def _wake(self, node: Node, future: object) -> None:
        self._woken.append((node, future))
        self._session.pool.wake()

    def _follow(self, node: Node, other: Node, redo: bool) -> None:
        if redo and other.done:
            if other.force == LOST:
                node.fail(f"the result of '{other.name}' cannot be kept; see that the disk has room")
                return self._finish(node)
            self.redo(other)
        if other.reported:
            self._woken.append((node, None))
        else:
            self._followers.setdefault(other, []).append(node)

    def redo(self, node: Node) -> None:
        """Make a lost value again."""
        self._session.expect(node)
        self._graph.fill(node)
        node.force, node.done, node.reported = LOST, False, False
        node.waiting = -1
        self._finished -= node in self.wanted
        self.wanted = [one for one in self.wanted if one is not node]
        self.want([node.name], 1e9)

    def _ended(self, node: Node, report: Any) -> None:
        del self._running[node]
        self._resume(node, report)

    def _release(self, node: Node) -> None:
        if held := self._held.pop(node, None):
            self._session.capacity.give_back(*held)

    def _report(self, node: Node) -> None:
        """Its own work is over, though it may still wait for tasks that it has returned."""
        session = self._session
        self._release(node)
        session.unlock(node)
        if not node.reported or node.outcome == "failed":
            self._finished += not node.reported
            node.reported, node.seconds = True, session.clock() - node.started
            self._work -= node.record.entry.origin.seconds if node.record else 0.0
            session.finished(node)
            self._woken += [(one, None) for one in self._followers.pop(node, ())]
        if node.outcome == "failed" and not session.request.keep_going:
            self._halted = self._halted or f"the run stopped when '{node.name}' failed"

    def _finish(self, node: Node) -> None:
        self._steps.pop(node, None)
        self._report(node)
        self._shrink(node, self._finished)
        node.done = True
        waiters, node.waiters = node.waiters, []
        for waiter in waiters:
            if waiter.awaited == node.name and waiter in self._steps:
                self._woken.append((waiter, None))
            else:
                waiter.waiting -= 1
                if not waiter.waiting:
                    self._enqueue(self._ready, waiter)

    def _account_for_the_rest(self) -> None:
        rest = [node for node in self.wanted if not node.done]
        if rest and not self._halted:
            graph = self._graph
            loop = layout.cycle(
                [node.name for node in rest], lambda name: [*graph[name].needs, *filter(None, [graph[name].awaited])]
            )
            raise layout.cycle_mistake(loop, lambda name: graph[name].spec.where)
        for node in rest:
            blocker = next((need for need in map(self._graph.__getitem__, node.needs) if need.broken), None)
            if not node.reported:
                node.outcome, node.reasons = "skipped", [self._halted]
                if blocker and blocker.outcome == "failed":
                    self._pass_over(node, blocker)
            node.broken = True
