"""Spares the system's GCC the tracing of `readlink`, which is four in five of its calls.

It makes them to shorten the paths of system headers. `header_links` finds what they would have shown, which it can only
do for a command whose folders of system headers are known.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from ensue.paths import Places
from ensue.trace.calltable import MACHINE
from ensue.trace.header_links import HeaderLinks
from ensue.trace.programs import is_program

_DRIVERS = re.compile(r"(?:cc|c\+\+|gcc|g\+\+)(?:-\d+)?")
_SYSTEM_TOOL = re.compile(rf"/usr/bin/(?:{MACHINE}-\w+-\w+-)?(?:(?:gcc|g\+\+)(?:-\d+)?|as)")
# These add folders of system headers in other ways than `-isystem`, or bring in other programs or more options.
_OTHER_OPTIONS = re.compile(
    r"-i(?!nclude|quote|system)|--|-B|-X|-Wp,(?!-[DU][^,]*$)|-wrapper|-fplugin|-fmodule|-specs|@"
)
_OTHER_VARIABLES = frozenset(
    "C_INCLUDE_PATH CPLUS_INCLUDE_PATH OBJC_INCLUDE_PATH OBJCPLUS_INCLUDE_PATH GCC_EXEC_PREFIX COMPILER_PATH".split()
)
_OTHER_COMPILER = re.compile(rb"\) (?:compiler|path|prefix_command\w*) = \S")  # In the settings of ccache.


class Compilers:
    """What one worker knows about its compiles. It holds for as long as no task has written outside the project."""

    def __init__(self) -> None:
        self._is_system: dict[tuple[str, str], bool] = {}  # by the program and PATH
        self._is_plain_ccache: dict[tuple[str, ...], bool] = {}  # by the program and the variables that it heeds
        self.links = HeaderLinks()  # Call its `note` after each compile whose calls were hidden.

    def may_hide_readlink(
        self, program: str, argv: list[str], env: Mapping[str, str], cwd: str, places: Places
    ) -> bool:
        if not self._is_plain_gcc(program, argv, env):
            return False
        added = _added_folders(argv)
        if any(folder.startswith(("=", "$")) for folder in added):  # GCC puts the system's root before such a path.
            return False
        return self.links.prepare([os.path.join(cwd, folder) for folder in added], places)

    def _is_plain_gcc(self, program: str, argv: list[str], env: Mapping[str, str]) -> bool:
        if "-c" not in argv:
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


def _added_folders(argv: list[str]) -> list[str]:
    """Return the folder of each `-isystem`, which is joined to the option or else is the next word."""
    pairs = zip(argv, [*argv[1:], ""], strict=True)
    return [word.removeprefix("-isystem") or after for word, after in pairs if word.startswith("-isystem")]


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
