"""Which tasks can have read a secret.

No search finds a secret that a task has encrypted. So the results of those tasks, and of all that follow them, stay on
this machine whatever they seem to hold.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable

from ensue import paths
from ensue.engine import incremental
from ensue.engine.secrets import DOTENV_FILES, Secrets
from ensue.execute.job import Trace
from ensue.fingerprint import states
from ensue.fingerprint.digest import of_data
from ensue.graph.order import upstream
from ensue.observations import ALL_VARIABLES, READ, VARIABLE
from ensue.observe.variables import is_projects_own
from ensue.observe.view import Machine, View
from ensue.plan.task import Task
from ensue.project.context import Project
from ensue.records import Entry, Manifest
from ensue.spec import Command
from ensue.store.scanner import Scanner
from ensue.variables import is_named_like_a_credential

_PRINT_ALL_VARIABLES = frozenset({"env", "printenv"})
_WORTH_REMEMBERING = 256 << 10


class Exposure:
    def __init__(self, project: Project, secrets: Secrets, machine: Machine) -> None:
        self._project, self._secrets, self._machine = project, secrets, machine
        self._passed_on: dict[str, str] = {}  # By task: the one from which a secret may reach those that follow it.
        self._holds_a_secret: dict[str, bool] = {}  # By the state of a file.
        self._keys: dict[str, list[str]] = {}  # By the digest of a set of observations.

    def variables_read(self, task: Task, trace: Trace) -> set[str]:
        """Return the variables with secrets that an execution can have read."""
        keys = _keys_of(trace)
        return self._variables_read(task, keys, _own_files(keys), self._secrets.by_variable.keys())

    def can_have_reached(self, task: Task, trace: Trace) -> bool:
        """Tell whether an execution can have come by a secret at all. This reads its inputs, so ask only if need be."""
        keys = _keys_of(trace)
        if self._secrets.by_variable and (ALL_VARIABLES in keys or not _PRINT_ALL_VARIABLES.isdisjoint(trace.programs)):
            return True
        return self._has_read(task, keys, _own_files(keys), self._secrets.by_variable.keys()) or bool(
            self._before(task)
        )

    def source(self, task: Task, manifest: Manifest, entry: Entry) -> str:
        """Return the task, this one or one before it, through which a secret may have got into a result."""
        self._passed_on.pop(task.name, None)
        return task.name if self._rests_on_a_secret(task, manifest, entry) else self._before(task)

    def _before(self, task: Task) -> str:
        earlier = self._secrets.earlier
        for one in upstream(earlier(task), lambda one: [] if one.name in self._passed_on else earlier(one)):
            if one.name not in self._passed_on:
                inherited = next(filter(None, (self._passed_on[other.name] for other in earlier(one))), "")
                self._passed_on[one.name] = inherited or (one.name if self._passes_one_on(one) else "")
        return next(filter(None, (self._passed_on[one.name] for one in earlier(task))), "")

    def _passes_one_on(self, task: Task) -> bool:
        if task.result and task.result.secret:
            return True
        record = self._project.history.record(task.name)
        if record is None:
            return self._has_read(task, (), [], self._secrets.by_variable.keys())
        return self._rests_on_a_secret(task, record.manifest, record.entry)

    def _rests_on_a_secret(self, task: Task, manifest: Manifest, entry: Entry) -> bool:
        # The entry may come from a run that had credentials which this one lacks.
        then = (self._project.find_set(entry.environment) or {}) if entry.environment else {}
        names = {name for name in then.keys() - os.environ.keys() if is_named_like_a_credential(name)}
        names |= self._secrets.by_variable.keys()
        if not names and not self._secrets.of(task):
            return False
        keys = set(entry.observed).union(*map(self._keys_in_set, entry.sets))
        declared = [key.partition("\0")[2] for key in incremental.input_files(self._project, task, manifest)]
        return self._has_read(task, keys, _own_files([*keys, *(READ + path for path in declared)]), names)

    def _keys_in_set(self, digest: str) -> list[str]:
        """Leave out the thousands that are about files outside the project."""
        if digest not in self._keys:
            self._keys[digest] = [key for key in self._project.find_set(digest) or () if key[1:2] != "/"]
        return self._keys[digest]

    def _has_read(self, task: Task, keys: Collection[str], files: list[str], names: Collection[str]) -> bool:
        view = View(self._machine, self._project, task)
        if not all(map(view.ignores_variable, self._variables_read(task, keys, files, names))):
            return True
        if self._secrets.are_written_in(task):
            return True
        if not isinstance(task.spec.action, Command):
            # What a function has loaded from such a file, it looks up as a variable.
            files = [*(path for path in files if path not in DOTENV_FILES), *self._project.graph.plan.modules]
        return any(map(self._file_holds_a_secret, files))

    def _variables_read(self, task: Task, keys: Collection[str], files: list[str], names: Collection[str]) -> set[str]:
        found = {name for name in names if VARIABLE + name in keys} | self._secrets.named_by_spec(task, names)
        if not isinstance(task.spec.action, Command):
            # Python's own lookups are observed, so texts matter only once it has handed all variables on.
            files = [*files, *self._project.graph.plan.modules] if ALL_VARIABLES in keys else []
        return found.union(*(self._secrets.named_by_file(path, names) for path in files))

    def _file_holds_a_secret(self, path: str) -> bool:
        state = self._project.files.state(path)
        if not states.is_file(state) or not self._secrets.common():
            return False
        if state not in self._holds_a_secret:
            with contextlib.suppress(OSError):
                self._holds_a_secret[state] = self._search(path, state)
        return self._holds_a_secret.get(state, False)

    def _search(self, path: str, state: str) -> bool:
        store, secrets = self._project.store, self._secrets.common()
        key, is_large = of_data(("secrets/1", state, secrets)), os.path.getsize(path) >= _WORTH_REMEMBERING
        if is_large and (answer := store.recall(key)):
            return answer == b"yes"
        scanner = Scanner("/", secrets)
        scanner.scan_file(path)
        if is_large:
            store.remember(key, b"yes" if scanner.found_secret else b"no")
        return scanner.found_secret


def _keys_of(trace: Trace) -> set[str]:
    return {key for tokens in trace.phases.values() for key in tokens}


def _own_files(keys: Iterable[str]) -> list[str]:
    return [key[1:] for key in keys if key[0] == READ and paths.inside(key[1:]) and is_projects_own(key[1:])]
