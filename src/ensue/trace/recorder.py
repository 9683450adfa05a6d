"""Collects what one task touches, whether a tracer or Python's audit hooks report it.

`observations` takes the tokens of files, `changes` follows writes, and `programs` follows searches of PATH. This module
joins them, and adds programs, listings, and the messages that come from inside an interpreter.
"""

from __future__ import annotations

import os
import stat as modes
from typing import Any

from ensue.fingerprint import signature
from ensue.fingerprint.files import module_entries
from ensue.trace.changes import Changes
from ensue.trace.observations import Hooks, Memory, Observations, Use
from ensue.trace.programs import MAX_INTERPRETERS, PathSearch, gains_privileges, interpreter
from ensue.trace.supply import Supplier

__all__ = ["MARKER", "Hooks", "Memory", "Recorder", "Use", "source_of"]

# A process speaks to its recorder by examining a path that starts so. See `Recorder.mark`.
MARKER = "/\x01ensue/"
READY, ENDED = "r", "e"


class Recorder:
    """One task's record. Read `phases`, `written`, `troubles` and `usage` after calling `finish`.

    The troubles "foreign" (a program for another ABI) and "sealed" (something could not be seen) mean that the record
    is partial. "debugger" and "setuid" name what cannot work under a tracer, and so may explain a failure.
    """

    def __init__(self, memory: Memory, search: list[str], hooks: Hooks) -> None:
        """`search` is the task's PATH."""
        self.root = memory.scope.root
        self._memory = memory
        self._search = PathSearch(search)
        self.observations = Observations(memory, self._search, hooks)
        self.changes = Changes(self.observations)
        self.look = self.observations.look
        self.phases = self.observations.phases
        self.written = self.observations.written
        self.programs: set[str] = set()  # the base names of all that was executed
        self.troubles: set[str] = set()
        self.supplier: Supplier | None = None  # only on a cluster's worker
        self.muted: dict[int, int] = {}  # thread -> how many times it has been muted
        self._listers: dict[str, set[int]] = {}  # the key of a listing -> the threads that asked for it
        self._sought: dict[str, Any] = {}  # searches for modules that belong to no phase yet

    def usage(self) -> dict[str, Any]:
        """Return how the task used its files and which programs it ran, by the names of the fields of a report."""
        return {
            "appended": self.changes.appended,
            "probed": self.changes.probed,
            "read_back": self.observations.read_back,
            "moved": self.changes.moved,
            "programs": self.programs,
        }

    def finish(self) -> None:
        self.observations.take_familiar()
        self._search.conclude(self.phases["task"], self.written)
        if self.observations.resolver.lost:
            self.troubles.add("sealed")

    def find(self, name: str, search: list[str]) -> str | None:
        """Look for a program on the task's behalf."""
        if self.supplier:
            for folder in search:
                self.supplier.supply(f"{folder}/{name}", True, "examine")
        path = self._search.find(name, search)
        if path:
            self.look("s", path, True)
        return path

    def will_start(self, path: str) -> None:
        """Note that a program is about to be started by its path, though it may be first on PATH too."""
        self._search.started_by_path = path.rpartition("/")[2]

    def execute(self, pid: int, path: str) -> None:
        """Note an attempt to run a program, which also reads its interpreters."""
        if path.startswith("/proc/self/"):
            path = self.observations.trail(path, True, "read")[-1][0]
        for _ in range(MAX_INTERPRETERS):
            self.look("r", path, True)
            self._search.executed(path.rpartition("/")[2])
            try:
                stat = os.stat(path)
            except OSError:
                return
            if not modes.S_ISREG(stat.st_mode) or not stat.st_mode & 0o111:
                return
            self.began(pid, path)
            if gains_privileges(stat):
                self.troubles.add("setuid")
            loader = self._interpreter(path, stat)
            if not loader:
                return
            path = os.path.join(self.root, loader)
            if self.supplier:
                self.supplier.supply(path, True, "execute")

    def _interpreter(self, program: str, stat: os.stat_result) -> str | None:
        known, signed = self._memory.interpreters, signature.of_stat(stat)
        if signed not in known:
            known[signed] = interpreter(program)
        return known[signed]

    def began(self, pid: int, program: str) -> None:
        """Note that a process becomes another program."""
        name = program.rpartition("/")[2]
        if name.startswith("ld-"):  # The dynamic loader is no program of its own.
            return
        self.programs.add(name)
        if name in ("sudo", "su", "doas", "pkexec"):
            self.troubles.add("setuid")
        self.muted.pop(pid, None)
        for listers in self._listers.values():
            if pid in listers:
                listers.add(0)  # An earlier program of this process listed it, so it was not Python's start-up.

    def native(self) -> None:
        """Note that a compiler was told to build for this very processor."""
        self.observations.seen["fcpu"] = None

    def listed(self, pid: int, folder: str) -> None:
        """Note that a folder was listed, by its real path."""
        if not folder.startswith("/"):
            return
        self.observations.announce(folder, "list")
        local = self._memory.scope.local(folder.rstrip("/"))
        if local:
            key = "d" + local
            self._listers.setdefault(key, set()).add(pid)
            if key not in self.observations.seen:
                self.observations.seen[key] = self._memory.files.listing(local, again=True)[1]

    def mark(self, pid: int, text: str) -> bool:
        """Take a message from inside an interpreter. Returns whether it is one for the tracer, as the last two are.

        q, u             what this thread does until `u` does not count
        m FOLDER \\n NAME  the import system seeks a module there; implies q
        s                the folders that this process has listed so far were listed by Python's start-up
        b PHASE          what follows belongs to that phase of importing the build file
        k PHASE          so do the searches for modules since the last `k`
        r                this process is a host, and is ready
        e                this process has succeeded, and holds nothing that another could wait for
        """
        word, rest = text[:1], text[1:]
        if word in ("q", "m"):
            self.muted[pid] = self.muted.get(pid, 0) + 1
        if word == "m":
            folder, _, module = rest.rpartition("\n")
            self._seek(folder, module)
        elif word == "u":
            depth = self.muted.pop(pid, 0)
            if depth > 1:
                self.muted[pid] = depth - 1
        elif word == "s":
            self._drop_listings_of(pid)
        elif word == "b":
            self.observations.enter(rest)
        elif word == "k":
            self.phases.setdefault(rest, {}).update(self._sought)
            self._sought.clear()
        return word in (READY, ENDED)

    def _drop_listings_of(self, pid: int) -> None:
        for key in [key for key, listers in self._listers.items() if listers == {pid}]:
            self.observations.seen.pop(key, None)
            del self._listers[key]

    def _seek(self, folder: str, module: str) -> None:
        """Note a search for a module by those entries of a folder that could answer it."""
        observations = self.observations
        found = observations.seen if observations.phase == "task" else self._sought
        if "." not in module and module != "__init__":
            found["p" + module] = None
        if not folder.startswith("/"):
            return
        if self.supplier:
            self.supplier.supply(folder, True, "list", is_observed=False)
        local = self._memory.scope.local(observations.resolver.trail(folder, True)[-1][0])
        name = module if module.startswith("*") else module.rpartition(".")[2]
        key = f"m{local}/{name}"
        if local and key not in found:
            found[key] = module_entries(self._memory.files.listing(local, again=True)[1], name)


def source_of(path: str) -> str:
    """Return the source of cached bytecode, and any other path as it is."""
    folder, cached, name = path.rpartition("/__pycache__/")
    return f"{folder}/{name.partition('.')[0]}.py" if cached else path
