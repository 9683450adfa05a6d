"""The secrets that a run knows of. They are masked in what tasks print, and sought in what tasks make."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ensue import paths, variables
from ensue.execute.job import Trace
from ensue.graph.order import upstream
from ensue.observations import ALL_VARIABLES, READ, VARIABLE
from ensue.plan.graph import Graph
from ensue.plan.task import Task
from ensue.secret_forms import forms_of
from ensue.spec import Command
from ensue.store.scanner import Scanner

_PRINT_ALL_VARIABLES = frozenset({"env", "printenv"})


class Secrets:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._common: tuple[int, list[str]] | None = None

    def common(self) -> list[str]:
        """Return those that any task can come by, since each gets all the caller's variables."""
        added = self._graph.added_secrets
        if self._common is None or self._common[0] != len(added):
            found = [secret for name, value in os.environ.items() for secret in variables.secrets_in(name, value)]
            declared = [os.environ.get(name, default) for name, default in (*self._graph.plan.secrets, *added)]
            found += [text for text in declared if len(text) >= variables.SHORTEST_SECRET]
            self._common = len(added), printed_forms(found)
        return self._common[1]

    def of(self, task: Task) -> list[str]:
        """Add those that a task is given, or that can reach it inside other tasks' results, however short they are."""
        spec = task.spec
        own = variables.passwords_in(spec.action.text) if isinstance(spec.action, Command) else []
        for node in spec.tree.values():
            own += variables.passwords_in(node) if type(node) is str else ()
        for one in upstream([task], self._holding_secrets):
            given = [variable for variable in one.spec.variables if variable.secret]
            own += [os.environ.get(variable.name, variable.default) or "" for variable in given]
        return printed_forms([*own, *self.common()]) if own else self.common()

    def can_have_reached(self, task: Task, trace: Trace) -> bool:
        """Tell whether a task can have read a secret. This reads its inputs, so ask only where it must be known."""
        for one in upstream([task], self._earlier):
            if any(variable.secret for variable in one.spec.variables) or (one.result and one.result.secret):
                return True
        given = variables.for_tasks(os.environ)
        names = [name for name, value in given.items() if variables.secrets_in(name, value)]
        seen = {key for tokens in trace.phases.values() for key in tokens}
        lookups = [ALL_VARIABLES, *(VARIABLE + name for name in names)]
        if names and (not seen.isdisjoint(lookups) or not _PRINT_ALL_VARIABLES.isdisjoint(trace.programs)):
            return True
        # Its text and the project's files are searched for the secrets and for their variables' names alike.
        scanner = Scanner("/", [*self.of(task), *names])
        scanner.scan(os.fsencode(repr((task.spec.action[0], task.spec.tree))))
        read = [key[1:] for key in seen if key[0] == READ and paths.inside(key[1:])]
        for path in read if isinstance(task.spec.action, Command) else [*read, *self._graph.plan.modules]:
            if os.path.isfile(path) and not scanner.found_secret:
                with contextlib.suppress(OSError):
                    scanner.scan_file(path)
        return scanner.found_secret

    def _earlier(self, task: Task) -> list[Task]:
        earlier = [self._graph[name].source for name in task.needs]
        return [*earlier, self._graph[task.parent]] if task.parent else earlier

    def _holding_secrets(self, task: Task) -> list[Task]:
        return [one for one in self._earlier(task) if one.result and one.result.secret]


def printed_forms(texts: Iterable[str]) -> list[str]:
    """Return secrets as programs print them, the longest first."""
    forms = {form for text in texts for form in (text, text.strip(), repr(text)[1:-1]) if form}
    return sorted(forms, key=len, reverse=True)


def masked(text: str, secrets: Iterable[str]) -> str:
    for secret in (*_as_texts(tuple(secrets)), *variables.passwords_in(text)):
        text = text.replace(secret, "***")
    return text


@lru_cache(maxsize=32)
def _as_texts(secrets: tuple[str, ...]) -> list[str]:
    forms = forms_of(secrets)
    return sorted(map(os.fsdecode, forms.exact + forms.wrapped), key=len, reverse=True)


def masked_data(data: Any, secrets: list[str]) -> Any:
    """Mask every text in JSON data."""
    if isinstance(data, str):
        return masked(data, secrets)
    if isinstance(data, dict):
        return {masked_data(name, secrets): masked_data(item, secrets) for name, item in data.items()}
    return [masked_data(item, secrets) for item in data] if isinstance(data, list | tuple) else data
