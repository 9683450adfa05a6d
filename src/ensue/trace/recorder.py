"""Collects what one task touches.

Each observation gets a *token* for the moment of first touch: the path's signature, or its state where a signature
cannot vouch for it, or a folder's entries. The engine turns tokens into states once the task has ended, and so learns
whether anything changed meanwhile.
"""

from __future__ import annotations

import os
import stat as modes
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from ensue import paths
from ensue.fingerprint import signature
from ensue.fingerprint.files import MISSING, Files, module_entries
from ensue.trace.resolver import Resolver, Stop, interpreter
from ensue.trace.scope import Scope

# A process speaks to its recorder by examining a path that starts so. See `Recorder.mark`.
MARKER = "/\x01ensue/"

Notes = list[tuple[str, Any]]
_NEW = 0, None
Use = Literal["examine", "read", "list", "make", "change"]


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


class Memory:
    """What stays true from one task to the next, as long as a `stat` says so."""

    def __init__(self, scope: Scope, files: Files) -> None:
        self.scope, self.files = scope, files
        self.notes: dict[tuple[str, str, bool], tuple[int, Notes]] = {}
        # The same notes by raw system call. These are assumed at first touch, and checked only when the task ends.
        self.familiar: dict[Any, Notes] = {}
        self.merged: dict[tuple[Any, ...], dict[str, Any]] = {}
        self.interpreters: dict[int, str | None] = {}

    def interpreter(self, program: str) -> str | None:
        try:
            stat = os.stat(program)
        except OSError:
            return None
        signed = signature.of_stat(stat)
        if signed not in self.interpreters:
            self.interpreters[signed] = interpreter(program) if modes.S_ISREG(stat.st_mode) else None
        return self.interpreters[signed]


class Recorder:
    def __init__(self, memory: Memory, search: list[str], hooks: Hooks) -> None:
        """`search` is the task's PATH."""
        self._memory, self._scope, self._files = memory, memory.scope, memory.files
        self.root = memory.scope.root
        self._resolver = Resolver(memory.scope)
        self._search, self._hooks = search, hooks
        self._announced: set[tuple[str, Use]] = set()
        self._done: set[tuple[str, str, bool]] = set()
        self._probes: dict[str, dict[str, Notes]] = {}  # program -> folder of PATH -> what was seen there
        self._listers: dict[str, set[int]] = {}
        self._sought: dict[str, Any] = {}
        self.phase = "task"
        self.phases: dict[str, dict[str, Any]] = {"task": {}}
        self._seen = self.phases["task"]
        self.written: dict[str, Any] = {}  # path -> its token before the first change
        self.appended: set[str] = set()  # changed only by appending
        self.probed: set[str] = set()  # found missing, and then created
        self.read_back: set[str] = set()  # opened for reading after the first change
        self.moved: dict[
            str, str
        ] = {}  # target of a rename or hard link -> its source, which was there before the task
        self.programs: set[str] = set()  # the base names of all that was executed
        self._origins: dict[str, str] = {}  # like `moved`, but by real path, so it also covers paths that do not count
        self._unread: set[str] = set()  # appended to, with earlier bytes that the task has not read so far
        self.muted: dict[int, int] = {}
        self.troubles: set[str] = set()
        self.familiar = memory.familiar
        self.repeated: set[Any] = set()  # the raw calls of this task that can say nothing new
        self.met: dict[Any, None] = {}  # the familiar calls that the task has made
        self.asked: Any = None  # the raw call that is being recorded, if it may become familiar

    def look(self, kind: str, path: str, follow: bool) -> None:
        """Note a read ("r") or an examination ("s") of an absolute path."""
        if (asked := (kind, path, follow)) in self._done:
            return
        self._done.add(asked)
        folder, _, name = path.rpartition("/")
        if path.startswith(self._scope.root + "/"):
            notes = self._notes(kind, path, follow)
        else:
            notes = self._remembered(asked)
            if (
                self.asked
                and folder not in self._search
                and (not notes or self._memory.notes.get(asked, _NEW)[1] is notes)
            ):
                self.familiar[self.asked] = notes
        if folder in self._search and follow and self.phase == "task":
            self._probes.setdefault(name, {}).setdefault(folder, []).extend(notes)
            # PATH may name a folder of the project, whose files are read like any others.
            notes = [note for note in notes if note[0][0] == "r" and note[0][1] != "/"]
        seen = self._seen
        for key, token in notes:
            if key[0] == "r" and key[1:] in self.written:
                self.read_back.add(key[1:])
                self._read_earlier_bytes(key[1:])
            elif key not in seen:
                self._note(key, token)

    def _note(self, key: str, token: Any) -> None:
        self._seen[key] = token
        if key[0] == "r" and key[1] != "/":
            self._hooks.first_read(key)

    def _read_earlier_bytes(self, local: str) -> None:
        """A file that the task has written is its input only if it still holds earlier bytes, as after appending."""
        if local in self._unread:
            self._unread.remove(local)
            if "r" + local not in self._seen:
                self._note("r" + local, self.written[local])

    def _trail(self, path: str, follow: bool, how: Use) -> list[Stop]:
        """Resolve a path, once the hooks have had their say on each stop."""
        while True:
            trail = self._resolver.trail(path, follow)
            removed = [self._announce(stop[0], how if stop is trail[-1] else "examine") for stop in trail]
            if not any(removed):
                return trail

    def _announce(self, real: str, how: Use) -> bool:
        if not (real + "/").startswith(self.root + "/") or (real, how) in self._announced:
            return False
        self._announced.add((real, how))
        local = self._scope.places.portable(real)
        if not paths.inside(local) or not self._hooks.before_use(local, how):
            return False
        self._reshaped()
        return True

    def _remembered(self, asked: tuple[str, str, bool]) -> Notes:
        _, path, follow = asked
        if self._scope.is_kernel(path):
            return []
        try:
            signed = signature.of_stat(os.stat(path, follow_symlinks=follow))
        except OSError:
            signed = signature.ABSENT
        known = self._memory.notes.get(asked)
        if known and known[0] == signed:
            return known[1]
        notes = self._notes(*asked)
        if all(key[1] == "/" and type(token) is int for key, token in notes):
            self._memory.notes[asked] = signed, notes
        return notes

    def _notes(self, kind: str, path: str, follow: bool) -> Notes:
        trail = self._trail(path, follow, "read" if kind == "r" else "examine")
        notes: Notes = []
        for stop in trail:
            real, stat = stop
            # The project and the folders above it are there wherever it lies.
            if not (self._scope.root + "/").startswith(real + "/") and (local := self._scope.local(real)):
                plain = stop is trail[-1] and not (stat and modes.S_ISDIR(stat.st_mode))
                if local[0] == "/" and "/../" in path and path.startswith(self.root + "/"):
                    notes.append(("e" + local, None))  # reached from the project, so it moves with it
                notes.append(((kind if plain else "s") + local, self._token(local, stat)))
        return notes

    def _token(self, local: str, stat: os.stat_result | None) -> int | str:
        if stat is None:
            return signature.ABSENT
        if modes.S_ISDIR(stat.st_mode):
            return signature.A_FOLDER
        if signature.unsettled(stat) and local not in self.written:
            return self._files.fresh(local)[1]
        return signature.of_stat(stat)

    def execute(self, pid: int, path: str) -> None:
        for listers in self._listers.values():
            if pid in listers:
                listers.add(0)  # an earlier program of this process listed it, not Python's start-up
        self.muted.pop(pid, None)
        program: str | None = path
        for _ in range(5):
            if not program:
                break
            self.look("r", program, True)
            if self._probes.get(name := program.rpartition("/")[2]):
                self._probes[name].setdefault("", [])
            if is_program(program) and not name.startswith("ld-"):  # The dynamic loader is no program of its own.
                self.programs.add(name)
            program = self._memory.interpreter(program)
            program = program and os.path.join(self._scope.root, program)
        if path.endswith(("/sudo", "/su", "/doas", "/pkexec")):
            self.troubles.add("setuid")

    def native(self) -> None:
        """A compiler was told to build for this very processor."""
        self._seen["fcpu"] = None

    def can_start(self, program: str) -> bool:
        loader = self._memory.interpreter(program)
        return loader == "" or (loader is not None and is_program(loader))

    def listed(self, pid: int, folder: str) -> None:
        self._announce(folder, "list")
        if folder.startswith("/") and (local := self._scope.local(folder.rstrip("/"))):
            self._listers.setdefault(key := "d" + local, set()).add(pid)
            if key not in self._seen:
                self._seen[key] = self._files.listing(local, again=True)[1]

    def write(self, path: str, flags: int = 0) -> None:
        """Note a change with the flags of `open`. One that goes on from the old bytes, or their absence, reads them."""
        if self._scope.is_kernel(path):
            return
        follow = not flags & os.O_NOFOLLOW
        appends = flags & (os.O_ACCMODE | os.O_APPEND | os.O_TRUNC) == os.O_WRONLY | os.O_APPEND
        if not appends and not flags & os.O_TRUNC:
            self._trail(path, follow, "read")
        real, stat = self._on_the_way(path, follow)
        if stat is None and not flags & os.O_CREAT:
            self.look("r", path, follow)
            return
        if stat and modes.S_ISDIR(stat.st_mode):
            return
        if stat and not appends and not flags & os.O_TRUNC:
            self.look("r", path, follow)
        probes = stat is None and bool(flags & os.O_EXCL or not flags & (os.O_TRUNC | os.O_APPEND))
        self._change(real, stat, appends, probes)

    def create(self, path: str) -> None:
        self.write(path, os.O_CREAT | os.O_TRUNC)

    def make(self, path: str, how: Use = "make") -> None:
        real, stat = self._on_the_way(path, False, how)
        if stat is None:
            self._change(real, None)

    def make_link(self, path: str) -> None:
        self.make(path, "change")
        self._reshaped()

    def remove(self, path: str) -> None:
        real, stat = self._on_the_way(path, False)
        if stat:
            self._change(real, stat)
        else:
            self.look("s", path, False)

    def rename(self, source: str, target: str) -> None:
        if not target:
            return
        self._trail(source.rstrip("/"), False, "read")
        (old, stat), (new, replaced) = self._on_the_way(source, False), self._on_the_way(target, False)
        if stat is None:
            self.look("s", source, False)
            return
        self._move(old, stat, new, replaced)
        if modes.S_ISDIR(stat.st_mode):
            for folder, folders, names in os.walk(old):
                for path in [f"{folder}/{name}" for name in folders + names]:
                    self._move(path, os.lstat(path), new + path[len(old) :], None)
        self._reshaped()

    def _move(self, old: str, stat: os.stat_result, new: str, replaced: os.stat_result | None) -> None:
        if not modes.S_ISDIR(stat.st_mode):
            self._carry(old, new)
        self._change(old, stat)
        self._change(new, replaced)

    def _carry(self, old: str, new: str) -> None:
        """Note that the file at one real path is about to appear at another, by a rename or a hard link."""
        source, target = self._scope.local(old), self._scope.local(new)
        origin = self._origins.get(old)
        if source in self.written:
            self._read_earlier_bytes(source)
        elif source:
            # Both calls change the source's ctime, so its signature would say that it was edited.
            self._seen.pop("s" + source, None)
            self._note("r" + source, self._files.fresh(source)[1])
        if source and not origin and self.written.get(source) != MISSING:
            origin = source
        self._origins.pop(new, None)
        self.moved.pop(target or "", None)
        if origin:
            self._origins[new] = origin
            if target:
                self.moved[target] = origin

    def link(self, source: str, target: str) -> None:
        old, stat = self._on_the_way(source, False, "read")
        if stat is None:
            self.look("r", source, False)
        elif target:
            new, taken = self._on_the_way(target, False)
            if taken is None:
                self._carry(old, new)
                self._change(new, None)
                self._reshaped()

    def _reshaped(self) -> None:
        self._resolver.reset()
        self._done.clear()
        self.repeated.clear()

    def _on_the_way(self, path: str, follow: bool, how: Use = "change") -> Stop:
        *passed, end = self._trail(path.rstrip("/"), follow, how)
        for real, _ in passed:
            self.look("s", real, False)
        if end[1] is None and not os.path.isdir(folder := os.path.dirname(end[0])):
            self.look("s", folder, False)  # the call will fail, and would not if the folder were there
        return end

    def _change(self, real: str, stat: os.stat_result | None, appends: bool = False, probes: bool = False) -> None:
        local = self._scope.local(real)
        if not local:
            return
        if not appends:
            self.appended.discard(local)
            self._unread.discard(local)
        if local in self.written:
            return
        self._hooks.before_change(local, stat)
        if local[0] == "/":
            self._take_familiar()
        # Opening for writing is not writing: SQLite does so to read. What tells is a comparison afterwards.
        if stat is None:
            self.written[local] = MISSING
            if probes or signature.ABSENT in (self._seen.get("r" + local), self._seen.get("s" + local)):
                self.probed.add(local)
        else:
            self.written[local] = signature.of_path(local) if local[0] == "/" else self._files.fresh(local)[1]
        if appends:
            self.appended.add(local)
            if stat:
                self._unread.add(local)
        if "r" + local in self._seen:  # The next read must not pass as a repetition.
            self._take_familiar()
            self.familiar = {}
            self._done.clear()
            self.repeated.clear()

    def usage(self) -> dict[str, Any]:
        """Return how the task used its files and which programs it ran, by the names of the fields of a report."""
        return {
            "appended": self.appended,
            "probed": self.probed,
            "read_back": self.read_back,
            "moved": self.moved,
            "programs": self.programs,
        }

    def mark(self, pid: int, text: str) -> bool:
        """Take a message from inside an interpreter. Returns whether it says that the process is ready.

        q, u             what this thread does until `u` does not count
        m FOLDER \\n NAME  the import system seeks a module there; implies q
        s                the folders that this process has listed so far were listed by Python's start-up
        b PHASE          what follows belongs to that phase of importing the build file
        k PHASE          so do the searches for modules since the last `k`
        r                ready
        """
        word, rest = text[:1], text[1:]
        if word in "qm":
            self.muted[pid] = self.muted.get(pid, 0) + 1
        if word == "m":
            self._seek(*rest.rpartition("\n")[::2])
        elif word == "u":
            if (depth := self.muted.pop(pid, 0)) > 1:
                self.muted[pid] = depth - 1
        elif word == "s":
            for key in [key for key, listers in self._listers.items() if listers == {pid}]:
                self._seen.pop(key, None)
                del self._listers[key]
        elif word == "b":
            self._take_familiar()
            self.familiar = {}  # phases come and go too quickly for it
            self.phase, self._seen = rest, self.phases.setdefault(rest, {})
            self._done.clear()
            self.repeated.clear()
        elif word == "k":
            self.phases.setdefault(rest, {}).update(self._sought)
            self._sought.clear()
        return word == "r"

    def _seek(self, folder: str, module: str) -> None:
        found = self._seen if self.phase == "task" else self._sought
        if "." not in module and module != "__init__":
            found["p" + module] = None
        if folder.startswith("/") and (local := self._scope.local(self._resolver.trail(folder, True)[-1][0])):
            name = module if module[0] == "*" else module.rpartition(".")[2]
            key = f"m{local}/{name}"
            if key not in found:
                found[key] = module_entries(self._files.listing(local, again=True)[1], name)

    def _take_familiar(self) -> None:
        if met := tuple(self.met):
            merged = self._memory.merged
            if met not in merged:
                if len(merged) > 200:
                    merged.clear()
                merged[met] = {key: token for call in met for key, token in self.familiar[call]}
            self._seen.update(merged[met])
            self.met.clear()

    def find(self, name: str, search: Sequence[str]) -> str | None:
        """Look for a program on the task's behalf."""
        probes = self._probes.setdefault(name, {})
        for folder in search:
            if is_program(path := f"{folder}/{name}"):
                self.look("s", path, True)
                return path
            probes.setdefault(folder, [])
        return None

    def finish(self) -> None:
        """Turn each complete search of PATH into one observation, so that the spelling of PATH does not count."""
        self._take_familiar()
        seen = self.phases["task"]
        for name, probes in self._probes.items():
            complete, place = True, None
            for folder in self._search:
                complete = folder in probes
                if not complete or is_program(f"{folder}/{name}"):
                    place = folder
                    break
            found = probes.get(place or "", [])
            if (
                complete
                and (place is None or "" in probes or [] in probes.values())
                and not any(key[1:] in self.written for key, _ in found)
            ):
                seen["w" + name] = (place, found[-1][1]) if place and found else None
                # A program of the project may be another task's output, which only its path shows.
                rest = [notes for at, notes in probes.items() if at not in self._search[: self._upto(place)]]
                rest.append([note for note in found if note[0][1] != "/"])
            else:
                rest = list(probes.values())
            for notes in rest:
                for key, token in notes:
                    seen.setdefault(key, token)

    def _upto(self, folder: str | None) -> int:
        return self._search.index(folder) + 1 if folder else len(self._search)


def is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def source_of(path: str) -> str:
    """Return the source of cached bytecode, and any other path as it is."""
    folder, cached, name = path.rpartition("/__pycache__/")
    return f"{folder}/{name.partition('.')[0]}.py" if cached else path
