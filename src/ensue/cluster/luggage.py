"""Which of the project's files a job is sent, and what it turns out to have lacked.

A try counts only if all that it read, examined, listed or overwrote was as it is on the caller's disk. So what is
sent at first is only a guess, and a wrong guess costs a further try, never a wrong result.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

from ensue import paths
from ensue.cluster.findings import split
from ensue.cluster.terms import Cargo
from ensue.engine.harvest import Tokens
from ensue.engine.world import World
from ensue.execute.job import Report
from ensue.fingerprint.files import FOLDER, MISSING, Files, module_entries
from ensue.graph import sources
from ensue.records import is_file
from ensue.trace.resolver import Resolver
from ensue.trace.scope import Scope

_SMALL = 1 << 20  # a larger file in a listed folder is sent by name, until it is read or examined
_BLOCK = 4096


class Luggage:
    def __init__(self, world: World, files: Files) -> None:
        """`files` gives every file's state by its content, whatever the setting `by_mtime` says."""
        self._world, self._files = world, files
        self._wanted: set[str] = set()
        self._listed: set[str] = set()
        self._stubs: set[str] = set()
        self._globs: set[str] = set()
        self._sent: dict[str, str] = {}
        self._named: set[str] = set()  # sent as stubs
        self._whole = False
        self._tries = 1

    def add(self, places: Iterable[str]) -> None:
        self._wanted.update(path for path in places if path[0] != "/")

    def add_tree(self, top: str, largest: float = float("inf")) -> None:
        self._whole |= top == "." and largest == float("inf")
        if top[0] != "/":
            self.add([top, *(path for path in self._below(top) if _size(path) <= largest)])

    def _shown(self, folder: str, entries: Iterable[str] | None) -> Iterator[str]:
        for entry in entries or ():
            path = paths.child(folder, entry.rstrip("/"))
            if not paths.ignored_by_name(path) and not self._world.hidden(path, entry[-1] == "/"):
                yield path + "/" * (entry[-1] == "/")

    def _entries(self, folder: str) -> tuple[str, ...] | None:
        return self._files.listing(folder, again=True)[1]

    def _below(self, top: str) -> Iterator[str]:
        todo = [top]
        for folder in todo:
            entries = self._entries(folder) or ()
            if top == "." and folder != top and "pyvenv.cfg" in entries:  # a worker has its own
                continue
            for path in self._shown(folder, entries):
                todo += [path[:-1]] * (path[-1] == "/")
                yield path.rstrip("/")

    def recall(self, keys: Iterable[str]) -> None:
        """Send what these observations are about."""
        for key in keys:
            _, path, module = split(key) if key[0] in "rsdmh" else ("", "/", "")
            if key[0] == "g":
                self._globs.add(key)
                self._stubs.update(one for one in self._globbed(key) if one[0] != "/")
            elif path[0] == "/" or self._world.stranger(path):
                continue
            elif key[0] == "d":
                self._listed.add(path)
            elif key[0] == "m":
                found = list(self._shown(path, module_entries(self._entries(path), module[1:])))
                self.add(one.rstrip("/") for one in found)
                self.add(one + "__init__.py" for one in found if one[-1] == "/")
            elif key[0] != "s" or not self._is_hidden(path):
                self._wanted.add(path)

    def _globbed(self, key: str) -> tuple[str, ...]:
        return sources.find(key, self._entries, self._world.is_made)

    def _is_hidden(self, path: str) -> bool:
        return self._world.hidden(path, self._files.fresh(path)[1] == FOLDER)

    def pack(self) -> tuple[Cargo, dict[str, str]]:
        """Return what the mirror must hold, and the path of the bytes for each digest in that."""
        wanted, stubs = self._wanted | self._listed, set(self._stubs)
        for folder in self._listed:
            for path in self._shown(folder, self._entries(folder)):
                modest = paths.inside(path) and os.path.basename(path)[:1] != "." and _size(path) <= _SMALL
                (wanted if path[-1] == "/" or modest or os.path.islink(path) else stubs).add(path.rstrip("/"))
        root, self._sent = self._world.root, {}
        resolver = Resolver(Scope(root, (), (), False))

        def local(real: str) -> str:
            return real[len(root) + 1 :] if real.startswith(root + "/") else os.path.relpath(real or "/", root)

        ways = {path: resolver.trail(f"{root}/{path}", True) for path in wanted | stubs}
        for path, trail in ways.items():
            for real, _ in trail[: None if path in wanted else -1]:
                if not paths.under(root, real):
                    self._sent[local(real)] = self._files.fresh(local(real))[1]
        self._named = {local(ways[path][-1][0]) for path in stubs if ways[path][-1][1]}
        blobs = {state[:64]: f"{root}/{path}" for path, state in self._sent.items() if is_file(state)}
        return Cargo(self._sent, list(self._named)), blobs

    def sufficed(self, report: Report) -> bool:
        """Tell whether a try saw the project as it is. If not, add what it lacked."""
        seen = {key: token for phase in report.phases.values() for key, token in phase.items() if key[0] in "rsdmhg"}
        lacked = [key for key, token in seen.items() if self._differs(key, token, report.written)]
        for path, before in report.written.items():
            # That a folder which it made is there already changes nothing, unless it looked.
            if self._is_new(path, before) and self._files.state(path) != FOLDER and not self._world.stranger(path):
                lacked.append("r" + path)
        if {"foreign", "sealed"} & set(report.troubles) and not self._whole:  # what it asked for was not all seen
            self.add_tree(".")
            return False
        had = self._extent()
        self.recall(lacked)
        for path in [path for path, before in report.written.items() if before == FOLDER]:  # moved or removed
            self.add_tree(path)
        for key in lacked:
            _, folder, _ = split(key) if key[0] in "rdm" else ("", "", "")
            if key[0] in "dm":  # the mirror may have what has since been removed
                self.add(path.rstrip("/") for path in self._shown(folder, self._surplus(folder, seen[key])))
            elif folder and self._files.state(folder) == FOLDER:  # a folder is opened to be listed
                self._listed.add(folder)
        if self._extent() == had:  # whatever still differs has changed since it was sent, as it can in a local run
            return True
        self._tries += 1
        if self._tries > 2:
            self._add_neighbours([key for key in lacked if key[0] != "g"])
        return False

    def _extent(self) -> int:
        return len(self._wanted) + len(self._listed) + len(self._globs)

    def _surplus(self, folder: str, entries: tuple[str, ...] | None) -> set[str]:
        return set(entries or ()) - set(self._entries(folder) or ())

    def _is_new(self, path: str, state: str) -> bool:
        return path[0] != "/" and path not in self._sent and self._files.fresh(path)[1] != state

    def _differs(self, key: str, token: Any, written: Tokens) -> bool:
        if key[0] == "g":
            return key not in self._globs and self._world.state(key) != token
        _, path, module = split(key)
        if key[0] in "rs":
            unwanted = self._world.stranger(path) or (key[0] == "s" and token == MISSING and self._is_hidden(path))
            own = path in written and token != written[path]  # it looked after it wrote
            return not unwanted and not own and self._is_new(path, token)
        if key[0] == "h":
            return path[0] != "/" and path not in self._sent and self._world.state(key) != token
        here = self._entries(path) if key[0] == "d" else module_entries(self._entries(path), module[1:])
        odd = {one.rstrip("/") for one in set(self._shown(path, token)) ^ set(self._shown(path, here))}
        return any(one not in written and one not in self._sent and one not in self._named for one in odd)

    def _add_neighbours(self, keys: list[str]) -> None:
        """A task that finds its files one at a time would need a try for each, so each further try brings more.

        They are the files nearest to those that it asked for, with the same endings, up to a size that grows fourfold.
        """
        endings = {".py" if key[0] == "m" else os.path.splitext(key)[1] for key in keys if key[0] in "rsmh"}
        room = 16 * _BLOCK * 4 ** (self._tries - 1)
        places = [split(key)[1] for key in keys]
        folders = {path if os.path.isdir(path) else os.path.dirname(path) or "." for path in places}
        for _ in range(self._tries - 4):
            folders = {os.path.dirname(folder) or "." for folder in folders}
        for folder in sorted(filter(paths.inside, folders)):
            for path in self._below(folder):
                alike = os.path.splitext(path)[1] in endings or os.path.isdir(path)
                if alike and path not in self._wanted and "/." not in "/" + os.path.relpath(path, folder):
                    if (room := room - max(_BLOCK, _size(path))) < 0:
                        return
                    self._wanted.add(path)


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0
