"""A slot's copy of the files that its jobs have been sent.

The caller's whole disk is thought of as lying under one folder, so that `../data` and a link to `/data` have a place
too. All paths here are the absolute ones of the caller's machine.
"""

from __future__ import annotations

import contextlib
import os
import stat as modes
from collections.abc import Container, Iterator
from typing import NamedTuple

from ensue import paths
from ensue.cluster.protocol import Change, SentFile
from ensue.fingerprint import signature, states
from ensue.fingerprint.files import CHUNK
from ensue.fingerprint.states import FOLDER, MISSING, SPECIAL, UNKNOWN, UNREADABLE
from ensue.formats import frames
from ensue.store import packed_place
from ensue.store.local import Store
from ensue.store.scanner import Scanner
from ensue.store.unpacking import Finding


class _Placed(NamedTuple):
    signature: int
    state: str  # UNKNOWN for an empty file that only stands for a name in a listing.
    size: int


class Mirror:
    def __init__(self, base: str, root: str, store: Store) -> None:
        self.base, self.root, self._store = base, root, store
        self._placed: dict[str, _Placed] = {}

    def real(self, path: str) -> str:
        return self.base + path

    def callers(self, real: str) -> str:
        """Return the caller's path for one of this machine; nothing if it does not lie in the mirror."""
        return (real[len(self.base) :] or "/") if paths.under(real, self.base) else ""

    def is_ensues(self, path: str) -> bool:
        """Tell whether a path is one that each side keeps for itself."""
        return paths.is_never_observed(paths.normal(path, self.root))

    def state_for(self, path: str, signed: int) -> str:
        """Return the state of what was placed at a path, if it had this signature."""
        placed = self._placed.get(path)
        return placed.state if placed and placed.signature == signed else UNKNOWN

    def is_as_placed(self, path: str) -> bool:
        placed = self._placed.get(path)
        return signature.of_path(self.real(path)) == (placed.signature if placed else signature.ABSENT)

    def callers_state(self, state: str) -> str:
        """Take the mirror's own folder out of the target of a link."""
        if states.is_link(state) and (target := self.callers(states.link_target(state))):
            return states.of_link(target)
        return state

    def place(self, path: str, file: SentFile) -> bool:
        """Give a path the state that it has for the caller. Returns False if the store lacks its bytes."""
        real = self.real(path)
        if file.state == FOLDER:
            self._make_folder(path)
            return True
        if file.state != UNKNOWN and self.state_for(path, signature.of_path(real)) == file.state:
            return True
        self.remove(path)
        if file.state == MISSING:
            return True
        self._make_folder(os.path.dirname(path))
        if states.is_link(file.state):
            target = states.link_target(file.state)
            is_on_disk = target.startswith("/") and not target.startswith("/dev/")
            os.symlink(self.real(target) if is_on_disk else target, real)
        elif not self._write(real, file):
            return False
        stat = os.lstat(real)
        self._placed[path] = _Placed(signature.of_stat(stat), file.state, stat.st_size)
        return True

    def _write(self, real: str, file: SentFile) -> bool:
        descriptor = frames.create(real)
        try:
            os.fchmod(descriptor, 0 if file.state == UNREADABLE else states.usual_mode(file.state))
            if states.is_file(file.state) and not self._store.copy_out(states.digest_in(file.state), descriptor):
                return False
            # Tools such as make compare times. An old time also lets the signature show any later write.
            os.utime(descriptor, ns=(file.mtime, file.mtime))
            return True
        finally:
            os.close(descriptor)

    def _make_folder(self, path: str) -> None:
        real = self.real(path)
        if not _is_folder(real):
            self._make_folder(os.path.dirname(path))
            self.remove(path)
            os.mkdir(real)
        self._placed[path] = _Placed(signature.A_FOLDER, FOLDER, 0)

    def show(self, folder: str, entries: dict[str, str], spared: Container[str]) -> None:
        """Make a folder list these names and no others, without sending a file. `spared` paths stay as they are."""
        if not _is_folder(self.real(folder)):
            return
        for name in {*os.listdir(self.real(folder)), *entries}:
            path = paths.child(folder, name)
            if path in spared or self.is_ensues(path):
                continue
            state, real = entries.get(name, MISSING), self.real(path)
            # A file from an earlier job can stand for its name. It is checked if the task uses it.
            if state != UNKNOWN or os.path.islink(real) or not os.path.isfile(real) or not self.is_as_placed(path):
                self.place(path, SentFile(state))

    def remove(self, path: str) -> None:
        real = self.real(path)
        self._placed.pop(path, None)
        if not os.path.lexists(real):
            return
        folder = os.path.dirname(real)
        if os.path.realpath(folder) != folder:  # The task has put a link in the folder's place.
            return
        if not os.access(folder, os.W_OK):
            os.chmod(folder, 0o755)
        if _is_folder(real):
            os.chmod(real, 0o700)
            paths.remove_tree(real)
        else:
            os.unlink(real)

    def changed_below(self, top: str) -> Iterator[str]:
        """Yield the paths at and below one that are not as they were placed."""
        found = [top]
        for folder, folders, names in os.walk(self.real(top)):
            folders[:] = [name for name in folders if not paths.is_unlisted(folder, name)]
            found += [f"{self.callers(folder)}/{name}" for name in folders + names]
        return (path for path in found if not self.is_as_placed(path))

    def store_change(self, path: str, before: str, only_appended: bool, scanner: Scanner) -> Change:
        """Describe what a task left at a path, and put its bytes into the store."""
        real = self.real(path)
        try:
            stat = os.lstat(real)
        except OSError:
            return Change(before, MISSING)
        mode = stat.st_mode & 0o777
        if modes.S_ISDIR(stat.st_mode):
            return Change(before, FOLDER, mode)
        if modes.S_ISLNK(stat.st_mode):
            return Change(before, self.callers_state(states.of_link(os.readlink(real))))
        if not modes.S_ISREG(stat.st_mode):
            return Change(before, SPECIAL)
        if self.state_for(path, signature.of_stat(stat)) == before:  # It was only opened for writing.
            return Change(before, before)
        placed = self._placed.get(path) if before != MISSING else None
        # A file can still be cut short through its descriptor, which no trace shows.
        only_appended = only_appended and stat.st_size >= (placed.size if placed else 0)
        scanner.found_root = False
        scanner.unpack_file(real)
        with open(real, "rb") as file:
            file.seek(placed.size if placed and only_appended else 0)
            digest = self._store.put(scanner.scanned(iter(lambda: file.read(CHUNK), b"")))
        state = states.of_file(digest, stat.st_mode)
        finding = Finding.FOUND if scanner.found_root else packed_place.in_file(real, [self.base])
        names_the_mirror, is_unsearchable = finding is Finding.FOUND, finding is Finding.UNREADABLE
        return Change(before, state, mode, stat.st_mtime_ns, only_appended, names_the_mirror, is_unsearchable)

    def tidy(self, changed: list[str]) -> None:
        """Remove what a job has left. It comes back in, if it is needed, as any other file."""
        own = [f"{self.root}/{paths.STATE}/{name}" for name in ("rescued", "caches")]
        for path in sorted([*changed, *own]):
            with contextlib.suppress(OSError):
                if not paths.under(self.root, path):
                    self.remove(path)


def _is_folder(real: str) -> bool:
    return os.path.isdir(real) and not os.path.islink(real)
