"""Checks observations on one machine. A set that many tasks share is judged only once."""

from typing import Any, NamedTuple

from ensue import observations
from ensue.fingerprint import signature
from ensue.observe import kinds
from ensue.observe.probe import Probe
from ensue.observe.tokens import Tokens
from ensue.observe.view import Consulted, View
from ensue.plan.task import Task
from ensue.project.context import Project
from ensue.reasons import MOST_REASONS, Reason
from ensue.records import Observed

_MOST_FROM_A_SET = 3


class _Verdict(NamedTuple):
    differing: list[str]
    consulted: Consulted
    in_project: list[tuple[str, int]]  # The signatures of the project's paths among those consulted.
    epoch: int


class Observer:
    def __init__(self, project: Project, probe: Probe) -> None:
        self.project, self.probe = project, probe
        self._verdicts: dict[str, _Verdict] = {}
        self._sets: dict[tuple[Any, ...], str] = {}  # The digest for each set of tokens that has been met.

    def view(self, task: Task | None) -> View:
        return View(self.probe.machine, self.project, task)

    def holds(self, view: View, observed: Observed, sets: tuple[str, ...] = ()) -> bool:
        if observed and self.probe.differences(view, observed, 1):
            return False
        return not any(self.set_differences(view, digest) for digest in sets)

    def reasons(self, view: View, observed: Observed, sets: tuple[str, ...]) -> list[Reason]:
        """Describe the first few observations that no longer hold."""
        differing = self.probe.differences(view, observed, MOST_REASONS) if observed else ()
        found = [kinds.reason_for(view, key, observed[key]) for key in differing]
        for digest in sets:
            for key in self.set_differences(view, digest):
                before = (self.project.find_set(digest) or {}).get(key, "")
                found.append(kinds.reason_for(self.view(None), key, before))
        return list(dict.fromkeys(found)) if found else found

    def set_differences(self, view: View, digest: str) -> list[str]:
        """Return a few keys of a shared set that no longer hold."""
        view.consulted.sets.add(digest)
        return self._verdict(digest).differing

    def consulted_by_set(self, digest: str) -> Consulted:
        return self._verdict(digest).consulted

    def _verdict(self, digest: str) -> _Verdict:
        """A set is judged again only if anything may have changed, or if a project path that it rests on has."""
        known, files = self._verdicts.get(digest), self.project.files
        if known and known.epoch == self.project.epoch:
            if all(files.signature_of(path) == signed for path, signed in known.in_project):
                return known
        view, observed = self.view(None), self.project.find_set(digest)
        if observed is None:
            differing = [observations.NEVER_HOLDS]
        else:
            differing = self.probe.differences(view, observed, _MOST_FROM_A_SET)
        in_project = [pair for pair in view.consulted.paths.items() if pair[0][0] != "/"]
        known = self._verdicts[digest] = _Verdict(differing, view.consulted, in_project, self.project.epoch)
        return known

    def still_holds(self, digest: str) -> bool:
        """Judge a set at the end of a run, with a new look at the project's paths."""
        if self.has_changed(self.consulted_by_set(digest)):
            del self._verdicts[digest]
        return not self._verdict(digest).differing

    def has_changed(self, consulted: Consulted) -> bool:
        """Look again at the project's paths that an answer rested on."""
        own = [path for path in consulted.paths if path[0] != "/"]
        now = signature.of_names(own)
        changed = [path for path, signed in zip(own, now, strict=True) if signed != consulted.paths[path]]
        self.project.files.expire(changed)
        return bool(changed)

    def shared_set(self, tokens: Tokens, changed: list[str]) -> list[str]:
        """Observe what many tasks have in common. Returns the digest of the set, if there is one."""
        if not tokens:
            return []
        memo = tuple(tokens.items())
        known = self._sets.get(memo)
        if known and not self._verdict(known).differing:
            return [known]
        count = len(changed)
        digest = self.project.history.intern(self.probe.observe(self.view(None), tokens, changed))
        self._verdicts.pop(digest, None)
        if len(changed) == count:
            self._sets[memo] = digest
        return [digest]
