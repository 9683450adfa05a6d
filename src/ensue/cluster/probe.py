"""The machine that tasks on a cluster see: the project is the caller's, and all else is a worker's.

Workers may differ. A result stands if one of them has the tools that made it, since a run could have gone to that one.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from ensue import observations, paths, variables
from ensue.cluster.connection import Connection, Lost, Worker
from ensue.cluster.protocol import CHANGED, JUDGED, FindNames, FindStates, SlotLost, WorkerFacts
from ensue.cluster.variables import on_cluster
from ensue.fingerprint.states import UNKNOWN
from ensue.observations import PLACED_PROGRAM, PROGRAM
from ensue.observe.probe import LocalProbe
from ensue.observe.tokens import Tokens
from ensue.observe.view import Machine, View
from ensue.project.context import Project
from ensue.records import Observed

_MOST_TRIES = 3
_OF_THE_MACHINE = PROGRAM + PLACED_PROGRAM + observations.PYTHON_PATH + observations.PROCESSOR


def is_about_worker(key: str) -> bool:
    return key[0] in _OF_THE_MACHINE or observations.path_in(key).startswith("/")


class ClusterProbe:
    def __init__(
        self, project: Project, connection: Connection, facts: WorkerFacts, workers: Callable[[], list[Worker]]
    ) -> None:
        """`facts` are the first worker's, which speaks for all in keys. `workers` waits until there is one."""
        self._project, self._connection, self._facts, self._workers = project, connection, facts, workers
        environment = on_cluster(variables.for_tasks(os.environ), facts.variables)
        self.machine = Machine(project.root, project.files, environment, project.settings.ignore)
        self.machine.places = paths.Places(project.root, facts.named_folders)
        if not project.settings.shared_disk:
            self.machine.place = f"{project.root}, as copied to a worker"
        self.platform = facts.platform
        self._here = LocalProbe(self.machine, project.store, project.settings.trace)
        self._states: dict[Worker, dict[tuple[str, str], str]] = {}  # Each one's answers, by key and PATH.
        self._epoch = project.epoch

    def untraced_because(self) -> str:
        return self._facts.untraced_because if self._project.settings.trace else "the setting trace is off"

    def is_nested(self) -> bool:
        return False

    def processor(self) -> str:
        return self._facts.processor

    def device(self) -> str:
        return self._facts.device

    def state(self, view: View, key: str) -> str:
        if not is_about_worker(key):
            return self._here.state(view, key)
        return next((states[0] for states in self._answers(view, [key])), UNKNOWN)

    def differences(self, view: View, observed: Observed, enough: int) -> list[str]:
        keys = [key for key in observed if is_about_worker(key)]
        callers = {key: state for key, state in observed.items() if not is_about_worker(key)}
        found = self._here.differences(view, callers, enough)
        if not keys or len(found) >= enough:
            return found
        fewest = keys
        for states in self._answers(view, keys):
            differing = [key for key, now in zip(keys, states, strict=True) if now != observed[key]]
            fewest = min(fewest, differing, key=len)
            if not fewest:
                break
        return [*found, *fewest][:enough]

    def observe(self, view: View, taken: Tokens, changed: list[str]) -> Observed:
        found: Observed = {}
        callers: Tokens = {}
        for key, token in taken.items():
            if key[0] == JUDGED:
                found[key[1:]] = token
            elif key[0] == PROGRAM:
                judged_key, state = token
                found[judged_key] = state
            elif key[0] == CHANGED:
                changed.append(key[1:])
            else:
                callers[key] = token
        return found | self._here.observe(view, callers, changed)

    def named_in(self, view: View, keys: list[str], names: frozenset[str]) -> set[str]:
        found = self._here.named_in(view, [key for key in keys if not is_about_worker(key)], names)
        question = FindNames([key for key in keys if is_about_worker(key)], _own_path(view), names)
        if not question.keys:
            return found
        answers = []
        for future in [self._connection.do(self._connection.call(worker, question)) for worker in self._workers()]:
            with contextlib.suppress(Lost):
                answers.append(future.result())
        answers = [answer for answer in answers if not isinstance(answer, SlotLost)]
        return found.union(*answers) if answers else set(names)  # In doubt, every variable counts.

    def _answers(self, view: View, keys: list[str]) -> Iterator[list[str]]:
        """Yield what each worker finds. Most often the first is enough; if not, the rest are asked at once."""
        if self._epoch != self._project.epoch:
            self._epoch, self._states = self._project.epoch, {}
        path, has_answer = _own_path(view), False
        questions = [(key, path if key[0] in (PROGRAM, PLACED_PROGRAM) else "") for key in keys]
        for _ in range(_MOST_TRIES):  # All the workers may leave just as they are asked.
            workers = self._workers()
            for group in (workers[:1], workers[1:]):
                for worker, future in [(worker, self._ask(worker, questions, path)) for worker in group]:
                    with contextlib.suppress(Lost):
                        if future is None or future.result():
                            has_answer = True
                            yield [self._states[worker][one] for one in questions]
            if has_answer:
                return

    def _ask(self, worker: Worker, questions: list[tuple[str, str]], path: str) -> Future[bool] | None:
        """Ask a worker what it has not answered before, if there is any such question."""
        known = self._states.setdefault(worker, {})
        new = [one for one in questions if one not in known]

        async def ask() -> bool:
            states = await self._connection.call(worker, FindStates([key for key, _ in new], path))
            if isinstance(states, SlotLost):
                return False
            known.update(zip(new, states, strict=True))
            return True

        return self._connection.do(ask()) if new else None


def _own_path(view: View) -> str:
    return view.task.spec.options.set_variables.get("PATH", "") if view.task else ""
