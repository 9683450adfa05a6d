"""What a build file is declaring into. There is one per process, since `sh(...)` takes no graph as an argument."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ensue.errors import Mistake
from ensue.paths import BUILD_FILE, PACKAGE, find_root, normal

# This module comes before those of handles and task functions, and so cannot name their types.
Lowering = Callable[[list[Any]], list[Any]]


class Context:
    def __init__(self) -> None:
        self._root: str | None = None
        self.folder = ""  # The sub-project that is declaring. The paths that it writes start from there.
        self.including: list[str] = []  # The sub-projects whose import is under way.
        self.included: dict[str, ModuleType] = {}  # By folder.
        self.hosted = False  # Ensue started this process, to plan or to run a task.
        self.running = False  # It is inside a task.
        self.cache_dir = ""  # Known inside a task. What it does there is not observed.
        self.secrets: list[str] = []  # Known inside a task. No name of a task that it adds may show them.
        self.sending = False  # Handles may be pickled, to be sent to a host.
        self.handles: list[Any] = []  # Each is a `Handle`.
        self.tasks: dict[str, Any] = {}  # Each `Task`, by its token.
        self.blobs: dict[str, bytes] = {}
        self.lowerings: list[Lowering] = []
        self.transforms: dict[tuple[str, str, str], Any] = {}
        self.sources: dict[tuple[str, int], tuple[str, str]] = {}  # of code from `ensue.run`: see graph.payload
        self.script: Any = None  # in a script or notebook, its `graph.script_state.ScriptState`
        self.given: dict[str, Any] = {}  # The parameters from the command line and the settings.
        self.params: dict[str, Any] = {}  # Those that were asked for, each a `graph.params.Parameter`.
        self.made: Callable[[str], bool] = lambda path: False
        self.observed: dict[str, Any] = {}  # What only the interpreter can see, such as globs.
        self.quietly: Callable[[Callable[[], Any]], Any] = lambda action: action()  # Runs it unobserved.
        self.project_refs: Callable[[tuple[str, ...]], tuple[str, ...]] = lambda refs: refs

    @property
    def root(self) -> str:
        return self._root or find_root(os.getcwd()) or os.getcwd()

    @root.setter
    def root(self, root: str) -> None:
        self._root = root

    def local(self, path: str) -> str:
        """Return the form, relative to the root, of a path as the declaring build file wrote it."""
        return normal(os.path.join(self.folder, path) if self.folder else path, self.root)

    @contextlib.contextmanager
    def within(self, folder: str) -> Iterator[None]:
        before, self.folder = self.folder, folder
        try:
            yield
        finally:
            self.folder = before


current = Context()


def caller() -> str:
    """Return the file and line of the nearest call from outside Ensue."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE + "/"):
        frame = frame.f_back
    if "get_ipython" in frame.f_globals and not os.path.exists(frame.f_code.co_filename):
        return f"line {frame.f_lineno} of a cell"
    file = frame.f_code.co_filename.removeprefix(current.root + "/")
    if file.endswith("/" + BUILD_FILE) and frame.f_code.co_name == "<module>":
        _check_is_included(os.path.dirname(file), frame.f_globals["__name__"])
    return f"{file}:{frame.f_lineno}"


def _check_is_included(folder: str, module: str) -> None:
    """After a plain import, the paths and `glob` of a sub-project's build file would start from the wrong folder."""
    if current.hosted and not os.path.isabs(folder) and module.endswith(".ensuefile"):
        raise Mistake(
            f"{folder}/{BUILD_FILE} is imported as a module, so its paths would not start from its own folder; "
            f"use include({folder!r}), which returns the module"
        )


def task_named(token: str) -> Any:
    """Return the task function with this token, importing its module if need be."""
    if token not in current.tasks:
        importlib.import_module(token.partition(":")[0])
    if token not in current.tasks:
        raise Mistake(f"the task function {token} no longer exists")
    return current.tasks[token]


def add_lowering(lower: Lowering) -> None:
    """Plug in a kind of task.

    `lower` gets the handles that a build file has declared, or that a task returns, oldest first. It returns those that
    make up the graph. It turns its own kind into ordinary tasks with `Handle.become`, and may declare more.
    """
    if lower not in current.lowerings:
        current.lowerings.append(lower)
