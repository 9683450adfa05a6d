"""`tensor.load(file, like=tree)`: puts the named arrays of a file back into a tree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from ensue.errors import EnsueError
from ensue.tensor import files, trees
from ensue.tensor.trees import Place, Shape

_NAMES_SHOWN = 5


class Restore(NamedTuple):
    """The action of a load that has `like`. It works on outlines as well as on arrays."""

    file: Any  # a Slot for what the file holds
    like: Any  # with Slots
    label: str = "load"

    def named(self, inputs: Sequence[Any]) -> Any:
        return trees.resolved({"file": self.file, "like": self.like}, inputs)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        given = self.named(inputs)
        stored = given["file"] if isinstance(given["file"], dict) else {files.SOLE_NAME: given["file"]}
        wanted = trees.leaves(given["like"], _is_restored)
        names = {place: files.name_of(place) for place in wanted}
        _check_names(list(names.values()), list(stored))
        new = {place: _fitted(stored[names[place]], leaf, place) for place, leaf in wanted.items()}
        return trees.replaced(given["like"], new)


def _is_restored(leaf: Any) -> bool:
    return trees.is_array(leaf) or isinstance(leaf, bool | int | float | complex)


def _check_names(wanted: list[str], stored: list[str]) -> None:
    problems = []
    if missing := sorted(set(wanted) - set(stored)):
        problems.append(f"lacks {_listed(missing)}")
    if extra := sorted(set(stored) - set(wanted)):
        problems.append(f"has {_listed(extra)}, which like= has no place for")
    if problems:
        raise EnsueError(f"the file {', and '.join(problems)}; give like= a tree of the kind that was saved")


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"


def _fitted(array: Any, like: Any, place: Place) -> Any:
    """Return a stored array as the kind of leaf that `like` is: an array, a random key or a Python number."""
    is_number = not hasattr(like, "dtype")
    found = Shape(tuple(array.shape), array.dtype)
    expected = Shape((), array.dtype) if is_number else files.stored_shape(like)
    if found != expected:
        raise EnsueError(
            f"the file has {files.name_of(place)} as {found}, but like= has it as {expected}; "
            "give like= a tree of the kind that was saved"
        )
    if isinstance(array, Shape):
        return like if is_number else Shape(tuple(like.shape), like.dtype)
    if is_number:
        return array.item()
    if trees.is_key(like):
        return jax.random.wrap_key_data(array, dtype=like.dtype)
    return array
