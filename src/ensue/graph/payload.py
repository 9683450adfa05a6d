"""Carries what a script or notebook gives to `ensue.run` to the process that plans and runs its tasks.

That is its handles and their feed, its parameters, its seeds, and what it has set in the project's modules and in
libraries.
"""

import contextlib
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from ensue.errors import EnsueError, Mistake, suggestion
from ensue.fingerprint.code.modules import MAIN
from ensue.graph import freeze, generators, library_options
from ensue.graph.builtin import gather
from ensue.graph.context import current
from ensue.graph.handle import Handle
from ensue.graph.names import without_keys
from ensue.graph.params import Pickled
from ensue.graph.script_code import is_set_by_own_module
from ensue.graph.script_state import Change, Import, Place, ScriptState, Setting, pickled

Feed = list[tuple[Handle | str, Handle]]  # Each task that is fed, with a handle that gives its value.


class _Payload(NamedTuple):
    params: dict[str, bytes]  # A pickle of each.
    seeds: dict[str, Any]  # The states of the seeded generators, by module.
    steps: bytes  # A pickle of the script's imports and changes, in order. It is empty if it changed nothing.
    # Three pickles, which share objects: the changed values; the handles, goal and feed; the script's definitions.
    objects: bytes
    sources: dict[tuple[str, int], tuple[str, str]]  # For tracebacks: file and text, by function name and line.
    concerns_workers: bool  # Whether the processes that tasks start need more than the parameters.
    imports: list[str]  # The modules that unpacking would import before anything else is done, in order.
    is_only_imports: bool  # Nothing else comes before the build file.
    options: bytes  # A pickle of the libraries' options that it has set.


class Opening(NamedTuple):
    """What the receiver of a payload does first."""

    seeded: list[str] = []  # It sets the global generators of these modules,
    imports: list[str] = []  # and imports these modules.
    is_all: bool = True  # It does nothing else before the build file.


class _Unsent:
    """Stands for a value that the script has set and that cannot be pickled. A task that uses it fails."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _fail(self, *_: object) -> NoReturn:
        raise EnsueError(f"the value that the script gave {self._name} cannot be pickled; make it inside the task")

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        self._fail()

    __call__ = __bool__ = __iter__ = __getitem__ = __enter__ = __exit__ = __str__ = _fail


def send(
    goal: Handle | None,
    feed: Mapping[Handle | str, Any],
    params: Mapping[str, object],
    script: ScriptState,
    is_project_file: Callable[[str], bool],
) -> tuple[bytes, dict[str, bytes]]:
    """Return the payload, which is empty if there is nothing to send, and the text of the code in it by name."""
    steps, changed = _changes(script, goal is None, is_project_file)
    seeds = script.seeds(named=goal is None)
    options = library_options.changed(script, goal is None, is_project_file)
    if goal is None and not (feed or params or steps or seeds or options):
        return b"", {}
    fed = [(which, gather(value)) for which, value in feed.items()]
    goals = [stand_in for _, stand_in in fed]
    if goal is not None:
        goals.insert(0, goal)
    objects = io.BytesIO()
    pickler = _pickler(objects)
    current.sending = True
    try:
        pickler.dump(changed)
        # In this order each handle's needs are pickled before it, so a long chain needs no recursion.
        pickler.dump((freeze.reachable(goals, current.handles), goal, fed))
        pickler.dump((dict(pickler.definitions), _twins(pickler.codes)))
    except (pickle.PicklingError, TypeError) as error:
        raise Mistake(
            f"a task function uses a global that cannot be sent to the process that runs it: {error}. Make that "
            "object inside the task"
        ) from None
    finally:
        current.sending = False
    sent = {name: _pickled_param(name, value) for name, value in params.items()}
    concerns_workers = bool(steps or pickler.definitions)
    imports = list(seeds)
    for step in steps:
        if isinstance(step, Change) or step.module == MAIN:
            break
        imports.append(step.module)
    if goal is not None and not steps:
        imports += pickler.modules
    fields = pickle.dumps(steps), objects.getvalue(), pickler.sources, concerns_workers, imports, not steps
    return marshal.dumps(tuple(_Payload(sent, seeds, *fields, options)), 2), _texts(pickler.codes)


def opening_of(data: bytes) -> Opening:
    payload = _Payload._make(marshal.loads(data))
    return Opening(list(payload.seeds), payload.imports, payload.is_only_imports)


def _texts(codes: list[CodeType]) -> dict[str, bytes]:
    """Return a script's whole text by its file's name, and a notebook's functions by their own names."""
    texts: dict[str, list[str]] = {}
    script = getattr(sys.modules["__main__"], "__file__", None)
    for code in codes:
        lines = linecache.getlines(code.co_filename)
        if script and os.path.abspath(script) == os.path.abspath(code.co_filename):
            texts[os.path.basename(script)] = lines
        elif lines and not os.path.exists(code.co_filename) and "<locals>" not in code.co_qualname:
            last = max(end or 0 for _, end, _, _ in code.co_positions())
            texts[f"{code.co_qualname} (in a cell)"] = lines[code.co_firstlineno - 1 : last]
    return {name: "".join(lines).encode(errors="replace") for name, lines in sorted(texts.items())}


def _pickled_param(name: str, value: object) -> bytes:
    data = pickled(value)
    if data is None:
        raise Mistake(f"the parameter {name} is {value!r}, which cannot be pickled; pass the data that it is made from")
    return data


def _changes(
    script: ScriptState, named: bool, is_project_file: Callable[[str], bool]
) -> tuple[list[Import | Change], dict[Place, Setting]]:
    """Return the steps to repeat and the final values, as far as they concern the project."""

    def is_ours(module: str) -> bool:
        return is_project_file(getattr(sys.modules.get(module), "__file__", None) or "<none>")

    settings = {}
    for place, setting in script.settings(named).items():
        if not is_ours(place.module):
            continue
        if pickled(setting) is not None:
            settings[place] = setting
        # A module that keeps something like a connection in a global of its own can make another in the task.
        elif not setting.in_place and not is_set_by_own_module(sys.modules[place.module], place.owner(), place.name):
            settings[place] = Setting(_Unsent(str(place)), in_place=False)
    if not settings and not script.imports_changed_others:
        return [], {}
    steps = [one for one in script.steps if (is_ours(one.module) if isinstance(one, Import) else one.place in settings)]
    return steps, settings


def _pickler(file: io.BytesIO) -> Any:
    import cloudpickle  # type: ignore[import-untyped]

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Also notes the script's own functions and classes, and their lines: cloudpickle drops the names of files."""

        def __init__(self) -> None:
            super().__init__(file)
            self.sources: dict[tuple[str, int], tuple[str, str]] = {}
            self.definitions: dict[str, object] = {}
            self.codes: list[CodeType] = []
            self.modules: dict[str, None] = {}  # Those that the pickle names.

        def reducer_override(self, item: Any) -> Any:
            if home := _importable_home(item):
                self.modules[home] = None
            if isinstance(item, ModuleType) and type(item) is not ModuleType and sys.modules.get(item.__name__) is item:
                return importlib.import_module, (item.__name__,)  # Cloudpickle refuses such as `torch.backends.cudnn`.
            if isinstance(item, CodeType):
                self.codes.append(item)
                name = item.co_filename if os.path.exists(item.co_filename) else "a cell"
                for line in sorted({line for _, _, line in item.co_lines() if line}):
                    self.sources[item.co_name, line] = name, linecache.getline(item.co_filename, line)
            elif _is_scripts_definition(item):
                self.definitions[item.__name__] = item
            return generators.reference_to(item) or super().reducer_override(item)

    return Pickler()


def _importable_home(item: object) -> str:
    """Return the module that must be imported to unpickle a module, function or class by its name."""
    if isinstance(item, ModuleType):
        name = item.__name__
    elif isinstance(item, FunctionType | type) and "<" not in item.__qualname__:
        name = item.__module__
    else:
        return ""
    return name if name != "__main__" and getattr(sys.modules.get(name), "__spec__", None) else ""


def _twins(codes: list[CodeType]) -> list[tuple[CodeType, CodeType]]:
    """Pair the script's functions with their code without wrapped lines, which only this process can compile."""
    from ensue.fingerprint.code.unwrap import twins

    known: dict[CodeType, CodeType] = {}
    for filename in {code.co_filename for code in codes}:
        known |= twins("".join(linecache.getlines(filename)), by_statement=not os.path.exists(filename))
    return [(code, known[code]) for code in codes if code in known]


def _is_scripts_definition(item: object) -> bool:
    if not isinstance(item, FunctionType | type) or item.__module__ != "__main__":
        return False
    return vars(sys.modules["__main__"]).get(item.__name__) is item


class Receiver:
    """Unpacks a payload. Call `before_build_file`, import the build file, and then call `after_build_file`."""

    def __init__(self, data: bytes) -> None:
        self._payload = _Payload._make(marshal.loads(data))
        self._objects = pickle.Unpickler(io.BytesIO(self._payload.objects))
        self.concerns_workers = self._payload.concerns_workers
        self.settings: dict[Place, Setting] = {}
        self.options: library_options.Options = {}  # Those that hold only because the script has set them.
        self.twins: dict[CodeType, CodeType] = {}
        current.given.update({name: Pickled(value) for name, value in self._payload.params.items()})
        current.sources = self._payload.sources

    def before_build_file(self) -> None:
        self.set_seeds()
        for name in self._payload.imports:
            with contextlib.suppress(Exception, SystemExit):  # It fails again where it is needed.
                importlib.import_module(name)
        self.repeat_changes()

    def repeat_changes(self) -> None:
        """Do what the script did to the project's modules, in the order in which it did so."""
        for step in pickle.loads(self._payload.steps):
            if isinstance(step, Change):
                if step.place.module in sys.modules:
                    _assign(step.place, pickle.loads(step.pickled))
            elif step.module == MAIN:
                importlib.import_module(MAIN)
            else:
                with contextlib.suppress(Exception, SystemExit):  # If a task needs it, it fails again there.
                    importlib.import_module(step.module)
        self.settings = {place: one for place, one in self._objects.load().items() if place.module in sys.modules}
        for place, setting in self.settings.items():
            _assign(place, setting)

    def after_build_file(self) -> tuple[list[Handle], Handle | None, Feed]:
        sent = self._objects.load()
        definitions, twins = self._objects.load()
        # Pickle finds functions and classes by their names, as when a task hands one to a pool of processes.
        vars(sys.modules["__main__"]).update(definitions)
        self.twins = dict(twins)
        return sent  # type: ignore[no-any-return]

    def set_options(self, has_build_file: bool) -> None:
        """A build file's own options win, since the script may have them from an older version of it."""
        self.options = library_options.apply(self._payload.options, not has_build_file)

    def set_seeds(self) -> None:
        for module, state in self._payload.seeds.items():
            generators.set_state(module, state)


def _assign(place: Place, setting: Setting) -> None:
    """Set a value as the script did. An object that it changed in place may be a function's default too."""
    old, new = vars(place.owner()).get(place.name), setting.value
    if setting.in_place and old is not new and type(old) is type(new):
        if type(new) in (dict, set):
            old.clear()
            old.update(new)
            return
        if type(new) is list:
            old[:] = new
            return
        if _has_only_attributes(new):
            vars(old).clear()
            vars(old).update(vars(new))
            return
    setattr(place.owner(), place.name, new)


def _has_only_attributes(value: Any) -> bool:
    is_plain = type(value) is SimpleNamespace or type(value).__new__ is vars(object)["__new__"]
    return is_plain and type(object.__getstate__(value)) is dict


def graph_of(declared: list[Handle], sent: list[Handle], fed: Feed) -> list[Handle]:
    """Return the handles of the build file and the script together, with the feed in place of the tasks it names."""
    for handle in sent:
        # Calls from a script come one at a time. Under one name, each would remove the outputs of the one before.
        if handle.arguments.outputs and not isinstance(handle.action, str) and "label" not in handle.settings:
            handle.settings["label"] = f"{handle.label}[{handle.arguments.outputs[0][1]}]"
    handles = [*declared, *sent]
    names = freeze.names_of(handles) if fed else {}
    targets = [
        (handle, stand_in.arguments, names[handle.ident])
        for which, stand_in in fed
        for handle in _fed_handles(which, handles, names)
    ]
    for handle, arguments, name in targets:
        if handle.arguments.outputs and any(_takes_path_of(handle, other) for other in handles):
            raise Mistake(f"'{name}' cannot be fed, since another task takes its output by path; pass its handle")
        # Under another name, so that the task's own record and outputs stay.
        handle.action, handle.arguments, handle.after = gather, arguments, []
        handle.settings = {"label": f"{name} (fed)", "hidden": True, "default": False}
    for handle in handles:
        handle._ident = ""
    return handles


def _fed_handles(which: Handle | str, handles: list[Handle], names: dict[str, str]) -> list[Handle]:
    if isinstance(which, str):
        found = [handle for handle in handles if names[handle.ident] == which]
        found = found or [handle for handle in handles if without_keys(names[handle.ident]) == which]
        if not found:
            raise Mistake(f"there is no task '{which}' to feed here.{suggestion(which, names.values())}")
    else:
        found = [handle for handle in handles if handle.ident == which.ident]
        if not found:
            raise Mistake(f"'{which.label}' is fed, but the target does not need it; feed the handle that it was given")
    return found


def _takes_path_of(maker: Handle, other: Handle) -> bool:
    made = {output.path for output in maker.arguments.outputs}
    return any(path in made for _, path in other.arguments.inputs)
