"""Copies of some or all of a TFLite model, with only the tensors, buffers and subgraphs that they use."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from ensue.models.model import Layer
from ensue.models.tflite.graph import TfliteModel
from ensue.models.tflite.schema import subgraph_fields, tflite


def extract(model: TfliteModel, layers: Sequence[Layer], inputs: list[int], outputs: list[int]) -> TfliteModel:
    """Return these layers alone, with a signature."""
    operators = [model.graph.operators[layer.position] for layer in layers]
    graph = tflite.SubGraphT(model.graph.tensors, inputs, outputs, operators, b"main")
    flat = tflite.ModelT(model.flat.version, description=model.flat.description, metadata=[], signatureDefs=[])
    numbers = _Copier(model.flat, flat).copy([graph])[0]
    tensors = flat.subgraphs[0].tensors
    for index in (*inputs, *outputs):
        tensors[numbers[index]].name = model.names[index].encode()
    for index in inputs:
        tensors[numbers[index]].buffer = 0

    def ends(indices: list[int]) -> list[Any]:
        return [tflite.TensorMapT(model.label(index).encode(), numbers[index]) for index in indices]

    flat.signatureDefs.append(tflite.SignatureDefT(ends(inputs), ends(outputs), signatureKey=b"serving_default"))
    return TfliteModel(flat, model.title)


def compact(source: Any) -> Any:
    """Return a whole ModelT without the tensors, buffers and operator codes that nothing uses."""
    flat = copy.copy(source)
    copier = _Copier(source, flat)
    copier.graphs = {index: index for index in range(len(source.subgraphs))}
    numbers = copier.copy(list(source.subgraphs))
    flat.metadataBuffer = None
    flat.metadata = [tflite.MetadataT(entry.name, copier.buffer(entry.buffer)) for entry in source.metadata]
    flat.signatureDefs = copy.deepcopy(source.signatureDefs)
    for signature in flat.signatureDefs:
        for end in signature.inputs + signature.outputs:
            end.tensorIndex = numbers[signature.subgraphIndex].get(end.tensorIndex, 0)
    return flat


class _Copier:
    """Copies subgraphs from one ModelT to another with what they refer to, and numbers it all afresh."""

    def __init__(self, source: Any, target: Any) -> None:
        self.source = source
        self.target = target
        target.subgraphs = []
        target.operatorCodes = []
        target.buffers = [tflite.BufferT()]
        # Each of these maps a number in the source to that in the target.
        self.graphs: dict[int, int] = {}
        self.codes: dict[int, int] = {}
        self.buffers: dict[int, int] = {}

    def copy(self, graphs: list[Any]) -> list[dict[int, int]]:
        """Return each subgraph's new tensor numbers. The list grows by the subgraphs that these call."""
        return [self._graph(graph, graphs) for graph in graphs]

    def buffer(self, index: int) -> int:
        buffer = self.source.buffers[index]
        return 0 if buffer.data is None else _place(self.buffers, index, self.target.buffers, buffer)

    def _graph(self, source: Any, queue: list[Any]) -> dict[int, int]:
        graph = tflite.SubGraphT([], operators=[copy.copy(op) for op in source.operators], name=source.name)
        numbers: dict[int, int] = {}

        def renumber(indices: list[int] | None) -> list[int]:
            return [_place(numbers, i, graph.tensors, source.tensors[i]) if i >= 0 else i for i in indices or []]

        graph.inputs = renumber(source.inputs)
        for op in graph.operators:
            op.inputs, op.outputs = renumber(op.inputs), renumber(op.outputs)
            op.intermediates = renumber(op.intermediates) or None
            code = self.source.operatorCodes[op.opcodeIndex]
            op.opcodeIndex = _place(self.codes, op.opcodeIndex, self.target.operatorCodes, code)
            op.builtinOptions, op.builtinOptions2 = copy.copy(op.builtinOptions), copy.copy(op.builtinOptions2)
            for options, field in subgraph_fields(op):
                old = getattr(options, field)
                new = [_place(self.graphs, int(i), queue, self.source.subgraphs[i]) for i in np.ravel(old)]
                setattr(options, field, new if np.ndim(old) else new[0])
        graph.outputs = renumber(source.outputs)
        graph.tensors = [copy.copy(tensor) for tensor in graph.tensors]
        for tensor in graph.tensors:
            tensor.buffer = self.buffer(tensor.buffer)
        self.target.subgraphs.append(graph)
        return numbers


def _place(numbers: dict[int, int], old: int, items: list[Any], item: Any) -> int:
    """Return the item's new number, adding it to the list the first time."""
    if old not in numbers:
        numbers[old] = len(items)
        items.append(item)
    return numbers[old]
