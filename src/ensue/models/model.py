"""A model's graph in terms that hold for every file format: tensors, layers, and who makes and reads what.

Tensors are known by their numbers, and layers by their positions in execution order.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from ensue.errors import Mistake, suggestion
from ensue.graph import order
from ensue.models.grid import Array, Grid, Quantization, Shape, grid_of

FREE = -1  # The length of an axis that takes its length from the input.
# The activations that a quantizer may drop, since a range that ends at their limits does their work.
ACTIVATIONS = ("Relu", "Clip")


@dataclass(frozen=True, slots=True)
class Tensor:
    """One named array of a graph."""

    name: str  # Unique in its graph.
    type_name: str
    dtype: np.dtype[Any] | None  # None unless it holds real numbers that NumPy has a type for.
    shape: Shape | None  # None if not even the number of axes is known.
    usual_shape: Shape | None = None  # The lengths that the file suggests for free axes.
    quantization: Quantization | None = None
    stored_bytes: int | None = None  # None unless the file holds its values.
    label: str | None = None  # What callers know an input or output by, if not by its name.
    aliases: tuple[str, ...] = ()

    def size(self) -> int | None:
        """Return the number of values, if the file tells."""
        shape = self.shape if self.usual_shape is None else self.usual_shape
        if shape is None or FREE in shape:
            return None
        return math.prod(shape)


class Role(Enum):
    """What a layer does with the values that it reads."""

    COMPUTES = auto()
    CONVERTS = auto()  # It stores the same values in another way.
    COPIES = auto()  # Its integer kernel moves or averages stored values without looking at either scale.
    MEASURES = auto()  # It reads only the shape.


class Operands(NamedTuple):
    """The tensors of a layer that multiplies its input by weights."""

    source: int
    weights: int
    bias: int | None


@dataclass(frozen=True, slots=True)
class Layer:
    """One op. In a quantized ONNX model it includes the conversions around the op."""

    position: int
    op: str
    kind: str  # The float op that it computes, such as Conv for QLinearConv.
    operands: tuple[int | None, ...]  # None stands for an optional input that was omitted.
    outputs: list[int]
    role: Role = Role.COMPUTES
    weighted: Operands | None = None
    fused: frozenset[str] = frozenset()  # Kinds of layer after it that it may have taken in, such as an activation.

    @property
    def inputs(self) -> list[int]:
        return [index for index in self.operands if index is not None]


class Upstream(NamedTuple):
    """The layers that make some tensors, in execution order, and the tensors at which the walk was stopped."""

    layers: list[Layer]
    reached: list[int]


class Model(ABC):
    """One graph of a model file. Each format has a subclass, which also holds the file's own structures."""

    format: ClassVar[Literal["tflite", "onnx"]]

    def __init__(
        self, title: str, tensors: list[Tensor], layers: list[Layer], inputs: list[int], outputs: list[int]
    ) -> None:
        self.title = title
        self.tensors = tensors
        self.layers = layers
        self.inputs = inputs
        self.outputs = outputs
        self.names = [tensor.name for tensor in tensors]
        self.grids: list[Grid | None] = [grid_of(one.quantization, one.dtype, one.shape) for one in tensors]
        self.producer = {index: layer for layer in layers for index in layer.outputs}
        self.consumers: dict[int, list[Layer]] = defaultdict(list)
        for layer in layers:
            for index in dict.fromkeys(layer.inputs):
                self.consumers[index].append(layer)
        self.fixed = self._fixed()
        self.sizes_only = self._sizes_only()

    @abstractmethod
    def stored_values(self, index: int) -> Array | None:
        """Return the values that the file holds for a tensor, or None if they are not plain numbers."""

    def is_pure(self, layer: Layer) -> bool:
        """Say whether the layer is known to make constants of constants."""
        return layer.role is Role.CONVERTS

    def side_effects(self, layer: Layer) -> list[Layer]:
        """Return the layers without outputs that must run wherever this one does."""
        return []

    def _fixed(self) -> set[int]:
        """Return the tensors that are the same for every sample."""
        fixed = {index for index, tensor in enumerate(self.tensors) if tensor.stored_bytes is not None}
        fixed.difference_update(self.inputs)
        for layer in self.layers:
            if self.is_pure(layer) and fixed.issuperset(layer.inputs):
                fixed.update(layer.outputs)
        return fixed

    def _sizes_only(self) -> set[int]:
        """Return the integer tensors that are worked out from shapes alone. Quantizing cannot change them."""
        found: set[int] = set()
        for layer in self.layers:
            varying = [index for index in layer.inputs if index not in self.fixed]
            if layer.role is Role.MEASURES or (varying and found.issuperset(varying)):
                found.update(index for index in layer.outputs if not self.is_real(index))
        return found

    def constant(self, index: int) -> Array | None:
        """Return the real values of weights, however they are stored, or None if they are not plain numbers."""
        if index not in self.fixed:
            return None
        index = self.origin(index)
        values, grid = self.stored_values(index), self.grids[index]
        if values is None or grid is None:
            return values
        return grid.real(values)

    def origin(self, index: int) -> int:
        """Return the tensor that this one is a mere conversion of."""
        for _ in self.layers:  # A damaged file may hold a cycle.
            layer = self.producer.get(index)
            if layer is None or layer.role is not Role.CONVERTS or not layer.inputs:
                break
            index = layer.inputs[0]
        return index

    def upstream(self, outputs: Iterable[int], stop: Callable[[int], bool]) -> Upstream:
        reached: set[int] = set()

        def makers(indices: Iterable[int]) -> Iterator[Layer]:
            for index in indices:
                if stop(index):
                    reached.add(index)
                elif index in self.producer:
                    yield self.producer[index]

        layers = order.upstream(makers(outputs), lambda layer: [*makers(layer.inputs), *self.side_effects(layer)])
        return Upstream(sorted(layers, key=lambda layer: layer.position), sorted(reached))

    def computing_layers(self) -> list[Layer]:
        """Return the layers that make new values from a sample."""
        return [
            layer
            for layer in self.layers
            if layer.role is not Role.CONVERTS
            and layer.outputs
            and layer.outputs[0] not in self.fixed
            and layer.outputs[0] not in self.sizes_only
        ]

    def flowing(self, layer: Layer) -> list[int]:
        """Return the inputs of a layer that hold values from the sample: neither weights, state nor shapes."""
        return [
            index
            for index in layer.inputs
            if (index in self.producer or index in self.inputs)
            and index not in self.fixed
            and index not in self.sizes_only
            and self.is_number(index)
        ]

    def is_number(self, index: int) -> bool:
        return self.tensors[index].dtype is not None

    def is_float(self, index: int) -> bool:
        return self.tensors[index].type_name == "float32"

    def is_real(self, index: int) -> bool:
        """Say whether the tensor stands for real numbers, as opposed to counts, indices or flags."""
        dtype = self.tensors[index].dtype
        return self.grids[index] is not None or (dtype is not None and dtype.kind == "f")

    def is_quantized(self) -> bool:
        """Say whether any layer computes on integers; small weights alone do not count."""
        if any(layer.op != layer.kind for layer in self.layers):
            return True
        return any(self.grids[index] for index in (*self.inputs, *self.producer) if index not in self.fixed)

    def label(self, index: int) -> str:
        return self.tensors[index].label or self.names[index]

    def aliases(self, index: int) -> list[str]:
        """Return every name that the tensor answers to, the best first."""
        return [self.label(index), self.names[index], *self.tensors[index].aliases]

    def find(self, name: str) -> int:
        """Return the tensor with this name, alias or number."""
        named = {alias: index for index in range(len(self.names)) for alias in self.aliases(index)}
        named.update({own: index for index, own in enumerate(self.names)})
        if name in named:
            return named[name]
        if name.isdecimal() and int(name) < len(self.names):
            return int(name)
        # Converters join the names of fused ops with semicolons, and people remember one piece.
        holding = [alias for alias in named if name in alias][:3]
        hint = f" Did you mean {' or '.join(holding)}?" if holding else suggestion(name, named)
        raise Mistake(f"{self.title} has no tensor '{name}'.{hint} `ensue model inspect` lists names and numbers.")

    def listed(self, indices: Iterable[int]) -> str:
        return ", ".join(self.names[index] for index in indices)

    def shape_text(self, index: int) -> str:
        shape = self.tensors[index].shape
        if shape is None:
            return "any shape"
        return "(" + ", ".join("?" if length == FREE else str(length) for length in shape) + ")"
