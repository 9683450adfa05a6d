"""Which files are the project's code, and importing them from source alone."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from ensue import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType

MAIN = "ensuefile"

_ENSUE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
_STDLIB = os.path.dirname(os.path.abspath(os.__file__)) + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
_COMPILED = (".pyc", ".so", ".pyd", ".dylib")


class Modules:
    """The project's source files. `read` gives a file's bytes, and `quietly` runs what must not be observed."""

    def __init__(
        self,
        root: str,
        read: Callable[[str], bytes],
        quietly: Callable[[Callable[[], list[str]]], list[str]] = lambda action: action(),
    ) -> None:
        self._quietly = quietly
        self.root = os.path.abspath(root)
        self.read = read
        # The bytes that ran, by path. A fingerprint describes these, whatever was saved since.
        self.sources: dict[str, bytes] = {}
        # For the functions that a script has sent, whose source is not here: see `unwrap.twins`.
        self.script_twins: dict[CodeType, CodeType] = {}
        self.spellings = tuple(dict.fromkeys([self.root, os.path.realpath(root)]))
        self.outputs: set[str] = set()  # The files and folders that tasks declare, relative to the root.
        # By path: the places of the statements that a library host has run ahead of their module's first import.
        self.left_out: dict[str, list[int]] = {}
        self.last_library = ""  # No module in `sys.modules` up to the one of this name is the project's.
        self._owned: dict[str, bool] = {}
        self._editable: list[str] | None = None

    def install(self) -> None:
        """Compile project modules from source. Bytecode is trusted by size and whole seconds, so it can be stale."""
        # The class is patched, not a path hook: editable installs' finders and `spec_from_file_location` use it too.
        inherited = super(SourceFileLoader, SourceFileLoader).get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if self.owns(loader.path):
                return self._compile(loader)
            if _may_be_stale(loader.path):
                return loader.source_to_code(loader.get_data(loader.path), loader.path)
            return inherited(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]

    def owns(self, filename: str) -> bool:
        """Whether this is project source. Compiled modules never are: they count by their files, as libraries do."""
        owned = self._owned.get(filename)
        if owned is None:
            owned = self._owned[filename] = self._owns(os.fspath(filename))
        return owned

    def is_generated(self, name: str, folders: list[str]) -> bool:
        """Whether a task may make this module. It is not there yet, or is old, so it counts as a file that is read."""
        for folder in folders:
            path = paths.normal(f"{folder or '.'}/{name}", self.root)
            if not self.outputs.isdisjoint([f"{path}.py", f"{path}/__init__.py", path, *paths.parents(path)]):
                return True
        return False

    def run_main(self, path: str) -> ModuleType:
        path = os.path.abspath(path)
        if MAIN in sys.modules:
            return sys.modules[MAIN]
        module = sys.modules[MAIN] = ModuleType(MAIN)
        module.__file__ = path
        module.__package__ = ""
        module.__loader__ = loader = SourceFileLoader(MAIN, path)
        module.__spec__ = ModuleSpec(MAIN, loader, origin=path)
        self._owned[path] = True
        exec(self._compile(loader), vars(module))
        return module

    def source(self, path: str) -> bytes:
        if path not in self.sources:
            self.sources[path] = self.read(path)
        return self.sources[path]

    def _compile(self, loader: SourceFileLoader) -> CodeType:
        path = os.path.abspath(loader.path)
        source = self.sources[path] = self.read(path)
        if path not in self.left_out:
            return loader.source_to_code(source, path)
        import ast

        tree, places = ast.parse(source, path), self.left_out.pop(path)
        tree.body = [ast.copy_location(ast.Pass(), one) if at in places else one for at, one in enumerate(tree.body)]
        return loader.source_to_code(tree, path)

    def _owns(self, filename: str) -> bool:
        if filename.startswith("<") or filename.endswith(_COMPILED):
            return False
        path = os.path.abspath(filename)
        if path.startswith((_ENSUE, _STDLIB)):
            return False
        if any(_is_source_under(root, path) for root in self.spellings):
            return True
        if not _INSTALLED.isdisjoint(path.split(os.sep)):
            return False
        if self._editable is None:
            self._editable = []  # Finding them imports modules, and each import asks who owns it.
            self._editable = self._quietly(_editable_folders)
        return any(_is_source_under(folder, path) for folder in self._editable)


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python, to Ensue or to an installed package, and so is not one that people edit."""
    path = os.fspath(path)  # A loader that was made by hand may have a `Path`.
    return path.startswith((_ENSUE, _STDLIB)) or not _INSTALLED.isdisjoint(path.split(os.sep))


def _is_source_under(folder: str, path: str) -> bool:
    folder = os.path.join(folder, "")
    if not path.startswith(folder) or not _INSTALLED.isdisjoint(path[len(folder) :].split(os.sep)):
        return False
    return not (sys.prefix.startswith(folder) and path.startswith(sys.prefix + os.sep))


def _may_be_stale(path: str) -> bool:
    """Whether a library that people edit, as on `PYTHONPATH`, has bytecode that is not newer than its source."""
    if is_installed(path):
        return False
    from importlib.util import cache_from_source

    try:
        return os.stat(cache_from_source(path)).st_mtime_ns <= os.stat(path).st_mtime_ns
    except OSError:
        return False


def _editable_folders() -> list[str]:
    """Where `pip install -e` and its like point, by their `direct_url.json` (PEP 610)."""
    import json
    from glob import escape, glob
    from urllib.parse import unquote, urlsplit

    folders = []
    for entry in sys.path:
        if os.path.basename(entry) in _INSTALLED:
            for record in glob(os.path.join(escape(entry), "*.dist-info", "direct_url.json")):
                if os.path.basename(os.path.dirname(record)).startswith("ensue-"):
                    continue
                try:
                    with open(record, "rb") as file:
                        origin = json.load(file)
                    if origin["dir_info"]["editable"]:
                        folders.append(os.path.abspath(unquote(urlsplit(origin["url"]).path)))
                except (OSError, ValueError, KeyError, TypeError):
                    continue  # Not editable, so it counts by its files.
    return folders


def resolve(reference: str) -> object:
    """Import and look up "module:qualname"."""
    module, _, qualname = reference.partition(":")
    found: object = import_module(module)
    for name in filter(None, qualname.split(".")):
        found = getattr(found, name)
    return found
