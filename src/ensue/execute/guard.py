"""Stands between a task and the disk: journals what it creates, and saves what it is about to overwrite."""

from __future__ import annotations

import contextlib
import os
import stat as modes

from ensue import paths
from ensue.execute.job import Job, Site
from ensue.fingerprint import signature
from ensue.fingerprint.files import MISSING, UNKNOWN, Files
from ensue.formats import frames
from ensue.trace.recorder import Memory, Recorder, Use, source_of
from ensue.trace.scope import Scope


class Guard:
    def __init__(self, site: Site, job: Job, files: Files) -> None:
        self._site, self._job, self._files = site, job, files
        self._declared = {path for path, _ in job.outputs}
        self._folders = {
            paths.normal(os.path.realpath(path), site.root): path for path, folder in job.outputs if folder
        }
        self._kept = set(job.kept)
        self._created: list[str] = []
        self._edits = False
        self._copies: dict[str, tuple[str, int]] = {}

    def _in_output_folder(self, path: str) -> str | None:
        for real, declared in self._folders.items():
            if paths.under(path, real):
                return path if real == declared else declared + path[len(real) :]
        return None

    def before_use(self, path: str, how: Use) -> bool:
        """Remove what the task must not find at a project path, and return whether there was any."""
        if how == "read" and path.endswith(".pyc"):
            return remove_if_stale(f"{self._site.root}/{path}")
        return False

    def before_change(self, path: str, stat: os.stat_result | None) -> None:
        mine = self._in_output_folder(path) if self._folders else None
        if ".git" in path.split("/") or not self._job.name:
            return
        if stat is None:
            if path not in self._declared and (mine or path[0] != "/"):
                self._created.append(mine or path)
                self._journal({mine or path: UNKNOWN})
        elif mine and mine not in self._kept and mine not in self._declared:
            self._rescue(mine, stat)
        elif not mine and path[0] != "/" and path not in self._kept:
            self._edits = True

    def _rescue(self, path: str, stat: os.stat_result) -> None:
        import shutil

        if modes.S_ISDIR(stat.st_mode):
            for entry in os.scandir(path):
                if entry.path not in self._kept and entry.path not in self._copies and entry.path not in self._created:
                    self._rescue(entry.path, entry.stat(follow_symlinks=False))
        elif path not in self._copies and (modes.S_ISREG(stat.st_mode) or modes.S_ISLNK(stat.st_mode)):
            try:
                shutil.copy2(path, target := paths.rescue_place(path, self._site.run), follow_symlinks=False)
            except OSError as error:
                raise CannotRescue(
                    f"it would overwrite {path}, which could not be saved first: {error.strerror}"
                ) from None
            self._copies[path] = target, signature.of_stat(stat)

    def rescue_all(self) -> None:
        """For a task that cannot be watched, save now whatever it might overwrite."""
        for path in self._folders.values():
            self._rescue(path, os.stat(path))

    def first_read(self, key: str) -> None:
        """For work that can resume, a kill must leave enough to tell whether its inputs have changed since."""
        if self._job.resumes and self._in_output_folder(key[1:]) is None:
            self._journal({"\0" + key: self._files.fresh(key[1:])[1]})

    def rescued(self) -> dict[str, str]:
        """Return where each replaced file's old bytes are. Copies of files that still have theirs are dropped."""
        replaced = {}
        for path, (copy, signed) in self._copies.items():
            now = signature.of_path(path)
            if now == signed or self._files.fresh(path)[1] == self._files.fresh(copy)[1]:
                os.unlink(copy)
                with contextlib.suppress(OSError):
                    os.removedirs(os.path.dirname(copy))
                copy = ""
            if now != signed:
                replaced[path] = copy
        return replaced

    def abandon(self) -> None:
        """The engine has died: leave the states of what the task made, so that it is not taken for the user's."""
        if self._edits:  # what it made may be all that is left of a source, so let that be rescued
            return
        states = {path: self._files.fresh(path)[1] for path in (*self._created, *self._declared)}
        self._journal({path: state for path, state in states.items() if state != MISSING})

    def _journal(self, states: dict[str, str]) -> None:
        if self._site.journal and self._job.name:
            with contextlib.suppress(OSError), open(self._site.journal, "ab", buffering=0) as file:
                file.write(frames.frame({"left": {self._job.name: states}, "by": self._site.run}))


class CannotRescue(Exception):
    pass


class Observer:
    """Makes a recorder for each job, and keeps what they can share."""

    def __init__(self, site: Site, scratch: str) -> None:
        self._site, self._scratch = site, scratch
        self.files = Files(paths.matcher(site.by_mtime) if site.by_mtime else None)
        self._memories: dict[tuple[object, ...], Memory] = {}
        self._epoch = ""

    def forget(self) -> None:
        for memory in self._memories.values():
            memory.familiar.clear()
            memory.merged.clear()

    def start(self, job: Job, search: list[str]) -> tuple[Recorder, Guard]:
        if job.epoch != self._epoch:
            self.forget()
        kind, self._epoch = (job.kind == "command", *search, "", *job.ignore), job.epoch
        if kind not in self._memories:
            scope = Scope(self._site.root, [self._scratch, self._site.cache_dir], job.ignore, job.kind != "command")
            self._memories[kind] = Memory(scope, self.files)
        guard = Guard(self._site, job, self.files)
        return Recorder(self._memories[kind], search, guard), guard


def remove_if_stale(bytecode: str) -> bool:
    """Remove bytecode unless it is newer than its source: Python trusts size and whole seconds."""
    source = source_of(bytecode)
    with contextlib.suppress(OSError):
        written = os.stat(source)
        if source != bytecode and os.stat(bytecode).st_mtime_ns <= max(written.st_mtime_ns, written.st_ctime_ns):
            os.unlink(bytecode)
            return True
    return False


def remove_all_stale(places: paths.Places) -> None:
    """The same in advance, for commands whose opens cannot be seen."""
    for folder, folders, names in os.walk(places.root):
        folders[:] = [] if "pyvenv.cfg" in names else [name for name in folders if name[0] != "."]
        if folder.endswith("/__pycache__") and paths.inside(places.portable(folder)):
            for name in names:
                remove_if_stale(f"{folder}/{name}")
