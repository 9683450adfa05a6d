"""A lane's copy of the files that it has been sent. The current folder is the root of that copy.

The caller's whole disk is thought of as lying under `base`, so that `../data` and a link to `/data` have a place too.
Between jobs it holds nothing that a task has written: what a task makes comes back in, if needed, as any other file.
"""

from __future__ import annotations

import os
import stat as modes
from collections.abc import Iterable

from ensue import paths
from ensue.cluster.terms import Cargo
from ensue.engine.results import Bundle
from ensue.fingerprint.files import FOLDER, MISSING, Files, chunks, file_state, is_young
from ensue.formats import frames
from ensue.records import is_file
from ensue.store.local import Store


class Mirror:
    def __init__(self, base: str, files: Files, store: Store) -> None:
        self.base, self._files, self._store = base, files, store
        self._root = os.getcwd()
        self.changes_beside = 0  # a tracer assumes that what lies outside the root is as it was for the last task
        self._umask = os.umask(0)
        os.umask(self._umask)

    def as_callers(self, state: str) -> str:
        return "l:" + state[2 + len(self.base) :] if state.startswith(f"l:{self.base}/") else state

    def state(self, path: str) -> str:
        return self.as_callers(self._files.fresh(path)[1])

    def place(self, cargo: Cargo) -> bool:
        """Make the mirror as the cargo says. Returns False if the store lacks some of it."""
        for path, state in sorted(cargo.files.items()):
            if self.state(path) != state:
                self.remove(path)
                if state != MISSING and not self._make(path, state):
                    return False
        for path in cargo.stubs:
            if not os.path.lexists(path):
                self._make(path, MISSING)
                os.close(frames.create(path))
        return True

    def _make(self, path: str, state: str) -> bool:
        self.changes_beside += not paths.inside(path)
        self._make_folder(path if state == FOLDER else os.path.dirname(path))
        if state[:2] == "l:":
            os.symlink(self.base * (state[2] == "/") + state[2:], path)
        elif is_file(state):
            descriptor = frames.create(path, mode=0o777 if state[-1] == "x" else 0o666)
            try:
                if not self._store.copy_out(state[:64], descriptor):
                    return False
            finally:
                os.close(descriptor)
            self._files.learn(path, stat := os.lstat(path), state, is_young(stat))
        return True

    def _make_folder(self, folder: str) -> None:
        if folder and not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            self.remove(folder)
            os.mkdir(folder)

    def remove(self, path: str) -> None:
        folder = os.path.realpath(os.path.dirname(path))
        if not os.path.lexists(path) or not paths.under(folder, self.base):
            return
        self.changes_beside += not paths.under(folder, self._root)
        if not os.access(folder, os.W_OK):
            os.chmod(folder, 0o755)
        if os.path.isdir(path) and not os.path.islink(path):
            os.chmod(path, 0o700)
            paths.remove_tree(path)
        else:
            os.unlink(path)

    def survey(self, tops: Iterable[str]) -> dict[str, str]:
        """Return the states of files, and of all that is in folders (`name/`), to find writes that no tracer saw."""
        found = {}
        for top in tops:
            if top[-1] != "/":
                found[top] = self.state(top)
            for at, folders, names in os.walk(top):
                folders[:] = [name for name in folders if name not in paths.IGNORED_NAMES]
                for name in folders + names:
                    if not paths.ignored_by_name(path := os.path.normpath(f"{at}/{name}")):
                        found[path] = self.state(path)
        return found

    def keep(self, path: str, bundle: Bundle) -> tuple[str, int]:
        """Put a file into the store. Returns its state, and its mode if that is not the usual one, or else 0."""
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            return MISSING, 0
        if modes.S_ISREG(mode):
            state = file_state(self._store.put(bundle.scanned(chunks(path))), mode)
        elif (state := self.state(path)) != FOLDER:
            return state, 0
        usual = (0o777 if mode & 0o100 else 0o666) & ~self._umask
        return state, 0 if mode & 0o777 == usual else mode & 0o777
