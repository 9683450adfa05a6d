"""`tensor.export`: writes a program in each format, and checks the result. A file holds no paths or lines of source."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ensue.errors import EnsueError
from ensue.tensor import agreement, stablehlo, trees
from ensue.tensor.calls import Call
from ensue.tensor.program import Flat, Program, cause_of, culprit, exporting
from ensue.tensor.trees import Place, Shape


class Export(NamedTuple):
    """What to write."""

    program: Program  # Its first inputs are the feeds, and the others are frozen.
    feeds: tuple[str, ...]
    batch: tuple[str, ...]  # the feeds whose first axis may have any length
    suffix: str
    tolerance: float


def content(export: Export, outlines: list[Any], frozen: list[Any]) -> bytes:
    """Return the bytes of the file."""
    for name, outline in zip(export.feeds, outlines, strict=True):
        if not trees.arrays(outline):
            raise EnsueError(f"the feed {name} holds no array; feed a handle that gives one")
    write = functools.partial(_content, outlines=outlines, frozen=frozen)
    with _naming_the_op(export, len(outlines) + len(frozen), write):
        return write(export)


def check(export: Export, data: bytes, feeds: list[Any], frozen: list[Any]) -> None:
    """Raise unless a file computes what JAX does, on the feeds' own values and on made-up ones."""

    def compare(export: Export, data: bytes) -> None:
        run = functools.partial(_run, export, data)
        batched = [name in export.batch for name in export.feeds]
        # On a GPU, JAX multiplies matrices with fewer bits than LiteRT does.
        with jax.default_matmul_precision("highest") if export.suffix == ".tflite" else contextlib.nullcontext():
            agreement.check(export.program, run, feeds, frozen, batched, export.tolerance)

    def write_and_compare(start: Export) -> None:
        compare(start, _content(start, trees.outline(feeds), frozen))

    with _naming_the_op(export, len(feeds) + len(frozen), write_and_compare):
        compare(export, data)


@contextlib.contextmanager
def _naming_the_op(export: Export, inputs: int, attempt: Callable[[Export], object]) -> Iterator[None]:
    """Turn a failure into an error that names the first op up to which `attempt` fails too."""
    try:
        yield
    except (EnsueError, MemoryError):
        raise
    except Exception as error:
        refusal = f"cannot be written as {export.suffix or 'a JAX export'}: {cause_of(error)}"
        if not export.program.lines:
            raise EnsueError(f"the program {refusal}") from None
        label = culprit(export.program, inputs, lambda start: attempt(export._replace(program=start)))
        way = "Export it without batch=, rewrite" if export.batch else "Rewrite"
        way += " the op, or feed its result"
        if isinstance(error, agreement.Differs):
            way += ". If the difference is only rounding, raise tolerance="
        raise EnsueError(f"the op '{label}' {refusal}. {way}") from None


def _content(export: Export, outlines: list[Any], frozen: list[Any]) -> bytes:
    def function_for(size: Any) -> _Function:
        feeds = dict(zip(export.feeds, outlines, strict=True))
        for name in export.batch:
            feeds[name] = trees.filled(feeds[name], [_with_batch(one, size) for one in trees.arrays(feeds[name])])
        return _Function(export.program, feeds, frozen)

    (any_size,) = jax.export.symbolic_shape("batch")
    function = function_for(any_size)
    if export.suffix == ".mlir":
        return stablehlo.text_of(function.exported(), function.input_names()).encode()
    if export.suffix != ".tflite":
        return _jax_export(function)
    from ensue.tensor.tflite import batch

    if export.batch and function.scales_with_batch():
        model = batch.generalised(*(_tflite(function_for(size)) for size in batch.SIZES))
        if model is not None:
            return model
    return _tflite(function)


def _with_batch(array: Shape, size: Any) -> Shape:
    return array._replace(shape=(size, *array.shape[1:])) if array.shape else array


class _Function:
    """The program as a function of its feeds alone, which it takes in the order of their signature."""

    def __init__(self, program: Program, feeds: dict[str, Any], frozen: list[Any]) -> None:
        self.feeds, self._frozen = feeds, frozen
        self._flat = Flat(program, [*feeds.values(), *frozen])
        self._places = _input_places(feeds)
        self.__name__ = "program"

    def __call__(self, *arrays: Any) -> list[Any]:
        feeds = trees.replaced(self.feeds, dict(zip(self._places, arrays, strict=True)))
        token = exporting.set(True)
        try:
            results = self._flat(*trees.arrays(feeds), *map(jnp.asarray, trees.arrays(self._frozen)))
        finally:
            exporting.reset(token)
        return results[: len(trees.arrays(self.result))]

    @property
    def result(self) -> Any:
        """The outline of the result, once it has been traced."""
        return self._flat.outputs.outline

    def input_names(self) -> list[str]:
        return list(map(trees.dotted, self._places))

    def exported(self) -> stablehlo.Exported:
        return stablehlo.exported(self, self._shapes(), platforms=["cpu"])

    def scales_with_batch(self) -> bool:
        """Tell whether no length is bounded or rounded, as in `x[:8]`. Two small sizes would not show that."""
        return not re.search(r"\b(min|max|mod|floordiv)\(", str(jax.make_jaxpr(self)(*self._shapes())))

    def _shapes(self) -> list[jax.ShapeDtypeStruct]:
        arrays = trees.leaves(self.feeds, trees.is_array)
        return trees.abstract([arrays[place] for place in self._places])


def _input_places(feeds: dict[str, Any]) -> list[Place]:
    return [(name, *place) for name, value in feeds.items() for place in trees.signature(value)]


def _output_names(result: Any) -> list[str]:
    names = []
    for place in trees.leaves(result, trees.is_array):
        is_named = bool(place) and type(place[0]) is str
        names.append(trees.dotted(place) if is_named else f"output_{trees.dotted(place) or 0}")
    return names


def _tflite(function: _Function) -> bytes:
    from ensue.tensor.tflite import converter, rewrites

    text = rewrites.prepared(function.exported())
    return converter.converted(text, function.input_names(), _output_names(function.result))


def _jax_export(function: _Function) -> bytes:
    def nested(*arguments: Any) -> Any:
        arrays = function(*jax.tree.leaves(arguments))
        return trees.plain(trees.filled(function.result, arrays))

    arguments = [trees.plain(trees.filled(outline, trees.abstract(outline))) for outline in function.feeds.values()]
    exported = stablehlo.normalised(stablehlo.exported(nested, arguments))
    try:
        return bytes(exported.serialize(vjp_order=1))
    except Exception as error:
        data = bytes(exported.serialize())
        print(f"The export has no gradient. {cause_of(error)}", file=sys.stderr)
        return data


def _run(export: Export, data: bytes, feeds: list[Any], result: Any) -> list[Any]:
    """Run a file, and return the arrays of its result in the order of the outline `result`."""
    named = dict(zip(export.feeds, feeds, strict=True))
    arrays = trees.leaves(named, trees.is_array)
    inputs = {trees.dotted(place): arrays[place] for place in _input_places(named)}
    if export.suffix == ".tflite":
        from ensue.tensor.tflite import converter

        outputs = converter.run(data, {name: agreement.as_numpy(array) for name, array in inputs.items()})
        return [outputs[name] for name in _output_names(result)]
    if export.suffix == ".mlir":
        return list(jax.tree.leaves(Call([agreement.as_numpy(array) for array in inputs.values()])([data])))
    by_place = dict(zip(trees.signature(result), jax.tree.leaves(Call(list(inputs.values()))([data])), strict=True))
    return [by_place[place] for place in trees.leaves(result, trees.is_array)]
