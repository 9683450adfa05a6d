"""Which tensor of a quantized model stands for which tensor of the float one. Such a pair are called twins.

Names cannot be trusted: converters renumber them, and give one name to different layers in two exports. So the graphs
are walked together from their inputs, and weights and names choose between layers that look alike.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ensue.errors import Mistake
from ensue.models.grid import Array
from ensue.models.model import FREE, Layer, Model

_SAME_WEIGHTS = 0.25  # The squared distance between unit vectors. That of unrelated weights is near 2.
_WEIGHTS_COMPARED = 10_000
_COMMUTATIVE = ("add", "mul", "max", "min", "maximum", "minimum")
_NAME_ENDINGS = ("_int8", "_int16", "_float", "_quantized")


def match(exact: Model, rough: Model) -> dict[int, int]:
    """Map inputs and layer outputs of the float model to the quantized one's. Layers without a twin are left out."""
    if exact.format != rough.format:
        raise _unrelated(exact, rough, f"they are {exact.format} and {rough.format} files")
    if len(exact.inputs) != len(rough.inputs):
        raise _unrelated(exact, rough, f"they have {len(exact.inputs)} and {len(rough.inputs)} inputs")
    twins = _pair_ends(exact, rough, exact.inputs, rough.inputs)
    for index, twin in twins.items():
        if not _same_size(exact, index, rough, twin):
            shapes = f"{exact.shape_text(index)} and {rough.shape_text(twin)}"
            raise _unrelated(exact, rough, f"input {exact.label(index)} has the shapes {shapes}")
    walk = _Walk(exact, rough, twins)
    for layer in exact.computing_layers():
        walk.visit(layer)
    if len(exact.outputs) == len(rough.outputs):
        taken = set(twins.values())
        for output, other in _pair_ends(exact, rough, exact.outputs, rough.outputs).items():
            index, twin = exact.origin(output), rough.origin(other)
            if twin not in taken and _same_size(exact, index, rough, twin):
                twins.setdefault(index, twin)
    if twins.keys() <= set(exact.inputs):
        raise _unrelated(exact, rough, "they have no layer in common")
    return twins


def fused_layers(exact: Model, index: int, rough: Model, twins: dict[int, int]) -> list[Layer]:
    """Return the float layers that the twin of a tensor does in one, such as a convolution and its activation."""
    layers = [exact.producer[index]]
    twin = rough.producer.get(twins[index])
    while twin is not None and layers[0].kind in twin.fused and layers[0].kind != twin.kind:
        source = layers[0].inputs[0]
        if source in twins or source not in exact.producer:
            break
        layers.insert(0, exact.producer[source])
    return layers


def _unrelated(exact: Model, rough: Model, cause: str) -> Mistake:
    return Mistake(f"{rough.title} is not a form of {exact.title}: {cause}. Compare a model with its quantized form.")


def _same_size(exact: Model, index: int, rough: Model, twin: int) -> bool:
    """Say whether two tensors may hold the same number of values, as far as their files tell."""
    first, second = exact.tensors[index], rough.tensors[twin]
    if first.size() is not None and second.size() is not None:
        return first.size() == second.size()
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return True
    return all(FREE in lengths or lengths[0] == lengths[1] for lengths in zip(first.shape, second.shape, strict=True))


def _bare_names(model: Model, index: int) -> list[str]:
    """Return the names of a tensor and of the outputs that it is converted to, also without quantizers' endings."""
    names = model.aliases(index)
    names += [model.names[output] for output in model.outputs if output != index and model.origin(output) == index]
    return names + [name.removesuffix(ending) for name in names for ending in _NAME_ENDINGS if name.endswith(ending)]


def _pair_ends(exact: Model, rough: Model, ends: list[int], others: list[int]) -> dict[int, int]:
    """Pair inputs or outputs by name, and the rest by size, in order."""
    named = {name: index for index in others for name in _bare_names(rough, index)}
    pairs: dict[int, int] = {}
    for index in ends:
        twin = next((named[name] for name in _bare_names(exact, index) if name in named), None)
        if twin is not None and twin not in pairs.values():
            pairs[index] = twin
    ends = [index for index in ends if index not in pairs]
    others = [index for index in others if index not in pairs.values()]
    ends.sort(key=lambda index: exact.tensors[index].size() or 0)
    others.sort(key=lambda index: rough.tensors[index].size() or 0)
    return pairs | dict(zip(ends, others, strict=False))


class _Fit(NamedTuple):
    """How well a quantized layer fits a float one. The better fit sorts first."""

    unnamed: bool  # The names differ, or the weights contradict them.
    distance: float  # Between the weights. It is infinite if there are none.
    position: int


class _Walk:
    """Adds to `twins`, one float layer at a time in execution order."""

    def __init__(self, exact: Model, rough: Model, twins: dict[int, int]) -> None:
        self.exact = exact
        self.rough = rough
        self.twins = twins
        self.taken: set[int] = set()
        # The quantized model's layers: by the tensors that they read, by kind, and by the name of their output.
        self.readers: dict[int | None, list[Layer]] = defaultdict(list)
        self.of_kind: dict[str, list[Layer]] = defaultdict(list)
        self.named: dict[str, Layer] = {}
        for layer in rough.computing_layers():
            self.of_kind[layer.kind].append(layer)
            self.named.update(dict.fromkeys(_bare_names(rough, layer.outputs[0]), layer))
            for index in set(self._sources(layer)) or [None]:
                self.readers[index].append(layer)

    def _sources(self, layer: Layer) -> list[int]:
        return [self.rough.origin(index) for index in self.rough.flowing(layer)]

    def visit(self, layer: Layer) -> None:
        if layer.outputs[0] in self.twins:
            return
        twin = self._by_inputs(layer)
        namesake = self._by_name_alone(layer)
        if namesake is not None and namesake is not twin and self._has_same_ancestors(layer, namesake):
            # Between two layers of one kind on the same inputs, the weights have already decided.
            if twin is None or namesake.kind != layer.kind:
                twin = namesake
        twin = twin or self._by_weights_or_name(layer) or namesake
        if twin is not None:
            self._pair(layer, twin)

    def _by_inputs(self, layer: Layer) -> Layer | None:
        """Find a layer of the same kind that reads the twins of this one's inputs."""
        wanted = [self.twins.get(self.exact.origin(index), -1) for index in self.exact.flowing(layer)]
        in_order = sorted if layer.kind.lower() in _COMMUTATIVE else list
        readers = self.readers[wanted[0] if wanted else None]
        fits = self._fits(layer, [other for other in readers if in_order(self._sources(other)) == in_order(wanted)])
        return self.rough.layers[fits[0].position] if fits else None

    def _by_weights_or_name(self, layer: Layer) -> Layer | None:
        """The graphs differ just above, so only the same weights or name can show where they agree again."""
        for fit in self._fits(layer, self.of_kind[layer.kind]):
            if not fit.unnamed or (layer.weighted is not None and fit.distance < _SAME_WEIGHTS):
                return self.rough.layers[fit.position]
        return None

    def _by_name_alone(self, layer: Layer) -> Layer | None:
        """ONNX tools that split or fuse ops keep the name of the last result. TFLite's converters do not."""
        other = self.named.get(self.exact.names[layer.outputs[0]])
        if self.exact.format == "onnx" and other is not None and self._is_available(layer, other):
            return other
        return None

    def _has_same_ancestors(self, layer: Layer, other: Layer) -> bool:
        """Say whether the nearest paired tensors above the two layers are twins."""
        exact, rough = self.exact, self.rough
        paired = set(self.twins.values())
        above_layer = exact.upstream(exact.flowing(layer), lambda index: index in self.twins).reached
        above_other = rough.upstream(rough.flowing(other), lambda index: index in paired).reached
        return {self.twins[index] for index in above_layer} == set(above_other)

    def _is_available(self, layer: Layer, other: Layer) -> bool:
        if other.position in self.taken or len(other.outputs) != len(layer.outputs):
            return False
        outputs = zip(layer.outputs, other.outputs, strict=True)
        return all(_same_size(self.exact, index, self.rough, twin) for index, twin in outputs)

    def _fits(self, layer: Layer, others: list[Layer]) -> list[_Fit]:
        fits = []
        for other in others:
            if other.kind == layer.kind and self._is_available(layer, other):
                distance = self._distance(layer, other)
                named = self.exact.names[layer.outputs[0]] in _bare_names(self.rough, other.outputs[0])
                contradicted = _SAME_WEIGHTS <= distance < math.inf
                fits.append(_Fit(contradicted or not named, distance, other.position))
        return sorted(fits)

    def _distance(self, layer: Layer, other: Layer) -> float:
        """Return the mean distance between the two layers' constants."""
        total, count = 0.0, 0
        for index, twin in zip(layer.inputs, other.inputs, strict=False):
            if index not in self.exact.fixed or not _same_size(self.exact, index, self.rough, twin):
                continue
            first, second = self.exact.constant(index), self.rough.constant(twin)
            if first is None or second is None or first.size != second.size:
                continue
            distance = _weight_distance(first, second)
            if math.isfinite(distance):
                total += distance * first.size
                count += first.size
        return total / count if count else math.inf

    def _fused_namesake(self, layer: Layer, twin: Layer) -> Layer | None:
        """Return the layer whose name the twin has, if it is among those after `layer` that the twin may have fused."""
        names = _bare_names(self.rough, twin.outputs[0])
        for _ in self.exact.layers:
            readers = self.exact.consumers[layer.outputs[0]]
            if len(readers) != 1 or readers[0].kind not in twin.fused or not readers[0].outputs:
                break
            layer = readers[0]
            if self.exact.names[layer.outputs[0]] in names:
                return layer
        return None

    def _pair(self, layer: Layer, twin: Layer) -> None:
        """Where one side has fused the layers that follow and the other has not, pair the tensors after them."""
        self.taken.add(twin.position)
        fused_in_twin, fused_in_layer = twin.fused - layer.fused, layer.fused - twin.fused
        layer = self._fused_namesake(layer, twin) or layer
        while True:
            after_layer = [other for other in self.exact.consumers[layer.outputs[0]] if other.outputs]
            after_twin = self.readers[twin.outputs[0]]
            next_layer = _missing_on_other_side(after_layer, fused_in_twin, after_twin)
            next_twin = _missing_on_other_side(after_twin, fused_in_layer, after_layer)
            if next_layer is not None:
                layer = next_layer
                fused_in_twin -= {layer.kind}
            elif next_twin is not None:
                twin = next_twin
                fused_in_layer -= {twin.kind}
                self.taken.add(twin.position)
            else:
                break
        self.twins.update(zip(layer.outputs, twin.outputs, strict=False))


def _missing_on_other_side(readers: list[Layer], kinds: frozenset[str], other_readers: list[Layer]) -> Layer | None:
    """Return a tensor's only reader, if it is of one of these kinds and the other side has no such reader."""
    if len(readers) != 1 or readers[0].kind not in kinds:
        return None
    if any(other.kind == readers[0].kind for other in other_readers):
        return None
    return readers[0]


@np.errstate(all="ignore")
def _weight_distance(first: Array, second: Array) -> float:
    """This is mostly the angle between the weights, so that a wrong scale, the fault being sought, hides no twin."""
    stride = 1 + first.size // _WEIGHTS_COMPARED
    first = first.ravel()[::stride].astype(np.float64)
    second = second.ravel()[::stride].astype(np.float64)
    first_length = np.linalg.norm(first) + 1e-30
    second_length = np.linalg.norm(second) + 1e-30
    angle = np.sum((first / first_length - second / second_length) ** 2)
    return float(angle + abs(first_length - second_length) / (first_length + second_length) / 100)
