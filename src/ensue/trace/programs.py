"""What running a program involves that no open shows: its interpreter, and the search of PATH for it."""

from __future__ import annotations

import os
import stat as modes
import struct
from collections.abc import Container
from typing import Any

MAX_INTERPRETERS = 5  # The kernel follows no longer chain of them.
_PT_INTERP = 3

Notes = list[tuple[str, Any]]  # keys with their tokens


def is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def gains_privileges(stat: os.stat_result) -> bool:
    """Tell whether a program would run as another user or group, which a seccomp filter prevents."""
    other_user = stat.st_mode & modes.S_ISUID and stat.st_uid != os.geteuid()
    other_group = stat.st_mode & modes.S_ISGID and stat.st_gid != os.getegid()
    return bool(other_user or other_group)


def interpreter(program: str) -> str | None:
    """Return what the kernel loads to run a program, if anything: the program of its `#!` line, or its ELF loader."""
    if not os.path.isfile(program):
        return None
    try:
        with open(program, "rb", buffering=0) as file:
            start = file.read(256)
            if start.startswith(b"#!"):
                words = start[2:].partition(b"\n")[0].split()
                return os.fsdecode(words[0]) if words else None
            if start.startswith(b"\x7fELF\x02\x01"):
                return _elf_loader(file.fileno(), start)
    except (OSError, struct.error, OverflowError):
        pass
    return None


def _elf_loader(descriptor: int, header: bytes) -> str | None:
    (table,) = struct.unpack_from("<Q", header, 32)
    size, count = struct.unpack_from("<HH", header, 54)
    segments = os.pread(descriptor, size * count, table)
    for index in range(count):
        kind, _, offset, _, _, length = struct.unpack_from("<IIQQQQ", segments, index * size)
        if kind == _PT_INTERP:
            return os.fsdecode(os.pread(descriptor, min(length, 4096), offset).rstrip(b"\0"))
    return None


class PathSearch:
    """Collects a task's looks into the folders of PATH.

    Each complete search for a program becomes one observation, so that the spelling of PATH does not count.
    """

    def __init__(self, folders: list[str]) -> None:
        self.folders = folders
        self._looks: dict[str, dict[str, Notes]] = {}  # program -> folder -> what was seen there
        self._executed: set[str] = set()
        self.started_by_path = ""  # The first program of this name is started by Ensue, which does not search for it.
        self._found: dict[str, str] = {}  # program -> folder, where Ensue itself has searched

    def looked(self, folder: str, name: str, notes: Notes) -> None:
        self._looks.setdefault(name, {}).setdefault(folder, []).extend(notes)

    def executed(self, name: str) -> None:
        if name == self.started_by_path:
            self.started_by_path = ""
        elif name in self._looks:
            self._executed.add(name)

    def find(self, name: str, folders: list[str]) -> str | None:
        """Look for a program on the task's behalf."""
        looks = self._looks.setdefault(name, {})
        for folder in folders:
            if is_program(f"{folder}/{name}"):
                if folder in self.folders:
                    self._found[name] = folder
                return f"{folder}/{name}"
            looks.setdefault(folder, [])
        return None

    def conclude(self, seen: dict[str, Any], written: Container[str]) -> None:
        """Add a token for each search, and the notes of all looks that were not part of one."""
        for name, looks in self._looks.items():
            searched, place = self._first_match(name, looks)
            found = looks.get(place, []) if place else []
            # A look that finds a file is a search if the file was then run, or if Ensue made the look itself.
            was_search = place is None or name in self._executed or [] in looks.values()
            if searched and was_search and not any(key[1:] in written for key, _ in found):
                seen["w" + name] = (place, found[-1][1]) if found else None
                rest = [notes for folder, notes in looks.items() if folder not in searched]
                # A program of the project may be another task's output, which only its path shows.
                rest.append([note for note in found if note[0][1] != "/"])
            else:
                rest = list(looks.values())
            for notes in rest:
                for key, token in notes:
                    seen.setdefault(key, token)

    def _first_match(self, name: str, looks: dict[str, Notes]) -> tuple[list[str], str | None]:
        """Return the folders up to the first that has a program, and that one; or none if the task skipped any."""
        for index, folder in enumerate(self.folders):
            if folder not in looks:
                return [], None
            if self._found.get(name) == folder or (name not in self._found and is_program(f"{folder}/{name}")):
                return self.folders[: index + 1], folder
        return self.folders, None
