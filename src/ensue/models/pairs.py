"""The two values of each layer that a mode of comparison sets side by side."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ensue.models.grid import Array
from ensue.models.matching import origin
from ensue.models.model import Model
from ensue.models.parts import part, upstream
from ensue.models.runtime import Runtime
from ensue.models.samples import Batch


class Pair(NamedTuple):
    tensor: int
    exact: Array
    rough: Array
    # What the float layer makes of the rounded input that the quantized one saw, where that is not `exact`.
    fair: Array | None = None


class Whole:
    """F(f) and Q(q): each model runs by itself."""

    def __init__(self, exact: Model, rough: Model, twins: dict[int, int], kernels: str) -> None:
        self.twins = twins
        self.exact, self.rough = Runtime(exact, kernels, list(twins)), Runtime(rough, kernels, list(twins.values()))

    def pairs(self, batch: Batch, wanted: list[int]) -> Iterator[Pair]:
        self.exact.run(batch.feeds, batch)
        _run_twin(self.rough, self.exact.model, self.twins, batch)
        for index in wanted:
            yield Pair(index, self.exact.real(index), self.rough.real(self.twins[index]))


class _Piece:
    """What makes a tensor from the nearest matched ones: mostly one op."""

    def __init__(self, model: Model, output: int, matched: dict[int, int], kernels: str) -> None:
        layers, self.inputs = upstream(model, [output], lambda i: i != output and origin(model, i) in matched)
        self.origins = [origin(model, index) for index in self.inputs]
        self.runtime = Runtime(part(model, layers, self.inputs, [output]), kernels)

    def apply(self, feeds: list[Array], batch: Batch) -> Array:
        model = self.runtime.model
        self.runtime.run_real([_shaped(model, *fed) for fed in zip(model.inputs, feeds, strict=True)], batch)
        return self.runtime.real(model.outputs[0])


class Local:
    """F and Q, cut out of their models and both fed from one run: the quantized model's, or the float one's."""

    def __init__(self, exact: Model, rough: Model, twins: dict[int, int], kernels: str, on_int: bool) -> None:
        self.exact, self.rough, self.on_int = exact, rough, on_int
        self.twins = {mine: theirs for mine, theirs in twins.items() if exact.is_number(mine)}
        self.back = {theirs: mine for mine, theirs in self.twins.items()}
        self.pieces = {
            mine: (_Piece(exact, mine, self.twins, kernels), _Piece(rough, theirs, self.back, kernels))
            for mine, theirs in self.twins.items()
            if mine in exact.producer
        }
        converted = [index for _, piece in self.pieces.values() for index in piece.inputs]
        self.source = Runtime(*((rough, kernels, [*self.back, *converted]) if on_int else (exact, kernels, [*twins])))

    def pairs(self, batch: Batch, wanted: list[int]) -> Iterator[Pair]:
        if self.on_int:
            _run_twin(self.source, self.exact, self.twins, batch)
        else:
            self.source.run(batch.feeds, batch)
        for index in wanted:
            yield (self._on_int if self.on_int else self._on_float)(index, batch)

    def _on_int(self, index: int, batch: Batch) -> Pair:
        mine, theirs = self.pieces[index]
        read = dict(zip(theirs.origins, theirs.inputs, strict=True))
        inputs = [read.get(self.twins[source], self.twins[source]) for source in mine.origins]
        exact = mine.apply([self.source.real(source) for source in inputs], batch)
        return Pair(index, exact, theirs.apply([self.source.real(source) for source in theirs.inputs], batch))

    def _on_float(self, index: int, batch: Batch) -> Pair:
        mine, theirs = self.pieces[index]
        clean = [self.source.real(source) for source in mine.origins]
        rough = theirs.apply([self.source.real(self.back[source]) for source in theirs.origins], batch)
        # A grid that no layer made, such as that of the model's input, is the fault of the layer that reads it.
        grids = [self.rough.grids[self.twins[i]] if i in self.exact.producer else None for i in mine.origins]
        rounded = [grid.real(grid.stored(feed)) if grid else feed for grid, feed in zip(grids, clean, strict=True)]
        return Pair(index, mine.apply(clean, batch), rough, mine.apply(rounded, batch))


def _shaped(model: Model, index: int, values: Array) -> Array:
    """Two forms of a model may hold the same values in different shapes."""
    shape = model.tensors[index].shape
    return values.reshape(shape) if values.ndim != len(shape) and values.size == math.prod(shape) else values


def _run_twin(runtime: Runtime, exact: Model, twins: dict[int, int], batch: Batch) -> None:
    """Run the quantized model on samples that were read for the float one."""
    rough = runtime.model
    real = {
        twins[index]: grid.real(feed) if (grid := exact.grids[index]) else feed
        for index, feed in zip(exact.inputs, batch.feeds, strict=True)
    }
    runtime.run_real([_shaped(rough, index, real[index]) for index in rough.inputs], batch)
