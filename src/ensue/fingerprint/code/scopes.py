"""The project's modules: those that are loaded, and those that a task will import late."""

import ast
import sys
from collections.abc import Sequence
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ensue.fingerprint.code import syntax, unwrap
from ensue.fingerprint.code.bytecode import Chain, Import
from ensue.fingerprint.code.modules import Modules

MISSING: Any = object()
# Stored fingerprints know these functions of Ensue's by the places that they had in the first release.
_STORED_NAMES = {"ensue.graph.params.param": "ensue.graph.declare.param"}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Scope:
    """A module's globals. A late module has no `namespace`; a notebook or a namespace package has no `path`."""

    def __init__(
        self, modules: Modules, name: str, package: str, path: str | None, namespace: dict[str, Any] | None
    ) -> None:
        self.name = name
        self.package = package
        self.path = path
        self.namespace = namespace
        self.folders: list[str] = []  # Where its submodules lie.
        self.readable = True
        self._modules = modules

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return syntax.parse(self._modules.source(self.path) if self.path else b"")
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            self.readable = False  # Importing it will say so, in the task that does.
            return syntax.parse(b"")

    @cached_property
    def body(self) -> syntax.Body:
        return syntax.Body(self.tree.body)

    @cached_property
    def imports(self) -> dict[str, list[Import]]:
        return imports_of(self.body)

    @cached_property
    def functions(self) -> dict[tuple[int, str], syntax.Function]:
        """By `co_firstlineno` and `co_name`."""
        found = (node for node in ast.walk(self.tree) if isinstance(node, syntax.Function))
        return {(min(part.lineno for part in (node, *node.decorator_list)), node.name): node for node in found}

    def unwrapped(self, code: CodeType) -> CodeType:
        """Return the code that one of its functions would have if no line were wrapped."""
        return self._twins.get(code, code)

    @cached_property
    def _twins(self) -> dict[CodeType, CodeType]:
        if self.path and self.path in self._modules.sources:
            return unwrap.twins(self._modules.sources[self.path])
        return self._modules.script_twins

    def may_define(self, name: str) -> bool:
        return not {name, "*", "__getattr__"}.isdisjoint(self.namespace or self.body.touching)

    def absolute(self, name: str, level: int) -> str:
        parents = self.package.split(".")
        return ".".join(filter(None, [*parents[: len(parents) - level + 1], name])) if level else name


class Origin(NamedTuple):
    """Where a global's value was first bound."""

    scope: Scope
    name: str
    library: Chain = ()  # Where a library keeps it, if it came from one.


class Scopes:
    """Finds the project's modules, and tells its objects from those of libraries."""

    def __init__(self, modules: Modules, unseeded: Sequence[object]) -> None:
        self.modules = modules
        self.unseeded = set(map(id, unseeded))
        self._live: dict[int, Scope] = {}
        self.unfound: set[str] = set()  # Names that `named` looked for and that nothing provides.
        self._late: dict[str, Scope | None] = {}
        found = [self.of(namespace_of(m)) for m in self._project_modules()]
        held = [value for scope in found for value in (scope.namespace or {}).values()]
        found += [self.of(namespace_of(value)) for value in held if self.is_project_module(value)]
        # What every task finds loaded: imported, or loaded by its path and kept in another module's global.
        self.loaded = dict.fromkeys(found)

    def _project_modules(self) -> list[ModuleType]:
        """List them by name. In a fork, each module that is looked at costs a copied page, so old ones are skipped."""
        newer = sorted(takewhile(lambda item: item[0] != self.modules.last_library, reversed(sys.modules.items())))
        found = [module for _, module in newer if self.is_project_module(module)]
        # One of the project's may have taken a library's place.
        if self.modules.last_library and self.modules.sources.keys() - {namespace_of(m).get("__file__") for m in found}:
            return [module for _, module in sorted(sys.modules.items()) if self.is_project_module(module)]
        return found

    def of(self, namespace: dict[str, Any]) -> Scope:
        scope = self._live.get(id(namespace))
        if scope is None:
            name, path = str(namespace.get("__name__")), namespace.get("__file__")
            # Code from `__main__` was compiled elsewhere, perhaps from other text than its file holds now.
            path = path if name != "__main__" and isinstance(path, str) and self.modules.owns(path) else None
            scope = Scope(self.modules, name, namespace.get("__package__") or "", path, namespace)
            scope.folders = [*(namespace.get("__path__") or ())]
            self._live[id(namespace)] = scope
        return scope

    def named(self, name: str) -> Scope | None:
        """Return the project module of that name, without importing it or anything else."""
        live = None
        if name in sys.modules:
            if not self.is_project_module(sys.modules[name]):
                return None
            live = self.of(namespace_of(sys.modules[name]))
            if live in self.loaded:
                return live
        if name not in self._late:  # One that was imported since, for another fingerprint's sake, is still late.
            self._late[name] = self._find(name)
        return self._late[name] or live

    def origin(self, scope: Scope, name: str) -> Origin:
        """Follow a global back through `from module import name`, for as long as it is the same object."""
        value = (scope.namespace or {})[name]
        trail = [Origin(scope, name)]
        for scope, name, _ in trail:  # It grows.
            stars = (entry._replace(attributes=(name,)) for entry in scope.imports.get("*", ()))
            for entry in (*scope.imports.get(name, ()), *stars):
                module = scope.absolute(entry.base, entry.level)
                namespace = namespace_of(sys.modules.get(module))
                if entry.attributes and namespace.get(entry.attributes[0], MISSING) is value:
                    if self.is_library(module) and entry.alias == "*":
                        continue  # Small numbers and None are the same object by chance.
                    if self.is_library(module):
                        return Origin(scope, name, (*module.split("."), *entry.attributes))
                    source = Origin(self.of(namespace), entry.attributes[0])
                    if source not in trail:
                        trail.append(source)
                        break
        return trail[-1]

    def is_project_module(self, value: object) -> bool:
        namespace = namespace_of(value)
        if not namespace or namespace.get("__name__") == "__main__":
            return False
        path = namespace.get("__file__")
        if isinstance(path, str):
            return self.modules.owns(path)
        return namespace.get("__spec__") is not None and any(map(self.modules.owns, namespace.get("__path__") or ()))

    def is_library(self, name: object) -> bool:
        """Whether this names a loaded module that counts by its files."""
        return (
            isinstance(name, str)
            and name != "__main__"
            and name in sys.modules
            and not self.is_project_module(sys.modules[name])
        )

    def is_project_function(self, value: object) -> bool:
        if type(value) is not FunctionType:
            return False
        name, path = value.__globals__.get("__name__"), value.__globals__.get("__file__")
        return not self.is_library(name) or (isinstance(path, str) and self.modules.owns(path))

    def library_name(self, value: object) -> str | None:
        """Return "module.qualname" if a library defines this callable and offers it under that name."""
        module, qualname = attribute(value, "__module__"), attribute(value, "__qualname__")
        if not isinstance(qualname, str) or not self.is_library(module) or self.is_project_function(value):
            return None
        if isinstance(value, type) and value.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
            return f"{module}.{qualname}"
        found = sys.modules[module]
        for name in qualname.split("."):
            found = attribute(found, name)
        name = f"{module}.{qualname}"
        return _STORED_NAMES.get(name, name) if found is value else None

    def _find(self, name: str) -> Scope | None:
        package, _, last = name.rpartition(".")
        parent = self.named(package) if package else None
        if not last or (package and not (parent and parent.folders)):
            return None
        if self.modules.is_generated(last, parent.folders if parent else sys.path):
            return None
        spec = _spec(name, parent.folders if parent else None)
        if spec is None:
            self.unfound.add(name)
            return None
        # A namespace package's list of folders consults its parent module, which may not be loaded.
        locations = spec.submodule_search_locations
        folders = [*getattr(locations, "_path", locations or ())]
        path = spec.origin if spec.has_location else None
        if not any(map(self.modules.owns, [path] if path else folders)):
            return None
        scope = Scope(self.modules, name, name if folders else package, path, None)
        scope.folders = folders
        return scope


def imports_of(body: syntax.Body) -> dict[str, list[Import]]:
    """For each name, the import statements of `body` that bind it."""
    found: dict[str, list[Import]] = {}
    for statement in body.statements:
        if isinstance(statement.node, ast.Import | ast.ImportFrom):
            for entry in statement.summary.imports:
                found.setdefault(entry.alias, []).append(entry)
    return found


def namespace_of(value: object) -> dict[str, Any]:
    """Return a module's globals without waking a lazy one; anything else has none."""
    return object.__getattribute__(value, "__dict__") if issubclass(type(value), ModuleType) else {}


def attribute(value: object, name: str) -> Any:
    """Look an attribute up without `__getattr__`, which may import, connect or invent."""
    try:
        return (type if issubclass(type(value), type) else object).__getattribute__(value, name)
    except Exception:
        return MISSING


def qualname_of(value: object) -> str:
    name = attribute(value, "__qualname__")
    return name if isinstance(name, str) else type(value).__qualname__


def _spec(name: str, folders: list[str] | None) -> ModuleSpec | None:
    # Below the top level the last name is enough, and spares the finder a look at a parent that is not loaded.
    if folders is not None:
        return PathFinder.find_spec(name.rpartition(".")[2], folders)
    for finder in sys.meta_path:
        spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec
    return None
