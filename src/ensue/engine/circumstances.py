"""Explains a miss whose cause is in the key: a variable, the platform, tracing or the version of Python.

These labels of a manifest are its *circumstances*. A result that was made under others has another key, which cannot be
guessed. So the caches also hold *notes*, each of which lists the circumstances under which something was stored:

- A task that has variables of its own gets a note, under the digest of the rest of its manifest.
- The others share one note for each run and each `_Group`.

A note is only a lead. With it the other key is worked out, and the miss is explained if that key has an entry.
Nothing is ever restored because of a note.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, NamedTuple

from ensue import observations, variables
from ensue.engine import manifest as manifests
from ensue.engine.check import Checker
from ensue.engine.waits import Steps
from ensue.fingerprint.digest import of_data
from ensue.formats import labels
from ensue.plan.task import Task
from ensue.reasons import Reason, Why, shortened
from ensue.records import Entry, Manifest, Origin
from ensue.spec import Command
from ensue.store.local import Store

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ensue.store.remote import Remote

# So many lookups may one run spend on explanations. Later misses go unexplained.
MOST_LOCAL_LOOKUPS = 1000
MOST_SHARED_LOOKUPS = 64
_MOST_LEADS = 8  # For one task, the newest first.
_TAG = "circumstances/1"


class _Group(NamedTuple):
    """The tasks without variables of their own that have the same circumstances in one run."""

    machine: Checker
    are_functions: bool
    want_tracing: bool


class Notes:
    """The notes of one cache, as one run uses them."""

    def __init__(self, cache: Store | Remote) -> None:
        self._cache = cache
        self._lookups_left = MOST_LOCAL_LOOKUPS if isinstance(cache, Store) else MOST_SHARED_LOOKUPS
        self._written: set[_Group] = set()
        self._leads: dict[_Group, list[Manifest]] = {}  # The other circumstances that this cache knows of.
        self._requests: dict[str, Future[list[Entry]]] = {}  # Tasks that miss together share them.

    def write(self, task: Task, manifest: Manifest, checker: Checker) -> None:
        """Note the circumstances of a result that this cache is given."""
        group = _group_of(task, manifest, checker)
        if group in self._written or self._must_withhold(manifest, checker):
            return
        if group:
            self._written.add(group)
        key = _key_of_notes(group, manifest)
        observed = {observations.VARIABLE + label: state for label, state in _circumstances(manifest).items()}
        note = Entry(observed, (), {}, None, Origin("", "", "", 0.0))
        if isinstance(self._cache, Store):
            with contextlib.suppress(OSError):
                self._cache.add(key, note)
        elif group:  # All projects write under this key, so a note must become the newest again.
            self._cache.push(key, note, replace=False)
        else:
            self._cache.push_if_absent(key, note)

    def explain(self, task: Task, manifest: Manifest, checker: Checker) -> Steps[Reason | None]:
        """If this cache has the task's result under other circumstances, say how they differ."""
        if not self._lookups_left:
            return None
        group = _group_of(task, manifest, checker)
        leads = self._leads.get(group) if group else None
        if leads == [] or self._must_withhold(manifest, checker):
            return None
        ours = _circumstances(manifest)
        if leads is None:
            notes = yield from self._look_up(_key_of_notes(group, manifest))
            leads = [theirs for theirs in map(_circumstances_in, notes) if theirs != ours][:_MOST_LEADS]
            if group:
                leads = self._leads.setdefault(group, leads)
        for theirs in list(leads):
            if (yield from self._look_up(manifests.key_of(_rest(manifest) | theirs))):
                leads.remove(theirs)
                leads.insert(0, theirs)  # It is the likeliest for the next task.
                differences = shortened(list(manifests.changes(theirs, ours, lambda _: None)))
                return Reason(Why.NEAR_MISS, ", ".join(map(str, differences)))
        return None

    def _look_up(self, key: str) -> Steps[list[Entry]]:
        if key not in self._requests:
            if not self._lookups_left:
                return []
            self._lookups_left -= 1
            if isinstance(self._cache, Store):
                return self._cache.entries(key)
            self._requests[key] = self._cache.peek(key)
        entries: list[Entry] = yield self._requests[key]
        return entries

    def _must_withhold(self, manifest: Manifest, checker: Checker) -> bool:
        return not isinstance(self._cache, Store) and rests_on_a_credential(manifest, checker)


def rests_on_a_credential(manifest: Manifest, checker: Checker) -> bool:
    """A weak credential can be guessed from its digest, so a shared cache hears nothing of a key that has one."""
    names = [labels.variable_in(label) for label, state in manifest.items() if state != variables.UNSET]
    declared = {name for name, _ in checker.observer.project.graph.plan.secrets}
    return any(name in declared or variables.holds_a_credential(name) for name in names if name)


def _group_of(task: Task, manifest: Manifest, checker: Checker) -> _Group | None:
    """Return None for a task whose key has other variables than every key has."""
    spec = task.spec
    if spec.variables or spec.options.env or (spec.options.ignore and _ignores_variables(task)):
        return None
    if isinstance(spec.action, Command) and manifests.mentioned_variables(spec.action.text):
        return None
    return _Group(checker, labels.PYTHON in manifest, spec.options.trace)


def _ignores_variables(task: Task) -> bool:
    return any(pattern.startswith("$") for pattern in task.spec.options.ignore)


def _key_of_notes(group: _Group | None, manifest: Manifest) -> str:
    if group:
        return of_data((_TAG, group.are_functions, group.want_tracing))
    return of_data((_TAG, sorted(_rest(manifest).items())))


def _is_circumstance(label: str) -> bool:
    return label in (labels.PLATFORM, labels.TRACING, labels.PYTHON) or bool(labels.variable_in(label))


def _circumstances(manifest: Manifest) -> Manifest:
    return {label: state for label, state in manifest.items() if _is_circumstance(label)}


def _rest(manifest: Manifest) -> Manifest:
    return {label: state for label, state in manifest.items() if not _is_circumstance(label)}


def _circumstances_in(note: Entry) -> Manifest:
    return _circumstances({key.removeprefix(observations.VARIABLE): state for key, state in note.observed.items()})
