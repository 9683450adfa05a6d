"""The words of a build file, apart from `task` and `param`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ensue import observations, paths, settings
from ensue.errors import Mistake
from ensue.fingerprint.files import entries_of, names_state
from ensue.graph import sources
from ensue.graph.arguments import Output, State, Variable, copy_arguments
from ensue.graph.context import current
from ensue.graph.handle import Handle


def sh(text: str, /, **arguments: Any) -> Handle:
    """Declare a command. Each `{name}` in the text is replaced by that argument, quoted."""
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise Mistake(f"sh takes the text of a command, not {text!r}")
    return Handle(str(text), copy_arguments(arguments, command=True), {})


def out(path: str | os.PathLike[str], temporary: bool = False) -> Output:
    """Mark an argument as a file that the task makes. A `temporary` one is not stored, and goes once it is used."""
    return Output(path, folder=False, resume=False, temporary=bool(temporary))


def out_dir(path: str | os.PathLike[str], resume: bool = False) -> Output:
    """Mark an argument as a folder that the task fills. With `resume`, what a failed try left there is kept."""
    return Output(path, folder=True, resume=bool(resume))


def state(path: str | os.PathLike[str]) -> State:
    """Mark an argument as a file or folder that an incremental tool keeps from one run to the next."""
    return State(path)


def env(name: str, default: str | None = None, secret: bool = False) -> Variable:
    """Stand for a variable, which is read when the task is checked."""
    if not isinstance(name, str) or not name or "=" in name:
        raise Mistake(f"env takes the name of a variable, not {name!r}")
    if name in (f"ENSUE_{word.upper()}" for word in settings.CREDENTIALS):
        raise Mistake(f"{name} is Ensue's own credential and reaches no task; use a variable of another name")
    return Variable(name, None if default is None else str(default), bool(secret))


def glob(*patterns: str | os.PathLike[str], exclude: str | Iterable[str] = ()) -> list[Path]:
    """Return the source files that match, sorted. What tasks make is left out."""
    if not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise Mistake(f"glob takes patterns one by one, as in glob('*.c', '*.h'), not {patterns!r}")
    root = current.root
    excluded = [exclude] if isinstance(exclude, str | os.PathLike) else exclude
    key = sources.key_of([current.local(os.fspath(one)) for one in patterns], map(_exclusion, excluded))
    found = current.quietly(lambda: sources.find(key, lambda at: entries_of(os.path.join(root, at)), current.made))
    current.observed[key] = names_state(found)
    if current.folder:
        return [Path(path if os.path.isabs(path) else os.path.relpath(path, current.folder)) for path in found]
    return [Path(path) for path in found]


def _exclusion(pattern: str | os.PathLike[str]) -> str:
    """As in `.gitignore`, a pattern without a slash matches at any depth."""
    text = paths.normal(os.fspath(pattern), current.root)
    return current.local(os.fspath(pattern)) if "/" in text else text


def head(path: str | os.PathLike[str], size: int) -> bytes:
    """Read the start of a file so that only those bytes count: a plan may depend on a header but not on the data."""
    local = current.local(os.fspath(path))

    def read() -> bytes:
        with open(os.path.join(current.root, local), "rb") as file:
            return file.read(size)

    current.observed[key := f"{observations.HEAD}{size}:{local}"] = names_state(None)
    data: bytes = current.quietly(read)
    current.observed[key] = names_state((data.hex(),))
    return data
