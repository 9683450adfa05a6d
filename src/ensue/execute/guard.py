"""Stands between a running task and the disk.

It removes an old by-product just before the task would use it, journals what the task creates, and saves a file of the
user's that the task is about to replace.
"""

from __future__ import annotations

import contextlib
import os
import stat as modes
from functools import cached_property
from typing import Any

from ensue import paths
from ensue.execute import bytecode
from ensue.execute.job import Interventions, Job, Site, Trace
from ensue.execute.supply import SupplyClient
from ensue.fingerprint import signature
from ensue.fingerprint.files import Files
from ensue.fingerprint.states import FOLDER, MISSING, UNKNOWN
from ensue.formats import codec, frames
from ensue.project.aliases import Aliases
from ensue.project.file_kinds import MarkedFolders, database_of, is_in_a_repository
from ensue.project.removal import Claim, Remover
from ensue.records import Unfinished
from ensue.store.local import Store
from ensue.trace.recorder import Memory, Recorder, Use
from ensue.trace.scope import Scope, tool_caches
from ensue.trace.supply import Supplier


class CannotRescue(Exception):
    pass


class Guard:
    """The hooks of one task's recorder."""

    def __init__(self, site: Site, job: Job, files: Files, store: Store) -> None:
        self._site, self._job, self._files = site, job, files
        self._remover = Remover(store, files, site.run, job.leftovers.__contains__)
        self._declared = {path for path, _ in job.outputs}
        self._folders = [path for path, is_folder in job.outputs if is_folder]
        self._kept = set(job.kept)
        self._leftovers = {path: Claim(*claim) for path, claim in job.leftovers.items()}
        self._read: set[str] = set()
        self._last_use: tuple[str, Use] = ("", "change")
        self._created: dict[str, None] = {}
        self._edits = False
        self._copies: dict[str, tuple[str, int]] = {}  # Where each saved file is, and the signature that it had.
        self._unlinked: set[str] = set()  # The saved files that the task removed, and did not overwrite first.
        self.removed: list[str] = []  # The old by-products that it has taken away.
        self._met: dict[str, str] = {}
        self._marked = MarkedFolders()
        self.is_watchful = bool(job.leftovers or site.supplied)

    @cached_property
    def _aliases(self) -> Aliases:
        return Aliases([(path, True) for path in (*self._folders, *self._job.state)], self._site.root)

    @cached_property
    def _leftovers_by_folder(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in self._leftovers:
            found.setdefault(path.rpartition("/")[0] or ".", []).append(path)
        return found

    def before_use(self, path: str, how: Use) -> bool:
        """Remove what the task must not find at a project path, and return whether there was any."""
        self._last_use = path, how
        if how == "read":
            self._read.add(path)
            if "__pycache__/" in path and bytecode.is_stale(path):
                self._remover.remove_derived(path)
                return True
        if not self._leftovers:
            return False
        count = len(self.removed)
        self._meet(path, how)
        for entry in self._leftovers_by_folder.get(path, ()) if how == "list" else ():
            self._meet(entry, "list")
        return len(self.removed) > count

    def _meet(self, path: str, how: Use) -> None:
        claim = self._leftovers.pop(path, None)
        if claim is None:
            return
        if claim.state != FOLDER:
            if claim.state in (self._files.fresh(path)[1], UNKNOWN):  # Otherwise it has just become the user's.
                self._remover.discard(path, claim)
                self.removed.append(path)
        elif claim.task == self._job.name:
            # The task may be about to add a dated folder to it. Only its end shows whether this one misled it.
            self._met[path] = how
        else:
            for entry in self._leftovers_by_folder.get(path, ()):
                self._meet(entry, how)
            if self._remover.remove_folder(path):
                self.removed.append(path)

    def before_change(self, path: str, stat: os.stat_result | None) -> None:
        if not self._job.name or path in self._declared:
            return
        real, path = path, self._aliases.declared_form(path)
        in_folder = any(paths.under(path, folder) for folder in self._folders)
        if path in self._declared or path in self._kept or not (in_folder or self._is_ordinary(path)):
            return
        how = self._last_use[1] if self._last_use[0] == real else "change"
        if how == "append" and not in_folder:
            return
        if stat is None:
            self._created[path] = None
            self._journal(Unfinished({path: UNKNOWN}))
        elif in_folder and how != "append":
            self._save(path, stat, how == "remove")
        elif not in_folder:
            self._edits = True
            # A task that reads a file and then changes it does what its user asked for, as by hand.
            if real not in self._read and not modes.S_ISDIR(stat.st_mode) and not database_of(path):
                if self._job.refusal or self._job.overwritten.get(path) != self._files.fresh(path)[1]:
                    self._save(path, stat, how == "remove")

    def _is_ordinary(self, path: str) -> bool:
        """Tell whether a path outside the output folders can hold a by-product, or a file of the user's."""
        if path[0] == "/" or is_in_a_repository(path) or paths.tool_folder(path, self._job.cwd):
            return False
        return not any(paths.under(path, folder) for folder in self._job.state) and not self._marked.around(path)

    def _save(self, path: str, stat: os.stat_result, is_to_be_unlinked: bool = False) -> None:
        if path in self._copies or path in self._kept or path in self._created:
            return
        if modes.S_ISDIR(stat.st_mode):
            for entry in os.scandir(path):
                self._save(entry.path, entry.stat(follow_symlinks=False))
        elif modes.S_ISREG(stat.st_mode) or modes.S_ISLNK(stat.st_mode):
            try:
                copy = self._remover.rescue_copy(path, is_to_be_unlinked)
            except OSError as error:
                raise CannotRescue(
                    f"it would overwrite {path}, which could not be saved first: {error.strerror}"
                ) from None
            self._copies[path] = copy, signature.of_stat(stat)
            if is_to_be_unlinked:
                self._unlinked.add(path)

    def rescue_all(self) -> None:
        """For a task that cannot be watched, save now whatever it might overwrite."""
        for path in self._folders:
            self._save(path, os.stat(path))

    def first_read(self, key: str) -> None:
        """For work that can resume, a kill must leave enough to tell whether its inputs have changed since."""
        if self._job.resumes:
            path = self._aliases.declared_form(key[1:])
            if not any(paths.under(path, folder) for folder in self._folders):
                self._journal(Unfinished(observed={key: self._files.fresh(key[1:])[1]}))

    def findings(self, recorder: Recorder) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the fields of the task's `Trace` and `Interventions`."""
        trace = Trace(recorder.phases, recorder.written, list(recorder.troubles), **recorder.usage())
        return tuple(trace), tuple(self.interventions())

    def interventions(self) -> Interventions:
        moves = [tuple(move) for move in self._remover.take_moves()]
        return Interventions(moves, self._needed_copies(), self.removed, self._met)

    def _needed_copies(self) -> dict[str, str]:
        """Drop the copies of files that still have their bytes, or that the task removed as it would by hand."""
        needed = {}
        for path, (copy, signed) in self._copies.items():
            state = "" if signature.of_path(path) == signed else self._files.fresh(path)[1]
            in_folder = any(paths.under(path, folder) for folder in self._folders)
            is_just_removed = state == MISSING and path in self._unlinked and not in_folder
            if not state or is_just_removed or state == self._files.fresh(copy)[1]:
                self._remover.drop_copy(copy)
            else:
                needed[path] = copy
        return needed

    def abandon(self) -> None:
        """The engine has died: leave the states of what the task made, so that it is not taken for the user's."""
        if self._edits:  # What it made may be all that is left of a source, so let that be rescued.
            return
        found = {path: self._files.fresh(path)[1] for path in (*self._created, *self._declared)}
        self._journal(Unfinished({path: state for path, state in found.items() if state != MISSING}))

    def _journal(self, unfinished: Unfinished) -> None:
        if not self._site.journal or not self._job.name:
            return
        if any(secret in path for secret in self._job.secrets for path in unfinished.outputs):
            return
        with contextlib.suppress(OSError), open(self._site.journal, "ab", buffering=0) as file:
            file.write(frames.frame(codec.unfinished_frame(self._job.name, unfinished, self._site.run)))


class Recorders:
    """Makes a recorder and a guard for each job, and keeps what they can share."""

    def __init__(self, site: Site, scratch: str) -> None:
        self._site, self._scratch = site, scratch
        self.files = Files(paths.matcher(site.by_mtime) if site.by_mtime else None)
        self.store = Store(site.cache_dir, site.cache_size)
        self._memories: dict[tuple[object, ...], Memory] = {}
        self._epoch = ""
        self._tool_caches: tuple[object, tuple[str, ...]] = (None, ())  # For the variables of the last job.

    def forget(self) -> None:
        for memory in self._memories.values():
            memory.familiar.clear()

    def start(self, job: Job, search: list[str]) -> tuple[Recorder, Guard]:
        if job.epoch != self._epoch:
            self.forget()
            self._epoch = job.epoch
        if self._tool_caches[0] is not job.env:
            self._tool_caches = job.env, tuple(tool_caches(job.env))
        kind = (job.kind == "command", tuple(search), tuple(job.ignore), self._tool_caches[1])
        if kind not in self._memories:
            private = [self._scratch, self._site.cache_dir, *self._tool_caches[1]]
            self._memories[kind] = Memory(
                Scope(self._site.root, private, job.ignore, job.kind != "command"), self.files
            )
        guard = Guard(self._site, job, self.files, self.store)
        recorder = Recorder(self._memories[kind], search, guard)
        if self._site.supplied:
            recorder.supplier = Supplier(self._site.supplied, recorder.observations.resolver, SupplyClient().fetch)
        return recorder, guard
