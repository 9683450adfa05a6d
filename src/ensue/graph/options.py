"""The options of a task, checked as they are given."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from ensue import settings
from ensue.errors import Mistake, suggestion
from ensue.graph.context import current

IN_KEY = ("env", "cwd", "wrap", "ignore", "trace")


class TaskOptions(TypedDict, total=False):
    """The options as a type checker sees them. docs/reference.md says what each means, and None unsets one."""

    name: str | None
    default: bool | None
    after: Any  # A handle, or a list of them.
    always: bool | None
    cache: bool | None
    env: str | Sequence[str] | Mapping[str, str | int | float | os.PathLike[str]] | None
    cwd: str | os.PathLike[str] | None
    wrap: str | Sequence[str | os.PathLike[str]] | None
    cpus: int | None
    memory: int | str | Sequence[int | str] | None
    gpus: int | None
    resources: dict[str, int] | None
    optional: bool | None
    interactive: bool | None
    service: bool | None
    timeout: float | None
    retries: int | None
    ignore: str | Sequence[str | os.PathLike[str]] | None
    trace: bool | None
    depfile: str | os.PathLike[str] | None


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def _name(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError("one line of text")
    return str(value)


def _whole(least: int) -> Callable[[object], int]:
    def check(value: object) -> int:
        if type(value) is not int or value < least:
            raise ValueError(f"a whole number, at least {least}")
        return value

    return check


def _seconds(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError("a number of seconds above 0")
    return float(value)


def _path(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a path")
    return current.local(os.fspath(value))


def _texts(value: object) -> list[str]:
    items = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(items, list | tuple | set) or not all(isinstance(item, str | os.PathLike) for item in items):
        raise ValueError("text, or a list of texts")
    return sorted(filter(None, map(os.fspath, items)))


def _env(value: object) -> list[str] | dict[str, str]:
    if not isinstance(value, dict):
        return _texts(value)
    for name, text in value.items():
        if (
            not isinstance(name, str)
            or not name
            or "=" in name
            or not isinstance(text, str | int | float | os.PathLike)
        ):
            raise ValueError("a list of names, or a dict from names to text; env(…) goes among the arguments")
        if "\0" in f"{name}{text}":
            raise ValueError("free of NUL characters")
    return {name: str(text) for name, text in sorted(value.items())}


def _wrap(value: object) -> list[str]:
    import shlex

    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("a command whose quotes are closed") from None
    if not isinstance(words, list | tuple):
        raise ValueError("a command, as text or as a list of words")
    return [str(word) for word in words]


def _memory(value: object) -> int | list[int]:
    if not isinstance(value, list | tuple):
        return settings.size(value)
    if not value:
        raise ValueError("a size such as 2G, or a list with one for each try")
    return [settings.size(one) for one in value]


def _resources(value: object) -> dict[str, int]:
    pools = settings.pools(value)
    for name in pools.keys() & {"cpus", "memory", "gpus"}:
        raise ValueError(f"free of '{name}', which is an option of its own")
    return pools


_PUBLIC: dict[str, Callable[[object], object]] = {
    "name": _name,
    "default": _flag,
    "after": lambda value: value,  # handles: see Handle.options
    "always": _flag,
    "cache": _flag,
    "env": _env,
    "cwd": _path,
    "wrap": _wrap,
    "cpus": _whole(1),
    "memory": _memory,
    "gpus": _whole(0),
    "resources": _resources,
    "optional": _flag,
    "interactive": _flag,
    "service": _flag,
    "timeout": _seconds,
    "retries": _whole(0),
    "ignore": _texts,
    "trace": _flag,
    "depfile": _path,
}


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    result = {}
    for name, value in options.items():
        if name not in _PUBLIC:
            raise Mistake(f"there is no option '{name}'.{suggestion(name, _PUBLIC)}")
        try:
            result[name] = None if value is None else _PUBLIC[name](value)
        except ValueError as wanted:
            raise Mistake(f"the option {name} is {value!r}, but must be {wanted}") from None
    return result
