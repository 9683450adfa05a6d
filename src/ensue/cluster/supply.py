"""Brings a mirror up to date for one job, path by path, just before the task reaches each.

A mirror holds whatever earlier jobs were sent. None of that is trusted until this job has heard of it from the caller.
All paths here are the absolute ones of the caller's machine.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from ensue import paths
from ensue.cluster.mirror import Mirror
from ensue.cluster.protocol import Inputs, Need, Resend, SentFile
from ensue.errors import EnsueError
from ensue.fingerprint.states import FOLDER, MISSING, SPECIAL, UNKNOWN
from ensue.trace.calltable import Action


class Supply:
    def __init__(self, mirror: Mirror, leftovers: Iterable[str], ask: Callable[[Need | Resend], Inputs | None]) -> None:
        """`leftovers` are old by-products, of whose use the caller must hear. `ask` gives None if the job is ending."""
        self._mirror, self._ask = mirror, ask
        self._leftovers = set(leftovers)
        # The state that each path had for the caller. From then on it is the task's to change, and is left alone.
        self._known = dict.fromkeys(["/", mirror.root, *paths.parents(mirror.root)], FOLDER)
        self._entries: dict[str, dict[str, str]] = {}
        self._shown: set[str] = set()  # The folders that list what the caller's do.
        self._listed: set[str] = set()  # Those of which the caller knows that the task has listed them.
        self._whole: set[str] = set()  # Those that were sent with all that is in them.
        self.left_the_project = False

    def before(self, path: str) -> str:
        """Return the state that a path had before the task."""
        return MISSING if self._is_tasks_own(path) else self._known.get(path, UNKNOWN)

    def take(self, inputs: Inputs | None) -> bool:
        """Put files in place. Returns False if the caller has given up."""
        while inputs is not None and not self._place(inputs):
            inputs = self._ask(Resend())
        return inputs is not None

    def _place(self, inputs: Inputs) -> bool:
        for path in inputs.removed:
            self._leftovers.discard(path)
            self._known[path] = MISSING
            self._mirror.remove(path)
        for path, file in sorted(inputs.files.items()):
            if path not in self._known and not self._is_tasks_own(path):
                if not self._mirror.place(path, file):
                    return False
                self._known[path] = file.state
                self.left_the_project |= not paths.under(path, self._mirror.root)
        for folder, listing in sorted(inputs.listings.items()):
            self._entries[folder] = listing.entries
            if listing.is_to_show and folder not in self._shown:
                self._mirror.show(folder, listing.entries, self._known)
                self._shown.add(folder)
        return True

    def fetch(self, real: str, action: Action, is_observed: bool) -> bool:
        """Get a path of the mirror ready for a call. Returns whether the disk may have changed."""
        path = self._mirror.callers(real)
        if self._mirror.is_ensues(path) or self._is_tasks_own(path):
            return False
        has_changed = self._fetch(path, action, is_observed)
        if action == "open" and self._known.get(path) == SPECIAL and self._mirror.is_as_placed(path):
            raise EnsueError(f"it opens {path}, a pipe or a device, which cannot travel; run it without --cluster")
        return has_changed

    def _fetch(self, path: str, action: Action, is_observed: bool) -> bool:
        was_known = path in self._known
        is_leftover = is_observed and path in self._leftovers
        if not was_known and not is_leftover:
            self._settle_by_listing(path)
        if path in self._known and not is_leftover and not self._needs_contents(path, action, is_observed):
            return not was_known
        inputs = self._ask(Need(path, action, is_observed))
        self.take(inputs)
        if is_observed:
            self._leftovers.discard(path)
        if is_observed and action == "list":
            self._listed.add(path)
        if inputs and action == "rename":
            self._whole.update(folder for folder in inputs.listings if paths.under(folder, path))
        return True

    def _is_tasks_own(self, path: str) -> bool:
        """Where the caller has no folder, whatever the mirror has in one was put there by the task."""
        return any(self._known.get(folder, FOLDER) != FOLDER for folder in paths.parents(path))

    def _settle_by_listing(self, path: str) -> None:
        """The listing of its folder says all there is to say of a path, unless that is a regular file."""
        folder, name = os.path.split(path)
        state = self._entries[folder].get(name, MISSING) if folder in self._entries else UNKNOWN
        if state == UNKNOWN:
            return
        if folder in self._shown:
            self._known[path] = state
        else:
            self._place(Inputs({path: SentFile(state)}))

    def _needs_contents(self, path: str, action: Action, is_observed: bool) -> bool:
        if self._known[path] != FOLDER or path in self._whole:
            return False
        if action == "list" and is_observed and self._leftovers and path not in self._listed:
            return True
        return action == "rename" or (action in ("list", "remove") and path not in self._shown)
