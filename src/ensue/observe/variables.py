"""Whether a difference in the caller's variables matters to a task. docs/inputs.md gives the rules."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from ensue import observations, variables
from ensue.fingerprint import states
from ensue.fingerprint.digest import of_data
from ensue.observations import EXAMINED, READ, VARIABLE
from ensue.observe.observer import Observer
from ensue.observe.view import View
from ensue.records import Entry, Observed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ensue.observe.names import NameIndex

_PROGRAMS = observations.PROGRAM + observations.PLACED_PROGRAM
_INSTALLED = ("node_modules/", "site-packages/", ".git/")  # What lies there is not the project's own.


class Reach(NamedTuple):
    """Where a task can have found the names of variables."""

    observed: Observed
    sets: tuple[str, ...] = ()
    text: str = ""  # Its command and arguments.
    inputs: Mapping[str, str] = {}  # The state of each declared input.
    modules: Iterable[str] = ()  # The project's Python modules, for a function.
    script: bytes = b""  # The code that a script or notebook has sent.
    exempt: frozenset[str] = frozenset()  # Variables that never count for it, or that its key holds already.


class VariableCheck:
    def __init__(self, observer: Observer) -> None:
        self.observer, self._project = observer, observer.project
        self.snapshot = variables.snapshot(observer.probe.machine.environment)
        # Variables that have differed between recent calls. Each decision says whether they count for it, so that
        # the certificate can pass over those that count for no task.
        self.varying: frozenset[str] = frozenset()
        self._differing: dict[object, frozenset[str]] = {}
        self._index: NameIndex | None = None

    @cached_property
    def digest(self) -> str:
        """The name of the set of all variables that tasks get in this run."""
        return self._project.history.intern(self.snapshot)

    def differing_from(self, entry: Entry) -> frozenset[str] | None:
        """Return the variables that may have differed when an entry was made; None if that is no longer on record."""
        which = entry.environment or entry.unread
        if which not in self._differing:
            if not entry.environment:  # It lists those that counted, so any other may be new to it.
                self._differing[which] = frozenset(self.snapshot.keys() - set(entry.unread))
            elif (then := self._project.find_set(entry.environment)) is not None:
                self._differing[which] = frozenset(variables.differing(then, self.snapshot))
            else:
                return None
        return self._differing[which]

    def counting(self, view: View, reach: Reach, names: frozenset[str]) -> set[str]:
        """Return those of the variables that count for a task. The view notes them as consulted."""
        names = frozenset(name for name in names - reach.exempt if not view.ignores_variable(name))
        for observed in (reach.observed, *map(self._project.find_set, reach.sets)) if names else ():
            names = frozenset(name for name in names if VARIABLE + name not in (observed or ()))
        if not names:
            return set()
        from ensue.observe.names import named_in

        found = named_in(reach.text.encode(errors="surrogateescape"), names)
        inputs = {READ + path: state for path, state in reach.inputs.items()}
        found |= self._named_by(view, {**inputs, **reach.observed}, names)
        for digest in (*reach.sets, *filter(None, map(states.tree_in, reach.inputs.values()))):
            found |= self._named_by_set(digest, names, is_tree=digest not in reach.sets)
        if (reach.modules or reach.script) and self._saw_all(reach):
            found |= {name for name in names if os.fsencode(name) in reach.script}
            found |= self._named_in_modules(view, reach.modules, names)
        for name in found:
            view.variable(name)
        return found

    def _saw_all(self, reach: Reach) -> bool:
        everywhere = (reach.observed, *map(self._project.find_set, reach.sets))
        return any(observations.ALL_VARIABLES in (observed or ()) for observed in everywhere)

    def _named_in_modules(self, view: View, modules: Iterable[str], names: frozenset[str]) -> set[str]:
        """Settings classes match variables to fields whatever their case, so the lower case counts too."""
        lower = {name.lower(): name for name in names if not variables.says_where_or_who(name)}
        found = self.observer.probe.named_in(view, [READ + path for path in modules], names.union(lower))
        return {name if name in names else lower[name] for name in found}

    def _named_by(self, view: View, observed: Observed, names: frozenset[str]) -> set[str]:
        own: list[str] = []
        others: list[str] = []
        for key, state in observed.items():
            # Python only examines a source whose bytecode it loads.
            is_read = key[0] == READ or (key[0] == EXAMINED and key.endswith(".py"))
            if is_read and (states.is_file(state) or states.is_link(state)):
                (own if is_projects_own(key[1:]) else others).append(key)
            elif key[0] in _PROGRAMS and state != states.MISSING:
                others.append(key)
        probe = self.observer.probe
        found = probe.named_in(view, own, names) if own else set()
        if others and (general := frozenset(name for name in names if not variables.says_where_or_who(name))):
            found |= probe.named_in(view, others, general)
        return found

    def _named_by_set(self, digest: str, names: frozenset[str], is_tree: bool) -> frozenset[str]:
        from ensue.observe.names import NameIndex

        self._index = self._index or NameIndex(self._project.store)
        which = of_data(("set", digest))
        if unsought := self._index.unsought(which, names):
            members = self._project.find_set(digest) or {}
            if is_tree:
                members = {READ + path: state for path, state in members.items()}
            self._index.add(which, unsought, self._named_by(self.observer.view(None), members, unsought))
        return self._index.found(which, names)

    def resolved(self, view: View, entry: Entry, reach: Reach) -> Entry:
        """Return the entry with the variables that count among its observations, and no record of the others' values.

        Only that form leaves this machine. The entry must hold under this run's variables.
        """
        counting = self.counting(view, reach, frozenset(self.snapshot))
        observed = {**entry.observed, **{VARIABLE + name: self.snapshot[name] for name in sorted(counting)}}
        return entry._replace(observed=observed, environment="", unread=tuple(sorted(self.snapshot.keys() - counting)))


def is_projects_own(path: str) -> bool:
    return not path.startswith(("/", "../")) and not any(folder in path for folder in _INSTALLED)
