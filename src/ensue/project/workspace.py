"""Clears a task's old outputs, makes room for new ones, and restores them. `removal` does the removing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterable

from ensue import paths
from ensue.errors import EnsueError
from ensue.fingerprint import signature, states
from ensue.fingerprint.digest import of_bytes
from ensue.fingerprint.states import FOLDER, MISSING, SPECIAL
from ensue.formats import frames
from ensue.plan.task import Task
from ensue.project import trash
from ensue.project.context import Project
from ensue.project.file_kinds import SIDE_FILES, FileKind, LoneSideFiles, MarkedFolders
from ensue.project.locks import log_path, stderr_path
from ensue.project.made_folders import MadeFolders
from ensue.project.removal import Claim, Move, Remover
from ensue.records import Entry, States, Unfinished

_NOBODYS = Claim("", states.UNKNOWN)


class Workspace:
    def __init__(self, project: Project, say: Callable[[str], None]) -> None:
        self._project, self._files, self._say = project, project.files, say
        self.remover = Remover(project.store, project.files, project.run, self._is_a_tasks_folder)
        self.has_trashed = False
        self.made_folders = MadeFolders()
        self._staged = 0
        self._lone_side_files = LoneSideFiles()

    def _is_a_tasks_folder(self, folder: str) -> bool:
        return bool(self._project.ownership.producer(folder) or self._project.graph.producers.of(folder))

    def announce(self, moves: Iterable[Move]) -> None:
        """Tell the user of each rescue, and once for each task of what went to the trash."""
        trashed: dict[str, None] = {}
        for move in moves:
            if move.task:
                trashed[move.task] = None
            else:
                where = os.path.abspath(move.target)
                self._say(f"{move.path} was in the way, and may hold work of yours: rescued to {where}")
        for task in trashed:
            self.has_trashed = True
            folder = trash.folder_for(task, self._project.run)
            self._say(f"what '{task}' made before is in no cache, so it is now in {folder}")

    def clear_outputs(self, name: str, spare: Collection[str] = ()) -> None:
        """Remove the outputs that a task made. Its by-products stay until a task asks for them."""
        graph, ownership = self._project.graph, self._project.ownership
        claims = ownership.claims(name, spare)
        given = {path for _, path in graph[name].spec.inputs} if claims and name in graph else set()
        for path in sorted(claims, reverse=True):
            if path not in given and ownership.is_output_of(name, path):
                self._remove(path, claims[path])

    def clean(self, name: str) -> list[str]:
        """Remove a task's outputs and by-products. Returns those that stay because someone has edited them."""
        ownership, marked, edited = self._project.ownership, MarkedFolders(), []
        for path, claim in sorted(ownership.claims(name).items(), reverse=True):
            state = self._files.fresh(path)[1]
            if state not in (MISSING, FOLDER, claim.state) and not ownership.is_amended(path, name):
                edited.append(path)
            elif ownership.kind(path, claim, marked) in (FileKind.OUTPUT, FileKind.BY_PRODUCT):
                self._remove(path, claim)
        return edited

    def _remove(self, path: str, claim: Claim) -> None:
        graph, ownership = self._project.graph, self._project.ownership
        state = self._files.fresh(path)[1]
        if state == MISSING:
            return
        if state == FOLDER:
            if claim.task not in graph or graph.producers.folders.get(path, [claim.task]) == [claim.task]:
                self.remover.remove_folder(path)
        elif ownership.producer(path) in (claim.task, None) or ownership.is_amended(path, claim.task):
            self._discard(path, claim if claim.state == state else ownership.current_claim(path) or claim)

    def _discard(self, path: str, claim: Claim) -> None:
        self.remover.discard(path, claim)
        self._discard_side_files(path)

    def _discard_side_files(self, database: str, spare: Collection[str] = ()) -> None:
        """A journal must not outlive its database, or it would be applied to the next one."""
        ownership = self._project.ownership
        for ending in SIDE_FILES:
            path = database + ending
            if not os.access(path, os.F_OK) or path in spare or os.path.isdir(path):
                continue
            producer = ownership.producer(path)
            if not (producer and ownership.is_output_of(producer, path)):
                self._files.forget(path)
                self.remover.discard(path, ownership.current_claim(path) or _NOBODYS)

    def make_way(self, path: str) -> None:
        """Take away whatever is at a path, losing nothing."""
        project = self._project
        state = self._files.fresh(path)[1]
        if state == SPECIAL and not paths.inside(path):
            raise EnsueError(f"the output {path} is a device or a pipe; name a file")
        if state == FOLDER:
            for inner in sorted((one for one in project.history.owners if paths.under(one, path)), reverse=True):
                self._files.forget(inner)
                if claim := project.ownership.current_claim(inner):
                    self._remove(inner, claim)
            if os.path.lexists(path) and not self.remover.remove_folder(path):
                self.remover.rescue(path)
        elif state != MISSING:
            self._discard(path, project.ownership.current_claim(path) or _NOBODYS)

    def make_folder(self, folder: str) -> None:
        if not folder or os.access(folder + "/.", os.W_OK):
            return
        if not os.path.isdir(folder):
            self.make_folder(os.path.dirname(folder))
            if os.path.islink(folder) and not os.path.exists(folder):
                target = os.readlink(folder)
                raise EnsueError(f"{folder} is a link to {target}, which does not exist; create that, or remove it")
            self.make_way(folder)
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
                self.made_folders.add(folder)
            self._files.forget(folder)
        elif self._is_a_tasks_folder(folder):
            os.chmod(folder, os.stat(folder).st_mode | 0o700)

    def prepare(self, task: Task, spare: Collection[str] = ()) -> None:
        """Make the folders of the declared outputs, with nothing where a file is to go."""
        for output in task.spec.outputs:
            self.make_folder(output.path if output.is_folder else os.path.dirname(output.path))
            if not output.is_folder and output.path not in spare:
                self.make_way(output.path)
                if output.temporary or self._lone_side_files.may_lie_beside(output.path):
                    self._discard_side_files(output.path)
        for path in task.spec.options.state:
            self.make_folder(os.path.dirname(path))

    def restore(self, task: Task, entry: Entry) -> dict[str, int] | None:
        """Put an entry's outputs in place, and return their times. If any cannot be had, touch nothing."""
        wanted = entry.outputs
        if entry.temporary:
            wanted = {path: state for path, state in wanted.items() if path not in entry.temporary}
        differing = {path: wanted[path] for path in sorted(wanted) if self._files.fresh(path)[1] != wanted[path]}
        staged = self._stage(differing, entry)
        if staged is None:
            return None
        record = self._project.history.record(task.name)
        # A file that comes back with the bytes that it last had here gets its old time, and the others get one time.
        had, old_times = (record.entry.outputs, record.times) if record else ({}, {})
        times = {path: time for path, time in old_times.items() if had.get(path) == wanted.get(path)}
        now = signature.tick() - 1
        for path, state in differing.items():
            if path not in times and states.is_file(state):
                times[path] = now
        self.clear_outputs(task.name, spare=wanted)
        self._clear_places(differing)
        undeclared = differing.copy()
        for output in task.spec.outputs:
            undeclared.pop(output.path, None)
        if undeclared:
            self._project.history.journal(task.name, Unfinished(undeclared))
        self._place(differing, staged, entry, times)
        self.restore_logs(task.name, entry)
        return times

    def restore_files(self, wanted: States, entry: Entry) -> bool:
        """Put back some of an entry's outputs, if the cache has them all."""
        staged = self._stage(wanted, entry)
        if staged is not None:
            self._clear_places(wanted)
            self._place(wanted, staged, entry, dict.fromkeys(wanted, signature.tick() - 1))
        return staged is not None

    def _stage(self, wanted: States, entry: Entry) -> dict[str, str] | None:
        """Copy the blobs to scratch files, so that all are checked before the project is touched."""
        for digest, data in entry.inline.items():
            if of_bytes(data) != digest:
                return None
        staged = {}
        for path, state in wanted.items():
            if states.is_file(state) and states.digest_in(state) not in entry.inline:
                self._staged += 1
                staged[path] = self._project.scratch(f"restore-{self._staged}")
                if not self._write(staged[path], state, entry.modes.get(path), entry):
                    return None
        return staged

    def _clear_places(self, wanted: States) -> None:
        for path in wanted:
            if self._files.state(path) != MISSING and (wanted[path] != FOLDER or not os.path.isdir(path)):
                self.make_way(path)

    def _place(self, wanted: States, staged: dict[str, str], entry: Entry, times: dict[str, int]) -> None:
        for path, state in wanted.items():
            self.make_folder(path if state == FOLDER else path.rpartition("/")[0])
            if state != FOLDER:
                if self._lone_side_files.may_lie_beside(path):
                    self._discard_side_files(path, spare=entry.outputs)
                self._place_file(path, state, staged.get(path), entry, times.get(path, 0))
        # Folders come last, since one may be read-only, and may have been opened up on the way.
        for path, state in sorted(entry.outputs.items(), reverse=True) if FOLDER in entry.outputs.values() else ():
            if state == FOLDER and (path in wanted or path in entry.modes) and os.path.isdir(path):
                os.chmod(path, entry.modes.get(path, states.usual_mode(FOLDER)) | os.stat(path).st_mode & 0o2000)

    def _place_file(self, path: str, state: str, staged: str | None, entry: Entry, time: int) -> None:
        if states.is_link(state):
            os.symlink(states.link_target(state), path)
            return self._files.forget(path)
        if staged:
            self.remover.install(staged, path)
        else:
            try:
                self._write(path, state, entry.modes.get(path), entry)
            except FileExistsError:
                self.make_way(path)
                self._write(path, state, entry.modes.get(path), entry)
        os.utime(path, ns=(time, time))
        self._files.written(path, state, time)

    def _write(self, path: str, state: str, mode: int | None, entry: Entry) -> bool:
        """Create a file, never over another. Returns False if its blob is missing or damaged."""
        mode = states.usual_mode(state) if mode is None else mode & 0o777
        descriptor = frames.create(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            os.fchmod(descriptor, mode)
            digest = states.digest_in(state)
            if digest not in entry.inline:
                return self._project.store.copy_out(digest, descriptor)
            frames.write_all(descriptor, entry.inline[digest])
            return True
        finally:
            os.close(descriptor)

    def remove_logs(self, name: str) -> None:
        log = log_path(name)
        if os.access(log, os.F_OK):  # Most tasks print nothing, and this is quicker than an exception.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(log)
                os.unlink(stderr_path(log))

    def restore_logs(self, name: str, entry: Entry) -> None:
        self.remove_logs(name)
        if entry.log:
            self._write(log_path(name), entry.log, None, entry)
        if entry.log and entry.stderr:
            self._write(stderr_path(log_path(name)), entry.stderr, None, entry)

    def pass_logs(self, old: str, new: str) -> None:
        with contextlib.suppress(OSError):
            os.replace(log_path(old), log_path(new))
            os.replace(stderr_path(log_path(old)), stderr_path(log_path(new)))
