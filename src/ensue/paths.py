"""Where things are, and how a path is written so that it means the same in another checkout.

The engine runs in the project root. A *local* path is relative to it, or absolute. A *portable* path is the same,
but with the Python environment, the Python installation and the home folder written `//env`, `//python` and `//home`.
The source folder of a generated Ninja build is written `//source`.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

BUILD_FILE = "ensuefile.py"
STATE = ".ensue"
CONVERTED = ".ensue/converted"
HISTORY = ".ensue/history.1"  # the number is the format version
DO = ".ensue/do"  # What the commands of `ensue do` have printed.
DO_HISTORY = ".ensue/do-history.1"
NINJA_FILE = ".ensue/ninja"  # In a folder that `ensue-ninja` has built, this holds the name of Ninja's build file.
SOURCE_LINK = ".ensue/source"  # In such a folder, this leads to the sources for which that file was generated.
RUNS = ".ensue/runs"  # The journal of runs, and what belongs to it.
RUNS_DATABASE = ".ensue/runs.sqlite"
NO_WORK = ".ensue/no-work"  # Its time is that of the last run that did no work. It holds that run's error, if any.
LOADED = ".ensue/loaded"  # Copies of the files of past runs, for `ensue.load`.
PACKAGE = os.path.dirname(os.path.abspath(__file__))

INCLUDED = ".ensue/included"  # The folders of the sub-projects, as of the last run.
LOGS = ".ensue/logs"
SCRATCH = ".ensue/tmp"
TOOL_CACHES = ".ensue/caches"  # Where a task gets its own copy of a tool's cache.

# Tools keep these folders for themselves. One is left out only for a task that writes in it.
_TOOL_CACHES = frozenset(
    "__pycache__ .pytest_cache .mypy_cache .ruff_cache .import_linter_cache .hypothesis .ipynb_checkpoints".split()
)
# Experiment trackers make these where they are started. Deeper down, such a name is just a name.
RUN_FOLDERS = frozenset({"wandb", "mlruns"})
_UNLISTED = _TOOL_CACHES | {".DS_Store", ".ccache", STATE}
_DERIVED_FROM_PYTHON = (".pyc", ".nbi", ".nbc")


def find_root(start: str) -> str | None:
    """Return the folder of the nearest build file at or above `start`."""
    while not os.path.isfile(f"{start}/{BUILD_FILE}") and not os.path.isfile(f"{start}/{NINJA_FILE}"):
        if start == "/":
            return None
        start = os.path.dirname(start)
    return start


def source_folder(root: str) -> str:
    """Return the source folder of a project that is a generator's build folder; or nothing."""
    try:
        return os.readlink(f"{root}/{SOURCE_LINK}")
    except OSError:
        return ""


def included_by(root: str) -> list[str]:
    try:
        with open(f"{root}/{INCLUDED}", "rb") as file:
            return [folder for folder in os.fsdecode(file.read()).split("\0") if folder]
    except OSError:
        return []


def find_top(start: str) -> str | None:
    """Return the root for the command line: the nearest, unless a project above it has included that."""
    nearest = top = above = find_root(start)
    while nearest and above and above != "/":
        above = find_root(os.path.dirname(above))
        if above and os.path.relpath(nearest, above) in included_by(above):
            top = above
    return top


def inside(path: str) -> bool:
    """Tell whether a normalised local or portable path lies in the project."""
    return not path.startswith(("/", "../")) and path != ".."


def under(path: str, folder: str) -> bool:
    return path == folder or (inside(path) if folder == "." else path.startswith(folder + "/"))


def parents(path: str) -> Iterator[str]:
    """Yield the folders above a path, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def child(folder: str, name: str) -> str:
    return name if folder == "." else f"{folder.rstrip('/')}/{name}"


def normal(path: str, root: str) -> str:
    """Return the local form of a path as a user wrote it."""
    path = os.path.normpath(path)
    if path.startswith(("/", "../")):
        full = os.path.normpath(os.path.join(root, path))
        if under(full, root):
            return full[len(root) + 1 :] or "."
    return path


def is_never_observed(path: str) -> bool:
    """Tell whether a path is Ensue's own, or holds what Python or Numba compiled from a source that counts anyway."""
    if "__pycache__" in path:
        folder, _, name = path.rpartition("/")
        if name == "__pycache__":
            return True
        if folder.rpartition("/")[2] == "__pycache__" and any(ending in name for ending in _DERIVED_FROM_PYTHON):
            return True
    return STATE in path and path[0] != "/" and STATE in path.split("/") and not path.startswith(CONVERTED + "/")


def is_unlisted(folder: str, name: str) -> bool:
    """Tell whether an entry is left out of a folder's listing, since tools make it in passing."""
    if folder[0] == "/":
        return name == "__pycache__"
    return name in _UNLISTED or (folder == "." and name in RUN_FOLDERS)


def tool_folder(path: str, cwd: str = ".") -> str:
    """Return the tool's own folder in which a project path lies, if there is one. `cwd` is where the task runs."""
    parts = path.split("/")
    for index, name in enumerate(parts):
        if name in _TOOL_CACHES or (name in RUN_FOLDERS and ("/".join(parts[:index]) or ".") in (".", cwd)):
            return "/".join(parts[: index + 1])
    return ""


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Match paths as .gitignore does: a bare name matches at any depth, and a folder covers all that is in it."""
    globs = []
    for pattern in (one for one in patterns if not one.startswith("$")):
        pattern = os.path.expanduser(pattern).rstrip("/")
        if pattern.startswith("/"):  # It starts at the project's root, as in .gitignore, or else at the disk's.
            forms = [pattern, pattern[1:]]
        elif "/" in pattern:
            forms = [pattern.removeprefix("./")]
        else:
            forms = [f"**/{pattern}", f"/**/{pattern}"]
        for form in forms:
            globs += [form, f"{form}/**"]
    if not globs:
        return lambda path: False
    from wcmatch import glob

    return glob.compile(globs, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE).match


def named_folders() -> dict[str, str]:
    """Return the real folders for which portable paths have names."""
    named = {"//env": sys.prefix, "//python": sys.base_prefix, "//home": os.path.expanduser("~")}
    return {name: os.path.realpath(path) for name, path in named.items()}


class Places:
    """Converts between absolute, local and portable paths."""

    def __init__(self, root: str, real: dict[str, str] | None = None) -> None:
        """`real` is what `named_folders` gives on another machine."""
        self.root = root
        real = real or named_folders()
        self.source = source_folder(root)
        if self.source:
            real = {**real, "//source": self.source}
        # A system Python's prefix also holds the compilers, which must not move with it.
        self._named = {name: path for name, path in real.items() if path not in ("/", "/usr", "/usr/local", root)}
        self._real = real
        prefixes = [(root + "/", "")] + [(path + "/", name + "/") for name, path in self._named.items()]
        self._prefixes = sorted(prefixes, key=lambda pair: -len(pair[0]))

    def portable(self, absolute: str) -> str:
        slashed = absolute + "/"
        for prefix, name in self._prefixes:
            if slashed.startswith(prefix):
                return (name + slashed[len(prefix) :])[:-1] or "."
        return absolute

    def local(self, portable: str) -> str:
        if not portable.startswith("//"):
            return portable
        name, slash, rest = portable[2:].partition("/")
        return self._real.get("//" + name, "/nonexistent") + slash + rest


def remove_tree(folder: str) -> None:
    """Remove one of Ensue's own scratch folders, even where a task has made parts of it read-only."""
    if _remove_flat_folder(folder):
        return
    import shutil

    for above, names, _ in os.walk(folder):
        for name in names:
            if not os.path.islink(path := f"{above}/{name}") and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_flat_folder(folder: str) -> bool:
    """Most scratch folders hold only a few files, and importing `shutil` takes far longer than removing those."""
    if os.path.islink(folder):
        return False
    try:
        for name in os.listdir(folder):
            os.unlink(f"{folder}/{name}")
        os.rmdir(folder)
    except OSError:
        return False
    return True


def note_no_work(error: str = "") -> None:
    """Let the report know of a run that was idle or refused. This takes microseconds, and never fails."""
    try:
        with open(NO_WORK, "wb", buffering=0) as file:
            file.write(error.encode(errors="backslashreplace"))
    except OSError:
        pass
