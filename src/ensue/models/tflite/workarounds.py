"""A model rewritten into the form that ai-edge-quantizer gets right, and the way back from that form."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ensue.models.tflite import flatbuffer
from ensue.models.tflite.extraction import compact
from ensue.models.tflite.graph import TfliteModel, store
from ensue.models.tflite.schema import CODES, WEIGHTED, text, tflite

_TAG = re.compile(r"g(\d+)t(\d+)")
_ENDINGS = {tflite.TensorType.FLOAT32: b"_float", tflite.TensorType.INT16: b"_int16"}


def tag(index: int, subgraph: int = 0) -> str:
    """Return the name that a tensor has in the rewritten model."""
    return f"g{subgraph}t{index}"


def pattern(tensors: Iterable[int]) -> str:
    """Match the layers of the main graph whose first output is one of these."""
    return f"^({'|'.join(map(tag, tensors))});"


class Rewritten:
    """The quantizer finds tensors by name and layers by pattern, so each tensor is named after its number."""

    def __init__(self, model: TfliteModel) -> None:
        self.model = model
        flat = flatbuffer.unpack(flatbuffer.pack(model.flat))
        self.originals = [list(graph.tensors) for graph in model.flat.subgraphs]
        self.weights = self._separate_weights(flat)
        self.sinks = self._add_sinks(flat)
        self.outputs = self.sinks[: len(model.outputs)]
        flat.subgraphs[0].outputs = self.outputs
        for number, graph in enumerate(flat.subgraphs):
            for index, tensor in enumerate(graph.tensors):
                tensor.name = tag(index, number).encode()
        flat.signatureDefs = []
        self.content = flatbuffer.pack(flat)

    def _separate_weights(self, flat: Any) -> dict[int, int]:
        """Return each layer's weights, by its position.

        The quantizer works on a buffer once, whatever axis or bounds its next reader needs. So every layer gets weights
        and a bias of its own. Those that come out equal are joined again at the end.
        """
        graph = flat.subgraphs[0]
        found = {}
        for layer in self.model.layers:
            if layer.weighted is None:
                continue
            inputs = graph.operators[layer.position].inputs
            places = [1] if layer.weighted.bias is None else [1, WEIGHTED[layer.op].bias]
            for place in places:
                index = inputs[place]
                data = self.model.data(index)
                if data is not None:
                    inputs[place] = len(graph.tensors)
                    graph.tensors.append(copy.copy(graph.tensors[index]))
                    store(flat, graph.tensors[-1], data)
                    self.originals[0].append(self.model.graph.tensors[index])
            found[layer.position] = inputs[1]
        return found

    def _add_sinks(self, flat: Any) -> list[int]:
        """Give each output, then each result that nothing reads, a RESHAPE as its reader. Return their results.

        The quantizer confuses an output with the same tensor as other layers read it, and forgets an unread result.
        """
        graph, model = flat.subgraphs[0], self.model
        flat.operatorCodes.append(tflite.OperatorCodeT(CODES["RESHAPE"], builtinCode=CODES["RESHAPE"]))
        unread = [
            index
            for index in model.producer
            if model.is_float(index) and not model.consumers[index] and index not in model.outputs
        ]
        sinks = []
        for index in model.outputs + unread:
            shape, sink = len(graph.tensors), len(graph.tensors) + 1
            graph.tensors.append(tflite.TensorT([1], tflite.TensorType.INT32))
            store(flat, graph.tensors[shape], np.array([-1], np.int32))
            graph.tensors.append(tflite.TensorT(graph.tensors[index].shape, graph.tensors[index].type))
            graph.operators.append(tflite.OperatorT(len(flat.operatorCodes) - 1, [index, shape], [sink]))
            sinks.append(sink)
        return sinks

    def _original(self, found: re.Match[str]) -> Any:
        tensors, index = self.originals[int(found[1])], int(found[2])
        return tensors[index] if index < len(tensors) else tflite.TensorT()

    def with_real_names(self, message: str) -> str:
        return _TAG.sub(lambda found: text(self._original(found).name), message)

    def restore(self, content: bytes) -> TfliteModel:
        """Take the sinks out of the quantizer's result, and give back the names and signatures that callers rely on."""
        flat = flatbuffer.unpack(content)
        self._remove_sinks(flat.subgraphs[0])
        self._restore_tensors(flat)
        self._restore_outputs(flat)
        _join_equal_buffers(flat)
        return TfliteModel(compact(flat), f"the quantized form of {self.model.title}")

    def _remove_sinks(self, graph: Any) -> None:
        sinks = set(self.sinks)
        sources = {op.outputs[0]: op.inputs[0] for op in graph.operators if sinks.intersection(op.outputs)}
        graph.outputs = [sources[sink] for sink in self.outputs]
        # The quantizer converts an unread result back to float for its sink. That conversion goes too.
        conversions = {sources[sink] for sink in self.sinks[len(self.outputs) :]} - self.model.producer.keys()
        spare = sinks | conversions
        graph.operators = [op for op in graph.operators if not spare.intersection(op.inputs + op.outputs)]

    def _restore_tensors(self, flat: Any) -> None:
        """A tensor that the quantizer added has the name of the one that it stands for, and an ending."""
        for graph in flat.subgraphs:
            for tensor in graph.tensors:
                found = _TAG.match(text(tensor.name))
                if found:
                    original = self._original(found)
                    tensor.name = original.name + tensor.name[found.end() :] if original.name else None
                    tensor.shapeSignature = original.shapeSignature

    def _restore_outputs(self, flat: Any) -> None:
        """Where a conversion has become the output, it takes over the output's name and its place in signatures."""
        graph, source = flat.subgraphs[0], self.model
        moved = dict(zip(source.outputs, graph.outputs, strict=True))
        for old, new in moved.items():
            name = source.graph.tensors[old].name
            if old != new and name:
                ending = _ENDINGS.get(graph.tensors[old].type, b"_int8")
                graph.tensors[old].name = name + ending
                graph.tensors[new].name = name
        flat.signatureDefs = copy.deepcopy(source.flat.signatureDefs)
        for signature in flat.signatureDefs:
            if signature.subgraphIndex == 0:
                for end in signature.outputs:
                    end.tensorIndex = moved.get(end.tensorIndex, end.tensorIndex)


def _join_equal_buffers(flat: Any) -> None:
    first: dict[bytes, int] = {}
    for tensor in flat.subgraphs[0].tensors:
        data = flat.buffers[tensor.buffer].data
        if data is not None:
            tensor.buffer = first.setdefault(data.tobytes(), tensor.buffer)
