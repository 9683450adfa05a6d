"""Which tensor of a quantized model stands for which tensor of the float one.

Names cannot be trusted: converters renumber them, and give one name to different layers in two exports. So the graphs
are walked together from their inputs, and weights and names choose between layers that look alike.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ensue.errors import Mistake
from ensue.models.model import Layer, Model
from ensue.models.schema import members, tflite

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_ACTIVATIONS = {code: name for name, code in members(tflite.ActivationFunctionType).items() if code}
_SAME_WEIGHTS = 0.25  # Squared distance between unit vectors: unrelated weights are near 2.


def origin(model: Model, index: int) -> int:
    """Return the tensor that this one is a mere conversion of."""
    for _ in model.layers:
        layer = model.producer.get(index)
        if layer is None or layer.op not in CONVERSIONS or not layer.inputs:
            break
        index = layer.inputs[0]
    return index


def computing(model: Model) -> list[Layer]:
    return [layer for layer in model.layers if layer.op not in (*CONVERSIONS, "DENSIFY") and layer.outputs]


def match(exact: Model, rough: Model) -> dict[int, int]:
    """Map inputs and layer outputs of `exact` to those of `rough`. A layer without a counterpart is left out."""
    if len(exact.inputs) != len(rough.inputs):
        raise _strangers(exact, rough, f"they have {len(exact.inputs)} and {len(rough.inputs)} inputs")
    twins = _ends(exact, rough, exact.inputs, rough.inputs)
    for mine, theirs in twins.items():
        if _size(exact, mine) != _size(rough, theirs):
            shapes = f"{tuple(exact.tensors[mine].shape)} and {tuple(rough.tensors[theirs].shape)}"
            raise _strangers(exact, rough, f"input {exact.label(mine)} has the shapes {shapes}")
    walk = _Walk(exact, rough, twins)
    for layer in computing(exact):
        walk.visit(layer)
    if len(exact.outputs) == len(rough.outputs):
        taken = set(twins.values())
        for mine, theirs in _ends(exact, rough, exact.outputs, rough.outputs).items():
            mine, theirs = origin(exact, mine), origin(rough, theirs)
            if theirs not in taken and _size(exact, mine) == _size(rough, theirs):
                twins.setdefault(mine, theirs)
    if twins.keys() <= {*exact.inputs}:
        raise _strangers(exact, rough, "they have no layer in common")
    return twins


def _strangers(exact: Model, rough: Model, cause: str) -> Mistake:
    return Mistake(f"{rough.title} is not a form of {exact.title}: {cause}. Compare a model with its quantized form.")


def _size(model: Model, index: int) -> int:
    return int(math.prod(model.tensors[index].shape))


def _ends(exact: Model, rough: Model, mine: list[int], theirs: list[int]) -> dict[int, int]:
    """Pair inputs or outputs by name; the rest by size, in order."""
    named = {_bare(name): index for index in theirs for name in rough.aliases(index)}
    pairs: dict[int, int] = {}
    for index in mine:
        twin = next((named[name] for name in map(_bare, exact.aliases(index)) if name in named), None)
        if twin is not None and twin not in pairs.values():
            pairs[index] = twin
    left = sorted((i for i in mine if i not in pairs), key=lambda index: _size(exact, index))
    others = sorted((i for i in theirs if i not in pairs.values()), key=lambda index: _size(rough, index))
    return pairs | dict(zip(left, others, strict=False))


def _bare(name: str) -> str:
    return name.removesuffix("_int8").removesuffix("_float")


class _Fit(NamedTuple):
    unnamed: bool  # The names differ, or the weights belie them.
    distance: float  # Between the weights; infinite if there are none.
    position: int


class _Walk:
    def __init__(self, exact: Model, rough: Model, twins: dict[int, int]) -> None:
        self.exact, self.rough, self.twins = exact, rough, twins
        self.taken: set[int] = set()
        self.readers: dict[int | None, list[Layer]] = defaultdict(list)
        self.kinds: dict[tuple[str, int], list[Layer]] = defaultdict(list)
        for layer in computing(rough):
            self.kinds[layer.op, _size(rough, layer.outputs[0])].append(layer)
            for index in {origin(rough, index) for index in rough.flowing(layer)} or [None]:
                self.readers[index].append(layer)

    def visit(self, layer: Layer) -> None:
        if layer.outputs[0] in self.twins:
            return
        exact, rough = self.exact, self.rough
        sources = [self.twins.get(origin(exact, index), -1) for index in exact.flowing(layer)]
        near = [
            other
            for other in self.readers[sources[0] if sources else None]
            if self._same_inputs(layer, sources, [origin(rough, index) for index in rough.flowing(other)])
        ]
        ranked = self._ranked(layer, near)
        if not ranked:
            # The graphs differ just above. Only the same weights or the same name can show where they agree again.
            alike = self._ranked(layer, self.kinds[layer.op, _size(exact, layer.outputs[0])])
            ranked = [fit for fit in alike if not fit.unnamed or fit.distance < _SAME_WEIGHTS]
        if ranked:
            self._pair(layer, rough.layers[ranked[0].position])

    def _same_inputs(self, layer: Layer, mine: list[int], theirs: list[int]) -> bool:
        return sorted(mine) == sorted(theirs) if layer.op in ("ADD", "MUL", "MAXIMUM", "MINIMUM") else mine == theirs

    def _ranked(self, layer: Layer, others: list[Layer]) -> list[_Fit]:
        """Return how well those of the layer's kind fit it, the best first."""
        exact, rough, fits = self.exact, self.rough, []
        sizes = [_size(exact, index) for index in layer.outputs]
        for other in others:
            if (
                other.position in self.taken
                or other.op != layer.op
                or [_size(rough, i) for i in other.outputs] != sizes
            ):
                continue
            distance = self._distance(layer, other)
            named = exact.names[layer.outputs[0]] == _bare(rough.names[other.outputs[0]])
            fits.append(_Fit(not named or _SAME_WEIGHTS <= distance < math.inf, distance, other.position))
        return sorted(fits)

    def _distance(self, layer: Layer, other: Layer) -> float:
        """Mostly the angle between the weights, so that a wrong scale, the fault being sought, hides no twin."""
        total, size = 0.0, 0
        for mine, theirs in zip(layer.inputs, other.inputs, strict=False):
            a, b = self.exact.constant(mine), self.rough.constant(theirs)
            if a is not None and b is not None and a.size == b.size and np.isfinite([a.ravel(), b.ravel()]).all():
                a, b = a.ravel().astype(np.float64), b.ravel().astype(np.float64)
                first, second = (math.sqrt(np.sum(values**2)) + 1e-30 for values in (a, b))
                apart = float(np.sum((a / first - b / second) ** 2)) + abs(first - second) / (first + second) / 100
                total, size = total + apart * a.size, size + a.size
        return total / size if size else math.inf

    def _pair(self, mine: Layer, theirs: Layer) -> None:
        """Where one side has fused an activation and the other has not, pair the tensors after it."""
        self.taken.add(theirs.position)
        ours, others = _activation(mine), _activation(theirs)
        if others and not ours:
            after = next((layer for layer in self.exact.consumers[mine.outputs[0]] if layer.op == others), None)
            mine = after or mine
        elif ours and not others:
            after = next((layer for layer in self.readers[theirs.outputs[0]] if layer.op == ours), None)
            theirs = after or theirs
            self.taken.add(theirs.position)
        self.twins.update(zip(mine.outputs, theirs.outputs, strict=False))


def _activation(layer: Layer) -> str | None:
    return _ACTIVATIONS.get(getattr(layer.operator.builtinOptions, "fusedActivationFunction", 0))
