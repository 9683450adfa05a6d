"""Finds the links that GCC may have followed while its `readlink` calls passed unseen.

GCC resolves the path of each system header, and opens the result if that is shorter. A link on the way is then never
named in any other call, yet it is an input. So each link in the folders of system headers counts if it leads to a file
that was read.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ensue import paths
from ensue.trace.calltable import MACHINE
from ensue.trace.recorder import Recorder

SYSTEM_FOLDERS = ["/usr/include", "/usr/local/include", "/usr/lib/gcc", f"/usr/{MACHINE}-linux-gnu/include"]

_NO_HEADERS = ("/usr/bin/", "/usr/libexec/", "/usr/lib/locale/", "/usr/share/locale/")
# With a pragma or a line marker, a file declares itself a system header, and so also what it includes from beside it.
_CALLS_ITSELF_SYSTEM = re.compile(rb'system_header|" (?:[12] )?3(?: 4)?\r?\n')
_UPWARD_NAME = re.compile(rb'["<]((?:[^\n"<>]*/)?\.\./[^\n"<>\0]*)[">]')
# Searching this many entries costs less than a small compile saves: for every compile, and for the first of a run.
_MOST_ENTRIES_EACH_TIME, _MOST_ENTRIES_ONCE = 3_000, 50_000

Links = dict[str, list[str]]  # a real path -> the links that lead to it


class _Text(NamedTuple):
    """What a file says that can put system headers outside the folders for them."""

    calls_itself_system: bool = False
    upward_names: tuple[str, ...] = ()  # such as `../src/inner.h`


class HeaderLinks:
    """One worker's knowledge of them. It holds for as long as no task has written outside the project."""

    def __init__(self) -> None:
        self._standard: Links | None = None
        self._lasting: dict[str, Links] = {}  # by folder, for those in which no task makes links
        self._too_large: set[str] = set()
        self._added: dict[str, Links] = {}  # by each folder that the present command adds
        self._texts: dict[tuple[str, object], _Text] = {}  # by a file's path and token
        self._given_up = False

    def prepare(self, added_folders: list[str], places: paths.Places) -> bool:
        """Search the folders of system headers that a command adds. Returns False if that is not worth its cost."""
        if self._given_up or not self._too_large.isdisjoint(added_folders):
            return False
        self._added = {}
        for folder in added_folders:
            links = self._lasting.get(folder)
            if links is None:
                is_lasting = not _touches_the_project(folder, places)
                links = _links_in([folder], _MOST_ENTRIES_ONCE if is_lasting else _MOST_ENTRIES_EACH_TIME)
                if links is None:
                    self._too_large.add(folder)
                    return False
                if is_lasting and not any(_touches_the_project(real, places) for real in links):
                    self._lasting[folder] = links
            self._added[folder] = links
        return True

    def note(self, recorder: Recorder) -> None:
        """Add to the record of a finished compile the links that it may have followed."""
        if self._standard is None:
            self._standard = _links_in(SYSTEM_FOLDERS) or {}
        recorder.observations.take_familiar()
        reads = {key[1:]: token for key, token in recorder.phases["task"].items() if key[0] == "r" and token}
        texts = {os.path.join(recorder.root, path): self._text_of(path, token) for path, token in reads.items()}
        indexes = [self._standard, *self._added.values()]
        more_folders = [os.path.dirname(path) for path, text in texts.items() if text.calls_itself_system]
        for path in self._upward_paths(texts):
            recorder.look("s", path, True)
            more_folders.append(os.path.dirname(os.path.realpath(path)))
        if more_folders := [folder for folder in more_folders if not self._is_searched(folder)]:
            indexes.append(_links_in(more_folders) or {})
            self._given_up = True  # Those may be large, and may change from task to task.
        folders = {path.rpartition("/")[0] for path in texts}
        reached = folders.union(texts, *map(paths.parents, folders))
        for index in indexes:
            for real in reached & index.keys():
                for link in index[real]:
                    recorder.look("s", link, True)

    def _is_searched(self, real: str) -> bool:
        return any(paths.under(real, os.path.realpath(folder)) for folder in self._added)

    def _upward_paths(self, texts: dict[str, _Text]) -> Iterator[str]:
        """Yield the paths with `..` by which a file that was read may have been included as a system header."""
        if not self._added:
            return
        starts = [os.path.realpath(folder) for folder in self._added]
        system = [*starts, *(real for links in self._added.values() for real in links)]
        waiting = {path: text.upward_names for path, text in texts.items() if text.upward_names}
        names = {name for some in waiting.values() for name in some}
        candidates = [f"{start}/{name}" for start in starts for name in names]
        while True:
            for path in [path for path in waiting if any(paths.under(path, folder) for folder in system)]:
                candidates += [f"{os.path.dirname(path)}/{name}" for name in waiting.pop(path)]
            if not candidates:
                return
            for candidate in candidates:
                if (real := os.path.realpath(candidate)) in texts:
                    system.append(os.path.dirname(real))  # What lies beside a system header is included as one.
                    yield candidate
            candidates = []

    def _text_of(self, path: str, token: object) -> _Text:
        if (path, token) not in self._texts:
            self._texts[path, token] = _Text() if path.startswith((*SYSTEM_FOLDERS, *_NO_HEADERS)) else _read(path)
        return self._texts[path, token]


def _read(path: str) -> _Text:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if file.peek(4)[:4] != b"\x7fELF":
                data = file.read()
                names = _UPWARD_NAME.findall(data) if b"../" in data else []
                return _Text(bool(_CALLS_ITSELF_SYSTEM.search(data)), tuple(map(os.fsdecode, names)))
    return _Text()


def _touches_the_project(path: str, places: paths.Places) -> bool:
    real = os.path.realpath(path)
    return any(paths.under(real, top) or paths.under(top, real) for top in (places.root, places.source) if top)


def _links_in(folders: Iterable[str], most_entries: float = float("inf")) -> Links | None:
    """Find the links below some folders, and below the folders that those lead to. None means too many entries."""
    links: Links = {}
    waiting = list(folders)
    visited: set[str] = set()
    while waiting:
        folder = waiting.pop()
        if folder in visited:
            continue
        visited.add(folder)
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                most_entries -= 1
                if entry.is_symlink():
                    real = os.path.realpath(entry.path)
                    links.setdefault(real, []).append(entry.path)
                    waiting.append(real)
                elif entry.is_dir():
                    waiting.append(entry.path)
        if most_entries < 0:
            return None
    return links
