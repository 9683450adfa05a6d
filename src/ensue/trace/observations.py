"""Takes a token for each path at the moment at which a task first touches it.

A token is the path's signature, or its state where a signature cannot vouch for it, or a folder's entries. The engine
turns tokens into states once the task has ended, and so learns whether anything changed meanwhile. A token's key is a
letter for the kind of observation, followed by a local path: "r" for a read, "s" for an examination.
"""

from __future__ import annotations

import os
import stat as modes
from collections.abc import Callable
from itertools import chain
from typing import Any, Literal, NamedTuple, Protocol

from ensue import paths
from ensue.fingerprint import signature
from ensue.fingerprint.files import Files
from ensue.trace.programs import Notes, PathSearch
from ensue.trace.resolver import Resolver, Stop
from ensue.trace.scope import Scope

Use = Literal["examine", "read", "list", "make", "change", "append", "remove"]
Look = tuple[str, str, bool]  # "r" or "s", an absolute path, and whether a final link is followed
RawCall = tuple[int, int, int, "bytes | None"]  # a system call's number, folder and flags, and the bytes of its path

_MOST_REMEMBERED = 50_000  # Temporary files bring new names without end.


class Hooks(Protocol):
    """Hears of a task's calls before they go ahead. All paths are local."""

    def before_use(self, path: str, how: Use) -> bool:
        """Called once for each project path and use, even if the path is ignored, and before its token is taken.

        Returns whether it has removed something there.
        """

    def before_change(self, path: str, stat: os.stat_result | None) -> None:
        """Called before the first change to a path that counts. `stat` is what is there now."""

    def first_read(self, key: str) -> None:
        """Called with the key of each project file's first read."""

    is_watchful: bool  # It must hear of every use, and not only of reads of files that are there.


class NearbyCall(NamedTuple):
    """What a call that goes through the project has found, and what must hold for it to find the same again."""

    notes: Notes
    # Each local path, the real folder above it, its token, and whether it is a project file that the call reads.
    places: list[tuple[str, str, int, bool]]


class Memory:
    """What stays true of files outside the project from one task to the next, as long as a `stat` says so."""

    def __init__(self, scope: Scope, files: Files) -> None:
        self.scope, self.files = scope, files
        self.notes: dict[Look, tuple[int, Notes]] = {}  # with the signature for which they hold
        # The same notes by raw system call. These are assumed at first touch, and checked only when the task ends.
        self.familiar: dict[RawCall, Notes] = {}
        # The notes of the calls that go through the project, by the task's folder. These are checked at each touch.
        self.nearby: dict[str, dict[RawCall, NearbyCall]] = {}
        self.interpreters: dict[int, str | None] = {}  # by the program's signature

    def clear(self) -> None:
        self.notes.clear()
        self.familiar.clear()
        self.nearby.clear()


class Observations:
    """The tokens of one task: of what it has read or examined, and of what it has changed."""

    def __init__(self, memory: Memory, search: PathSearch, hooks: Hooks) -> None:
        self.scope, self.files, self.hooks = memory.scope, memory.files, hooks
        self.resolver = Resolver(memory.scope)
        self.phase = "task"
        self.phases: dict[str, dict[str, Any]] = {"task": {}}
        self.seen = self.phases["task"]  # the tokens of the present phase
        self.written: dict[str, Any] = {}  # path -> its token before the first change
        self.read_back: set[str] = set()  # opened for reading after the first change
        self.unread: set[str] = set()  # appended to, with earlier bytes that the task has not read so far
        if len(memory.notes) + len(memory.familiar) + sum(map(len, memory.nearby.values())) > _MOST_REMEMBERED:
            memory.clear()
        self.on_outside: Callable[[str], None] | None = None  # It hears of files outside the project as they are met.
        self.familiar = memory.familiar
        self.nearby: dict[RawCall, NearbyCall] = {}
        self._is_whole = True  # The last notes say all that the path's meaning rests on.
        self.met: dict[RawCall, Notes] = {}  # the familiar calls that the task has made
        self.repeated: set[RawCall] = set()  # its other calls that can say nothing new
        self._memory, self._search = memory, search
        self._inside = memory.scope.root + "/"
        self._done: set[Look] = set()
        self._announced: set[tuple[str, Use]] = set()
        self._touched: set[str] = set()  # paths whose signature the task changes without changing their state
        self._call: RawCall | None = None  # the call that is being recorded, if it need not be recorded again
        self._call_is_absolute = False

    def start_in(self, cwd: str) -> None:
        if not self.hooks.is_watchful:
            self.nearby = self._memory.nearby.setdefault(cwd, {})

    def repeat(self, call: RawCall, known: NearbyCall) -> bool:
        """Take the notes that an earlier task's call gave, if they still hold.

        A compiler looks for each header in each of the project's folders, and this spares resolving those paths again.
        """
        for local, folder, token, is_read in known.places:
            if local in self.written or local in self._touched or not signature.holds(local, token):
                return False
            if not self.resolver.is_real(folder) or (is_read and self.hooks.before_use(local, "read")):
                return False
        self._keep(known.notes)
        self.repeated.add(call)
        return True

    def _nearby_call(self, notes: Notes) -> NearbyCall:
        places = []
        for key, token in notes:
            local = key[1:]
            if token is not None:
                real = local if local[0] == "/" else self._inside + local
                is_read = key[0] == "r" and local[0] != "/" and token != signature.ABSENT
                places.append((local, real.rpartition("/")[0], token, is_read))
        return NearbyCall(notes, places)

    def begin_call(self, pid: int, call: RawCall | None, absolute: bool) -> None:
        self.resolver.pid = pid
        self._call, self._call_is_absolute = call, absolute

    def end_call(self) -> None:
        if self._call:
            self.repeated.add(self._call)
            self._call = None

    def look(self, kind: str, path: str, follow: bool) -> None:
        """Note a read ("r") or an examination ("s") of an absolute path."""
        look = kind, path, follow
        if look in self._done:
            return
        folder, _, name = path.rpartition("/")
        on_path = folder in self._search.folders
        process_links = self.resolver.process_links
        if is_nearby := path.startswith(self._inside):
            notes, lasting = self._notes(look), False
        else:
            notes, lasting = self._remembered(look)
        if self.resolver.process_links != process_links:
            self._call = None
        else:
            self._done.add(look)
        if lasting and self._call and self._call_is_absolute and not on_path:
            self.familiar[self._call] = notes
        elif is_nearby and self._call and self._is_whole and not on_path:
            self.nearby[self._call] = self._nearby_call(notes)
        if on_path and follow and self.phase == "task":
            self._search.looked(folder, name, notes)
            # PATH may name a folder of the project, whose files are read like any others.
            notes = [note for note in notes if note[0][0] == "r" and note[0][1] != "/"]
        self._keep(notes)

    def _keep(self, notes: Notes) -> None:
        for key, token in notes:
            if key[0] == "r" and key[1:] in self.written:
                self.read_back.add(key[1:])
                self.read_earlier_bytes(key[1:])
            elif key not in self.seen:
                self._note(key, token)

    def _note(self, key: str, token: Any) -> None:
        self.seen[key] = token
        if key[0] == "r" and key[1] != "/":
            self.hooks.first_read(key)
        elif self.on_outside and key[1] == "/" and token not in (signature.ABSENT, signature.A_FOLDER):
            self.on_outside(key[1:])

    def read_earlier_bytes(self, local: str) -> None:
        """A file that the task has written is its input only if it still holds earlier bytes, as after appending."""
        if local in self.unread:
            self.unread.remove(local)
            if "r" + local not in self.seen:
                self._note("r" + local, self.written[local])

    def read_by_state(self, local: str) -> None:
        """Note a read by a call that also changes the file's signature."""
        self.go_by_state(local)
        if "r" + local not in self.seen:
            self._note("r" + local, self.files.fresh(local)[1])

    def go_by_state(self, local: str) -> None:
        """Use states as the tokens of a file whose signature is about to change, which would look like an edit."""
        if local in self._touched:
            return
        self._touched.add(local)
        if local[0] == "/":
            self.drop_familiar()
            self._memory.clear()
        signed, state = self.files.fresh(local)
        for seen in self.phases.values():
            for key in ("r" + local, "s" + local):
                if seen.get(key) == signed:
                    seen[key] = state

    def _remembered(self, look: Look) -> tuple[Notes, bool]:
        """Return the notes for a path outside the project, and whether later tasks may assume them."""
        _, path, follow = look
        try:
            signed = signature.of_stat(os.stat(path, follow_symlinks=follow))
        except OSError:
            signed = signature.ABSENT
        known = self._memory.notes.get(look)
        if known and known[0] == signed:
            return known[1], True
        process_links = self.resolver.process_links
        notes = self._notes(look)
        if self.resolver.process_links != process_links:
            return notes, False
        if not all(key[1] == "/" and type(token) is int for key, token in notes):
            return notes, False
        self._memory.notes[look] = signed, notes
        return notes, True

    def _notes(self, look: Look) -> Notes:
        kind, path, follow = look
        trail = self.trail(path, follow, "read" if kind == "r" else "examine")
        notes: Notes = []
        self._is_whole = True
        for stop in trail:
            real, stat = stop
            if self._inside.startswith(real + "/"):  # The project and the folders above it are there wherever it lies.
                continue
            local = self.scope.local(real)
            if not local:
                self._is_whole = False
                continue
            if local[0] == "/" and "/../" in path and path.startswith(self._inside):
                notes.append(("e" + local, None))  # It was reached from the project, so it moves with it.
            is_the_file = stop is trail[-1] and not (stat and modes.S_ISDIR(stat.st_mode))
            token = self._token(local, stat)
            self._is_whole &= type(token) is int
            notes.append(((kind if is_the_file else "s") + local, token))
        return notes

    def _token(self, local: str, stat: os.stat_result | None) -> int | str:
        if stat is None:
            return signature.ABSENT
        if modes.S_ISDIR(stat.st_mode):
            return signature.A_FOLDER
        if local not in self.written and (local in self._touched or signature.unsettled(stat)):
            return self.files.fresh(local)[1]
        return signature.of_stat(stat)

    def trail(self, path: str, follow: bool, how: Use) -> list[Stop]:
        """Resolve a path, once the hooks have heard of each stop on its way."""
        while True:
            trail = self.resolver.trail(path, follow)
            removed = False
            for stop in trail:
                removed |= self.announce(stop[0], how if stop is trail[-1] else "examine")
            if not removed:
                return trail

    def announce(self, real: str, how: Use) -> bool:
        """Tell the hooks of a use, and return whether they have removed something."""
        if not (real + "/").startswith(self._inside) or (real, how) in self._announced:
            return False
        self._announced.add((real, how))
        local = self.scope.places.portable(real)
        if not paths.inside(local) or not self.hooks.before_use(local, how):
            return False
        self.forget_paths(real)
        return True

    def forget_paths(self, changed: str) -> None:
        """Resolve every path anew, because the name at a real path may now lead elsewhere."""
        if not changed.startswith(self._inside):
            self.drop_familiar()
        self.resolver.reset()
        self.forget_calls()

    def forget_calls(self) -> None:
        self._done.clear()
        self.repeated.clear()

    def enter(self, phase: str) -> None:
        self.drop_familiar()  # Phases come and go too quickly for them.
        self.phase = phase
        self.seen = self.phases.setdefault(phase, {})
        self.forget_calls()

    def drop_familiar(self) -> None:
        self.take_familiar()
        self.familiar = {}

    def take_familiar(self) -> None:
        """Add the tokens of the familiar calls that the task has made so far."""
        self.seen.update(chain.from_iterable(self.met.values()))
        self.met.clear()
