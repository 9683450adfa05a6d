"""The two values of each layer that a mode of comparison sets side by side.

F and Q are a layer's float and quantized forms. f and q are its inputs in the float and the quantized run.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ensue.models import formats
from ensue.models.grid import Array
from ensue.models.interface import Runtime
from ensue.models.model import Model
from ensue.models.parts import part
from ensue.models.samples.batch import Batch


class Pair(NamedTuple):
    """One tensor of the float model on one batch, and its twin, both in dequantized units."""

    tensor: int
    exact: Array
    rough: Array
    # What the float layer makes of the rounded input that the quantized one saw, where that is not `exact`.
    on_rounded: Array | None = None


class WholeModel:
    """Gives F(f) and Q(q): each model runs by itself."""

    def __init__(self, exact: Model, rough: Model, twins: dict[int, int], kernels: str) -> None:
        self.twins = twins
        self.exact = formats.start(exact, kernels, list(twins))
        self.rough = formats.start(rough, kernels, list(twins.values()))

    def pairs(self, batch: Batch, wanted: list[int]) -> Iterator[Pair]:
        self.exact.run(batch.feeds, str(batch))
        _run_quantized(self.rough, self.exact.model, self.twins, batch)
        for index in wanted:
            yield Pair(index, self.exact.real(index), self.rough.real(self.twins[index]))


class _Piece:
    """The layers that make a tensor from the nearest matched ones. That is usually one op."""

    def __init__(self, model: Model, output: int, matched: Collection[int], kernels: str) -> None:
        layers, self.inputs = model.upstream([output], lambda index: index != output and model.origin(index) in matched)
        self.origins = [model.origin(index) for index in self.inputs]
        # A model has hundreds of pieces, and each would have its own pool of threads.
        self.runtime = formats.start(part(model, layers, self.inputs, [output]), kernels, one_thread=True)

    def apply(self, feeds: list[Array], batch: Batch) -> Array:
        model = self.runtime.model
        shaped = [_shaped(model, index, feed) for index, feed in zip(model.inputs, feeds, strict=True)]
        self.runtime.run_real(shaped, str(batch))
        return self.runtime.real(model.outputs[0])


class PerLayer:
    """Gives F and Q, cut out of their models and both fed from one run: the quantized model's, or the float one's."""

    def __init__(self, exact: Model, rough: Model, twins: dict[int, int], kernels: str, on_int: bool) -> None:
        self.exact = exact
        self.rough = rough
        self.on_int = on_int
        self.twins = {index: twin for index, twin in twins.items() if exact.is_number(index)}
        self.originals = {twin: index for index, twin in self.twins.items()}
        made = [index for index in self.twins if index in exact.producer]
        self.float_pieces = {index: _Piece(exact, index, self.twins, kernels) for index in made}
        self.quantized_pieces = {index: _Piece(rough, self.twins[index], self.originals, kernels) for index in made}
        if on_int:
            converted = [index for piece in self.quantized_pieces.values() for index in piece.inputs]
            self.source = formats.start(rough, kernels, [*self.originals, *converted])
        else:
            self.source = formats.start(exact, kernels, list(self.twins))

    def pairs(self, batch: Batch, wanted: list[int]) -> Iterator[Pair]:
        if self.on_int:
            _run_quantized(self.source, self.exact, self.twins, batch)
            return (self._on_int(index, batch) for index in wanted)
        self.source.run(batch.feeds, str(batch))
        return (self._on_float(index, batch) for index in wanted)

    def _on_int(self, index: int, batch: Batch) -> Pair:
        float_piece, quantized_piece = self.float_pieces[index], self.quantized_pieces[index]
        # Where the quantized layer reads a conversion of a twin, the float layer gets that conversion too.
        converted = dict(zip(quantized_piece.origins, quantized_piece.inputs, strict=True))
        twins = [self.twins[source] for source in float_piece.origins]
        exact = float_piece.apply([self.source.real(converted.get(twin, twin)) for twin in twins], batch)
        rough = quantized_piece.apply([self.source.real(source) for source in quantized_piece.inputs], batch)
        return Pair(index, exact, rough)

    def _on_float(self, index: int, batch: Batch) -> Pair:
        float_piece, quantized_piece = self.float_pieces[index], self.quantized_pieces[index]
        feeds = [self.source.real(self.originals[twin]) for twin in quantized_piece.origins]
        rough = quantized_piece.apply(feeds, batch)
        clean = [self.source.real(source) for source in float_piece.origins]
        exact = float_piece.apply(clean, batch)
        rounded = [self._rounded(source, values) for source, values in zip(float_piece.origins, clean, strict=True)]
        return Pair(index, exact, rough, float_piece.apply(rounded, batch))

    def _rounded(self, index: int, values: Array) -> Array:
        """A grid that no layer made, such as that of the model's input, is the fault of the layer that reads it."""
        grid = self.rough.grids[self.twins[index]]
        if grid is None or index not in self.exact.producer:
            return values
        return grid.real(grid.stored(values))


def _shaped(model: Model, index: int, values: Array) -> Array:
    """Two forms of a model may hold the same values in different shapes."""
    tensor = model.tensors[index]
    shape = tensor.usual_shape or tensor.shape
    if shape is not None and values.ndim != len(shape) and values.size == tensor.size():
        return values.reshape(shape)
    return values


def _run_quantized(runtime: Runtime, exact: Model, twins: dict[int, int], batch: Batch) -> None:
    """Run the quantized model on samples that were read for the float one."""
    real = {}
    for index, feed in zip(exact.inputs, batch.feeds, strict=True):
        grid = exact.grids[index]
        real[twins[index]] = grid.real(feed) if grid else feed
    rough = runtime.model
    runtime.run_real([_shaped(rough, index, real[index]) for index in rough.inputs], str(batch))
