"""What a build file is declaring into. There is one per process, since `sh(...)` takes no graph as an argument."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ensue.paths import PACKAGE, find_root

if TYPE_CHECKING:
    from ensue.graph.function import Task
    from ensue.graph.handle import Handle

Lowering = Callable[[list["Handle"]], list["Handle"]]


class Context:
    def __init__(self) -> None:
        self._root: str | None = None
        self.hosted = False  # Ensue started this process, to plan or to run a task
        self.running = False  # it is inside a task
        self.cache_dir = ""  # inside a task; what it does there is not observed
        self.secrets: list[str] = []  # inside a task; no name of a task that it adds may show them
        self.sending = False  # handles may be pickled, to be sent to a host
        self.handles: list[Handle] = []
        self.tasks: dict[str, Task[..., Any]] = {}
        self.blobs: dict[str, bytes] = {}
        self.lowerings: list[Lowering] = []
        self.transforms: dict[tuple[str, str, str], Any] = {}
        self.sources: dict[tuple[str, int], tuple[str, str]] = {}  # of code from `ensue.run`: see graph.payload
        self.script: Any = None  # in a script or notebook, its `graph.script_state.ScriptState`
        self.given: dict[str, Any] = {}  # parameters, from the command line and the settings
        self.params: dict[str, Any] = {}  # those that were asked for, each as a `graph.params.Parameter`
        self.made: Callable[[str], bool] = lambda path: False
        self.observed: dict[str, Any] = {}  # what only the interpreter can see: globs, variables, code
        self.quietly: Callable[[Callable[[], Any]], Any] = lambda action: action()  # runs it unobserved
        self.project_refs: Callable[[tuple[str, ...]], tuple[str, ...]] = lambda refs: refs

    @property
    def root(self) -> str:
        return self._root or find_root(os.getcwd()) or os.getcwd()

    @root.setter
    def root(self, root: str) -> None:
        self._root = root


current = Context()


def caller() -> str:
    """Return the file and line of the nearest call from outside Ensue."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE + "/"):
        frame = frame.f_back
    if "get_ipython" in frame.f_globals and not os.path.exists(frame.f_code.co_filename):
        return f"line {frame.f_lineno} of a cell"
    return f"{frame.f_code.co_filename.removeprefix(current.root + '/')}:{frame.f_lineno}"


def add_lowering(lower: Lowering) -> None:
    """Plug in a kind of task.

    `lower` gets the handles that a build file has declared, or that a task returns, oldest first. It returns those that
    make up the graph. It turns its own kind into ordinary tasks with `Handle.become`, and may declare more.
    """
    if lower not in current.lowerings:
        current.lowerings.append(lower)
