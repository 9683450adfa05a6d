"""Collects what one task touches.

Each observation gets a *token* for the moment of first touch: the path's signature, or its state where a signature
cannot vouch for it, or a folder's entries. The engine turns tokens into states once the task has ended, and so learns
whether anything changed meanwhile.
"""

from __future__ import annotations

import contextlib
import os
import stat as modes
from collections.abc import Callable, Sequence
from typing import Any

from ensue import paths
from ensue.fingerprint import signature
from ensue.fingerprint.files import MISSING, Files, module_entries
from ensue.trace.resolver import Resolver, Stop, interpreter
from ensue.trace.scope import Scope

# A process speaks to its recorder by examining a path that starts so. See `Recorder.mark`.
MARKER = "/\x01ensue/"

Notes = list[tuple[str, Any]]
_NEW = 0, None
Guard = Callable[[str, "os.stat_result | None"], None]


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
    def __init__(
        self, memory: Memory, search: list[str], guard: Guard, first_read: Callable[[str], None] | None
    ) -> None:
        """`search` is the task's PATH. `guard` hears of each path before it is first changed."""
        self._memory, self._scope, self._files = memory, memory.scope, memory.files
        self.root = memory.scope.root
        self._resolver = Resolver(memory.scope)
        self._search, self._guard, self._first_read = search, guard, first_read
        self._done: set[tuple[str, str, bool]] = set()
        self._probes: dict[str, dict[str, Notes]] = {}  # program -> folder of PATH -> what was seen there
        self._listers: dict[str, set[int]] = {}
        self._sought: dict[str, Any] = {}
        self.phase = "task"
        self.phases: dict[str, dict[str, Any]] = {"task": {}}
        self._seen = self.phases["task"]
        self.written: dict[str, Any] = {}  # path -> its token before the first change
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
            # A read of a written path is noted only if it came first, and so saw bytes that are not the task's own.
            if key not in seen and (key[0] != "r" or key[1:] not in self.written):
                seen[key] = token
                if self._first_read and key[0] == "r" and key[1] != "/":
                    self._first_read(key)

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
        trail = self._resolver.trail(path, follow)
        notes: Notes = []
        for stop in trail:
            real, stat = stop
            if stop is trail[-1] and real.endswith(".pyc") and kind == "r":
                remove_if_stale(real, self._scope.places)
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
        if folder.startswith("/") and (local := self._scope.local(folder.rstrip("/"))):
            self._listers.setdefault(key := "d" + local, set()).add(pid)
            if key not in self._seen:
                self._seen[key] = self._files.listing(local, again=True)[1]

    def write(self, path: str, flags: int = 0) -> None:
        """Note a change with the flags of `open`. One that goes on from the old bytes, or their absence, reads them."""
        if self._scope.is_kernel(path):
            return
        real, stat = self._on_the_way(path, follow := not flags & os.O_NOFOLLOW)
        if stat and modes.S_ISDIR(stat.st_mode):
            return
        if not flags & (os.O_TRUNC if stat else os.O_CREAT):
            self.look("r", path, follow)
        if stat or flags & os.O_CREAT:
            self._change(real, stat)

    def create(self, path: str) -> None:
        self.write(path, os.O_CREAT | os.O_TRUNC)

    def make(self, path: str) -> None:
        real, stat = self._on_the_way(path, False)
        if stat is None:
            self._change(real, None)

    def make_link(self, path: str) -> None:
        self.make(path)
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
        self.remove(source)
        (old, stat), (new, replaced) = self._on_the_way(source, False), self._on_the_way(target, False)
        self._change(new, replaced)
        if stat and modes.S_ISDIR(stat.st_mode):
            for folder, folders, names in os.walk(old):
                for path in [f"{folder}/{name}" for name in folders + names]:
                    self._change(path, os.lstat(path))
                    self._change(new + path[len(old) :], None)
        self._reshaped()

    def link(self, source: str, target: str) -> None:
        # Linking changes the source's ctime, so its signature would say that it was edited.
        for key, _ in self._notes("r", source, False):
            if key[0] != "e":
                self._seen.pop("s" + key[1:], None)
                self._seen[key] = self._files.fresh(key[1:])[1]
        if target:
            self.make_link(target)

    def _reshaped(self) -> None:
        self._resolver.reset()
        self._done.clear()
        self.repeated.clear()

    def _on_the_way(self, path: str, follow: bool) -> Stop:
        *passed, end = self._resolver.trail(path.rstrip("/"), follow)
        for real, _ in passed:
            self.look("s", real, False)
        if end[1] is None and not os.path.isdir(folder := os.path.dirname(end[0])):
            self.look("s", folder, False)  # the call will fail, and would not if the folder were there
        return end

    def _change(self, real: str, stat: os.stat_result | None) -> None:
        local = self._scope.local(real)
        if local and local not in self.written:
            self._guard(local, stat)
            # Opening for writing is not writing: SQLite does so to read. What tells is a comparison afterwards.
            if stat is None:
                self.written[local] = MISSING
            else:
                self.written[local] = signature.of_path(local) if local[0] == "/" else self._files.fresh(local)[1]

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


def remove_if_stale(bytecode: str, places: paths.Places) -> None:
    """Remove the project's bytecode unless it is newer than its source: Python trusts size and whole seconds."""
    source = source_of(bytecode)
    if source != bytecode and paths.inside(places.portable(source)):
        with contextlib.suppress(OSError):
            written = os.stat(source)
            if os.stat(bytecode).st_mtime_ns <= max(written.st_mtime_ns, written.st_ctime_ns):
                os.unlink(bytecode)


def remove_all_stale(places: paths.Places) -> None:
    """The same in advance, for commands whose opens cannot be seen."""
    for folder, folders, names in os.walk(places.root):
        folders[:] = [] if "pyvenv.cfg" in names else [name for name in folders if name[0] != "."]
        for name in names if folder.endswith("/__pycache__") else ():
            remove_if_stale(f"{folder}/{name}", places)
