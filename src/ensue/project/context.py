"""One project, opened for one run. Its root must be the current folder."""

from __future__ import annotations

import contextlib
import os
import time
from functools import cached_property

from ensue import paths
from ensue.errors import EnsueError
from ensue.fingerprint.files import Files
from ensue.formats import frames
from ensue.plan.graph import Graph
from ensue.plan.stored import Plan
from ensue.project.commit import checked_out
from ensue.project.git import Git
from ensue.project.history import History
from ensue.project.locks import Locks
from ensue.project.ownership import Ownership
from ensue.records import Observed
from ensue.settings import Settings
from ensue.store.local import Store


class Project:
    """The data that all stages of a run read. It holds no logic of any stage."""

    def __init__(self, settings: Settings, history: History | None = None) -> None:
        """`history` is one that has been read ahead of time."""
        self.settings = settings
        self.root = os.getcwd()
        self.run = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + os.urandom(3).hex()
        self.locks = _open_locks(self.root)
        self.files = Files(paths.matcher(settings.by_mtime) if settings.by_mtime else None)
        self.history = history or History()
        self.history.catch_up()
        self.history.run = self.run
        with contextlib.suppress(OSError):  # Outputs that only their owner may read go there too.
            os.makedirs(settings.cache_dir, 0o700)
        self.store = Store(settings.cache_dir, settings.cache_size)
        self.git = Git()
        self.epoch = 0  # It grows whenever anything may have changed, also outside the project.
        self.use(Plan.empty())

    @cached_property
    def commit(self) -> str:
        """The Git commit that is checked out. A run that goes on record asks before its first task."""
        return checked_out(self.root) or ""

    def use(self, plan: Plan) -> None:
        self.graph = Graph(plan, self.settings.max_rounds, self.history.last_parent)
        self.ownership = Ownership(self.graph, self.history, self.files, self.git)

    def forget(self, only_inside: bool = False) -> None:
        """Look at every file again. With `only_inside`, shared sets keep their verdicts on what lies elsewhere."""
        if not only_inside:
            self.epoch += 1
        self.files.forget_all()
        self.git.forget()

    def find_set(self, digest: str) -> Observed | None:
        found = self.history.find_set(digest)
        if found is None and (found := self.store.observations(digest)) is not None:
            self.history.intern(found)
        return found

    def scratch(self, name: str) -> str:
        """Return a path for a file that is removed when the run ends."""
        return f"{paths.SCRATCH}/{self.run}-{name}"

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.files.save()
        with contextlib.suppress(OSError):
            prefix = "" if self.locks.alone() else self.run  # A run that was killed leaves its scratch files too.
            for entry in os.scandir(paths.SCRATCH):
                if entry.name.startswith(prefix) and entry.is_dir(follow_symlinks=False):
                    paths.remove_tree(entry.path)
                elif entry.name.startswith(prefix):
                    os.unlink(entry.path)
        self.history.close()
        self.locks.close()


def _open_locks(root: str) -> Locks:
    try:
        if not os.path.exists(f"{paths.STATE}/.gitignore"):
            frames.replace(f"{paths.STATE}/.gitignore", b"*\n")
        return Locks()
    except OSError as error:
        raise EnsueError(f"cannot write to {root}/{paths.STATE}, where history is kept: {error.strerror}") from None
