"""Nested values whose leaves are arrays and constants.

These are JAX's pytrees, except that a dict keeps its order and a dataclass needs no registration.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Place = tuple[Any, ...]  # the keys that lead to a leaf

_WIDE = frozenset({"float64", "int64", "uint64", "complex128"})
_SHOWN = 8


class Shape(NamedTuple):
    """Stands for an array of which only this much is known."""

    shape: tuple[Any, ...]
    dtype: Any

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


class Slot(NamedTuple):
    """Stands for one of a list of values, or for the part of it that `keys` lead to."""

    number: int
    keys: Place = ()


def mapped(function: Callable[[Place, Any], Any], tree: Any, stop: Container[Place] = (), place: Place = ()) -> Any:
    """Rebuild a tree with `function` applied to each leaf. What is at a place in `stop` counts as a leaf."""
    kind = type(tree)
    if kind in (Shape, Slot) or tree is None or place in stop:
        return function(place, tree)
    if kind is dict:
        return {key: mapped(function, item, stop, (*place, key)) for key, item in tree.items()}
    if kind in (list, tuple):
        return kind(mapped(function, item, stop, (*place, index)) for index, item in enumerate(tree))
    if jax.tree_util.is_tree_node(kind):
        structure: Any
        children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda item: item is not tree)
        return structure.unflatten([mapped(function, item, stop, (*place, _key(at))) for at, item in children])
    if not dataclasses.is_dataclass(kind):
        return function(place, tree)
    made = copy.copy(tree)
    for field in dataclasses.fields(tree):
        if hasattr(tree, field.name):
            item = mapped(function, getattr(tree, field.name), stop, (*place, field.name))
            object.__setattr__(made, field.name, item)
    return made


def _key(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True)


def leaves(tree: Any, wanted: Callable[[Any], bool], stop: Container[Place] = ()) -> dict[Place, Any]:
    found: dict[Place, Any] = {}

    def note(place: Place, leaf: Any) -> Any:
        if wanted(leaf):
            found[place] = leaf
        return leaf

    mapped(note, tree, stop)
    return found


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, Shape | np.ndarray | np.generic | jax.Array)


def is_real(leaf: Any) -> bool:
    """Tell whether a leaf can have a gradient."""
    return is_array(leaf) and jax.numpy.issubdtype(leaf.dtype, np.inexact)


def arrays(tree: Any) -> list[Any]:
    return list(leaves(tree, is_array).values())


def replaced(tree: Any, new: dict[Place, Any]) -> Any:
    return mapped(lambda place, leaf: new.get(place, leaf), tree)


def filled(tree: Any, new: Iterable[Any]) -> Any:
    """Put other arrays in the places of a tree's own, in the order of `arrays`."""
    supply = iter(new)
    return mapped(lambda _, leaf: next(supply) if is_array(leaf) else leaf, tree)


def outline(tree: Any) -> Any:
    """Return a tree with shapes in place of arrays. Constants stay."""
    return filled(tree, [Shape(tuple(array.shape), array.dtype) for array in arrays(tree)])


def abstract(tree: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays(tree)]  # type: ignore[no-untyped-call]


def resolved(template: Any, values: Sequence[Any]) -> Any:
    """Replace each `Slot` by what it stands for."""

    def value_of(_: Place, leaf: Any) -> Any:
        if type(leaf) is not Slot:
            return leaf
        value = values[leaf.number]
        for key in leaf.keys:
            value = value[key]
        return value

    return mapped(value_of, template)


def plain(tree: Any) -> Any:
    """Return a tree's arrays in dicts, lists and tuples, which any process can read back. Constants become None."""
    if is_array(tree) or isinstance(tree, jax.ShapeDtypeStruct):
        return tree
    children = leaves(tree, lambda _: True, stop=_Children())
    if type(tree) is dict:
        return {key: plain(item) for key, item in tree.items()}
    return None if () in children else (list if type(tree) is list else tuple)(map(plain, children.values()))


class _Children:
    def __contains__(self, place: object) -> bool:
        return bool(place)


def signature(tree: Any) -> list[Place]:
    """Return the places of a tree's arrays in the order that exported programs take them: JAX's, which sorts dicts."""
    places = list(leaves(tree, is_array))
    return [places[number] for number in jax.tree.leaves(plain(filled(tree, np.arange(len(places)))))]


def is_wide(tree: Any) -> bool:
    return any(str(array.dtype) in _WIDE for array in arrays(tree))


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def described(tree: Any) -> str:
    """Return the names, dtypes and shapes of a tree's arrays, for people."""
    found = leaves(outline(tree), is_array)
    words = [f"{dotted(place)}{': ' * bool(place)}{shape}" for place, shape in list(found.items())[:_SHOWN]]
    if len(found) > _SHOWN:
        words.append(f"and {len(found) - _SHOWN} more")
    return ", ".join(words) or "no arrays"
