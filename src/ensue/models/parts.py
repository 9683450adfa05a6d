"""A stretch of a model, as a model of its own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ensue.errors import Mistake
from ensue.models.model import Layer, Model
from ensue.models.schema import subgraph_fields, tflite

_HANDLES = ("VAR_HANDLE", "HASHTABLE")


def cut(model: Model, start: Sequence[str], end: Sequence[str]) -> Model:
    """Return the part between named tensors; no names stand for the model's own inputs or outputs."""
    inputs = list(dict.fromkeys(map(model.find, start)))
    outputs = list(dict.fromkeys(map(model.find, end))) or model.outputs
    given = {*(inputs or model.inputs)}
    layers, reached = upstream(model, outputs, lambda index: index in given or index in model.inputs)
    if not layers:
        raise Mistake(f"No layer of {model.title} lies before {model.listed(outputs)} and after the part's inputs.")
    if idle := [index for index in inputs if index not in reached]:
        raise Mistake(f"{model.listed(outputs)} does not depend on {model.listed(idle)}. Start the cut earlier.")
    if not given.issuperset(reached):
        raise Mistake(
            f"The part also needs {model.listed(_bypasses(model, layers, given, outputs))}, which cannot be computed "
            f"from {model.listed(inputs)}. Add that to --from, or cut where the branches have joined."
        )
    return part(model, layers, inputs or [index for index in model.inputs if index in reached], outputs)


def _bypasses(model: Model, layers: list[Layer], given: set[int], outputs: list[int]) -> list[int]:
    """Return the tensors by which other branches enter what follows from `given`."""
    after, entering = set(given), []
    for layer in layers:
        if after.intersection(layer.inputs):
            entering += model.flowing(layer)
            after.update(layer.outputs)
    return [index for index in dict.fromkeys(entering + outputs) if index not in after]


def upstream(model: Model, outputs: Iterable[int], stop: Callable[[int], bool]) -> tuple[list[Layer], list[int]]:
    """Return the layers that make `outputs`, in order, and the tensors at which the walk was stopped."""
    layers: dict[int, Layer] = {}
    pending, seen, reached = list(outputs), set(), []
    while pending:
        if (index := pending.pop()) in seen:
            continue
        seen.add(index)
        if stop(index):
            reached.append(index)
        elif (layer := model.producer.get(index)) and layer.position not in layers:
            for needed in (layer, *_effects(model, layer)):
                layers[needed.position] = needed
                pending += needed.inputs
    return [layers[position] for position in sorted(layers)], sorted(reached)


def _effects(model: Model, layer: Layer) -> list[Layer]:
    """Return the layers without outputs that set up or assign the variable whose handle this layer makes."""
    if layer.op not in _HANDLES:
        return []
    return [other for other in model.layers if not other.outputs and {*other.inputs[:1]} <= {*layer.outputs}]


def part(model: Model, layers: list[Layer], inputs: list[int], outputs: list[int]) -> Model:
    """Return these layers alone, with a signature. The work is in proportion to them, not to the whole model."""
    graph = tflite.SubGraphT(model.tensors, inputs, outputs, [layer.operator for layer in layers], b"main")
    flat = tflite.ModelT(model.flat.version, description=model.flat.description, metadata=[], signatureDefs=[])
    numbers = _Copier(model.flat, flat).copy([graph])[0]
    for index in (*inputs, *outputs):
        flat.subgraphs[0].tensors[numbers[index]].name = model.names[index].encode()
    for index in inputs:
        flat.subgraphs[0].tensors[numbers[index]].buffer = 0
    ends = [[tflite.TensorMapT(model.label(i).encode(), numbers[i]) for i in side] for side in (inputs, outputs)]
    flat.signatureDefs.append(tflite.SignatureDefT(*ends, signatureKey=b"serving_default"))
    return Model(flat, model.title)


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
        self.source, self.target = source, target
        target.subgraphs, target.operatorCodes, target.buffers = [], [], [tflite.BufferT()]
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
