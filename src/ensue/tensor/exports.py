"""`tensor.export`: the bytes of a program in each format. They hold no paths, lines or names of functions."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.export import Exported

from ensue.errors import EnsueError
from ensue.tensor import stablehlo, trees
from ensue.tensor.program import Flat, Program, cause_of, culprit


class Export(NamedTuple):
    program: Program  # its first inputs are the feeds, and the others are frozen
    feeds: tuple[str, ...]
    batch: tuple[str, ...]  # the feeds whose first axis may have any length


def content(export: Export, outlines: list[Any], frozen: list[Any], form: str) -> bytes:
    feeds = _feeds(export, outlines)
    write = {"tflite": _tflite, "mlir": _text}.get(form, _jax_export)
    try:
        return write(export.program, feeds, frozen)
    except EnsueError:
        raise
    except Exception as error:
        cause = cause_of(error) if not isinstance(error, NotConvertible) else str(error)
        if not export.program.lines:
            raise EnsueError(f"the program cannot be written as .{form}: {cause}") from None
        label = culprit(export.program, len(feeds) + len(frozen), lambda start: write(start, feeds, frozen))
        way = "Export it without batch=, rewrite" if export.batch else "Rewrite"
        raise EnsueError(
            f"the op '{label}' cannot be written as .{form}: {cause}. {way} the op, or feed its result"
        ) from None


class NotConvertible(Exception):
    """The converter, or the runtime that it converts for, lacks something."""


def _feeds(export: Export, outlines: list[Any]) -> dict[str, Any]:
    (batch,) = jax.export.symbolic_shape("batch")
    feeds = dict(zip(export.feeds, outlines, strict=True))
    for name, outline in feeds.items():
        shapes = trees.arrays(outline)
        if not shapes:
            raise EnsueError(f"the feed {name} holds no array; feed a handle that gives one")
        if name in export.batch:
            feeds[name] = trees.filled(
                outline, [one._replace(shape=(batch, *one.shape[1:])[: len(one.shape)]) for one in shapes]
            )
    return feeds


def _frozen_in(program: Program, feeds: dict[str, Any], frozen: list[Any]) -> tuple[Any, Flat]:
    flat = Flat(program, [*feeds.values(), *frozen])

    def function(*arrays: Any) -> list[Any]:
        return flat(*arrays, *map(jnp.asarray, trees.arrays(frozen)))

    return function, flat


def _traced(program: Program, feeds: dict[str, Any], frozen: list[Any]) -> tuple[str, list[str], list[str]]:
    """Return StableHLO text, and the names of its inputs and outputs."""
    function, flat = _frozen_in(program, feeds, frozen)
    exported = stablehlo.exported(function, trees.abstract(feeds), platforms=["cpu"])
    inputs = [trees.dotted(place) for place in trees.leaves(feeds, trees.is_array)]
    places = trees.leaves(flat.result, trees.is_array)
    outputs = [trees.dotted(at) if at and type(at[0]) is str else f"output_{trees.dotted(at) or 0}" for at in places]
    return stablehlo.text_of(exported, inputs), inputs, outputs


def _text(program: Program, feeds: dict[str, Any], frozen: list[Any]) -> bytes:
    return _traced(program, feeds, frozen)[0].encode()


def _tflite(program: Program, feeds: dict[str, Any], frozen: list[Any]) -> bytes:
    from ensue.tensor import tflite

    return tflite.converted(*_traced(program, feeds, frozen))


def _jax_export(program: Program, feeds: dict[str, Any], frozen: list[Any]) -> bytes:
    function, flat = _frozen_in(program, feeds, frozen)
    places = list(trees.leaves(list(feeds.values()), trees.is_array))

    def nested(*arguments: Any) -> Any:
        given = trees.leaves(arguments, trees.is_array)
        arrays = function(*[given[place] for place in places])
        return _plain(trees.filled(flat.result, arrays))

    arguments = [_plain(trees.filled(outline, trees.abstract(outline))) for outline in feeds.values()]
    exported: Exported = stablehlo.normalised(stablehlo.exported(nested, arguments))
    try:
        return bytes(exported.serialize(vjp_order=1))
    except Exception as error:
        data = bytes(exported.serialize())
        print(f"The export has no gradient. {cause_of(error)}", file=sys.stderr)
        return data


def _plain(tree: Any) -> Any:
    """Return a tree of arrays in tuples, lists and dicts, which any process can read back. Constants are left out."""
    if isinstance(tree, jax.Array | jax.ShapeDtypeStruct):
        return tree
    if type(tree) in (tuple, list):
        return type(tree)(map(_plain, tree))
    children = trees.leaves(tree, lambda _: True, stop=_Children())
    return None if () in children else {key: _plain(item) for (key,), item in children.items()}


class _Children:
    def __contains__(self, place: object) -> bool:
        return bool(place)
