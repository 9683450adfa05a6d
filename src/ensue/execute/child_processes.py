"""Lets the fresh interpreters of a task's process pool see the project as the task does.

With `spawn`, `forkserver` or joblib's loky, a worker imports the build file again. It must get the same parameters, and
what it looks up must count for the task. `trace/hook/sitecustomize.py` calls `join` as such a worker starts.
"""

from __future__ import annotations

import marshal
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from ensue import paths
from ensue.execute.job import Job, Site
from ensue.execute.messages import Source
from ensue.execute.python_hooks import TASK, PythonHooks
from ensue.fingerprint.digest import of_bytes
from ensue.formats import frames
from ensue.graph.context import current
from ensue.graph.handle import Handle
from ensue.graph.params import Quoted

if TYPE_CHECKING:
    from ensue.graph.payload import Receiver

# It holds two lines: the path of the `_Inheritance`, and that of the file for the worker's observations.
VARIABLE = "ENSUE_TASK"


class _Inheritance(NamedTuple):
    site: tuple[Any, ...]
    source: tuple[Any, ...]
    search_path: list[str]
    loaded: dict[str, str]  # The digests of the project's source files that were imported, by path.


def take_parameters(source: Source) -> Receiver | None:
    """Prepare `param` and `glob` for the build file. Returns the rest of what `ensue.run` sent, if it sent anything."""
    current.given = {name: Quoted(one) if name in source.quoted else one for name, one in source.params.items()}
    made = set(source.made)
    current.made = lambda path: path in made or any(paths.under(path, folder) for folder in source.state)
    if not source.payload:
        return None
    from ensue.graph.payload import Receiver

    return Receiver(source.payload)


def save(hooks: PythonHooks, source: Source, handles: list[Handle]) -> str:
    """Write what workers need to this process's temporary folder, and return the path."""
    made = [*source.made, *(output[1] for handle in handles for output in handle.arguments.outputs)]
    loaded = {path: of_bytes(text) for path, text in hooks.modules.sources.items()}
    search_path = [entry for entry in sys.path if type(entry) is str]
    inheritance = _Inheritance(tuple(hooks.site), tuple(source._replace(made=made)), search_path, loaded)
    path = f"{hooks.temporary}/ensue-project"
    frames.replace(path, marshal.dumps(tuple(inheritance)))
    return path


def announce(inheritance: str, notes: str) -> None:
    os.environ[VARIABLE] = f"{inheritance}\n{notes}"


def join() -> None:
    """Set up a worker, before it has imported anything of the project's."""
    path, notes = os.environ[VARIABLE].rsplit("\n", 1)
    sys.modules["_ensue_hook"].tell("q")
    try:
        with open(path, "rb") as file:
            inheritance = _Inheritance._make(marshal.load(file))
    finally:
        sys.modules["_ensue_hook"].tell("u")
    hooks = PythonHooks(
        Site._make(inheritance.site), Job("function", "", None, {}, True, "", caller=dict(os.environ)), TASK
    )
    hooks.children_notes = notes
    # A worker runs only what the task hands to it, and the task's fingerprint accounts for that code.
    hooks.covered = inheritance.loaded
    _import_as_for_planning(inheritance.loaded)
    receiver = take_parameters(Source._make(inheritance.source))
    if receiver and receiver.concerns_workers:
        sys.path[:] = inheritance.search_path
        receiver.repeat_changes()
        receiver.after_build_file()
    current.running = True
    hooks.watch_lookups()


def _import_as_for_planning(loaded: dict[str, str]) -> None:
    """The modules that the build file imported run in the project's root, and may call `param`."""
    bootstrap: Any = sys.modules["_frozen_importlib"]
    load = bootstrap._load_unlocked

    def load_module(spec: Any) -> Any:
        if spec.origin not in loaded:
            return load(spec)
        folder, running = os.getcwd(), current.running
        os.chdir(current.root)
        current.running = False
        try:
            return load(spec)
        finally:
            current.running = running
            os.chdir(folder)

    bootstrap._load_unlocked = load_module
