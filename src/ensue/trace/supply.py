"""On a cluster's worker, a task's files arrive as it asks for them. Each of its calls waits here until they have."""

from __future__ import annotations

from collections.abc import Callable

from ensue import paths
from ensue.trace.calltable import Action
from ensue.trace.resolver import Resolver

# It is told a real path, what is about to be done there, and whether that counts as an observation.
# It returns whether it has changed the disk.
Fetch = Callable[[str, Action, bool], bool]


class Supplier:
    """Has every path below one folder fetched before one task's call reaches it."""

    def __init__(self, folder: str, resolver: Resolver, fetch: Fetch) -> None:
        self._folder, self._resolver, self._fetch = folder, resolver, fetch
        self._asked: set[tuple[str, Action, bool]] = set()

    def supply(self, path: str, follow: bool, action: Action, is_observed: bool = True) -> None:
        """Fetch all on the way to an absolute path. Each new folder or link may show more of the way."""
        while self._fetch_next(path.rstrip("/"), follow, action, is_observed):
            self._resolver.reset()

    def _fetch_next(self, path: str, follow: bool, action: Action, is_observed: bool) -> bool:
        trail = self._resolver.trail(path, follow)
        for stop in trail:
            real = stop[0]
            if not paths.under(real, self._folder):
                continue
            for folder in reversed(list(paths.parents(real))):
                if self._fetch_once(folder, "examine", False):
                    return True
            if self._fetch_once(real, action if stop is trail[-1] else "examine", is_observed):
                return True
        return False

    def _fetch_once(self, real: str, action: Action, is_observed: bool) -> bool:
        question = real, action, is_observed
        if question in self._asked or not paths.under(real, self._folder):
            return False
        self._asked.add(question)
        return self._fetch(*question)
