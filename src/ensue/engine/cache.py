"""The local and the shared cache as one run uses them: finding an entry that fits, finding values, and pushing."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ensue import observations, paths, variables
from ensue.engine.check import Checker, Decision
from ensue.engine.circumstances import Notes, rests_on_a_credential
from ensue.engine.exposure import Exposure
from ensue.engine.waits import Steps
from ensue.execute.job import Result
from ensue.fingerprint import states
from ensue.observe.view import Consulted
from ensue.plan.task import Task, TaskResult
from ensue.project.context import Project
from ensue.reasons import Reason, Why
from ensue.records import Entry, Key, Value
from ensue.store.capture import VALUES

if TYPE_CHECKING:
    from ensue.store.remote import Remote

_WORTH_READING_AHEAD = 500  # Keys. To look up so many takes several times as long as to start Python.


class Lookup(NamedTuple):
    entry: Entry | None = None
    key: Key = Key("")  # The one under which it was found.
    consulted: Consulted = Consulted()
    is_shared: bool = False  # Its files are still to be fetched.
    near_miss: Reason | None = None  # Why the newest entry does not fit, if none does.


def secret_states(task: Task) -> dict[str, str]:
    """Return the state of each declared secret that a task is given."""
    return {
        one.name: variables.state_of(os.environ.get(one.name, one.default)) for one in task.spec.variables if one.secret
    }


def _is_same_execution(one: Entry, other: Entry) -> bool:
    """The origin alone does not tell, since an accepted result keeps that of the execution before it."""
    return (one.origin, one.sets, one.observed) == (other.origin, other.sets, other.observed)


class Cache:
    def __init__(self, project: Project, warn: Callable[[str], None]) -> None:
        self._project, self._store, self._settings, self._warn = project, project.store, project.settings, warn
        self._remote: Remote | None = None
        self._local_notes = Notes(self._store)
        self._is_plain: dict[str, bool] = {}
        self._has_warned = self._has_withheld = False
        self.pushes = bool(project.settings.remote and project.settings.push)

    @property
    def remote(self) -> Remote:
        if self._remote is None:
            from ensue.store.remote import Remote

            self._remote = Remote(self._settings, self._store, self._warn)
        return self._remote

    @cached_property
    def _shared_notes(self) -> Notes:
        return Notes(self.remote)

    def transfers(self) -> str:
        return self._remote.progress() if self._remote else ""

    def cannot_write(self, why: str) -> None:
        if not self._has_warned:
            self._warn(f"cannot write to the cache in {self._settings.cache_dir}: {why}; results stay here only")
        self._has_warned = True

    def expect_lookups(self, keys: list[Key]) -> None:
        if len(keys) >= _WORTH_READING_AHEAD and sys.platform == "linux":
            from ensue.store import read_ahead

            read_ahead.start([self._store.key_path(key) for key in keys], f"{paths.STATE}/{self._project.run}.keys")

    def find(self, task: Task, decision: Decision, checker: Checker) -> Steps[Lookup]:
        """Look for an entry whose observations hold, in the local cache and then in the shared one."""
        keys = [decision.key, *filter(None, [checker.manifests.released_key(decision.manifest)])]
        near_miss = None
        may_ask = self._settings.remote and not rests_on_a_credential(decision.manifest, checker)
        for is_shared in (False, True) if may_ask else (False,):
            for key in keys:
                entries = (yield self.remote.entries(key)) if is_shared else self._store.entries(key)
                for entry in entries:
                    if decision.refuted and _is_same_execution(entry, decision.refuted):
                        continue
                    found = self._judge(task, decision, checker, Lookup(entry, key, Consulted(), is_shared))
                    if found.entry:
                        return found
                    near_miss = near_miss or found.near_miss
        # A task's own record tells what has changed, so only a task without one needs an explanation from the notes.
        if not near_miss and task.name not in self._project.history.recorded:
            near_miss = yield from self._local_notes.explain(task, decision.manifest, checker)
            if not near_miss and self._settings.remote:
                near_miss = yield from self._shared_notes.explain(task, decision.manifest, checker)
        return Lookup(near_miss=near_miss)

    def _judge(self, task: Task, decision: Decision, checker: Checker, candidate: Lookup) -> Lookup:
        entry, view = candidate.entry, checker.observer.view(task)
        assert entry
        why = self._distrust(task, entry) if candidate.is_shared or entry.unsigned else ""
        if not why and task.spec.variables and entry.secrets != secret_states(task):
            why = "it was made with another secret"
        if not why and (misfits := checker.misfits(task, view, entry, decision, candidate.key)):
            why = str(misfits[0])
            if misfits[0].kind is Why.PROJECT_MOVED:
                if entry.unsought_places and not candidate.is_shared:
                    entry = self._searched(candidate.key, entry)
                if not entry.place:
                    return self._judge(task, decision, checker, candidate._replace(entry=entry))
                return Lookup(near_miss=Reason(Why.MADE_ELSEWHERE, entry.place))
        if not why and (path := checker.obstacle(task, entry)):
            why = f"it makes {path}, which is now yours or another task's"
        if not why and not candidate.is_shared and not self._is_complete(entry):
            why = "some of its files are no longer in the cache"
        return Lookup(near_miss=Reason(Why.NEAR_MISS, why)) if why else candidate._replace(consulted=view.consulted)

    def _searched(self, key: Key, entry: Entry) -> Entry:
        from ensue.store import packed_place

        return packed_place.searched(self._store, key, entry)

    def _distrust(self, task: Task, entry: Entry) -> str:
        from ensue.store import trust

        if entry.unsigned and self._settings.cache_secret:
            return "it is not signed"
        return trust.objection(entry, [(output.path, output.is_folder) for output in task.spec.outputs])

    def _is_complete(self, entry: Entry) -> bool:
        """Tell whether the local cache has what an entry needs. A large value may wait in the shared one."""
        value = entry.value
        if value and value.data is None and not self._store.has(value.blob) and not self._settings.remote:
            return False
        return all(digest in entry.inline or self._store.has(digest) for digest in entry.files())

    def download(self, found: Lookup) -> Steps[bool]:
        """Bring an entry of the shared cache into the local one."""
        assert found.entry
        if not (yield self.remote.fetch(found.entry)):
            return False
        try:
            self._store.add(found.key, found.entry)
        except OSError as error:
            self.cannot_write(error.strerror or str(error))
        return True

    def download_values(self, results: Iterable[TaskResult]) -> Steps[None]:
        """Fetch the values that are only in the shared cache, so that `locate` need not wait for them."""
        values = [result.value for result in results if result.value and result.value.data is None]
        absent = [one for one in values if not (self._store.has(one.blob) or os.path.exists(f"{VALUES}/{one.blob}"))]
        for download in [self.remote.fetch_value(value) for value in absent]:
            if not (yield download):
                break

    def result_of(self, result: TaskResult) -> Result | None:
        """Return a task's result in the form that a job takes; None if its value is lost."""
        if result.value:
            return self.locate(result.value, result.unsigned)
        if len(result.outputs) == 1:
            return "path", result.outputs[0].path
        return "paths", {output.leaf: output.path for output in result.outputs}

    def locate(self, value: Value, is_unsigned: bool) -> Result | None:
        """Return a value's bytes or its file; None if it is lost."""
        if not value.blob or (is_unsigned and self._settings.cache_secret):  # What is made from it would be signed.
            return None
        if value.data is not None:
            return "data", value.data
        path = self._file_of(value)
        if path is None and self._settings.remote and self.remote.fetch_value(value).result():
            path = self._file_of(value)
        return ("file", os.path.abspath(path)) if path and (not is_unsigned or self._holds_plain_data(path)) else None

    def _file_of(self, value: Value) -> str | None:
        for path in (f"{VALUES}/{value.blob}", self._store.blob_path(value.blob)):
            if states.digest_in(self._project.files.fresh(path)[1]) == value.blob:
                return path
        self._store.discard(value.blob)
        return None

    def _holds_plain_data(self, path: str) -> bool:
        """A blob that is here already may have come as a file of any entry, so its being here proves nothing."""
        if path not in self._is_plain:
            from ensue.values import is_plain

            self._is_plain[path] = is_plain(path)
        return self._is_plain[path]

    def was_stored(
        self, task: Task, decision: Decision, entry: Entry, checker: Checker, exposure: Exposure, replace: bool
    ) -> None:
        """Note the circumstances of an entry that has just been stored, and share it if pushing is on."""
        self._local_notes.write(task, decision.manifest, checker)
        if self.pushes and (shareable := self._shareable(task, decision, entry, checker, exposure)):
            self.remote.push(decision.key, shareable, replace)
            self._shared_notes.write(task, decision.manifest, checker)

    def push_earlier(self, task: Task, decision: Decision, wanted: Entry, checker: Checker, exposure: Exposure) -> None:
        """Share the stored entry of a task that this run did not execute, unless the shared cache has it."""
        entry = next((one for one in self._store.entries(decision.key) if one.origin == wanted.origin), None)
        if entry and (shareable := self._shareable(task, decision, entry, checker, exposure)):
            self.remote.push_if_absent(decision.key, shareable)
            self._shared_notes.write(task, decision.manifest, checker)

    def _shareable(
        self, task: Task, decision: Decision, entry: Entry, checker: Checker, exposure: Exposure
    ) -> Entry | None:
        manifest = decision.manifest
        if entry.on_kept_state:
            return None
        if source := exposure.source(task, manifest, entry):
            if not self._has_withheld:
                self._warn(f"'{source}' can have read a secret, so neither its result nor what follows it is pushed")
            self._has_withheld = True
            return None
        if entry.secrets or rests_on_a_credential(manifest, checker):
            return None
        if entry.unsought_places:
            entry = self._searched(decision.key, entry)
        if entry.environment:
            view = checker.observer.view(task)
            entry = checker.variables.resolved(view, entry, checker.reach(task, entry, manifest))
        names = []
        for observed in (entry.observed, *map(self._project.find_set, entry.sets)):
            names += [key[1:] for key in observed or () if key[0] == observations.VARIABLE]
        return None if any(map(variables.holds_a_credential, names)) else entry

    def close(self, wait: bool) -> None:
        if self._remote:
            self._remote.close(wait, self._warn)
