"""Keeps the project's libraries loaded while its own code is edited.

A library host is a process that has carried out the project's prelude, and nothing else. A host is then a fork of it,
and has observed what both processes did. Whatever is in doubt leads to a fresh interpreter.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ensue import paths
from ensue.execute.job import Report, Trace
from ensue.execute.pool import Host
from ensue.fingerprint import signature
from ensue.fingerprint.digest import of_data
from ensue.frontends.preloaded import Preloaded
from ensue.observe.bundles import Bundle
from ensue.observe.imports import files_left, tokens_of
from ensue.observe.observer import Observer


class LibraryHost(NamedTuple):
    host: Host
    stamp: str  # No other library host has had this, not even one with the same prelude.


# Starts a host for a source, as a fork of another if one is given. Returns it, its report, and what it printed.
Start = Callable[[dict[str, Any], LibraryHost | None], tuple[Host, Report, bytes]]


class LibraryHosts:
    """One run's use of them. `surroundings` is all that a fresh interpreter would inherit."""

    def __init__(
        self,
        observer: Observer,
        bundle: Callable[[Trace], Bundle | None],
        preloaded: Preloaded,
        surroundings: object,
        start: Start,
    ) -> None:
        self._observer, self._preloaded, self._surroundings, self._start = observer, preloaded, surroundings, start
        self._bundle = bundle
        self._to_keep: dict[str, tuple[Host, Report]] = {}  # Those that this run has started or renewed, by key.

    def fork(self, source: dict[str, Any]) -> tuple[Host, Report, bytes] | None:
        """Start a host from a library host. Returns None if a fresh interpreter must be used."""
        from ensue.frontends.prelude import find_prelude
        from ensue.graph.payload import Opening, opening_of

        opening = opening_of(source["payload"]) if source["payload"] else Opening()
        try:
            root = self._observer.project.root
            prelude = find_prelude(root, self._search_path(), opening.imports, opening.is_all and source["named"])
        except (SyntaxError, ValueError):  # The fresh interpreter says what is wrong.
            return None
        texts = [step.text for step in prelude.steps]
        key = of_data((self._surroundings, bool(source["payload"]), texts))
        found = self._to_keep.get(key) or self._preloaded.host(key)
        # A library may do something on its first import that it never does again, as matplotlib lists the fonts.
        deserves_another_try = bool(found and found[1].reply.get("failed_once"))
        if found is None or deserves_another_try or self._is_outdated(found[1]):
            found = self._load(key, source | {"prelude": [tuple(step) for step in prelude.steps]})
            found[1].reply["failed_once"] = not deserves_another_try and not found[1].reply.get("libraries_are_usable")
        libraries, loading = found
        if not loading.reply.get("libraries_are_usable"):
            return None
        self._renew_bundle(key, libraries, loading)
        # The libraries would have drawn from the script's seed, before the project's modules do.
        if (prelude.sources or not opening.is_all) and set(opening.seeded) & set(loading.reply["drawn_from"]):
            return None
        rest = source | {"read": prelude.sources, "left_out": prelude.left_out}
        host, report, printed = self._start(rest, LibraryHost(libraries, loading.reply["stamp"]))
        if report.reply.get("start_cold") or not report.reply:
            host.close()
            return None
        return host, report._replace(trace=_joined(loading.trace, report.trace)), loading.stdout + printed

    def _search_path(self) -> list[str]:
        """Return a host's `sys.path`. It differs from this process's only in the folder of the script."""
        return [self._observer.project.root, *(sys.path if sys.flags.safe_path else sys.path[1:])]

    def _load(self, key: str, source: dict[str, Any]) -> tuple[Host, Report]:
        """One that cannot be used is kept too, so that later runs do not keep trying."""
        host, report, printed = self._start(source, None)
        trace = report.trace
        if report.reply.get("libraries_are_usable"):
            # A fresh interpreter would write the files again.
            is_in_doubt = files_left(trace) or trace.is_partial or "needs_ptrace" in report.reply
            report.reply.update(libraries_are_usable=not is_in_doubt, stamp=os.urandom(8).hex())
        if key in self._to_keep:
            self._to_keep[key][0].close()
        self._to_keep[key] = host, report._replace(stdout=printed)
        return self._to_keep[key]

    def _renew_bundle(self, key: str, libraries: Host, loading: Report) -> None:
        """A bundle lapses sooner than its libraries do, as when another package is installed beside them."""
        known = self._preloaded.bundles().get(key)
        if known and known.holds(self._observer.project):
            return
        bundle = self._bundle(loading.trace)
        if bundle:
            self._to_keep[key] = libraries, loading._replace(reply=loading.reply | {"bundle": bundle.flat()})

    def _is_outdated(self, loading: Report) -> bool:
        taken = tokens_of(self._observer, loading.trace, *loading.trace.phases)
        changed: list[str] = []
        self._observer.probe.observe(self._observer.view(None), taken, changed)
        if loading.reply.get("libraries_are_usable"):
            return bool(changed)
        # A library that imports the project's code goes on doing so after an edit, and trying costs a whole import.
        return any(not (paths.inside(path) and path.endswith(".py") and os.path.exists(path)) for path in changed)

    def close(self) -> None:
        for key, (host, report) in self._to_keep.items():
            if "libraries_are_usable" not in report.reply or not self._preloaded.keep_host(key, host, report):
                host.close()
        self._to_keep.clear()


def _joined(first: Trace, second: Trace) -> Trace:
    """A path counts as it was first found. A file that was found with two signatures has changed meanwhile."""
    phases = {name: second.phases.get(name, {}) | first.phases.get(name, {}) for name in first.phases | second.phases}
    for name, later in second.phases.items():
        for key, token in later.items():
            earlier = phases[name][key]
            if type(token) is int and type(earlier) is int and token != earlier:
                phases[name][key] = signature.UNKNOWN
    troubles = list(dict.fromkeys([*first.troubles, *second.troubles]))
    written, programs = second.written | first.written, first.programs | second.programs
    return second._replace(phases=phases, written=written, troubles=troubles, programs=programs)
