"""The quantized forms of one float model: which layers each leaves in float, and why."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ensue.errors import Mistake
from ensue.models import formats
from ensue.models.calibration import Calibration, normalized
from ensue.models.model import ACTIVATIONS, Layer, Model, Role
from ensue.models.options import QuantizeOptions
from ensue.models.reports import FloatLayer, FloatReason

_NAMED_IN_MESSAGE = 5


class Candidate(NamedTuple):
    """One way to quantize: the positions of the layers that the search leaves in float, and the percent to clip."""

    floats: frozenset[int]
    clip: float


class Builder:
    """Turns candidates into models."""

    def __init__(self, source: Model, calibration: Calibration, options: QuantizeOptions) -> None:
        self.source = source
        self.model = normalized(source)
        self.recipe = options.recipe
        self.quantizer = formats.for_model(source).quantizer(self.model, options.recipe, options.io)
        self.numbers = {name: index for index, name in enumerate(self.model.names)}
        self.histograms = {self.numbers[name]: histogram for name, histogram in calibration.items()}
        self.float_layers = [layer for layer in self.model.layers if self._works_on_floats(layer)]
        self.excluded = self._excluded(self._asked(options.keep_float))
        # The layers that the search may choose to leave in float.
        self.choices = [
            layer
            for layer in self.float_layers
            if layer.position not in self.excluded and not self.quantizer.follows_input(layer)
        ]
        self._check_possible(options.io)

    def build(self, candidate: Candidate) -> Model:
        ranges = {
            index: histogram.range(candidate.clip)
            for index, histogram in self.histograms.items()
            if not histogram.is_mask()
        }
        return self.quantizer.build(self.quantized_layers(candidate), ranges)

    def quantized_layers(self, candidate: Candidate) -> list[Layer]:
        reasons = self._reasons(candidate)
        return [layer for layer in self.float_layers if layer.position not in reasons]

    def left_in_float(self, candidate: Candidate) -> list[FloatLayer]:
        """List the layers with the numbers that they have in the user's file."""
        numbers = {name: index for index, name in enumerate(self.source.names)}
        listed: list[FloatLayer] = []
        for position, reason in sorted(self._reasons(candidate).items()):
            layer = self.model.layers[position]
            name = self.model.listed(layer.outputs[:1])
            listed.append({"name": name, "index": numbers.get(name), "op": layer.op, "reason": reason})
        return listed

    def _works_on_floats(self, layer: Layer) -> bool:
        return layer.role is not Role.MEASURES and any(map(self.model.is_float, layer.inputs + layer.outputs))

    def _asked(self, names: Iterable[str]) -> set[int]:
        """`compare` names a layer that is fused with its activation after the activation, so that stands for both."""
        positions = set(map(self._position, names))
        for layer in [self.model.layers[position] for position in positions]:
            if layer.kind in ACTIVATIONS and self.quantizer.follows_input(layer):
                producer = self.model.producer.get(layer.inputs[0])
                if producer is not None and len(self.model.consumers[layer.inputs[0]]) == 1:
                    positions.add(producer.position)
        return positions

    def _position(self, name: str) -> int:
        source = self.source
        if name not in source.names and self.numbers.get(name) in self.model.producer:
            return self.model.producer[self.numbers[name]].position  # Normalizing has added this layer.
        index = source.find(name)
        layer = self.model.producer.get(self.numbers.get(source.names[index], -1))
        if layer is None:
            readers = [reader.outputs[0] for reader in source.consumers[index] if reader.outputs]
            hint = f" It is read by {source.listed(readers)}." if readers else ""
            raise Mistake(f"{name} is not a layer of {source.title}; layers are named after their outputs.{hint}")
        return layer.position

    def _masks(self, tensors: Iterable[int]) -> list[int]:
        return [index for index in tensors if index in self.histograms and self.histograms[index].is_mask()]

    def _excluded(self, asked: set[int]) -> dict[int, FloatReason]:
        """Return the layers that stay in float in every candidate."""
        excluded: dict[int, FloatReason] = {}
        for layer in self.float_layers:
            if layer.position in asked:
                excluded[layer.position] = "asked"
            elif not self.quantizer.supports(layer):
                excluded[layer.position] = "op"
            elif self._masks(layer.inputs + layer.outputs):
                excluded[layer.position] = "range"
        return excluded

    def _reasons(self, candidate: Candidate) -> dict[int, FloatReason]:
        """Return why each layer that the candidate has in float is so."""
        reasons = dict(self.excluded)
        for layer in self.float_layers:
            if layer.position in candidate.floats:
                reasons[layer.position] = "search"
            elif layer.position not in reasons and self.quantizer.follows_input(layer):
                producer = self.model.producer.get(layer.inputs[0])
                if producer is None or producer.position in reasons:
                    reasons[layer.position] = "input"
        return reasons

    def _check_possible(self, io: str) -> None:
        title = self.source.title
        masks = self._masks(self.model.inputs + self.model.outputs)
        if masks and io != "float":
            raise Mistake(f"{self.model.listed(masks)} of {title} takes values that no integer holds. Use --io float.")
        if self.recipe == "integer-only" and self.excluded:
            obstacles = [self._obstacle(position) for position in self.excluded]
            more = f"; and {len(obstacles) - _NAMED_IN_MESSAGE} more" if len(obstacles) > _NAMED_IN_MESSAGE else ""
            raise Mistake(
                f"{title} cannot be made integer-only: {'; '.join(obstacles[:_NAMED_IN_MESSAGE])}{more}. "
                "Replace or cut off those layers, or use --recipe int8, which leaves them in float."
            )
        if not self.choices:
            if "asked" in self.excluded.values():
                cause = "--keep-float names all that could be"
            else:
                cause = f"none has float32 values and a form in the recipe {self.recipe}"
            raise Mistake(f"No layer of {title} is left to quantize: {cause}. Use the model as it is.")

    def _obstacle(self, position: int) -> str:
        layer = self.model.layers[position]
        cause = "has values that no integer holds" if self.excluded[position] == "range" else "has no integer form"
        return f"{layer.op} in layer {self.model.listed(layer.outputs[:1])} {cause}"
