"""Where things are, and how a path is written so that it means the same in another checkout.

The engine runs in the project root. A *local* path is relative to it, or absolute. A *portable* path is the same,
but with the Python environment, the Python installation and the home folder written `//env`, `//python` and `//home`.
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
PACKAGE = os.path.dirname(os.path.abspath(__file__))

# Tool caches and run logs. Outside the project only the first kind is left out: a library may be called `wandb`.
_CACHES = frozenset({"__pycache__", "go-build", ".ccache"})
IGNORED_NAMES = _CACHES | frozenset(
    ".pytest_cache .mypy_cache .ruff_cache .import_linter_cache .hypothesis .ipynb_checkpoints .DS_Store "
    "wandb mlruns .ensue".split()
)


def find_root(start: str) -> str | None:
    """Return the folder of the nearest build file at or above `start`."""
    while not os.path.isfile(f"{start}/{BUILD_FILE}"):
        if start == "/":
            return None
        start = os.path.dirname(start)
    return start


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


def ignored_by_name(path: str) -> bool:
    parts = path.split("/")
    if path[0] == "/":
        return not _CACHES.isdisjoint(parts)
    return not IGNORED_NAMES.isdisjoint(parts[2:] if path.startswith(CONVERTED + "/") else parts)


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Match paths as .gitignore does: a bare name matches at any depth, and a folder covers all that is in it."""
    globs = []
    for pattern in (one for one in patterns if not one.startswith("$")):
        pattern = os.path.expanduser(pattern).rstrip("/")
        for form in [pattern.removeprefix("./")] if "/" in pattern else [f"**/{pattern}", f"/**/{pattern}"]:
            globs += [form, f"{form}/**"]
    if not globs:
        return lambda path: False
    from wcmatch import glob

    return glob.compile(globs, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE).match


class Places:
    """Converts between absolute, local and portable paths."""

    def __init__(self, root: str) -> None:
        self.root = root
        named = {"//env": sys.prefix, "//python": sys.base_prefix, "//home": os.path.expanduser("~")}
        real = {name: os.path.realpath(path) for name, path in named.items()}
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


def rescue_place(path: str, run: str) -> str:
    """Make room under .ensue/rescued for bytes that are not Ensue's, and return a name that is free."""
    first = target = f"{STATE}/rescued/{run}/" + "/".join("up" if p == ".." else p for p in path.split("/") if p)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    count = 1
    while os.path.lexists(target):
        count += 1
        target = f"{first}.{count}"
    return target


def remove_tree(folder: str) -> None:
    """Remove one of Ensue's own scratch folders, even where a task has made parts of it read-only."""
    import shutil

    for above, names, _ in os.walk(folder):
        for name in names:
            if not os.path.islink(path := f"{above}/{name}") and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
