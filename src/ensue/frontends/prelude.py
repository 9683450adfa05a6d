"""Finds the prelude of a project: the library imports that can be done before any of its code has run.

The project's modules are read in the order in which Python would run them. The prelude ends at the first statement that
might change how a later import goes, or see what one did. A few such statements, like `matplotlib.use("Agg")`, have
only constants for arguments. Those become part of the prelude, and are left out when their module runs.
"""

from __future__ import annotations

import ast
import sys
import warnings
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from ensue import paths
from ensue.execute.messages import PreludeStep
from ensue.fingerprint.code.modules import MAIN, Modules
from ensue.fingerprint.digest import of_bytes
from ensue.frontends.inert import Names

_SETTERS = frozenset(
    """os.environ.setdefault os.environ.update os.environ.pop os.putenv warnings.filterwarnings warnings.simplefilter
    matplotlib.use matplotlib.pyplot.switch_backend jax.config.update""".split()
)


class Prelude(NamedTuple):
    steps: list[PreludeStep]
    sources: dict[str, str]  # The digest of each module that was read to find them, by its path.
    left_out: dict[str, list[int]]  # By path: the places, among a module's statements, of the settings in `steps`.


class _End(Exception):
    """The prelude ends here."""


def find_prelude(root: str, search_path: list[str], imports: Iterable[str], with_build_file: bool) -> Prelude:
    """`imports` are the modules that are imported before the build file. Raises SyntaxError as the import would."""
    reader = _Reader(root, search_path)
    try:
        for name in imports:
            reader.import_module(name, PreludeStep("", "__main__", "<script>", 1))
        if with_build_file:
            reader.read_module(MAIN, f"{root}/{paths.BUILD_FILE}", package="")
    except (_End, OSError, ImportError, RecursionError):
        pass
    return reader.prelude


class _Reader:
    def __init__(self, root: str, search_path: list[str]) -> None:
        self.prelude = Prelude([], {}, {})
        self._search_path = search_path
        self._owns = Modules(root, read=lambda path: Path(path).read_bytes()).owns
        self._names: dict[str, Names] = {}  # Of each project module that has been met.
        self._folders: dict[str, list[str]] = {}  # Of each of the project's packages.
        self._libraries: set[str] = set()  # Top-level names.
        self._imports: set[str] = set()  # The texts of the steps that import.
        # A definition may load a part of a library, as the annotation `np.random.Generator` does.
        self._has_met_a_definition = False

    def read_module(self, name: str, path: str, package: str) -> None:
        source = Path(path).read_bytes()
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, path)
        self.prelude.sources[path] = of_bytes(source)
        names = self._names[name] = Names(self._names)
        for index, statement in enumerate(tree.body):
            place = PreludeStep("", name, path, statement.lineno)
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self.import_module(alias.name, place)
                    top = alias.name.partition(".")[0]
                    names.bind(alias.asname or top, alias.name if alias.asname else top)
            elif isinstance(statement, ast.ImportFrom):
                self._import_from(statement, package, names, place)
            elif names.is_inert(statement):
                self._has_met_a_definition |= not isinstance(statement, ast.Expr | ast.Assign | ast.If)
            elif not self._has_met_a_definition and (text := _setting(statement, names)):
                self.prelude.steps.append(place._replace(text=text, is_import=False))
                self.prelude.left_out.setdefault(path, []).append(index)
            else:
                raise _End

    def import_module(self, name: str, place: PreludeStep) -> None:
        if self._is_library(name):
            self._add_import(f"import {name}", place)
        elif not self._enter(name):
            raise _End

    def _import_from(self, statement: ast.ImportFrom, package: str, names: Names, place: PreludeStep) -> None:
        module = resolve_name("." * statement.level + (statement.module or ""), package)
        self.import_module(module, place)
        for alias in statement.names:
            if alias.name == "*":  # Any name may now mean anything.
                raise _End
            if self._is_library(module):
                if module != "__future__":
                    self._add_import(f"from {module} import {alias.name}", place)
            elif module in self._folders and alias.name not in self._names[module]:
                self.import_module(f"{module}.{alias.name}", place)
            names.bind(alias.asname or alias.name, f"{module}.{alias.name}")

    def _add_import(self, text: str, place: PreludeStep) -> None:
        if text not in self._imports:
            self._imports.add(text)
            self.prelude.steps.append(place._replace(text=text))

    def _is_library(self, name: str) -> bool:
        top = name.partition(".")[0]
        if top not in self._libraries and top not in self._names:
            spec = self._find(top)
            if spec is None:
                raise _End
            places = [spec.origin] if spec.origin else [f"{one}/_.py" for one in spec.submodule_search_locations or ()]
            if not any(self._owns(place) for place in places if place.startswith("/")):
                self._libraries.add(top)
        return top in self._libraries

    def _find(self, name: str) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if parent:  # By its last name alone, since a finder would look the parent up among the loaded modules.
            return PathFinder.find_spec(last, self._folders.get(parent, []))
        for finder in sys.meta_path:
            if spec := finder.find_spec(name, self._search_path if finder is PathFinder else None):
                return spec
        return None

    def _enter(self, name: str) -> bool:
        """Read a module of the project, after the packages above it. Returns whether it was found."""
        parent = name.rpartition(".")[0]
        if parent and not self._enter(parent):
            return False
        if name in self._names:
            return True
        spec = self._find(name)
        if spec is None or (spec.origin and not self._owns(spec.origin)):
            return False
        if spec.submodule_search_locations is not None:
            # A namespace package's own list would search `sys.path` again.
            self._folders[name] = list(
                getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations)
            )
        if spec.origin:
            self.read_module(name, spec.origin, package=name if name in self._folders else parent)
        else:
            self._names[name] = Names(self._names)
        return True


def _setting(statement: ast.stmt, names: Names) -> str:
    """Return the text of a step that does what a statement does, if that only sets something to a constant."""
    match statement:
        case ast.Assign(targets=[ast.Subscript(value=owner, slice=ast.Constant(key))], value=ast.Constant(value)):
            if names.library_name(owner) == "os.environ":
                return f"import os; os.environ[{key!r}] = {value!r}"
        case ast.Expr(ast.Call(func=function, args=arguments, keywords=keywords)):
            name = names.library_name(function)
            if name in _SETTERS and all(names.is_constant(one) for one in (*arguments, *(k.value for k in keywords))):
                listed = ", ".join(ast.unparse(one) for one in (*arguments, *keywords))
                return f"import {name.partition('.')[0]}; {name}({listed})"
    return ""
