"""One graph of a model file, with a name for every tensor and an index of who makes and reads it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ensue.errors import Mistake, suggestion
from ensue.models import flatbuffer
from ensue.models.grid import Array, Grid, grid_of
from ensue.models.schema import DTYPES, OPS, WEIGHTED, text, tflite


class Layer(NamedTuple):
    position: int
    op: str
    inputs: list[int]  # Without the optional ones that were omitted.
    outputs: list[int]
    operator: Any

    def operand(self, place: int) -> int | None:
        inputs = self.operator.inputs
        return inputs[place] if place < len(inputs) and inputs[place] >= 0 else None


class Model:
    """A view: after a change to the tensors or operators of `flat`, make a new one."""

    def __init__(self, flat: Any, title: str, subgraph: int = 0) -> None:
        self.flat, self.title = flat, title
        self.graph = flat.subgraphs[subgraph]
        self.tensors: list[Any] = self.graph.tensors
        self.inputs: list[int] = self.graph.inputs
        self.outputs: list[int] = self.graph.outputs
        self.grids: list[Grid | None] = [grid_of(tensor) for tensor in self.tensors]
        written = [text(tensor.name) for tensor in self.tensors]
        uses = Counter(written)
        self.names = [n if n and uses[n] == 1 else f"{n or 'tensor'}@{index}" for index, n in enumerate(written)]
        self.signature = next((s for s in flat.signatureDefs if s.subgraphIndex == subgraph), None)
        ends = self.signature.outputs + self.signature.inputs if self.signature else []
        self.signed = {end.tensorIndex: text(end.name) for end in ends if end.name}

        self.layers = [self._layer(position, operator) for position, operator in enumerate(self.graph.operators)]
        self.producer = {index: layer for layer in self.layers for index in layer.outputs}
        self.consumers: dict[int, list[Layer]] = defaultdict(list)
        self.fixed = {index for index in range(len(self.tensors)) if self.data(index) is not None} - {*self.inputs}
        for layer in self.layers:
            for index in dict.fromkeys(layer.inputs):
                self.consumers[index].append(layer)
            if layer.op in ("DEQUANTIZE", "DENSIFY") and self.fixed.issuperset(layer.inputs):
                self.fixed.update(layer.outputs)

    def _layer(self, position: int, operator: Any) -> Layer:
        code = self.flat.operatorCodes[operator.opcodeIndex]
        op = OPS.get(code.builtinCode, f"UNKNOWN_{code.builtinCode}")
        inputs, outputs = ([index for index in side if index >= 0] for side in (operator.inputs, operator.outputs))
        return Layer(position, f"CUSTOM:{text(code.customCode)}" if op == "CUSTOM" else op, inputs, outputs, operator)

    def data(self, index: int) -> Array | None:
        data: Array | None = self.flat.buffers[self.tensors[index].buffer].data
        return data

    def constant(self, index: int) -> Array | None:
        """Return the real values of weights, however they are stored, or None if they are not plain numbers."""
        if index not in self.fixed:
            return None
        if index in self.producer:
            index = next(iter(self.producer[index].inputs), index)
        tensor, data = self.tensors[index], self.data(index)
        if data is None or tensor.type not in DTYPES or tensor.sparsity is not None:
            return None
        values = np.frombuffer(data, DTYPES[tensor.type], math.prod(tensor.shape)).reshape(tensor.shape)
        return grid.real(values) if (grid := self.grids[index]) else values

    def is_number(self, index: int) -> bool:
        return self.tensors[index].type in DTYPES

    def is_float(self, index: int) -> bool:
        return bool(self.tensors[index].type == tflite.TensorType.FLOAT32)

    def is_quantized(self) -> bool:
        """Say whether any layer computes on a grid; small weights alone do not count."""
        return any(self.grids[index] for index in (*self.inputs, *self.producer))

    def flowing(self, layer: Layer) -> list[int]:
        """Return the inputs of a layer that come from the sample: neither weights nor state."""
        given = (index for index in layer.inputs if index in self.producer or index in self.inputs)
        return [index for index in given if index not in self.fixed and self.is_number(index)]

    def label(self, index: int) -> str:
        """Return what callers know an input or output by."""
        return self.signed.get(index, self.names[index])

    def aliases(self, index: int) -> list[str]:
        name = self.names[index]
        return [self.label(index), name, name.removeprefix("serving_default_").removesuffix(":0")]

    def find(self, name: str) -> int:
        """Return the tensor with this name, name in the signature, or number."""
        known = {str(index): index for index in range(len(self.names))}
        named = {label: index for index, label in (*self.signed.items(), *enumerate(self.names))}
        if (found := named.get(name, known.get(name))) is not None:
            return found
        # Converters join the names of fused ops with semicolons; people remember one piece.
        holding = [label for label in named if name in label][:3]
        hint = f" Did you mean {' or '.join(holding)}?" if holding else suggestion(name, named)
        raise Mistake(f"{self.title} has no tensor '{name}'.{hint} `ensue model inspect` lists names and numbers.")

    def listed(self, indices: Iterable[int]) -> str:
        return ", ".join(self.names[index] for index in indices)


def store(flat: Any, tensor: Any, values: Array) -> None:
    """Give a tensor a buffer of its own."""
    tensor.buffer = len(flat.buffers)
    flat.buffers.append(tflite.BufferT(np.ascontiguousarray(values).reshape(-1).view(np.uint8)))


def load(path: Path) -> Model:
    """Return the main graph of a file, ready for the runtime."""
    model = Model(flatbuffer.read(path), str(path))
    if model.flat.externalBuffers:
        raise Mistake(f"{path} keeps its weights in other files, which Ensue does not read. Export it as one file.")
    for layer in model.layers:
        if layer.op in ("CONV_2D", "DEPTHWISE_CONV_2D") and layer.operand(2) is None and len(layer.inputs) == 2:
            _add_bias(model, layer)
    return Model(model.flat, model.title)


def _add_bias(model: Model, layer: Layer) -> None:
    """The format lets a convolution omit its bias, but LiteRT's kernels demand one."""
    source, weights = (model.grids[index] for index in layer.inputs)
    shape = model.tensors[layer.inputs[1]].shape[WEIGHTED[layer.op].axis :][:1]
    bias = tflite.TensorT(shape, name=f"zero_bias_{layer.position}".encode())
    if source and weights:
        scale = np.ravel(source.scale * weights.scale)
        bias.type = tflite.TensorType.INT64 if source.dtype == np.int16 else tflite.TensorType.INT32
        bias.quantization = tflite.QuantizationParametersT(scale=scale, zeroPoint=np.zeros(len(scale), np.int64))
    store(model.flat, bias, np.zeros(np.maximum(shape, 0), DTYPES[bias.type]))
    layer.operator.inputs = [*layer.inputs, len(model.tensors)]
    model.tensors.append(bias)
