"""The main graph of an ONNX file, as a `Model`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ensue.models.grid import Array, Quantization, Shape
from ensue.models.model import ACTIVATIONS, FREE, Layer, Model, Operands, Role, Tensor
from ensue.models.onnx.file import Document
from ensue.models.onnx.grouping import COPYING_OPS, Group, Grouping
from ensue.models.onnx.inference import infer
from ensue.models.onnx.schema import DTYPES, is_standard, onnx, reads, subgraphs, type_name

_ROLES = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), Role.CONVERTS),
    **dict.fromkeys(COPYING_OPS, Role.COPIES),
    **dict.fromkeys(("Shape", "Size"), Role.MEASURES),
}
_WEIGHTED_KINDS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_RANDOM_OPS = ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomUniform")


class OnnxModel(Model):
    """A view of a document. After a change to the document, make a new view."""

    format = "onnx"

    def __init__(self, document: Document, title: str, whole: OnnxModel | None = None) -> None:
        """A part that was taken from `whole` gets its types and scales from there."""
        self.document = document
        graph = document.proto.graph
        self.types: dict[str, Any] = infer(document) if whole is None else whole.types
        self.initializers = {initializer.name: initializer for initializer in graph.initializer}
        self.grouping = Grouping(graph)
        self.groups = self.grouping.groups
        names = [value.name for value in graph.input]
        for group in self.groups:
            names += filter(None, group.operands + group.outputs)
        names += [value.name for value in graph.output]
        self.numbers = {name: index for index, name in enumerate(dict.fromkeys(names))}
        aliases = defaultdict(list)
        for inner, name in self.grouping.stands_for.items():
            aliases[name].append(inner)
        tensors = [self._tensor(name, tuple(aliases[name])) for name in self.numbers]
        for index, tensor in enumerate(tensors):
            if whole is not None and tensor.name in whole.numbers:
                tensors[index] = replace(tensor, quantization=whole.tensors[whole.numbers[tensor.name]].quantization)
        layers = [self._layer(position, group, tensors) for position, group in enumerate(self.groups)]
        inputs = [self.numbers[value.name] for value in graph.input]
        super().__init__(title, tensors, layers, inputs, [self.numbers[value.name] for value in graph.output])

    def node(self, layer: Layer) -> Any:
        """Return the NodeProto of the layer's op."""
        return self.grouping.nodes[self.groups[layer.position].main]

    def stored_values(self, index: int) -> Array | None:
        return self._values(self.names[index])

    def is_pure(self, layer: Layer) -> bool:
        if layer.role is Role.CONVERTS:
            return True
        node = self.node(layer)
        return is_standard(node.domain) and not node.op_type.startswith(_RANDOM_OPS) and not any(subgraphs(node))

    def extract(self, layers: Sequence[Layer], inputs: list[int], outputs: list[int]) -> OnnxModel:
        source = self.document.proto
        proto = onnx.ModelProto(
            ir_version=source.ir_version, opset_import=source.opset_import, functions=source.functions
        )
        graph = proto.graph
        graph.name = source.graph.name or "main"
        numbers = sorted({number for layer in layers for number in self.groups[layer.position].nodes})
        graph.node.extend(self.grouping.nodes[number] for number in numbers)
        graph.input.extend(map(self._value_info, inputs))
        graph.output.extend(map(self._value_info, outputs))
        given = {value.name for value in graph.input}
        used = [name for node in graph.node for name in reads(node)] + [value.name for value in graph.output]
        needed = [name for name in dict.fromkeys(used) if name not in given]
        graph.initializer.extend(self.initializers[name] for name in needed if name in self.initializers)
        graph.sparse_initializer.extend(one for one in source.graph.sparse_initializer if one.values.name in needed)
        weights = {name: self.document.weights[name] for name in needed if name in self.document.weights}
        return OnnxModel(Document(proto, weights), self.title, self)

    def _value_info(self, index: int) -> Any:
        name = self.names[index]
        if name in self.initializers:
            initializer = self.initializers[name]
            return onnx.helper.make_tensor_value_info(name, initializer.data_type, initializer.dims)
        return self.types.get(name) or onnx.ValueInfoProto(name=name)

    def _values(self, name: str) -> Array | None:
        initializer = self.initializers.get(name)
        if initializer is None or initializer.data_type not in DTYPES:
            return None
        return self.document.values(initializer)

    def _tensor(self, name: str, aliases: tuple[str, ...]) -> Tensor:
        code, kind, stored_bytes = 0, "unknown", None
        shape: Shape | None = None
        if name in self.initializers:
            initializer = self.initializers[name]
            code, shape = initializer.data_type, tuple(initializer.dims)
            kind, stored_bytes = type_name(code), self.stored_bytes(name)
        elif name in self.types and self.types[name].type.HasField("tensor_type"):
            stated = self.types[name].type.tensor_type
            code, shape = stated.elem_type, _shape(stated)
            kind = type_name(code)
        elif name in self.types:
            kind = (self.types[name].type.WhichOneof("value") or "unknown").removesuffix("_type")
        quantization = self._quantization(name, shape) if kind.startswith(("int", "uint")) else None
        return Tensor(name, kind, DTYPES.get(code), shape, None, quantization, stored_bytes, None, aliases)

    def stored_bytes(self, name: str) -> int:
        values = self._values(name)
        return int(self.initializers[name].ByteSize() if values is None else values.nbytes)

    def _quantization(self, name: str, shape: Shape | None) -> Quantization | None:
        parameters = self.grouping.parameters.get(name)
        if parameters is None:
            return None
        scale, zero = self._values(parameters.scale), self._values(parameters.zero)
        if scale is None or scale.ndim > 1:  # It is computed, or there is one for each block.
            return None
        if not np.isfinite(scale).all():
            raise ValueError(f"the scale of {name} is not a number")
        axis = parameters.axis % len(shape) if shape else 0
        return Quantization(scale.ravel(), np.zeros(0, np.int64) if zero is None else zero.ravel(), axis)

    def _layer(self, position: int, group: Group, tensors: list[Tensor]) -> Layer:
        operands = tuple(self.numbers.get(name) for name in group.operands)
        outputs = [self.numbers[name] for name in group.outputs]
        op = self.grouping.nodes[group.main].op_type
        weighted = None
        fused: set[str] = set()
        if group.kind in _WEIGHTED_KINDS and len(operands) > 1 and operands[0] is not None and operands[1] is not None:
            has_bias = len(operands) > 2 and group.kind != "MatMul"
            weighted = Operands(operands[0], operands[1], operands[2] if has_bias else None)
        if outputs and tensors[outputs[0]].quantization is not None:
            fused.update(ACTIVATIONS)
        if group.kind == "Conv" and (fused or op != group.kind):
            fused.add("BatchNormalization")
        role = _ROLES.get(group.kind, Role.COMPUTES)
        if group.kind == "Sum" and len(operands) == 1:
            role = Role.CONVERTS
        return Layer(position, op, group.kind, operands, outputs, role, weighted, frozenset(fused))


def _shape(stated: Any) -> Shape | None:
    if not stated.HasField("shape"):
        return None
    return tuple(axis.dim_value if axis.dim_value > 0 else FREE for axis in stated.shape.dim)
