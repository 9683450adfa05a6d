"""Records the calls with which a task changes files. Each method takes absolute paths, before the call goes ahead."""

from __future__ import annotations

import os
import stat as modes

from ensue.fingerprint import signature
from ensue.fingerprint.states import MISSING
from ensue.trace.observations import Observations, Use
from ensue.trace.resolver import Stop

# One file that a rename moves: its real path, what is there, its new path, and what is there.
Move = tuple[str, os.stat_result, str, "os.stat_result | None"]


class Changes:
    """Notes in `Observations.written` what was at each path before, and here how the task went about changing it."""

    def __init__(self, observations: Observations) -> None:
        self.appended: set[str] = set()  # changed only by appending
        self.probed: set[str] = set()  # found missing, and then created
        self.moved: dict[str, str] = {}  # target of a rename or hard link -> its source, if that was there before
        self._origins: dict[str, str] = {}  # the same by real path, so that it also covers paths that do not count
        self._seen = observations
        self._local = observations.scope.local

    def open(self, path: str, flags: int) -> None:
        """Note an open for writing. One that goes on from the old bytes, or fails for lack of them, reads them."""
        exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        follow = not (flags & os.O_NOFOLLOW or exclusive)
        appends = flags & (os.O_ACCMODE | os.O_APPEND | os.O_TRUNC) == os.O_WRONLY | os.O_APPEND
        reads = not (appends or exclusive or flags & os.O_TRUNC)
        if reads:
            self._seen.trail(path, follow, "read")
        real, stat = self._reach(path, follow, "append" if appends else "change")
        if stat is None and not flags & os.O_CREAT:
            self._seen.look("r", path, follow)
        elif stat is None:
            self._change(real, None, appends, probes=exclusive or not flags & (os.O_TRUNC | os.O_APPEND))
        elif exclusive:
            self._seen.look("s", path, follow)
        elif not modes.S_ISDIR(stat.st_mode):
            if reads:
                self._seen.look("r", path, follow)
            self._change(real, stat, appends)

    def set_mode(self, path: str, follow: bool) -> None:
        real, stat = self._reach(path, follow)
        local = self._local(real)
        if local in self._seen.written:
            self._seen.read_earlier_bytes(local)
            self._change(real, stat)
        else:
            self.open(path, os.O_WRONLY if follow else os.O_WRONLY | os.O_NOFOLLOW)

    def touch(self, path: str, follow: bool) -> None:
        """Note a change of times, owner or extended attributes, which is only an examination of the file."""
        real, stat = self._reach(path, follow, "examine")
        local = self._local(real)
        if local and local not in self._seen.written:
            if stat and not modes.S_ISDIR(stat.st_mode):
                self._seen.go_by_state(local)
            self._seen.look("s", path, follow)

    def make_folder(self, path: str) -> None:
        real, stat = self._reach(path, False, "make")
        if stat is None:
            self._change(real, None)

    def make(self, path: str) -> None:
        """Note a new symbolic link or special file."""
        real, stat = self._reach(path, False)
        if stat:
            self._seen.look("s", path, False)
        else:
            self._change(real, None)
            self._seen.forget_paths(real)

    def remove(self, path: str) -> None:
        real, stat = self._reach(path, False, "remove")
        if stat is None:
            self._seen.look("s", path, False)
            return
        self._change(real, stat)
        if modes.S_ISLNK(stat.st_mode):
            self._seen.forget_paths(real)

    def rename(self, source: str, target: str, exchange: bool = False, keep_target: bool = False) -> None:
        for path in (source, target) if exchange else (source,):
            self._seen.trail(path.rstrip("/"), False, "read")
        old, stat = self._reach(source, False)
        new, replaced = self._reach(target, False)
        if stat is None:
            self._seen.look("s", source, False)
        elif (keep_target and replaced) or (exchange and not replaced):  # The call fails.
            self._seen.look("s", target, False)
        else:
            moves = _moves(old, stat, new, replaced)
            if exchange and replaced:
                moves += _moves(new, replaced, old, stat)
            self._move(moves)
            self._seen.forget_paths(old)
            self._seen.forget_paths(new)

    def _move(self, moves: list[Move]) -> None:
        # In an exchange each path is also a source, so all are read before any is changed.
        origins = {new: self._origin(old) for old, stat, new, _ in moves if not modes.S_ISDIR(stat.st_mode)}
        for old, stat, _, _ in moves:
            self._change(old, stat)
        for _, _, new, replaced in moves:
            self._change(new, replaced)
            self._set_origin(new, origins.get(new))

    def link(self, source: str, target: str, follow: bool = False) -> None:
        old, stat = self._reach(source, follow, "read")
        # A file that was opened with O_TMPFILE has no name but the one in /proc.
        if stat is None and not self._seen.scope.is_kernel(old):
            self._seen.look("r", source, follow)
            return
        new, taken = self._reach(target, False)
        if taken:
            self._seen.look("s", target, False)
            return
        self._set_origin(new, self._origin(old))
        self._change(new, None)
        self._seen.forget_paths(new)

    def _origin(self, real: str) -> str | None:
        """Note that a file is about to get another name. Return the name that it had before the task, if it had one."""
        local = self._local(real)
        if local in self._seen.written:
            self._seen.read_earlier_bytes(local)
        elif local:
            self._seen.read_by_state(local)
        if real in self._origins:
            return self._origins[real]
        return local if local and self._seen.written.get(local) != MISSING else None

    def _set_origin(self, real: str, origin: str | None) -> None:
        local = self._local(real)
        self._origins.pop(real, None)
        self.moved.pop(local or "", None)
        if origin:
            self._origins[real] = origin
            if local:
                self.moved[local] = origin

    def _reach(self, path: str, follow: bool, how: Use = "change") -> Stop:
        """Return the end of a path, and note all else on which the call rests."""
        *passed, (real, stat) = self._seen.trail(path.rstrip("/"), follow, how)
        for stop, _ in passed:
            self._seen.look("s", stop, False)
        folder = real.rpartition("/")[0]
        if stat is None and folder and not os.path.isdir(folder):
            self._seen.look("s", folder, False)  # The call will fail, and would not if the folder were there.
        return real, stat

    def _change(self, real: str, stat: os.stat_result | None, appends: bool = False, probes: bool = False) -> None:
        local, seen = self._local(real), self._seen
        if not local:
            return
        if not appends:
            self.appended.discard(local)
            seen.unread.discard(local)
        if local in seen.written:
            return
        seen.hooks.before_change(local, stat)
        if local[0] == "/":
            seen.take_familiar()
        # Opening for writing is not writing: SQLite does so to read. What tells is a comparison afterwards.
        if stat is None:
            seen.written[local] = MISSING
            if probes or signature.ABSENT in (seen.seen.get("r" + local), seen.seen.get("s" + local)):
                self.probed.add(local)
        else:
            seen.written[local] = signature.of_path(local) if local[0] == "/" else seen.files.fresh(local)[1]
        if appends:
            self.appended.add(local)
            if stat:
                seen.unread.add(local)
        if "r" + local in seen.seen:  # The next read must not pass as a repetition.
            seen.forget_calls()
            if local[0] == "/":
                seen.drop_familiar()


def _moves(old: str, stat: os.stat_result, new: str, replaced: os.stat_result | None) -> list[Move]:
    moves: list[Move] = [(old, stat, new, replaced)]
    if modes.S_ISDIR(stat.st_mode):
        for folder, folders, names in os.walk(old):
            for name in folders + names:
                path = f"{folder}/{name}"
                moves.append((path, os.lstat(path), new + path[len(old) :], None))
    return moves
