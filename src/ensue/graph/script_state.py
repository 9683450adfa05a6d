"""Notices what a script or notebook changes in the project's modules, so that its tasks can see the same.

Tasks run in a process that imports those modules afresh, and so sees the files as they are now. It must get the values
that the script has set, and no others: one that an earlier import computed may be out of date. So each module's globals
are recorded when its import ends, and compared at each `ensue.run`.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ensue import paths
from ensue.fingerprint.code.modules import MAIN, is_installed
from ensue.graph.context import current
from ensue.graph.generators import RANDOM, Generators
from ensue.graph.script_code import Mentions
from ensue.values.canonical import digest_of_root
from ensue.values.encode import Encoder

_SCALARS = (type(None), bool, int, float, str, bytes)


class Place(NamedTuple):
    """A module's global, or an attribute of one of its classes."""

    module: str
    holder: str  # The name of the class, or nothing.
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))

    def owner(self) -> Any:
        module = sys.modules[self.module]
        return getattr(module, self.holder) if self.holder else module


class Import(NamedTuple):
    """A step of the script: it imported a module."""

    module: str


class Change(NamedTuple):
    """A step of the script: it had changed a value by the time of its next import."""

    place: Place
    pickled: bytes  # Of a `Setting`.


class Setting(NamedTuple):
    """A value that the script has set."""

    value: Any
    in_place: bool  # It changed the module's object, and did not put another in its place.


class _Recorded(NamedTuple):
    value: Any
    digest: str  # It is empty where the value's identity is all that can be compared.


class ScriptState:
    """Watches the imports of the process that calls `ensue.run`."""

    def __init__(self) -> None:
        self.generators = Generators()
        self.steps: list[Import | Change] = []
        self.imports_changed_others = False  # As a plug-in does when it adds itself to another module's table.
        self._recorded: dict[str, dict[Place, _Recorded]] = {}
        self._changed: dict[Place, None] = {}
        self._replaced: set[Place] = set()
        self._seeds_around_build_file: list[dict[str, Any]] = []  # Before its import, and after.
        loaded = [name for name, module in list(sys.modules.items()) if _is_editable(name, module)]
        self._pending = [name for name in loaded if not _is_being_imported(name)]
        self._record_pending()
        self._guess_earlier_changes()
        self._pending = [name for name in loaded if _is_being_imported(name)]
        if MAIN in self._pending:
            self._seeds_around_build_file = [self.generators.seeded_states()]
        self._watch_imports()

    def settings(self, named: bool) -> dict[Place, Setting]:
        """Return what the script has set. `named` says that the build file will be imported too."""
        places = (*self._changed, *self._differences())
        now = {place: value for name in self._recorded for place, value in _entries(name)}
        found = {place: self._setting(place, now[place]) for place in places if place in now}
        if named and found and is_build_file_the_script():
            mentions = Mentions.of_main_block(self._modules())
            return {at: one for at, one in found.items() if mentions.may_change(at.owner(), at.name, one.value)}
        return found

    def seeds(self, named: bool) -> dict[str, Any]:
        """Return the states of the seeded generators. What the build file seeds, it will again, from its parameters."""
        states = self.generators.seeded_states()
        if named and states and is_build_file_the_script():
            return states if Mentions.of_main_block(self._modules()).may_seed() else {}
        if named and len(self._seeds_around_build_file) == 2:
            before, after = self._seeds_around_build_file
            return {name: one for name, one in states.items() if one != after.get(name) or one == before.get(name)}
        return states

    def _setting(self, place: Place, value: Any) -> Setting:
        return Setting(value, in_place=place not in self._replaced)

    def _modules(self) -> list[ModuleType]:
        return [sys.modules[name] for name in self._recorded if name in sys.modules]

    def _watch_imports(self) -> None:
        # Neither hook is on the stack while a module runs, so tracebacks and warnings look as they would without.
        bootstrap: Any = sys.modules["_frozen_importlib"]
        get_code, announce, execute = SourceFileLoader.get_code, bootstrap._verbose_message, bootstrap._exec

        def before_import(loader: SourceFileLoader, name: str) -> Any:
            if not is_installed(loader.path):
                self._import_starts(name)
            return get_code(loader, name)

        def after_import(message: str, *args: Any, **options: Any) -> None:
            announce(message, *args, **options)
            if message == "import {!r} # {!r}":
                self._import_ended(args[0])

        def reload(spec: Any, module: ModuleType) -> Any:
            try:
                return execute(spec, module)
            finally:
                self._import_ended(spec.name)

        SourceFileLoader.get_code = before_import  # type: ignore[method-assign,assignment]
        bootstrap._verbose_message, bootstrap._exec = after_import, reload

    def _is_importing(self, except_for: str = "") -> bool:
        return any(_is_being_imported(name) for name in self._pending if name != except_for)

    def _import_starts(self, name: str) -> None:
        if not self._is_importing(except_for=name):
            for place, value in self._differences().items():
                self._keep(place, value)
        self._pending.append(name)
        if name == MAIN:
            self._seeds_around_build_file = [self.generators.seeded_states()]

    def _keep(self, place: Place, value: Any) -> None:
        """Keep a changed value as it is now, since the module that is about to be imported may read it."""
        self._changed[place] = None
        data = pickled(self._setting(place, value))
        if data is not None:
            self.steps.append(Change(place, data))

    def _import_ended(self, name: str) -> None:
        self.generators.module_loaded(name)
        if name == MAIN:
            self._seeds_around_build_file.append(self.generators.seeded_states())
        if name in self._pending and not self._is_importing(except_for=name):
            self._record_pending()

    def _record_pending(self) -> None:
        names = [name for name in dict.fromkeys(self._pending) if _is_editable(name, sys.modules.get(name))]
        self._pending.clear()
        reloaded = {name for name in names if self._recorded.pop(name, None) is not None}
        # A reload undoes what the script had set.
        self._changed = {place: None for place in self._changed if place.module not in reloaded}
        self.steps = [step for step in self.steps if isinstance(step, Import) or step.place.module not in reloaded]
        self.steps += [Import(name) for name in names if name not in reloaded]
        for place, value in self._differences().items():
            self.imports_changed_others |= place not in self._changed
            self._recorded[place.module][place] = _Recorded(value, _digest(value))
        for name in names:
            self._recorded[name] = {place: _Recorded(value, _digest(value)) for place, value in _entries(name)}

    def _differences(self) -> dict[Place, Any]:
        found = {}
        for name, recorded in list(self._recorded.items()):
            for place, value in _entries(name):
                if place in recorded and _is_unchanged(value, recorded[place]):
                    continue
                found[place] = value
                if place not in recorded or value is not recorded[place].value:
                    self._replaced.add(place)
        return found

    def _guess_earlier_changes(self) -> None:
        """For the time before the script first used Ensue, only its code can say what it may have changed."""
        mentions = Mentions.of_code_that_ran(self._modules())
        for name in self._recorded:
            for place, value in _entries(name):
                if mentions.may_replace(place.owner(), place.name):
                    self._replaced.add(place)
                    self._keep(place, value)
                elif _is_data(value) and mentions.may_change(place.owner(), place.name, value):
                    self._keep(place, value)
        if RANDOM in self.generators.first_states:
            if mentions.seeds_random():
                self.generators.seeded_unseen.add(RANDOM)
            _renew_aliases(sys.modules[RANDOM], ["__main__", *self._recorded])


def _is_being_imported(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def is_build_file_the_script() -> bool:
    """Then all that it does outside its main block is done again when it is imported."""
    return os.path.basename(getattr(sys.modules["__main__"], "__file__", None) or "") == paths.BUILD_FILE


def _renew_aliases(random: Any, modules: list[str]) -> None:
    """After `from random import seed`, a module has the function that nothing watches."""
    for namespace in (vars(sys.modules[name]) for name in modules):
        for name, value in list(namespace.items()):
            if type(value) is type(random.seed) and value.__self__ is random._inst:
                namespace[name] = getattr(random._inst, value.__name__, value)


def _is_editable(name: str, module: object) -> bool:
    """Tell whether a module may be the project's. Only `ensue.run` will know where the project is."""
    if name == "__main__" or type(module) is not ModuleType or vars(module).get("__name__") != name:
        return False
    loader = vars(module).get("__loader__")
    return type(loader) is SourceFileLoader and not is_installed(loader.path)


def _entries(name: str) -> Iterator[tuple[Place, Any]]:
    """Yield what a script might set in a module."""
    for key, value in list(getattr(sys.modules.get(name), "__dict__", {}).items()):
        if key.startswith("__") or (type(value) is ModuleType and value.__name__ == f"{name}.{key}"):
            continue
        if issubclass(type(value), type | FunctionType) and (value.__module__, value.__qualname__) == (name, key):
            if isinstance(value, type):
                yield from ((Place(name, key, inner), one) for inner, one in vars(value).items() if inner[0] != "_")
        else:
            yield Place(name, "", key), value


def _is_data(value: Any) -> bool:
    """Tell a value from code, and from an object that belongs to its library, such as `os.environ`."""
    kind = type(value)
    if kind in _SCALARS:
        return True
    if issubclass(kind, type | ModuleType) or hasattr(kind, "__get__") or hasattr(kind, "__ensue_reach__"):
        return False
    if kind.__module__ in ("__main__", "builtins") or _is_editable(kind.__module__, sys.modules.get(kind.__module__)):
        return True
    home = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return not any(value is one for name, one in list(home.items()) if name[0] != "_")


def _digest(value: Any) -> str:
    if type(value) in _SCALARS or not _is_data(value):
        return ""
    try:
        with warnings.catch_warnings(action="ignore"):
            return digest_of_root(Encoder(_stand_in).encode(value))
    except Exception:  # It may be anything that an object's own `__reduce__` raises.
        return ""


def _stand_in(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, type):  # By name, since a notebook's reloading replaces classes.
        return f"{value.__module__}.{value.__qualname__}"
    if issubclass(kind, FunctionType | ModuleType) or hasattr(kind, "__ensue_reach__") or kind.__name__ == "memmap":
        return str(id(value))
    return None


def _is_unchanged(value: Any, recorded: _Recorded) -> bool:
    if type(value) in _SCALARS:
        return value is recorded.value or (type(value) is type(recorded.value) and value == recorded.value)
    return value is recorded.value and (not recorded.digest or _digest(value) == recorded.digest)


def pickled(value: Any) -> bytes | None:
    """Return a value's pickle, or None if it has none."""
    import cloudpickle  # type: ignore[import-untyped]

    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:
        return None


def watch() -> ScriptState:
    """Start watching this process, unless that has been done."""
    if current.script is None:
        current.script = ScriptState()
    return current.script  # type: ignore[no-any-return]
