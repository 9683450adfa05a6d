"""Spares the system's GCC the tracing of `readlink`, which is four in five of its calls.

GCC makes them to shorten the paths of system headers: it resolves each path, and opens the result if that is shorter.
A link on the way is then never named in any other call, yet it is an input. So after such a compile, each link in the
folders of system headers counts if it leads to a file that was read. Only commands that add no such folder qualify.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping

from ensue import paths
from ensue.trace.calltable import MACHINE
from ensue.trace.programs import is_program
from ensue.trace.recorder import Recorder

SYSTEM_FOLDERS = ["/usr/include", "/usr/local/include", "/usr/lib/gcc", f"/usr/{MACHINE}-linux-gnu/include"]

_NO_HEADERS = ("/usr/bin/", "/usr/libexec/", "/usr/lib/locale/", "/usr/share/locale/")
_DRIVERS = re.compile(r"(?:cc|c\+\+|gcc|g\+\+)(?:-\d+)?")
_SYSTEM_TOOL = re.compile(rf"/usr/bin/(?:{MACHINE}-\w+-\w+-)?(?:(?:gcc|g\+\+)(?:-\d+)?|as)")
# These add folders of system headers, or bring in other programs or more options.
_OTHER_OPTIONS = re.compile(r"-i(?!nclude|quote)|--|-B|-X|-Wp,(?!-[DU][^,]*$)|-wrapper|-fplugin|-fmodule|-specs|@")
_OTHER_VARIABLES = frozenset(
    "C_INCLUDE_PATH CPLUS_INCLUDE_PATH OBJC_INCLUDE_PATH OBJCPLUS_INCLUDE_PATH GCC_EXEC_PREFIX COMPILER_PATH".split()
)
_OTHER_COMPILER = re.compile(rb"\) (?:compiler|path|prefix_command\w*) = \S")  # In the settings of ccache.
# With a pragma or a line marker, a file declares itself a system header, and so also what it includes from beside it.
_CALLS_ITSELF_SYSTEM = re.compile(rb'system_header|" (?:[12] )?3(?: 4)?\r?\n')

Links = dict[str, list[str]]  # a real path -> the links that lead to it


class Compilers:
    """What one worker knows about its compiles. It holds for as long as no task has written outside the project."""

    def __init__(self) -> None:
        self._is_system: dict[tuple[str, str], bool] = {}  # by the program and PATH
        self._is_plain_ccache: dict[tuple[str, ...], bool] = {}  # by the program and the variables that it heeds
        self._links: Links | None = None
        self._ordinary: set[tuple[str, object]] = set()  # the reads, with their tokens, of files that need no care
        self._given_up = False

    def may_hide_readlink(self, program: str, argv: list[str], env: Mapping[str, str]) -> bool:
        if self._given_up or "-c" not in argv:
            return False
        if program.endswith("/ccache"):
            program = self._compiler_behind(program, argv[1], env)
        if not _DRIVERS.fullmatch(program.rpartition("/")[2]):
            return False
        if any(map(_OTHER_OPTIONS.match, argv)) or not _OTHER_VARIABLES.isdisjoint(env):
            return False
        key = program, env["PATH"]
        if key not in self._is_system:
            tools = program, _on_path("as", env)
            self._is_system[key] = all(_SYSTEM_TOOL.fullmatch(os.path.realpath(tool)) for tool in tools)
        return self._is_system[key]

    def _compiler_behind(self, ccache: str, name: str, env: Mapping[str, str]) -> str:
        """Return the program that ccache will start, or nothing if its settings may choose another."""
        key = ccache, *(f"{one}={env[one]}" for one in env if one.startswith(("CCACHE_", "XDG_", "HOME")))
        if key not in self._is_plain_ccache:
            settings = _settings_of(ccache, env)
            self._is_plain_ccache[key] = settings is not None and not _OTHER_COMPILER.search(settings)
        if not self._is_plain_ccache[key]:
            return ""
        return name if name.startswith("/") else _on_path(name, env)

    def note_links(self, recorder: Recorder) -> None:
        """Add to the record of a finished compile the links that it may have followed unseen."""
        if self._links is None:
            self._links = _links_in(SYSTEM_FOLDERS)
        recorder.observations.take_familiar()
        reads = {key[1:]: token for key, token in recorder.phases["task"].items() if key[0] == "r" and token}
        files = {os.path.join(recorder.root, path) for path in reads}
        indexes = [self._links]
        more_folders = [os.path.dirname(path) or "." for path in reads if self._calls_itself_system(path, reads[path])]
        if more_folders:
            indexes.append(_links_in(map(os.path.abspath, more_folders)))
            self._given_up = True  # Those may be large, and may change from task to task.
        folders = {path.rpartition("/")[0] for path in files}
        reached = files.union(folders, *map(paths.parents, folders))
        for index in indexes:
            for real in reached & index.keys():
                for link in index[real]:
                    recorder.look("s", link, True)

    def _calls_itself_system(self, path: str, token: object) -> bool:
        if path.startswith((*SYSTEM_FOLDERS, *_NO_HEADERS)):
            return False
        if (path, token) not in self._ordinary and os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if file.peek(4)[:4] != b"\x7fELF" and _CALLS_ITSELF_SYSTEM.search(file.read()):
                    return True
        self._ordinary.add((path, token))
        return False


def _settings_of(ccache: str, env: Mapping[str, str]) -> bytes | None:
    """Return what ccache says of its settings, or None if it fails. Importing `subprocess` would take twice as long."""
    reader, writer = os.pipe()
    with open(reader, "rb") as output:
        try:
            pid = os.posix_spawn(
                ccache, [ccache, "--show-config"], env, file_actions=[(os.POSIX_SPAWN_DUP2, writer, 1)]
            )
        except OSError:
            return None
        finally:
            os.close(writer)
        shown = output.read()
    return None if os.waitpid(pid, 0)[1] else shown


def _on_path(name: str, env: Mapping[str, str]) -> str:
    return next(filter(is_program, (f"{folder}/{name}" for folder in env["PATH"].split(os.pathsep))), "")


def _links_in(folders: Iterable[str]) -> Links:
    """Find the links below some folders, and below the folders that those links lead to."""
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
                if entry.is_symlink():
                    real = os.path.realpath(entry.path)
                    links.setdefault(real, []).append(entry.path)
                    waiting.append(real)
                elif entry.is_dir():
                    waiting.append(entry.path)
    return links
