"""The one place that deletes, moves or replaces a file of the project. The engine and its workers both use it.

A file is deleted only if the cache holds its bytes. A task's own bytes that no cache holds go to the trash. What a
person may have written goes to .ensue/rescued for good, and is on the disk before the original is touched.
Only `remove_derived` deletes such a file without asking the cache, and `remove_records` only Ensue's own files.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ensue import paths
from ensue.fingerprint import states
from ensue.fingerprint.files import Files
from ensue.fingerprint.states import FOLDER, MISSING, SPECIAL
from ensue.project import trash
from ensue.records import Spans
from ensue.store.local import Store

RESCUED = f"{paths.STATE}/rescued"


class Claim(NamedTuple):
    """What history says of a file that a task left."""

    task: str
    state: str
    key: str = ""  # The cache entry that may hold its bytes.
    precious: bool = False  # A person may have written it, or the task moved it in.
    secrets_at: Spans = ()


class Move(NamedTuple):
    """A file that went to the trash or was rescued."""

    task: str  # Empty for a rescue.
    path: str
    target: str
    state: str = states.UNKNOWN
    key: str = ""
    returns: bool = False  # It goes back if the task leaves its place free.
    secrets_at: Spans = ()


class Remover:
    def __init__(self, store: Store, files: Files, run: str, may_open: Callable[[str], bool]) -> None:
        """`may_open` tells whether a read-only folder is a task's, and so may be made writable."""
        self._store, self._files, self._run, self._may_open = store, files, run, may_open
        self._inline: dict[str, set[str]] = {}  # By key: the digests of the files that its entries hold in themselves.
        self._moves: list[Move] = []

    def take_moves(self) -> list[Move]:
        """Return the moves since the last call."""
        moves, self._moves = self._moves, []
        self._inline.clear()
        return moves

    def discard(self, path: str, claim: Claim) -> None:
        """Take away a file that a task made, in whichever way loses nothing."""
        state = self._files.fresh(path)[1]
        if state == MISSING:
            return
        if state != claim.state or claim.precious:
            self.rescue(path)
        elif self.is_held(state, claim.key):
            self._change(path, os.unlink)
        else:
            _blank(self._to_trash(Move(claim.task, path, "", state, claim.key)), claim.secrets_at)

    def set_aside(self, path: str, claim: Claim) -> None:
        """Move a task's file out of its sight while it runs. `settle` brings it back."""
        state = self._files.fresh(path)[1]
        if state != MISSING and (state != claim.state or claim.precious):
            self.rescue(path)
        elif state != MISSING:
            self._to_trash(Move(claim.task, path, "", state, claim.key, returns=True, secrets_at=claim.secrets_at))

    def throw_away(self, path: str, task: str) -> None:
        """Move a file or folder that a tool made, such as its state, to the trash, whatever the cache holds."""
        self._to_trash(Move(task, path, ""))

    def settle(self, moves: Iterable[Move]) -> list[Move]:
        """Once a task has run, undo the moves to the trash that have proved needless, and return the others."""
        kept = []
        for move in moves:
            if not move.task or move.state == states.UNKNOWN:
                kept.append(move)
                continue
            now = self._files.fresh(move.path)[1]
            if move.returns and now == MISSING and self._goes_back(move):
                continue
            if now == move.state or (move.returns and self.is_held(move.state, move.key)):
                self.drop_copy(move.target)
            else:
                _blank(move.target, move.secrets_at)
                kept.append(move)
        return kept

    def _goes_back(self, move: Move) -> bool:
        try:
            os.makedirs(os.path.dirname(move.path) or ".", exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            return False
        self.install(move.target, move.path)
        _prune_above(move.target)
        return True

    def is_held(self, state: str, key: str) -> bool:
        if states.is_link(state) or state == SPECIAL:  # Its state says all that there is to it.
            return True
        if not states.is_file(state):
            return False
        if key not in self._inline:
            entries = self._store.entries(key) if key else ()
            self._inline[key] = {digest for entry in entries for digest in entry.inline}
        digest = states.digest_in(state)
        return state == states.EMPTY_FILE or digest in self._inline[key] or self._store.holds(digest)

    def _to_trash(self, move: Move) -> str:
        target = _free_name(f"{trash.folder_for(move.task, self._run)}/{_mirrored(move.path)}")
        self._change(move.path, lambda source: _rename(source, target))
        self._moves.append(move._replace(target=target))
        return target

    def rescue(self, path: str) -> None:
        """Move something that is in the way, and that Ensue did not leave there, to where it is kept for good."""
        target = self._rescue_place(path)
        try:
            self._change(path, lambda source: os.rename(source, target))
            _flush(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy(path, target)
            _flush(target)
            self._change(path, _delete)
        self._moves.append(Move("", path, target))

    def rescue_copy(self, path: str, is_to_be_unlinked: bool) -> str:
        """Save a file that a task is about to change, and return where."""
        target = self._rescue_place(path)
        if is_to_be_unlinked:
            with contextlib.suppress(OSError):
                os.link(path, target, follow_symlinks=False)
                return target
        _copy(path, target)
        _flush(target)
        return target

    def drop_copy(self, copy: str) -> None:
        """Remove a file from the trash or the rescued files, once its bytes are known to be elsewhere too."""
        os.unlink(copy)
        _prune_above(copy)

    def discard_copy(self, copy: str, path: str, claim: Claim) -> None:
        """Treat a saved copy as what it has turned out to be: a task's own bytes, which were at `path`."""
        if self.is_held(claim.state, claim.key):
            return self.drop_copy(copy)
        target = _free_name(f"{trash.folder_for(claim.task, self._run)}/{_mirrored(path)}")
        _rename(copy, target)
        _prune_above(copy)
        _blank(target, claim.secrets_at)
        self._moves.append(Move(claim.task, path, target))

    def _rescue_place(self, path: str) -> str:
        return _free_name(f"{RESCUED}/{self._run}/{_mirrored(path)}")

    def remove_folder(self, path: str) -> bool:
        """Remove a folder if it is empty."""
        try:
            self._change(path, os.rmdir)
        except OSError:
            return False
        return True

    def remove_derived(self, path: str) -> None:
        """Delete what can be made again from sources: compiled Python, a response file, or a temporary output."""
        with contextlib.suppress(OSError):
            self._change(path, os.unlink)

    def install(self, source: str, path: str) -> None:
        """Move a finished file to a place in the project. Whatever has appeared there meanwhile is rescued."""
        if self._files.fresh(path)[1] not in (MISSING, FOLDER):
            self.rescue(path)
        self._change(path, lambda target: _rename(source, target))

    def _change(self, path: str, action: Callable[[str], object]) -> None:
        try:
            action(path)
        except PermissionError:  # A task may leave a folder read-only.
            folder = os.path.dirname(path)
            if not folder or not self._may_open(folder):
                raise
            os.chmod(folder, os.stat(folder).st_mode | 0o700)
            action(path)
        finally:
            self._files.forget(path)


def records_of(root: str) -> list[str]:
    """Return all in a project's `.ensue` that Ensue can do without: neither the trash nor the rescued files."""
    folder = f"{root}/{paths.STATE}"
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [f"{folder}/{name}" for name in names if f"{paths.STATE}/{name}" not in (RESCUED, *trash.FOLDERS)]


def remove_records(root: str) -> None:
    """Forget a project in which no run is going on. Its folder goes too, if nothing else is in it."""
    for path in records_of(root):
        _delete(path)
    for folder in (f"{root}/{paths.STATE}", root):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _mirrored(path: str) -> str:
    return "/".join("up" if part == ".." else part for part in path.split("/") if part)


def _free_name(wanted: str) -> str:
    """Make the folders above a name, and add a number if it is taken."""
    folder, name = os.path.split(wanted)
    try:
        os.makedirs(folder, exist_ok=True)
    except (FileExistsError, NotADirectoryError):  # A file of that folder's name was moved here earlier.
        return _free_name(f"{os.path.dirname(folder)}/{os.path.basename(folder)}.{name}")
    target, count = wanted, 1
    while os.path.lexists(target):
        count += 1
        target = f"{wanted}.{count}"
    return target


def _blank(path: str, secrets_at: Spans) -> None:
    """Put stars in the place of the secrets in a file of the trash. It is copied first, as it may have other names."""
    if not secrets_at:
        return
    draft = _free_name(path)
    _copy(path, draft)
    os.chmod(draft, 0o600)
    with open(draft, "r+b") as file:
        for offset, length in secrets_at:
            file.seek(offset)
            file.write(b"*" * length)
    os.replace(draft, path)


def _prune_above(path: str) -> None:
    with contextlib.suppress(OSError):
        os.removedirs(os.path.dirname(path))


def _rename(source: str, target: str) -> None:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy(source, target)
        _delete(source)


def _copy(source: str, target: str) -> None:
    import shutil

    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def _delete(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        paths.remove_tree(path)
    else:
        os.unlink(path)


def _flush(path: str) -> None:
    """Write a rescued file or folder to the disk, with the names that lead to it."""
    inside = [os.path.join(folder, name) for folder, folders, names in os.walk(path) for name in folders + names]
    for one in (*inside, path, *paths.parents(path)):
        with contextlib.suppress(OSError):  # A link, or a file that cannot be read, is flushed with its folder.
            descriptor = os.open(one, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
