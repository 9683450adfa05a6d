"""One subgraph of a TFLite file, as a `Model`."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np

from ensue.models.grid import Array, Quantization
from ensue.models.model import FREE, Layer, Model, Operands, Role, Tensor
from ensue.models.tflite.schema import DTYPES, OPS, TYPES, WEIGHTED, members, text, tflite

_ACTIVATIONS = {code: name for name, code in members(tflite.ActivationFunctionType).items() if code}
_ROLES = {
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "DENSIFY"), Role.CONVERTS),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "PAD", "RESHAPE", "SLICE", "SQUEEZE"), Role.COPIES),
    **dict.fromkeys(("STRIDED_SLICE", "TRANSPOSE"), Role.COPIES),
    "SHAPE": Role.MEASURES,
}
_HANDLES = ("VAR_HANDLE", "HASHTABLE")


class TfliteModel(Model):
    """A view of `flat`, LiteRT's ModelT. After a change to its tensors or operators, make a new view."""

    format = "tflite"

    def __init__(self, flat: Any, title: str, subgraph: int = 0) -> None:
        self.flat = flat
        self.graph = flat.subgraphs[subgraph]
        signature = next((one for one in flat.signatureDefs if one.subgraphIndex == subgraph), None)
        ends = signature.outputs + signature.inputs if signature else []
        labels = {end.tensorIndex: text(end.name) for end in ends if end.name}
        uses = Counter(text(tensor.name) for tensor in self.graph.tensors)
        tensors = []
        for index, native in enumerate(self.graph.tensors):
            name = text(native.name)
            if not name or uses[name] > 1:
                name = f"{name or 'tensor'}@{index}"
            tensors.append(_tensor(native, name, labels.get(index), self.data(index)))
        layers = [self._layer(position, operator) for position, operator in enumerate(self.graph.operators)]
        super().__init__(title, tensors, layers, self.graph.inputs, self.graph.outputs)

    def _layer(self, position: int, operator: Any) -> Layer:
        code = self.flat.operatorCodes[operator.opcodeIndex]
        op = OPS.get(code.builtinCode, f"UNKNOWN_{code.builtinCode}")
        if op == "CUSTOM":
            op = f"CUSTOM:{text(code.customCode)}"
        operands = tuple(index if index >= 0 else None for index in operator.inputs)
        outputs = [index for index in operator.outputs if index >= 0]
        activation = _ACTIVATIONS.get(getattr(operator.builtinOptions, "fusedActivationFunction", 0))
        fused = frozenset([activation] if activation else [])
        return Layer(position, op, op, operands, outputs, _ROLES.get(op, Role.COMPUTES), _weighted(op, operands), fused)

    def data(self, index: int) -> Array | None:
        """Return the bytes that the file holds for a tensor."""
        data: Array | None = self.flat.buffers[self.graph.tensors[index].buffer].data
        return data

    def stored_values(self, index: int) -> Array | None:
        native, data = self.graph.tensors[index], self.data(index)
        if data is None or native.type not in DTYPES or native.sparsity is not None:
            return None
        return np.frombuffer(data, DTYPES[native.type], math.prod(native.shape)).reshape(native.shape)

    def side_effects(self, layer: Layer) -> list[Layer]:
        """Return the layers that set up or assign the variable whose handle this layer makes."""
        if layer.op not in _HANDLES:
            return []
        without_outputs = [other for other in self.layers if not other.outputs]
        return [other for other in without_outputs if not other.inputs or other.inputs[0] in layer.outputs]


def _tensor(native: Any, name: str, label: str | None, data: Array | None) -> Tensor:
    usual = shape = tuple(map(int, native.shape))
    if native.shapeSignature is not None and len(native.shapeSignature) == len(usual):
        shape = tuple(max(int(length), FREE) for length in native.shapeSignature)
    stated, quantization = native.quantization, None
    if stated is not None and stated.scale is not None and len(stated.scale):
        zero = np.asarray([] if stated.zeroPoint is None else stated.zeroPoint, np.int64)
        quantization = Quantization(np.asarray(stated.scale, np.float32), zero, stated.quantizedDimension)
    return Tensor(
        name=name,
        type_name=TYPES.get(native.type, "unknown"),
        dtype=DTYPES.get(native.type),
        shape=shape,
        usual_shape=usual,
        quantization=quantization,
        stored_bytes=None if data is None else len(data),
        label=label,
        aliases=(name.removeprefix("serving_default_").removesuffix(":0"),),
    )


def _weighted(op: str, operands: tuple[int | None, ...]) -> Operands | None:
    by_place = dict(enumerate(operands))
    if op == "BATCH_MATMUL":
        source, weights, bias = by_place.get(0), by_place.get(1), None
    elif op in WEIGHTED:
        places = WEIGHTED[op]
        source, weights, bias = by_place.get(places.source), by_place.get(places.weights), by_place.get(places.bias)
    else:
        return None
    if source is None or weights is None:
        return None
    return Operands(source, weights, bias)


def store(flat: Any, tensor: Any, values: Array) -> None:
    """Give a tensor a buffer of its own."""
    tensor.buffer = len(flat.buffers)
    flat.buffers.append(tflite.BufferT(np.ascontiguousarray(values).reshape(-1).view(np.uint8)))
