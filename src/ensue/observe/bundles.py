"""Checks the thousands of files that a project's libraries read as one unit.

The plan and every function rest on them, so one run meets them several times. A bundle holds what observing them found,
and stands for that while one `lstat` of each path gives the same signature.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ensue.fingerprint import signature
from ensue.observations import EXAMINED, FROM_PROJECT, MODULE, OF_FILES, READ
from ensue.observe import tokens
from ensue.observe.probe import LocalProbe
from ensue.observe.tokens import Tokens
from ensue.observe.view import Machine, View
from ensue.project.context import Project
from ensue.records import Observed


class Bundle:
    """Some tokens of paths outside the project, their observations, and the signatures on which those rest."""

    def __init__(self, taken: Tokens, observed: Observed, signatures: dict[str, int], settings: object) -> None:
        self.taken, self.observed, self.signatures, self._settings = taken, observed, signatures, settings
        self._nearby = {path: signed for path, signed in signatures.items() if path[0] != "/"}
        self._in_doubt_at_start = signatures
        self._verdict: tuple[object, bool] = (None, False)  # With the run and epoch in which it was reached.

    def flat(self) -> tuple[Any, ...]:
        return self.taken, self.observed, self.signatures, self._settings

    def take_as_seen(self, signatures: dict[str, int]) -> None:
        """Hear of the signatures that the daemon has just found. Call this only in the fork that does the run."""
        self._in_doubt_at_start = {path: one for path, one in self.signatures.items() if signatures.get(path) != one}

    def holds(self, project: Project) -> bool:
        """As with a shared set, a path with an absolute name is looked at once in each epoch."""
        now = project.run, project.epoch
        if self._verdict[0] != now:
            in_doubt = self.signatures if project.epoch else self._in_doubt_at_start
            self._verdict = now, self._settings == _settings_of(project) and _are_unchanged(in_doubt)
        return self._verdict[1] and _are_unchanged(self._nearby)

    def is_part_of(self, taken: Tokens) -> bool:
        """Tell whether the tokens include the bundle's, and none that changes how one of those is observed."""
        if not self.taken.items() <= taken.items():
            return False
        others = [key[1:] for key in taken.keys() - self.taken.keys() if key[0] in (READ, FROM_PROJECT)]
        return not any(READ + path in self.taken or EXAMINED + path in self.taken for path in others)


def _settings_of(project: Project) -> object:
    return project.settings.by_mtime, project.settings.ignore


def _are_unchanged(signatures: dict[str, int]) -> bool:
    return signature.of_names(list(signatures)) == list(signatures.values())


class BundleProbe(LocalProbe):
    """This machine, with some bundles at hand. They serve only views without a task, which hide nothing."""

    def __init__(self, here: Machine, project: Project, refusal: str | None, bundles: Iterable[Bundle]) -> None:
        super().__init__(here, project.store, project.settings.trace, refusal)
        self._project = project
        self._bundles = sorted(bundles, key=lambda bundle: -len(bundle.taken))

    def make_bundle(self, taken: Tokens) -> Bundle | None:
        """Observe those tokens that suit a bundle, and use it from now on. Signatures must vouch for all of them."""
        outside = {
            key: token
            for key, token in taken.items()
            if key[0] in OF_FILES + MODULE and key[1] == "/" and FROM_PROJECT + key[1:] not in taken
        }
        view = View(self.machine, self._project)
        changed: list[str] = []
        observed = tokens.observe(view, outside, changed)
        if changed or not view.files.settle().isdisjoint(view.consulted.paths):
            return None
        self._bundles.insert(0, Bundle(outside, observed, view.consulted.paths, _settings_of(self._project)))
        return self._bundles[0]

    def differences(self, view: View, observed: Observed, enough: int) -> list[str]:
        for bundle in () if view.task else self._bundles:
            if bundle.observed.items() <= observed.items() and bundle.holds(self._project):
                view.consulted.paths.update(bundle.signatures)
                others = {key: state for key, state in observed.items() if key not in bundle.observed}
                return super().differences(view, others, enough)
        return super().differences(view, observed, enough)

    def observe(self, view: View, taken: Tokens, changed: list[str]) -> Observed:
        for bundle in () if view.task else self._bundles:
            if bundle.is_part_of(taken) and bundle.holds(self._project):
                view.consulted.paths.update(bundle.signatures)
                return bundle.observed | tokens.observe(view, taken, changed, bundle.taken)
        return super().observe(view, taken, changed)
