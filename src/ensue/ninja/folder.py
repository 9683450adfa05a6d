"""What the current folder, a build folder, says about the generator that wrote it."""

from __future__ import annotations

import contextlib
import json
import os
import re

from ensue import paths
from ensue.formats import frames

_CMAKE_SOURCE = "CMAKE_HOME_DIRECTORY:INTERNAL="


def mark(build_file: str) -> None:
    """Note the build file and the source folder, so that the engine and the `ensue` command find them."""
    if marked_build_file() != build_file:
        frames.replace(paths.NINJA_FILE, os.fsencode(build_file))
    source = _source_folder()
    if source != paths.source_folder("."):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(paths.SOURCE_LINK)
        if source:
            with contextlib.suppress(FileExistsError):  # Another run has just made it.
                os.symlink(source, paths.SOURCE_LINK)


def marked_build_file() -> str:
    try:
        with open(paths.NINJA_FILE, "rb") as file:
            return os.fsdecode(file.read())
    except FileNotFoundError:
        return ""


def _source_folder() -> str:
    """Return the source folder, unless it is this one or is named through a link, which traces would not show."""
    source = _cmake_source() or _meson_source()
    is_usable = source == os.path.realpath(source) and source != "/" and not paths.under(source, os.getcwd())
    return source if is_usable else ""


def _cmake_source() -> str:
    with contextlib.suppress(OSError), open("CMakeCache.txt", errors="surrogateescape") as file:
        for line in file:
            if line.startswith(_CMAKE_SOURCE):
                return line.removeprefix(_CMAKE_SOURCE).rstrip("\n")
    return ""


def _meson_source() -> str:
    with contextlib.suppress(OSError, ValueError, KeyError), open("meson-info/meson-info.json", "rb") as file:
        return str(json.load(file)["directories"]["source"])
    return ""


class Folders:
    """Writes paths and commands so that they are the same in another checkout."""

    def __init__(self) -> None:
        self.root = os.getcwd()
        self.source = paths.source_folder(self.root)
        self._names = {self.root: "\0build"}
        if self.source:
            self._names[self.source] = "\0source"
        either = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        # A whole path, perhaps joined to a flag such as -I. One that goes on to leave the folder is kept as it is.
        self._mention = re.compile(rf"""(?<![\w./-])(-\w+)?({either})(?=$|[\s"'\\=:;,)]|/(?!\.\.))""")

    def local(self, path: str) -> str:
        """Return a path as the engine is to know it."""
        path = paths.normal(path, self.root)
        if self.source and paths.under(path, self.source):
            return os.path.relpath(path, self.root)
        return path

    def portable(self, text: str) -> str:
        """Return a command with names in place of the build and source folders."""
        if not any(folder in text for folder in self._names):
            return text
        return self._mention.sub(lambda match: (match[1] or "") + self._names[match[2]], text)
