"""`tensor.export`: the bytes of a program in each format. They hold no paths, lines or names of functions."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.export import Exported

from ensue.errors import EnsueError
from ensue.tensor import stablehlo, trees
from ensue.tensor.program import Flat, NotConvertible, Program, cause_of, culprit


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


class _Function:
    """The program as a function of its feeds alone, which it takes in the order of their signature."""

    def __init__(self, program: Program, feeds: dict[str, Any], frozen: list[Any]) -> None:
        self.flat, self._feeds, self._frozen = Flat(program, [*feeds.values(), *frozen]), feeds, frozen
        self.places = [(name, *place) for name, outline in feeds.items() for place in trees.signature(outline)]
        self.__name__ = "program"

    def __call__(self, *arrays: Any) -> list[Any]:
        feeds = trees.replaced(self._feeds, dict(zip(self.places, arrays, strict=True)))
        return self.flat(*trees.arrays(feeds), *map(jnp.asarray, trees.arrays(self._frozen)))


def _traced(program: Program, feeds: dict[str, Any], frozen: list[Any]) -> tuple[str, list[str], list[str]]:
    """Return StableHLO text, and the names of its inputs and outputs."""
    function, shapes = _Function(program, feeds, frozen), trees.leaves(feeds, trees.is_array)
    exported = stablehlo.exported(function, trees.abstract([shapes[at] for at in function.places]), platforms=["cpu"])
    inputs = list(map(trees.dotted, function.places))
    places = trees.leaves(function.flat.result, trees.is_array)
    outputs = [trees.dotted(at) if at and type(at[0]) is str else f"output_{trees.dotted(at) or 0}" for at in places]
    return stablehlo.text_of(exported, inputs), inputs, outputs


def _text(program: Program, feeds: dict[str, Any], frozen: list[Any]) -> bytes:
    return _traced(program, feeds, frozen)[0].encode()


def _tflite(program: Program, feeds: dict[str, Any], frozen: list[Any]) -> bytes:
    from ensue.tensor import tflite

    return tflite.converted(*_traced(program, feeds, frozen))


def _jax_export(program: Program, feeds: dict[str, Any], frozen: list[Any]) -> bytes:
    function = _Function(program, feeds, frozen)

    def nested(*arguments: Any) -> Any:
        arrays = function(*jax.tree.leaves(arguments))
        return trees.plain(trees.filled(function.flat.result, arrays))

    arguments = [trees.plain(trees.filled(outline, trees.abstract(outline))) for outline in feeds.values()]
    exported: Exported = stablehlo.normalised(stablehlo.exported(nested, arguments))
    try:
        return bytes(exported.serialize(vjp_order=1))
    except Exception as error:
        data = bytes(exported.serialize())
        print(f"The export has no gradient. {cause_of(error)}", file=sys.stderr)
        return data
