"""The interface for adding a kind of task. docs/extending.md is its manual.

A kind of task declares handles of its own class, and a *lowering* turns them into ordinary tasks before the plan is
made. This module is all that such code may import from the core, besides `ensue`, `ensue.errors` and `ensue.values`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

from ensue import values
from ensue.fingerprint.digest import of_bytes as digest_of_bytes
from ensue.fingerprint.digest import of_data as digest_of_data
from ensue.graph import builtin, freeze
from ensue.graph import options as known_options
from ensue.graph.arguments import Output, Variable, build, copy_arguments
from ensue.graph.builtin import part
from ensue.graph.context import current
from ensue.graph.declare import head as read_head
from ensue.graph.function import Task
from ensue.graph.handle import Arguments, Handle, TaskFunction
from ensue.graph.order import upstream

__all__ = [
    "CustomHandle",
    "Declaration",
    "Machine",
    "Output",
    "Task",
    "Traits",
    "Variable",
    "add_lowering",
    "arguments_of",
    "cache_get",
    "cache_put",
    "checked_options",
    "declaration_of",
    "digest_of_bytes",
    "digest_of_data",
    "is_source",
    "machine",
    "names_of",
    "options_of",
    "part",
    "project_root",
    "read_head",
    "set_traits",
    "task_function",
    "traits_of",
    "upstream",
]

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a kind of task may say about a task, beyond the options that users have."""

    hidden: bool = False  # It is left out of reports unless it fails.
    label: str = ""  # The stem of its name, in place of the function's name.
    reports: tuple[str, ...] = ()  # The names of the tasks that it stands for, which share its outcome.
    details: str = ""  # A line for `why`, `graph` and `report`.
    explains: bool = False  # When its result changes, the tasks that use it give its reasons as theirs.
    device: bool = False  # The kind of GPU counts for its key.
    cpu_features: bool = False  # The processor's model and features count for its key.


_TRAITS = tuple(field.name for field in dataclasses.fields(Traits))


def _as_settings(traits: Traits) -> dict[str, Any]:
    settings = {name: getattr(traits, name) for name in _TRAITS if getattr(traits, name)}
    if traits.reports:
        settings["reports"] = list(traits.reports)
    return settings


def traits_of(handle: Handle) -> Traits:
    found = {name: handle.settings[name] for name in _TRAITS if name in handle.settings}
    found["reports"] = tuple(found.get("reports", ()))
    return Traits(**found)


def set_traits(handle: Handle, traits: Traits) -> None:
    """Replace all of a handle's traits."""
    others = {name: value for name, value in handle.settings.items() if name not in _TRAITS}
    handle.settings = others | _as_settings(traits)
    handle._ident = ""


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a task in their normal form. Raises `Mistake` for one that is unknown or wrong."""
    return known_options.checked(dict(options))


def options_of(handle: Handle) -> dict[str, Any]:
    """Return the options that are set on a handle, as `Handle.options` takes them. `after` is `handle.after`."""
    return {name: value for name, value in handle.settings.items() if name in known_options._PUBLIC}


def task_function(function: Callable[P, R], traits: Traits, **options: Any) -> Task[P, R]:
    """Like `@task`, with traits for every call."""
    settings = {name: value for name, value in checked_options(options).items() if value is not None}
    return Task(function, settings | _as_settings(traits))


class CustomHandle(Handle):
    """The base class of a kind's own handles. One does no work until a lowering has called `become` on it.

    Its arguments are copied as a task's are. `function` tells equal calls of different functions apart.
    """

    def __init__(self, arguments: Mapping[str, Any], traits: Traits, function: Task[..., Any] | None = None) -> None:
        super().__init__(function or builtin.gather, copy_arguments(dict(arguments)), _as_settings(traits))
        self._declared_function = self.action
        self._declared_arguments = self.arguments
        self.lowered = False

    @property
    def fed(self) -> bool:
        """Tell whether `ensue.run(feed=...)` has put a value in its place. It is then an ordinary task."""
        return not self.lowered and self.arguments is not self._declared_arguments

    def own_option(self, name: str) -> Any:
        """Return what `set_own_option` was given, or None."""
        return self.settings.get(name)

    def set_own_option(self, name: str, value: Any) -> None:
        """Keep an option that only this kind knows, as plain data. Handles that differ in one are different tasks."""
        if value is None:
            self.settings.pop(name, None)
        else:
            self.settings[name] = value
        self._ident = ""

    def become(self, other: Handle) -> None:
        """Do the work of a task that was declared for the purpose, and which leaves the graph.

        This handle's own options and traits win over the task's. Several equal handles may become one task.
        """
        settings = {name: value for name, value in other.settings.items() if name != "replaced"}
        other.settings = settings
        super().become(other)
        other.settings = settings | {"replaced": True}
        self.lowered = True


class Declaration(NamedTuple):
    """What a handle was declared with. For a `CustomHandle` it stays the same after lowering."""

    function: Task[..., Any] | None  # None for a command
    needs: list[Handle]  # the handles among its arguments
    inputs: list[Path]
    outputs: list[Path]
    stands_for_outputs: bool  # It is a command or is annotated `-> None`, so its users get the paths of its outputs.


def _declared(handle: Handle) -> tuple[str | TaskFunction, Arguments]:
    if isinstance(handle, CustomHandle) and not handle.fed:
        return handle._declared_function, handle._declared_arguments
    return handle.action, handle.arguments


def declaration_of(handle: Handle) -> Declaration:
    action, arguments = _declared(handle)
    return Declaration(
        function=action if isinstance(action, Task) else None,
        needs=[need for _, need in arguments.needs],
        inputs=[Path(path) for _, path in arguments.inputs],
        outputs=[Path(output.path) for output in arguments.outputs],
        stands_for_outputs=arguments.command or bool(handle.settings.get("void")),
    )


def arguments_of(handle: Handle, convert: Callable[[Any], Any] = lambda leaf: leaf) -> dict[str, Any]:
    """Return a fresh copy of the arguments that a handle was declared with.

    `convert` may replace each `Handle`, `Path`, `Output` and `Variable` in them, and each value that was stored whole,
    such as an array. Numbers, text and the containers around these are not passed to it.
    """
    arguments = _declared(handle)[1]
    outputs = {one.path: Output(one.path, one.is_folder, one.resume) for one in arguments.outputs}

    def leaf(node: tuple[Any, ...]) -> Any:
        if node[0] == "handle":
            return convert(arguments.needs[node[1]][1])
        if node[0] == "env":
            return convert(Variable(*node[2:]))
        if node[0] == "path":
            return convert(outputs.get(node[1]) or Path(node[1]))
        value = values.unpack(arguments.blobs[node[1]])
        return value if isinstance(value, type) else convert(value)

    return {name: build(node, leaf) for name, node in arguments.tree.items()}


def names_of(handles: Sequence[Handle]) -> list[str]:
    """Return the names that these handles would get, with calls of one function told apart by their arguments."""
    names = freeze.names_of(list(handles))
    return [names[handle.ident] for handle in handles]


def add_lowering(lower: Callable[[list[Handle]], None]) -> None:
    """Have `lower` called with the handles that a build file has declared, or that a task returns.

    Each comes after those that it needs. `lower` calls `become` on those of its own kind, and may declare more tasks.
    """

    def lowering(handles: list[Handle]) -> list[Handle]:
        handles = upstream(handles, freeze._new_edges)
        lower(handles)
        for handle in handles:
            if not handle.planned:
                handle._ident = ""  # It was computed from what the handles above it were declared as.
        return handles

    current.lowerings.append(lowering)


def project_root() -> Path:
    return Path(current.root)


def is_source(path: Path) -> bool:
    """Tell whether a lowering may read a file: it is there, and no task has made it in an earlier run.

    The lowering must check that no handle declares it as an output. Inside a task the rest of the graph is out of
    sight, so there the answer is always False.
    """
    if current.running or current.made(str(path)):
        return False
    try:
        read_head(path, 0)
    except OSError:
        return False  # The engine says what is wrong with it, if a task that runs needs it.
    return True


def cache_get(key: str) -> bytes | None:
    """Inside a task, return what `cache_put` stored on this machine. What is missing or damaged gives None."""
    from ensue.store.local import Store

    return Store(current.cache_dir, limit=0).recall(digest_of_data(("extension/1", key)))


def cache_put(key: str, data: bytes) -> None:
    """Inside a task, keep bytes in the local cache. They are trimmed with it, never shared, and are no input.

    The key must name all that the bytes depend on. If they cannot be written, nothing is kept.
    """
    from ensue.store.local import Store

    Store(current.cache_dir, limit=0).remember(digest_of_data(("extension/1", key)), data)


class Machine(NamedTuple):
    """The facts about this machine that compiled code depends on."""

    cores: int  # those that this process may use
    cpu_features: str  # a digest of the processor's model and features


def machine() -> Machine:
    from ensue import machine as facts

    return Machine(facts.cores(), facts.features())
