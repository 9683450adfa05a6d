"""`ensue.run`: the engine, from a script or a notebook.

The engine runs in a process of its own, which stays for the next call. So the caller's folder and signal handlers stay
as they are, and nothing is forked from a process that has threads. Each run is a fork of that process, so no state
passes from one to the next.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar, overload

from ensue import paths, values
from ensue.daemon.engines import Engines
from ensue.errors import Mistake, TaskFailed
from ensue.fingerprint.code import Modules
from ensue.graph import payload, script_state
from ensue.graph.builtin import gather
from ensue.graph.context import current
from ensue.graph.handle import Handle
from ensue.graph.names import by_name, is_pattern

T = TypeVar("T")

_engines = Engines()


class _Question(NamedTuple):
    """What the engine's process is asked."""

    targets: tuple[str, ...]
    params: dict[str, Any]  # For the check of their names, and for display. Their values are in the payload.
    payload: bytes
    named: bool  # The target is a name in the build file, and not a handle.
    script_code: dict[str, bytes]  # For the record of runs.


@overload
def run(
    target: Handle[T],
    feed: Mapping[Any, Any] | None = None,
    *,
    params: Mapping[str, object] | None = None,
    root: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> T: ...
@overload
def run(
    target: object,
    feed: Mapping[Any, Any] | None = None,
    *,
    params: Mapping[str, object] | None = None,
    root: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Any: ...
def run(
    target: Any,
    feed: Mapping[Any, Any] | None = None,
    *,
    params: Mapping[str, object] | None = None,
    root: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Any:
    """Bring a task up to date and return its value.

    `target` is a handle, several in a list, tuple or dict, or the name or pattern of tasks in the build file. `feed`
    maps handles or names to values that stand in for their results. Paths in the value are relative to the root.
    """
    place = os.path.realpath(current.root if root is None else root)
    if isinstance(target, PurePath):
        target = os.fspath(target)
    feed = feed or {}
    _check_call(target, feed, place)
    named = isinstance(target, str)
    if named and target in feed:
        return feed[target]
    answer = _ask(place, _question(target, feed, params or {}, place), quiet)
    if "error" in answer:
        if not answer["failed"]:
            raise Mistake(answer["error"])
        raise TaskFailed(answer["error"], answer["mistake"], answer.get("shown", False))
    found = {name: _load(place, *result) for name, result in answer["results"].items()}
    if named and (len(found) != 1 or is_pattern(target)):
        return by_name(found)
    return next(iter(found.values()))


def _check_call(target: Any, feed: Mapping[Any, Any], root: str) -> None:
    if current.running:
        raise Mistake("ensue.run cannot be called inside a task; return the handles instead")
    if current.hosted:
        raise Mistake(
            "ensue.run cannot be called while the build file is imported; put it under `if __name__ == '__main__':`"
        )
    if isinstance(target, str) and not os.path.isfile(f"{root}/{paths.BUILD_FILE}"):
        raise Mistake(f"there is no {paths.BUILD_FILE} in {root} to find '{target}' in; pass a handle instead")
    if callable(target):
        raise Mistake(f"ensue.run takes a handle, not the function {target!r}; call it first, with its arguments")
    if not all(isinstance(key, Handle | str) for key in feed):
        raise Mistake("the keys of feed are handles or names of tasks")


def _question(target: Any, feed: Mapping[Any, Any], params: Mapping[str, object], root: str) -> _Question:
    named = isinstance(target, str)
    goal = None
    if not named:
        goal = target if isinstance(target, Handle) else gather(target)
    project = Modules(root, read=lambda path: Path(path).read_bytes())

    def is_project_file(path: str) -> bool:
        return project.owns(path) or (not named and path.startswith(_script_folder() + os.sep))

    sent, script_code = payload.send(goal, feed, params, script_state.watch(), is_project_file)
    shown = {name: str(value) for name, value in params.items()}
    return _Question((target,) if named else (), shown, sent, named, script_code)


def _script_folder() -> str:
    return os.path.dirname(os.path.abspath(getattr(sys.modules["__main__"], "__file__", "") or "_"))


def _environment(root: str, named: bool) -> dict[str, str]:
    """Return the engine's variables. The process that runs a script's functions must find the modules beside it."""
    env = dict(os.environ)
    if named:
        return env
    entries = dict.fromkeys(map(os.path.abspath, sys.path))
    near = [entry for entry in entries if entry == _script_folder() or paths.under(entry, root)]
    search = [entry for entry in near if entry != root and "site-packages" not in entry]
    if search:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*search, env.get("PYTHONPATH")]))
    return env


def _ask(root: str, question: _Question, quiet: bool) -> dict[str, Any]:
    relay = not quiet and sys.stderr is not sys.__stderr__  # A notebook shows only what goes through sys.stderr.
    os.umask(umask := os.umask(0o077))
    return _engines.ask(root, _environment(root, question.named), (tuple(question), quiet, umask), relay)


def _load(root: str, tag: str, item: Any) -> Any:
    """Return a result: a path, several by name, or a stored value in a file or as bytes."""
    start = Path() if os.getcwd() == root else Path(root)
    if tag == "path":
        return start / item
    if tag == "paths":
        return {leaf: start / path for leaf, path in item.items()}
    sys.path.append(root)  # The value may hold the project's own classes.
    try:
        return values.load(item) if tag == "file" else values.unpack(item)
    finally:
        sys.path.pop()
