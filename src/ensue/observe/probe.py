"""The machine on which tasks run, as far as keys and observations depend on it."""

from __future__ import annotations

import os
import sys
from typing import Protocol

from ensue import machine, observations, paths
from ensue.fingerprint import states
from ensue.observe import kinds, tokens
from ensue.observe.view import Machine, View
from ensue.records import Observed
from ensue.store.local import Store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ensue.observe.names import NameIndex


class Probe(Protocol):
    """This machine, or a cluster's workers. The project's own files are always the caller's."""

    machine: Machine
    platform: str

    def untraced_because(self) -> str:
        """Return why tasks cannot be traced there; nothing if they can."""

    def is_nested(self) -> bool:
        """Tell whether they cannot be traced because this run is part of a task of another run, which traces it."""

    def processor(self) -> str: ...

    def device(self) -> str: ...

    def state(self, view: View, key: str) -> str:
        """Return what an observation finds now."""

    def differences(self, view: View, observed: Observed, enough: int) -> list[str]:
        """Return the keys of the first few observations that no longer hold."""

    def observe(self, view: View, taken: tokens.Tokens, changed: list[str]) -> Observed:
        """Turn a trace's tokens into observations. The names of what has changed since are added to `changed`."""

    def named_in(self, view: View, keys: list[str], names: frozenset[str]) -> set[str]:
        """Return the variables that are named in the files and programs of these observations."""


class LocalProbe:
    def __init__(self, here: Machine, store: Store, wants_tracing: bool, refusal: str | None = None) -> None:
        """`refusal` is why this machine cannot trace, if that has been found out already."""
        self.machine, self._store = here, store
        self._wants_tracing, self._refusal = wants_tracing, refusal if wants_tracing else "the setting trace is off"
        self.platform = f"{sys.platform} {os.uname().machine}"
        self._index: NameIndex | None = None

    def untraced_because(self) -> str:
        if self._refusal is None:
            from ensue.trace.probe import support

            self._refusal = support().refusal
        return self._refusal

    def is_nested(self) -> bool:
        return "_ensue_hook" in sys.modules and self._wants_tracing and bool(self.untraced_because())

    def processor(self) -> str:
        return machine.features()

    def device(self) -> str:
        return machine.device()

    def state(self, view: View, key: str) -> str:
        return kinds.state_now(view, key)

    def differences(self, view: View, observed: Observed, enough: int) -> list[str]:
        found = []
        for key, state in observed.items():
            if state == states.MISSING and key[0] in observations.OF_FILES and view.is_missing_for_all(key[1:]):
                continue
            if kinds.state_now(view, key) != state:
                found.append(key)
                if len(found) >= enough:
                    break
        return found

    def observe(self, view: View, taken: tokens.Tokens, changed: list[str]) -> Observed:
        return tokens.observe(view, taken, changed)

    def named_in(self, view: View, keys: list[str], names: frozenset[str]) -> set[str]:
        from ensue.observe.names import NameIndex, named_after, readable_by

        self._index = self._index or NameIndex(self._store)
        found: set[str] = set()
        for key in keys:
            path = self.machine.places.local(key[1:])
            if key[0] not in observations.OF_FILES:  # It is a program on PATH.
                folder = view.which(key[1:])[0]
                path = paths.normal(f"{folder}/{key[1:]}", self.machine.root) if folder else ""
            state = view.content(path) if path else states.MISSING
            if states.is_file(state):
                found |= self._index.in_file(path, states.digest_in(state), readable_by(path, names))
            if states.is_executable(state) or (states.is_link(state) and os.access(path, os.X_OK)):
                found |= named_after(path, names)
        return found
