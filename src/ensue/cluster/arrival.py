"""Puts what a task made on a worker into the project. It may write only what the task may own."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from typing import TYPE_CHECKING

from ensue import paths
from ensue.engine.graph import Node
from ensue.errors import EnsueError
from ensue.execute.job import Job, Report
from ensue.fingerprint.files import FOLDER, MISSING, Files
from ensue.records import Entry, Origin, is_file
from ensue.store.trust import allowed

if TYPE_CHECKING:
    from ensue.engine.session import Session


class Arrival:
    def __init__(
        self, session: Session, files: Files, node: Node, job: Job, report: Report, made: dict[str, tuple[str, int]]
    ) -> None:
        """Raises, before anything is written, if the task has changed what is not its own."""
        self._session, self._files, self._node, self._report = session, files, node, report
        self._declared, self._kept = dict(job.outputs), set(job.kept)
        self._made = {
            path: change
            for path, change in sorted(made.items())
            # A pipe or a socket cannot travel. Git's index and SQLite's are rewritten by commands that only read.
            if change[0] != report.written.get(path)
            and (len(change[0]) > 1 or change[0] in (FOLDER, MISSING))
            and path != ".git/index"
            and not (path.endswith("-shm") and os.path.exists(path) and path not in self._kept)
        }
        for path, (state, _) in self._made.items():
            if ".git" in path.split("/"):
                raise _refusal(path, "lies in a Git repository")
            if not self._is_its_own(path) and self._files.fresh(path)[1] not in (MISSING, state):
                other = session.world.stranger(path)
                raise _refusal(path, f"'{other}' makes" if other else "is not its output")
        # Only where a link lies matters: nothing is written through one that comes back.
        shapes = {
            path: "l:_" if shape[:2] == "l:" else shape
            for path, (state, _) in self._made.items()
            if (shape := files.state(path) if state == MISSING else state) != MISSING
        }
        # A task owns what it makes beside an output, even where the project has a link to that folder.
        beside = [os.path.dirname(path) for path, folder in job.outputs if not folder and paths.inside(path)]
        linked = [one for one in beside if not paths.under(os.path.realpath(one), session.root)]
        declared = [*job.outputs, *((folder, True) for folder in linked)]

        def passes(outputs: dict[str, str]) -> bool:
            entry = Entry({}, (), outputs, None, Origin("", "", "", 0.0))
            return allowed(entry, [one for one in declared if one[1] or one[0] in outputs])

        if not passes(shapes):
            culprits = (path for path, shape in shapes.items() if not passes({path: shape}))
            raise _refusal(next(culprits, "a file behind a link"), "no task may own")

    def _is_its_own(self, path: str) -> bool:
        world, history = self._session.world, self._session.history
        if path in self._declared or path in self._kept:
            return True
        owner = world.maker(path)
        if owner and not world.is_claimed(path, owner):  # it passes from one task to another
            return history.owned(owner, history.record(owner)).get(path) == self._files.state(path)
        return any(map(self._declared.get, (*paths.parents(path), "."))) and not world.stranger(path)

    def digests(self) -> set[str]:
        return {state[:64] for state, _ in self._made.values() if is_file(state)}

    def place(self, staged: dict[str, str]) -> Report:
        """Move the fetched files into place, and return the report that a local run would have given."""
        session, name = self._session, self._node.name
        new = {path: state for path, (state, _) in self._made.items() if self._files.fresh(path)[1] != state}
        owned = {path: state for path, state in new.items() if state != MISSING}
        if owned and not self._node.spec.options.get("effect"):
            session.history.journal(name, owned)
        rescued = {}
        for path in sorted(new, reverse=True):
            now = self._files.fresh(path)[1]
            if now == FOLDER and not os.listdir(path):
                os.rmdir(path)
            elif now not in (MISSING, FOLDER) and path in self._kept:
                os.unlink(path)
            elif now != MISSING and (now != FOLDER or path in owned):
                session.workspace.rescue(path)
                rescued[path] = ""
        uses = Counter(state[:64] for state in owned.values())
        for path, state in owned.items():
            scratch = f"{paths.STATE}/tmp/{session.run}-arrival"
            if is_file(state):
                uses[state[:64]] -= 1
                (shutil.copyfile if uses[state[:64]] else os.replace)(staged[state[:64]], scratch)
                mode = os.stat(scratch).st_mode & 0o666
                os.chmod(scratch, mode | (mode & 0o444) >> 2 if state[-1] == "x" else mode)
            else:
                os.makedirs(os.path.dirname(scratch), exist_ok=True)
                os.mkdir(scratch) if state == FOLDER else os.symlink(state[2:], scratch)
            session.workspace.put_back(scratch, path)
        for path in sorted(owned, reverse=True):
            if (mode := self._made[path][1]) and owned[path][:2] != "l:":
                os.chmod(path, mode & 0o777)
        # A folder that was here already is not the task's, though it had to make it over there.
        found = {path for path, (state, _) in self._made.items() if state == FOLDER and path not in new}
        written = {
            path: before
            for path, before in self._report.written.items()
            if path not in found and (path in self._made or paths.inside(path))
        }
        return self._report._replace(written=written, rescued=rescued)


def _refusal(path: str, why: str) -> EnsueError:
    return EnsueError(
        f"it changed {path}, which {why}, and only a task's own files come back from a worker; declare or ignore that "
        "file, or run the task without --cluster or with shared_disk"
    )
