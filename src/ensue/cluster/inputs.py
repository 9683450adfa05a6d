"""Which of the caller's files a job is sent: what its task declares, and what it asks for as it runs.

What it asked for last time goes ahead, which only saves questions.
"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterable

from ensue import observations, paths
from ensue.cluster.protocol import Inputs, Listing, Need, SentFile
from ensue.execute.guard import Guard
from ensue.execute.job import Interventions, Job, Site
from ensue.fingerprint import states
from ensue.fingerprint.files import Files
from ensue.fingerprint.states import FOLDER, UNKNOWN
from ensue.project.context import Project
from ensue.trace.observations import Use
from ensue.trace.resolver import Resolver
from ensue.trace.scope import Scope

_NAMES_WORTH_A_QUESTION = 500  # Sending so many names of a folder takes about as long as one more question about it.
_USES: dict[str, Use] = {"list": "list", "mkdir": "make"}  # To the guard, all other actions are the same.


class Selection:
    """Paths that are to go to a worker together. They may be local or absolute."""

    def __init__(self) -> None:
        self.files: list[str] = []  # The links on the way to these go too, and what those lead to.
        self.exact: list[str] = []  # These are real paths, and go by themselves.
        self.shown: list[str] = []  # The folders that are to list the same names as here.
        self.named: list[str] = []  # The folders whose names go only to spare questions.

    def add_tree(self, top: str, with_files: bool = True) -> None:
        """Add a folder with all that is in it, or with only the names of that."""
        for folder, folders, names in os.walk(top):
            folders[:] = [name for name in folders if name not in (paths.STATE, "__pycache__")]
            self.shown.append(folder)
            self.exact += [paths.child(folder, name) for name in (folders + names if with_files else folders)]

    def add_observed(self, keys: Iterable[str]) -> None:
        self.files += [key[1:] for key in keys if key[0] in observations.OF_FILES and key[1] != "/"]


class Sender:
    """Answers one job's requests for files."""

    def __init__(self, project: Project, files: Files, job: Job) -> None:
        """`files` gives every file's state by its content, whatever the setting `by_mtime` says."""
        self._root, self._files, self._job = project.root, files, job
        # An old by-product goes just before the task would use it, by the same rules as in a local run.
        site = Site(project.root, project.run, project.settings.cache_dir, (), 0.0, "")
        self._guard = Guard(site, job, project.files, project.store)
        self._removals_told = 0
        self._questions: Counter[str] = Counter()  # By folder.
        self._named: set[str] = set()
        self.asked: list[str] = []

    def interventions(self) -> Interventions:
        return self._guard.interventions()

    def selection_for(self, need: Need) -> Selection:
        path, selection = need.path, Selection()
        self._tell_guard(need)
        self.asked.append(path)
        selection.exact.append(path)
        if os.path.isdir(path) and not os.path.islink(path):
            if need.action == "rename":
                selection.add_tree(os.path.realpath(path))
            elif need.action in ("list", "remove"):
                selection.shown.append(path)
        folder = os.path.dirname(path)
        if self._are_names_worth_sending(folder):
            self._named.add(folder)
            selection.named.append(folder)
        return selection

    def _are_names_worth_sending(self, folder: str) -> bool:
        """Compilers look for many files that are not there. With a folder's names, the worker can tell that itself."""
        if folder in self._named or not paths.under(folder, self._root):
            return False
        self._questions[folder] += 1
        entries = self._files.listing(self._local(folder), again=True)[1]
        return entries is not None and len(entries) <= _NAMES_WORTH_A_QUESTION * self._questions[folder]

    def _tell_guard(self, need: Need) -> None:
        local = self._local(need.path)
        if need.is_observed and paths.inside(local):
            self._guard.before_use(local, _USES.get(need.action, "examine"))

    def pack(self, selection: Selection, is_ahead: bool = False) -> tuple[Inputs, dict[str, str]]:
        """Return the message, and the path of the bytes for each digest in it.

        What goes ahead leaves out the old by-products, since the guard must hear when the task asks for one.
        """
        wanted = [os.path.normpath(os.path.join(self._root, path)) for path in selection.exact]
        resolver = Resolver(Scope(self._root, (), (), False))
        for path in selection.files:
            wanted += [real for real, _ in resolver.trail(os.path.join(self._root, path), True)]
        files: dict[str, SentFile] = {}
        for path in {*wanted, *(folder for one in wanted for folder in paths.parents(one))}:
            if paths.under(self._root, path):
                continue
            file = self._sent_file(path)
            if file.state == FOLDER or not is_ahead or self._local(path) not in self._job.leftovers:
                files[path] = file
        listings = {folder: Listing(_entries(folder), False) for folder in selection.named}
        listings |= {folder: Listing(_entries(folder), True) for folder in map(os.path.realpath, selection.shown)}
        removed = [f"{self._root}/{path}" for path in self._guard.removed[self._removals_told :]]
        self._removals_told = len(self._guard.removed)
        blobs = {states.digest_in(file.state): path for path, file in files.items() if states.is_file(file.state)}
        return Inputs(files, listings, removed), blobs

    def _local(self, path: str) -> str:
        return paths.normal(path, self._root)

    def _sent_file(self, path: str) -> SentFile:
        state = self._files.fresh(self._local(path))[1]
        if states.is_file(state):
            with contextlib.suppress(OSError):
                return SentFile(state, os.stat(path).st_mtime_ns)
        return SentFile(state)


def _entries(folder: str) -> dict[str, str]:
    found = {}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                found[entry.name] = states.of_link(os.readlink(entry.path))
            else:
                found[entry.name] = FOLDER if entry.is_dir() else UNKNOWN
    return found
