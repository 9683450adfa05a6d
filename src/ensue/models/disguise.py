"""A model in the form that ai-edge-quantizer gets right, and the way back from it."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ensue.models import flatbuffer
from ensue.models.model import Model, store
from ensue.models.parts import compact
from ensue.models.schema import CODES, WEIGHTED, text, tflite
from ensue.models.weights import weights_of

_TAG = re.compile(r"g(\d+)t(\d+)")


def tag(index: int, subgraph: int = 0) -> str:
    return f"g{subgraph}t{index}"


def pattern(tensors: Iterable[int]) -> str:
    """Match the layers of the main graph whose first output is one of these."""
    return f"^({'|'.join(map(tag, tensors))});"


class Disguise:
    """The quantizer finds tensors by name and layers by pattern, so each tensor is named after its number."""

    def __init__(self, model: Model) -> None:
        self.model = model
        flat = flatbuffer.unpack(flatbuffer.pack(model.flat))
        self.originals = [list(graph.tensors) for graph in model.flat.subgraphs]
        self.weights = self._separate_weights(flat)
        self.fences = self._fence(flat)
        for number, graph in enumerate(flat.subgraphs):
            for index, tensor in enumerate(graph.tensors):
                tensor.name = tag(index, number).encode()
        flat.signatureDefs = []
        self.content = flatbuffer.pack(flat)

    def _separate_weights(self, flat: Any) -> dict[int, int]:
        """Return each layer's weights, by its position.

        The quantizer works on a buffer once, whatever axis or bounds its next reader needs. So every layer gets weights
        and a bias of its own; those that come out equal are joined again at the end.
        """
        graph, found = flat.subgraphs[0], {}
        for layer in self.model.layers:
            if weights_of(layer) is None:
                continue
            inputs = graph.operators[layer.position].inputs
            for place in (1, WEIGHTED[layer.op].bias) if layer.op in WEIGHTED else (1,):
                if (index := layer.operand(place)) is not None and (data := self.model.data(index)) is not None:
                    inputs[place] = len(graph.tensors)
                    graph.tensors.append(copy.copy(graph.tensors[index]))
                    store(flat, graph.tensors[-1], data)
                    self.originals[0].append(self.model.tensors[index])
            found[layer.position] = inputs[1]
        return found

    def _fence(self, flat: Any) -> list[int]:
        """Give each output, then each result that nothing reads, a RESHAPE as its reader; return their results.

        The quantizer confuses an output with the same tensor as other layers read it, and forgets an unread result.
        """
        graph, model, fences = flat.subgraphs[0], self.model, []
        flat.operatorCodes.append(tflite.OperatorCodeT(CODES["RESHAPE"], builtinCode=CODES["RESHAPE"]))
        unread = [i for i in model.producer if model.is_float(i) and not model.consumers[i] and i not in model.outputs]
        for index in model.outputs + unread:
            shape = tflite.TensorT([1], tflite.TensorType.INT32)
            store(flat, shape, np.array([-1], np.int32))
            graph.tensors += [shape, tflite.TensorT(graph.tensors[index].shape, graph.tensors[index].type)]
            fences.append(len(graph.tensors) - 1)
            graph.operators.append(tflite.OperatorT(len(flat.operatorCodes) - 1, [index, fences[-1] - 1], fences[-1:]))
        graph.outputs = fences[: len(model.outputs)]
        return fences

    def _original(self, found: re.Match[str]) -> Any:
        tensors = self.originals[int(found[1])]
        return tensors[int(found[2])] if int(found[2]) < len(tensors) else tflite.TensorT()

    def plain(self, words: str) -> str:
        """Return a message or a name with the real names in it."""
        return _TAG.sub(lambda found: text(self._original(found).name), words)

    def remove(self, content: bytes) -> Model:
        """Take the fences away, and give back the names, free axes and signatures that callers rely on."""
        flat, source, fences = flatbuffer.unpack(content), self.model, {*self.fences}
        graph = flat.subgraphs[0]
        fenced = {op.outputs[0]: op.inputs[0] for op in graph.operators if fences.intersection(op.outputs)}
        graph.outputs = [fenced[fence] for fence in self.fences[: len(source.outputs)]]
        spare = fences | {fenced[fence] for fence in self.fences[len(source.outputs) :]} - source.producer.keys()
        graph.operators = [op for op in graph.operators if not spare.intersection(op.inputs + op.outputs)]
        for tensor in (tensor for subgraph in flat.subgraphs for tensor in subgraph.tensors):
            # A tensor that the quantizer added has the name of the one that it stands for, and an ending.
            if found := _TAG.match(text(tensor.name)):
                original = self._original(found)
                tensor.name = original.name and original.name + tensor.name[found.end() :]
                tensor.shapeSignature = original.shapeSignature
        moved = dict(zip(source.outputs, graph.outputs, strict=True))
        for old, new in moved.items():
            if old != new and (name := source.tensors[old].name):
                is_float = graph.tensors[old].type == tflite.TensorType.FLOAT32
                graph.tensors[old].name, graph.tensors[new].name = name + (b"_float" if is_float else b"_int8"), name
        flat.signatureDefs = copy.deepcopy(source.flat.signatureDefs)
        for signature in flat.signatureDefs:
            for end in signature.outputs if signature.subgraphIndex == 0 else []:
                end.tensorIndex = moved.get(end.tensorIndex, end.tensorIndex)
        _join_equal_buffers(flat)
        return Model(compact(flat), f"the quantized form of {source.title}")


def _join_equal_buffers(flat: Any) -> None:
    first: dict[bytes, int] = {}
    for tensor in flat.subgraphs[0].tensors:
        if (data := flat.buffers[tensor.buffer].data) is not None:
            tensor.buffer = first.setdefault(data.tobytes(), tensor.buffer)
