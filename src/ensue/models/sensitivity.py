"""The order in which to suspect layers."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ensue.models.grid import Array, Grid
from ensue.models.matching import fused_layers
from ensue.models.model import Layer, Model, Role

_TOLERANCE = 0.05
# Most layers pass on about the noise that they get. Only one that multiplies it shows a fault in its input's grid.
_NOTEWORTHY_GAIN = 10


class Noise(NamedTuple):
    """A layer's noise over its variance: its own, and that which comes from the rounding of its inputs."""

    own: float
    incoming: float


class Ranking(NamedTuple):
    """Tensors of the float model from the worst down, and a note on each whose scale harms the next layer."""

    order: list[int]
    notes: dict[int, str]


def rank(exact: Model, rough: Model, twins: dict[int, int], noises: dict[int, Noise]) -> Ranking:
    """Rank the tensors of `noises`, which are in execution order."""
    causes = _Causes(exact, rough, twins, noises)
    causes.charge_rounding()
    causes.charge_wrong_scales()
    # The sort is stable, so a cause stays ahead of the layer whose error it took on.
    return Ranking(sorted(noises, key=lambda index: -causes.charged[index]), causes.notes)


class _Causes:
    """The noise that each tensor is charged with: its own, or a larger one that it causes in the next layer."""

    def __init__(self, exact: Model, rough: Model, twins: dict[int, int], noises: dict[int, Noise]) -> None:
        self.exact = exact
        self.rough = rough
        self.twins = twins
        self.noises = noises
        self.charged = {index: noise.own for index, noise in noises.items()}
        self.notes: dict[int, str] = {}

    def charge_rounding(self) -> None:
        """Outliers dominate a tensor's signal and make it look accurate, while its other values are lost.

        That shows in the layers that read it. It has to show in all of them, since a result that is near zero by
        nature, such as the mean in a normalization, makes any noise look large.
        """
        exact = self.exact
        readers: dict[int, list[int]] = defaultdict(list)
        sole_causes = set()
        for index in self.noises:
            first = fused_layers(exact, index, self.rough, self.twins)[0]
            sources = {exact.origin(source) for source in exact.flowing(first)}
            rounded = [source for source in sources if source in self.charged and self._grid(source)]
            for source in rounded:
                readers[source].append(index)
            if len(rounded) == 1:
                sole_causes.add(rounded[0])
        for source in sorted(sole_causes):
            reader = min(readers[source], key=lambda index: self.noises[index].incoming)
            cause = self._first_with_grid_of(source)
            if self.noises[reader].incoming > _NOTEWORTHY_GAIN * self.charged[cause]:
                self.charged[cause] = self.noises[reader].incoming
                self.notes[cause] = f"its grid is too coarse for {exact.names[reader]}, which reads it"

    def _grid(self, index: int) -> Grid | None:
        return self.rough.grids[self.twins[index]]

    def _first_with_grid_of(self, index: int) -> int:
        """Go back through the layers that only pass a scale on."""
        while self.exact.producer[index].role is Role.COPIES:
            source = self.exact.producer[index].inputs[0]
            if source not in self.charged or not _same_step(self._grid(source), self._grid(index)):
                break
            index = source
        return index

    def charge_wrong_scales(self) -> None:
        """A wrong scale also ruins the layer after it, which often shows the larger error.

        That is because kernels ignore the scale stored with a bias, and assume input scale × weight scale. Others
        assume that input and output share a scale.
        """
        exact, rough = self.exact, self.rough
        sound: set[int | None] = set()  # The tensors whose scale is the one that a reader was built for.
        originals = {twin: index for index, twin in self.twins.items()}
        for index, noise in reversed(self.noises.items()):
            twin = rough.producer.get(self.twins[index])
            if twin is None:
                continue
            factor = _input_scale_misfit(exact, fused_layers(exact, index, rough, self.twins)[0], rough, twin)
            if factor is None:
                continue
            source = twin.weighted.source if twin.weighted else twin.inputs[0]
            cause = originals.get(rough.origin(source))
            if abs(factor - 1) <= _TOLERANCE:
                sound.add(cause)
                if twin.role is Role.COPIES and index in self.notes and cause is not None and cause in self.charged:
                    # This layer has only passed on the scale that it was given.
                    self.charged[cause] = max(self.charged[cause], self.charged[index])
                    self.notes[cause] = self.notes.pop(index)
            elif cause is not None and cause in self.charged and (twin.weighted or index in sound):
                self.charged[cause] = max(self.charged[cause], noise.own)
                self.notes[cause] = f"its scale is {factor:.3g} times the one that the next layer was built for"


def _same_step(first: Grid | None, second: Grid | None) -> bool:
    return first is not None and second is not None and np.array_equal(first.scale, second.scale)


def _input_scale_misfit(exact: Model, layer: Layer, rough: Model, twin: Layer) -> float | None:
    """Return a quantized layer's input scale over the one that it assumes, or None if that cannot be told."""
    if twin.role is Role.COPIES:
        source, result = rough.grids[twin.inputs[0]], rough.grids[twin.outputs[0]]
        if source is None or result is None:
            return None
        return float(np.max(source.scale) / np.max(result.scale))
    if layer.weighted is None or twin.weighted is None or twin.weighted.bias is None:
        return None
    source, weights = rough.grids[twin.weighted.source], rough.grids[twin.weighted.weights]
    weight_factor = _factor(exact.constant(layer.weighted.weights), rough.constant(twin.weighted.weights))
    if source is None or weights is None or weight_factor is None or abs(weight_factor - 1) > _TOLERANCE:
        return None  # A wrong scale of the weights is this layer's own fault.
    bias = rough.grids[twin.weighted.bias]
    if bias is not None:
        return float(np.max(source.scale) * np.max(weights.scale) / np.max(bias.scale))
    # ONNX's integer ops state no scale for the bias, so it is read off the float one.
    stored = rough.constant(twin.weighted.bias)
    if stored is None or stored.dtype.kind != "i" or layer.weighted.bias is None:
        return None
    return _factor(exact.constant(layer.weighted.bias), stored * np.ravel(source.scale * weights.scale))


def _factor(wanted: Array | None, stored: Array | None) -> float | None:
    """Return the multiple of `wanted` that is closest to `stored`."""
    if wanted is None or stored is None or wanted.shape != stored.shape or not wanted.any():
        return None
    return float(np.vdot(wanted, stored) / np.vdot(wanted, wanted))
