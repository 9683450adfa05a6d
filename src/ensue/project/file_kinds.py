"""Which kind of file a path is, and so what Ensue may do with it. docs/files.md gives the rules to users."""

import os
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from ensue import paths

_JOURNALS = ("-wal", "-journal", ".wal")
SHARED_MEMORY = "-shm"  # SQLite's index of a journal, which holds nothing of its own.
SIDE_FILES = (*_JOURNALS, SHARED_MEMORY)
_FOLDER_BYTES_PER_QUESTION = 1024  # Listing so much of a folder takes as long as asking for one file's side files.


class FileKind(Enum):
    OUTPUT = "output"  # Ensue clears it before a full run, stores it and restores it.
    BY_PRODUCT = "by-product"  # Ensue stores it, and restores it where nothing else is in its place.
    LOG = "log"  # Ensue leaves it alone, and it is no input of the tasks that append to it.
    STATE = "state"  # Ensue keeps it between runs, and never stores it.
    USERS = "the user's"  # Ensue never removes or replaces it.


class FileFacts(NamedTuple):
    """What is known of a file, from a task's trace or from history."""

    declared: bool = False  # It is declared with `out`, or is the folder of an `out_dir`.
    in_output_folder: bool = False
    in_state: bool = False
    created: bool = False  # All its bytes are a task's, as opposed to an edit or a move of someone else's.
    changed_since: bool = False  # It is no longer as the task left it.
    only_appended: bool = False
    beside_users_database: bool = False  # It is the journal of a database that no task made.


def kind_of(path: str, facts: FileFacts, is_tracked: Callable[[str], bool]) -> FileKind:
    """Sort a file. `is_tracked` asks Git, which is slow, and so is called only where the answer matters."""
    if facts.declared or (facts.in_output_folder and facts.created):
        return FileKind.OUTPUT
    if facts.in_state:
        return FileKind.USERS if is_tracked(path) else FileKind.STATE
    if facts.only_appended:
        return FileKind.LOG
    if not facts.created or facts.changed_since or is_in_a_repository(path) or is_lock_file(path):
        return FileKind.USERS
    if facts.beside_users_database or is_tracked(path):
        return FileKind.USERS
    return FileKind.BY_PRODUCT


def is_lock_file(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name.endswith(".lock") or "-lock." in name or name == "go.sum"


def is_in_a_repository(path: str) -> bool:
    return ".git" in path and ".git" in path.split("/")


def database_of(path: str) -> str:
    """Return the database of which a path is a side file, if it is one."""
    for ending in SIDE_FILES if path.endswith(SIDE_FILES) else ():
        if path.endswith(ending) and os.path.isfile(database := path.removesuffix(ending)):
            return database
    return ""


class MarkedFolders:
    """Finds the project folders that a tool has marked as its cache with CACHEDIR.TAG."""

    def __init__(self) -> None:
        self._found: dict[str, bool] = {}

    def around(self, path: str) -> str:
        """Return the outermost such folder at or above a path."""
        if not paths.inside(path):
            return ""
        return next((folder for folder in reversed([path, *paths.parents(path)]) if self._is_marked(folder)), "")

    def _is_marked(self, folder: str) -> bool:
        if folder not in self._found:
            # Installers mark virtual environments too, and those are no cache to be emptied.
            marked = os.access(f"{folder}/CACHEDIR.TAG", os.F_OK) and not os.access(f"{folder}/pyvenv.cfg", os.F_OK)
            self._found[folder] = marked
        return self._found[folder]


class LoneSideFiles:
    """Tells whether a side file may lie beside a path at which there is no file.

    Such a one is left from before the run. To ask for each name costs more than to list a folder that has many outputs.
    """

    def __init__(self) -> None:
        self._questions_left: dict[str, int] = {}  # By folder: how many more cost less than listing it.
        self._has_any: dict[str, bool] = {}

    def may_lie_beside(self, path: str) -> bool:
        folder = path.rpartition("/")[0] or "."
        if folder in self._has_any:
            return self._has_any[folder]
        try:
            if folder not in self._questions_left:
                self._questions_left[folder] = os.stat(folder).st_size // _FOLDER_BYTES_PER_QUESTION
            self._questions_left[folder] -= 1
            if self._questions_left[folder] < 0:
                self._has_any[folder] = any(name.endswith(SIDE_FILES) for name in os.listdir(folder))
        except OSError:
            self._has_any[folder] = True
        return True
