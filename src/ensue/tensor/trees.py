"""Nested values whose leaves are arrays and constants.

These are JAX's pytrees, except that a dict keeps its order and a dataclass needs no registration.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Place = tuple[Any, ...]  # the keys that lead to a leaf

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


def mapped(function: Callable[[Place, Any], Any], tree: Any, stop: Container[Place] = ()) -> Any:
    """Rebuild a tree with `function` applied to each leaf. What is at a place in `stop` counts as a leaf."""
    shared_types = _shared_types()
    shared: dict[int, tuple[Any, Any]] = {}  # The original is kept too, so that its id is not used again.

    def visit(node: Any, place: Place) -> Any:
        kind = type(node)
        if kind in (Shape, Slot) or node is None or place in stop:
            return function(place, node)
        if kind is dict:
            return {key: visit(item, (*place, key)) for key, item in node.items()}
        if kind in (list, tuple):
            return kind(visit(item, (*place, index)) for index, item in enumerate(node))
        if id(node) in shared:
            return shared[id(node)][1]
        if jax.tree_util.is_tree_node(kind):
            structure: Any
            children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda item: item is not node)
            made = structure.unflatten([visit(item, (*place, _key(path))) for path, item in children])
            if isinstance(node, shared_types):
                shared[id(node)] = node, made
            return made
        if not dataclasses.is_dataclass(kind):
            return function(place, node)
        made = copy.copy(node)
        for field in dataclasses.fields(node):
            if hasattr(node, field.name):
                object.__setattr__(made, field.name, visit(getattr(node, field.name), (*place, field.name)))
        return made

    return visit(tree, ())


def _shared_types() -> tuple[type, ...]:
    """In flax's nnx, a variable or a module that is reached twice is one object, as with tied weights."""
    nnx = sys.modules.get("flax.nnx")
    return (nnx.Variable, nnx.Module, nnx.Rngs, nnx.RngStream) if nnx else ()


def copied(tree: Any) -> Any:
    """Return a tree whose containers and constants can be changed without changing the original."""

    def copy_of(_: Place, leaf: Any) -> Any:
        if is_array(leaf) or callable(leaf):
            return leaf
        try:
            return copy.deepcopy(leaf)
        except TypeError:
            return leaf  # It is something like a module, which is also stored by its name.

    return mapped(copy_of, tree)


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
    return isinstance(leaf, Shape | np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct)


def is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float)


def is_key(array: Any) -> bool:
    """Tell whether an array holds JAX's random keys."""
    return bool(jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key))


def is_real(leaf: Any) -> bool:
    """Tell whether a leaf can have a gradient."""
    return is_array(leaf) and jax.numpy.issubdtype(leaf.dtype, np.inexact)


def hides_arrays(leaf: Any) -> bool:
    """Tell whether a leaf is an object with arrays inside, where no walk of the tree finds them."""

    class Finder(pickle.Pickler):
        found = False

        def persistent_id(self, item: Any) -> str | None:
            self.found |= is_array(item)
            is_code = inspect.isroutine(item) or inspect.isclass(item) or inspect.ismodule(item)
            return "not looked into" if is_array(item) or is_code else None

    finder = Finder(io.BytesIO())
    with contextlib.suppress(TypeError, pickle.PicklingError):
        finder.dump(leaf)
    return finder.found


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
    found = arrays(tree)
    return _plain(filled(tree, map(Slot, range(len(found)))), dict(enumerate(found)))


def _plain(node: Any, unplaced: dict[int, Any]) -> Any:
    if type(node) is Slot:
        return unplaced.pop(node.number, None)  # An array that is reached twice is placed once.
    if type(node) is dict:
        return {key: _plain(item, unplaced) for key, item in node.items()}
    children = leaves(node, lambda _: True, stop=_BelowTheRoot())
    if () in children:
        return None
    items = [_plain(child, unplaced) for child in children.values()]
    return items if type(node) is list else tuple(items)


class _BelowTheRoot:
    """Holds every place but the root's, so that a walk stops at a node's children."""

    def __contains__(self, place: object) -> bool:
        return bool(place)


def signature(tree: Any) -> list[Place]:
    """Return the places of a tree's arrays in the order that exported programs take them: JAX's, which sorts dicts."""
    places = list(leaves(tree, is_array))
    return [places[number] for number in jax.tree.leaves(plain(filled(tree, np.arange(len(places)))))]


def is_wide_float(array: Any) -> bool:
    return str(array.dtype) in ("float64", "complex128")


def is_wide_integer(array: Any) -> bool:
    return str(array.dtype) in ("int64", "uint64")


def is_wide(tree: Any) -> bool:
    """Tell whether a tree holds an array that JAX can take only in 64-bit mode."""
    return any(is_wide_float(array) or is_wide_integer(array) for array in arrays(tree))


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def described(tree: Any) -> str:
    """Return the names, dtypes and shapes of a tree's arrays, for people."""
    found = leaves(outline(tree), is_array)
    words = [f"{dotted(place)}: {shape}" if place else str(shape) for place, shape in list(found.items())[:_SHOWN]]
    if len(found) > _SHOWN:
        words.append(f"and {len(found) - _SHOWN} more")
    return ", ".join(words) or "no arrays"
