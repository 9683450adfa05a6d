"""Does to the project what a task did to its mirror. The engine then sorts the files, as after a local run.

Whatever is in the way goes through `project.removal`, so no byte is lost.
"""

from __future__ import annotations

import os
import shutil
from collections import Counter

from ensue import observations, paths
from ensue.cluster.protocol import Change
from ensue.errors import EnsueError
from ensue.execute.job import Job, Trace
from ensue.fingerprint import states
from ensue.fingerprint.files import Files, is_open_for_writing
from ensue.fingerprint.states import FOLDER, MISSING, SPECIAL, UNKNOWN
from ensue.observations import LISTED, READ
from ensue.observe.view import side_file_state
from ensue.plan.task import Task
from ensue.project import trash
from ensue.project.context import Project
from ensue.project.file_kinds import MarkedFolders, database_of, is_in_a_repository
from ensue.project.removal import Claim
from ensue.project.workspace import Workspace
from ensue.records import Entry, Origin, Unfinished
from ensue.store import trust


class Outputs:
    def __init__(
        self, project: Project, files: Files, task: Task, job: Job, trace: Trace, changes: dict[str, Change]
    ) -> None:
        """`files` gives every file's state by its content, whatever the setting `by_mtime` says."""
        self._project, self._files, self._task, self._job, self._trace = project, files, task, job, trace
        self._is_ignored = paths.matcher(job.ignore)
        self._marked = MarkedFolders()
        wanted = {path: change for path, change in sorted(changes.items()) if self._comes_back(path, change)}
        self._changes = {path: change for path, change in wanted.items() if self._has_a_place(path)}
        # These lie beside the project, where only a declared output may be written.
        self.strays = {path: change for path, change in wanted.items() if path not in self._changes}

    def _is_declared(self, path: str) -> bool:
        return any(path == one or (is_folder and paths.under(path, one)) for one, is_folder in self._job.outputs)

    def _has_a_place(self, path: str) -> bool:
        return paths.inside(path) or self._is_declared(path)

    def _comes_back(self, path: str, change: Change) -> bool:
        if change.state == SPECIAL:  # A pipe or a socket cannot travel.
            return False
        if self._is_declared(path) or path in self._job.kept:
            return True
        if is_in_a_repository(path) and path.endswith("/index"):  # Commands that only read rewrite it.
            return False
        tool_folder = os.path.basename(paths.tool_folder(path, self._job.cwd))
        if tool_folder and tool_folder not in paths.RUN_FOLDERS:  # It is a cache.
            return False
        if database_of(path):  # Merely reading a database makes and removes side files that hold nothing.
            return (side_file_state(path, change.before), side_file_state(path, change.state)) != (MISSING, MISSING)
        return True

    def digests(self) -> set[str]:
        changes = [*self._changes.values(), *self.strays.values()]
        return {states.digest_in(change.state) for change in changes if states.is_file(change.state)}

    def conflict(self) -> str:
        """Return a file that the task read and changed, and that has changed here meanwhile. One edit would be lost."""
        tokens = self._trace.phases.get("task", {})
        for path, change in self._changes.items():
            if change.is_appended or change.state == FOLDER or paths.tool_folder(path, self._job.cwd):
                continue
            went_by_it = READ + path in tokens or (path in self._trace.probed and not self._is_declared(path))
            if went_by_it and self._files.fresh(path)[1] not in (change.before, change.state):
                return path
        return ""

    def check(self) -> None:
        """Raise, before anything is written, if the task has changed what cannot be changed from a worker."""
        for path, change in self._changes.items():
            if not self._is_declared(path) and is_in_a_repository(path):
                raise _refusal(path, "lies in a Git repository")
            if not change.is_appended and self._is_in_use(path):
                raise _refusal(path, "another program here has open")
        # Only where a link lies matters, since nothing is written through one that comes back.
        shapes = {}
        for path, change in self._changes.items():
            state = self._files.fresh(path)[1] if change.state == MISSING else change.state
            if state != MISSING:
                shapes[path] = states.of_link("_") if states.is_link(state) else state
        if not self._may_own(shapes):
            culprits = (path for path, state in shapes.items() if not self._may_own({path: state}))
            raise _refusal(next(culprits, "a file behind a link"), "no task may own")

    def naming_the_mirror(self) -> str:
        """Return a file that contains the mirror's path."""
        return next((path for path, one in self._changes.items() if one.names_the_mirror and self._is_result(path)), "")

    def unsearchable(self) -> str:
        """Return a file that could not be searched for that path."""
        return next((path for path, one in self._changes.items() if one.is_unsearchable and self._is_result(path)), "")

    def _is_result(self, path: str) -> bool:
        """The mirror's path does no harm in a log, or in a tool's own files."""
        is_tools = paths.tool_folder(path, self._job.cwd) or self._marked.around(path)
        return self._is_declared(path) or not (self._changes[path].is_appended or is_tools or self._is_ignored(path))

    def _is_in_use(self, path: str) -> bool:
        """A program that has a file open, such as a database, would go on writing to the one that was replaced."""
        if self._is_declared(path) or not os.path.isfile(path):
            return False
        return is_open_for_writing(database_of(path) or path) and not self._project.ownership.current_claim(path)

    def _may_own(self, outputs: dict[str, str]) -> bool:
        declared = [(path, is_folder) for path, is_folder in self._job.outputs if is_folder or path in outputs]
        for path, is_folder in self._job.outputs:
            # A task owns what it makes beside an output, even where the project has a link to that folder.
            folder = os.path.dirname(path)
            if not is_folder and paths.inside(path) and not paths.under(os.path.realpath(folder), self._project.root):
                declared.append((folder, True))
        return trust.allowed(Entry({}, (), outputs, None, Origin("", "", "", 0.0)), declared)

    def place(self, workspace: Workspace, staged: dict[str, str]) -> Trace:
        """Move the fetched files into place, and return the trace that a local run would have given."""
        now = {path: self._files.fresh(path)[1] for path in self._changes}
        new = {
            path: change
            for path, change in self._changes.items()
            if change.state != now[path] or (change.is_appended and now[path] != MISSING)
        }
        appended = {path for path, change in new.items() if change.is_appended and states.is_file(now[path])}
        # A folder that was here already is not the task's, though it had to make it over there.
        found = {path for path, change in self._changes.items() if change.state == now[path] == FOLDER}
        trace = self._without({*found, *self.strays})
        trace.written.update({path: self._project.files.fresh(path)[1] for path in appended})
        for path in sorted(new.keys() - appended, reverse=True):
            self._make_way(workspace, path, new[path])
        self._journal(new, now)
        placer = _Placer(self._project, workspace, staged, [*new.values(), *self.strays.values()])
        for path, change in new.items():
            if path in appended:
                placer.append(path, change)
            elif change.state != MISSING:
                placer.install(path, change)
        for path in sorted(new, reverse=True):  # Folders come last, since one may be read-only.
            if new[path].state == FOLDER:
                os.chmod(path, new[path].mode | os.stat(path).st_mode & 0o2000)
        for path, change in self.strays.items():
            if states.is_file(change.state):
                placer.install(self.stray_folder() + os.path.abspath(path), change)
        return trace

    def stray_folder(self) -> str:
        return f"{trash.folder_for(self._task.name, self._project.run)}/outside"

    def _without(self, dropped: set[str]) -> Trace:
        """Return the trace without the writes to some paths, and without what the task saw of those writes."""
        written = {path: before for path, before in self._trace.written.items() if path not in dropped}
        if not dropped:
            return self._trace._replace(written=written)
        stray_folders = {os.path.dirname(path) for path in self.strays}
        tokens = {}
        for key, token in self._trace.phases.get("task", {}).items():
            path = observations.path_in(key)
            if key[0] == LISTED and path in stray_folders:
                continue
            if path not in dropped or (path in self.strays and token == self.strays[path].before):
                tokens[key] = token
        return self._trace._replace(written=written, phases={**self._trace.phases, "task": tokens})

    def _make_way(self, workspace: Workspace, path: str, change: Change) -> None:
        state, remover = self._project.files.fresh(path)[1], workspace.remover
        if state == FOLDER:
            if not remover.remove_folder(path) and change.state != MISSING:
                remover.rescue(path)
        elif state != MISSING:
            remover.discard(path, self._claim(path, change, state))

    def _claim(self, path: str, change: Change, state: str) -> Claim:
        """Say whose bytes a file holds. Those that are no task's are rescued."""
        project, job, name = self._project, self._job, self._task.name
        if claim := project.ownership.current_claim(path):
            return claim
        is_as_sent = self._files.fresh(path)[1] == change.before
        is_tools = paths.tool_folder(path, job.cwd) or self._marked.around(path)
        if is_as_sent and (job.overwritten.get(path) == state or (is_tools and not project.git.tracks(path))):
            return Claim(name, state)
        return Claim("", UNKNOWN)

    def _journal(self, new: dict[str, Change], now: dict[str, str]) -> None:
        """After a crash from here on, history must know which files the task has created."""
        job, created = self._job, {}
        for path, change in new.items():
            is_log = change.is_appended and not self._is_declared(path)
            if change.state == MISSING or now[path] != MISSING or is_log or self._is_ignored(path):
                continue
            if not paths.tool_folder(path, job.cwd) and not any(secret in path for secret in job.secrets):
                created[path] = change.state
        if created and job.name:
            self._project.history.journal(job.name, Unfinished(created))


class _Placer:
    """Puts fetched files where they belong. Several paths may have the same bytes."""

    def __init__(self, project: Project, workspace: Workspace, staged: dict[str, str], changes: list[Change]) -> None:
        self._project, self._workspace, self._staged = project, workspace, staged
        self._uses = Counter(states.digest_in(change.state) for change in changes)

    def append(self, path: str, change: Change) -> None:
        """Others may have added to a log since it was sent, so it is never replaced."""
        with open(self._staged[states.digest_in(change.state)], "rb") as source, open(path, "ab") as log:
            shutil.copyfileobj(source, log)
        self._project.files.forget(path)

    def install(self, path: str, change: Change) -> None:
        self._workspace.make_folder(path if change.state == FOLDER else os.path.dirname(path))
        if change.state == FOLDER:
            return
        draft = self._project.scratch("from-worker")
        os.makedirs(os.path.dirname(draft), exist_ok=True)
        if states.is_link(change.state):
            os.symlink(states.link_target(change.state), draft)
        else:
            digest = states.digest_in(change.state)
            self._uses[digest] -= 1
            if self._uses[digest]:
                shutil.copyfile(self._staged[digest], draft)
            else:
                os.replace(self._staged[digest], draft)
            os.chmod(draft, change.mode)
            os.utime(draft, ns=(change.mtime, change.mtime))
        self._workspace.remover.install(draft, path)


def _refusal(path: str, why: str) -> EnsueError:
    return EnsueError(
        f"it changed {path}, which {why}, so nothing of it comes back from the worker; run the task without "
        "--cluster, or with shared_disk"
    )
