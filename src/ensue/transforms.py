"""Conversions between kinds of file, found by suffix and chained."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, overload

from ensue import paths
from ensue.errors import Mistake
from ensue.fingerprint.digest import of_data
from ensue.graph.arguments import copy_arguments
from ensue.graph.context import current
from ensue.graph.declare import out
from ensue.graph.function import Task
from ensue.graph.handle import Handle

F = TypeVar("F", bound=Callable[..., Any])
Step = tuple[str, str, Task[..., Any]]  # from, to, by


def _suffix(text: str) -> str:
    if not isinstance(text, str) or not text.strip(".") or "/" in text:
        raise Mistake(f"a transform goes between suffixes such as '.csv', not {text!r}")
    return "." + text.lstrip(".")


def transform(source: str, target: str) -> Callable[[F], F]:
    """Register a function `(source: Path, target: Path, **parameters)` that converts one kind of file into another."""

    def register(function: F) -> F:
        step = (_suffix(source), _suffix(target), Task(function, {"default": False}))
        if len(step[2].signature.parameters) < 2:
            raise Mistake(f"the transform {step[2].label} must take a source and a target")
        # A notebook's cell may define it again.
        current.transforms[
            step[0], step[1], step[2].token.partition("#")[0] if not current.hosted else step[2].token
        ] = step
        return function

    return register


def _chain(name: str, target: str) -> tuple[str, list[Step]]:
    """Return the stem of a file's name, and the one shortest chain from its suffix."""
    steps: list[Step] = list(current.transforms.values())
    if name.lower().endswith(target.lower()):
        return name, []
    start = max((step[0] for step in steps if name.lower().endswith(step[0].lower())), key=len, default="")
    chains: list[list[Step]] = [[step] for step in steps if step[0] == start]
    reached = {start}
    while chains:
        if found := [chain for chain in chains if chain[-1][1] == target]:
            if len(found) > 1:
                ways = " or ".join(" then ".join(step[2].label for step in chain) for chain in found[:2])
                raise Mistake(f"{name} can become {target} by {ways}; remove one, or convert in two steps")
            return name[: -len(start)], found[0]
        reached |= {chain[-1][1] for chain in chains}
        # Two ways to a suffix are enough to show a tie.
        ends = {end: [chain for chain in chains if chain[-1][1] == end][:2] for end in reached}
        chains = [[*chain, step] for step in steps if step[1] not in reached for chain in ends.get(step[0], ())]
    known = ", ".join(f"{step[0]} to {step[1]}" for step in steps) or "none"
    raise Mistake(
        f"no chain of transforms turns {name} into {target}; register one with @transform (there are: {known})"
    )


def _takes(step: Step, name: str) -> bool:
    parameters = list(step[2].signature.parameters.values())[2:]
    return any(one.name == name or one.kind is one.VAR_KEYWORD for one in parameters)


def _convert(file: Any, target: str, parameters: dict[str, Any], used: set[str]) -> Handle:
    from ensue.graph.builtin import gather

    if isinstance(file, Handle):
        if len(file.arguments.outputs) != 1:
            raise Mistake(f"'{file.label}' does not have exactly one output, so convert needs the path of the file")
        path = file.arguments.outputs[0][1]
    else:
        path = current.local(os.fspath(file))
    stem, chain = _chain(os.path.basename(path), target)
    made, name = None, path
    for step in chain:
        own = {key: value for key, value in sorted(parameters.items()) if _takes(step, key)}
        used.update(own)
        given = copy_arguments(own)
        place = of_data((path, step[2].label, step[1], given.tree, [need.ident for _, need in given.needs]))[:16]
        source, path = Path(path), f"{paths.CONVERTED}/{place}/{stem}{step[1]}"
        with current.within(""):  # These paths start from the root.
            made = step[2](source, out(path), **own)
        made.settings["label"] = f"{step[2].label}[{name}]"
    if made is None:
        used.update(parameters)
    with current.within(""):
        return made if made is not None else gather(Path(path))


@overload
def convert(files: str | os.PathLike[str] | Handle, target: str, /, **parameters: Any) -> Handle: ...
@overload
def convert(files: Iterable[str | os.PathLike[str] | Handle], target: str, /, **parameters: Any) -> list[Handle]: ...
def convert(files: Any, target: str, /, **parameters: Any) -> Any:
    """Return handles to the files in another form. Each parameter goes to the transforms that take it."""
    single = isinstance(files, str | os.PathLike | Handle)
    used: set[str] = set()
    made = [_convert(file, _suffix(target), parameters, used) for file in ([files] if single else files)]
    if made and (unused := sorted(parameters.keys() - used)):
        raise Mistake(f"no transform on the way to {target} takes the parameter '{unused[0]}'")
    return made[0] if single else made
