"""A float ONNX model in the form that ONNX Runtime's quantizer gets right."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from ensue.errors import Mistake
from ensue.models.onnx.file import Document, replace_all
from ensue.models.onnx.graph import OnnxModel
from ensue.models.onnx.runtime import OnnxRuntime
from ensue.models.onnx.schema import attribute, is_standard, onnx, reads

_OPSET = 13  # The first with a scale for each channel.


def normalize(source: OnnxModel) -> OnnxModel:
    """Return a copy in a recent opset, with named nodes, and with an initializer of its own for each use of one."""
    document = _upgraded(source)
    _fold_constants(OnnxModel(document, source.title))
    _pool_means(OnnxModel(document, source.title))
    _separate_initializers(document)
    remove_unused(document)
    _name_nodes(document.proto.graph)
    return OnnxModel(document, source.title)


def remove_unused(document: Document) -> None:
    """Remove the nodes and initializers that no output needs."""
    graph = document.proto.graph
    needed = {value.name for value in graph.output}
    nodes = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(reads(node))
    replace_all(graph.node, nodes[::-1])
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in needed:
            document.weights.pop(graph.initializer[place].name, None)
            del graph.initializer[place]


def unused_name(stem: str, taken: set[str]) -> str:
    """Return a name that is not in `taken`, and add it there."""
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name


def tensor_names(graph: Any) -> set[str]:
    names = {value.name for value in (*graph.input, *graph.initializer)}
    return names | {name for node in graph.node for name in node.output}


def _upgraded(source: OnnxModel) -> Document:
    document = source.document.copy()
    proto = document.proto
    del proto.graph.value_info[:]
    opset = max((one.version for one in proto.opset_import if is_standard(one.domain)), default=_OPSET)
    try:
        if proto.functions:
            from onnx import inliner

            proto = inliner.inline_local_functions(proto)
        if opset < _OPSET:
            proto = onnx.version_converter.convert_version(proto, _OPSET)
            proto.ir_version = max(proto.ir_version, 7)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise Mistake(
            f"{source.title} has opset {opset}, and cannot be brought into the form that quantizing needs: {error} "
            f"Export it with opset {_OPSET} or later, and without functions."
        ) from None
    del proto.graph.value_info[:]
    return Document(proto, document.weights)


def _fold_constants(model: OnnxModel) -> None:
    """Store the weights that the graph computes, such as transposed or float16 ones. The quantizer sees no others."""
    computed = [
        index
        for index in sorted(model.fixed)
        if index in model.producer
        and model.is_number(index)
        and index not in model.outputs
        and any(not model.fixed.issuperset(layer.outputs) for layer in model.consumers[index])
    ]
    if not computed:
        return
    constants = model.extract(model.upstream(computed, lambda index: False).layers, [], computed)
    runtime = OnnxRuntime(constants, constants.document, "reference", (), one_thread=True)
    runtime.run([], "its constants")
    graph = model.document.proto.graph
    names = {model.names[index] for index in computed}
    for index in constants.outputs:
        model.document.add(constants.names[index], runtime.stored(index))
    for node in graph.node:
        for place, name in enumerate(node.output):
            if name in names:
                node.output[place] = f"{name} before folding"  # Nothing reads it now, so the node is removed.


def _pool_means(model: OnnxModel) -> None:
    """PyTorch exports global pooling as a ReduceMean, which has no integer kernel. GlobalAveragePool has one."""
    for layer in model.layers:
        node = model.node(layer)
        if layer.op != "ReduceMean" or not attribute(node, "keepdims", 1) or not model.is_float(layer.outputs[0]):
            continue
        axes = model.constant(layer.inputs[1]) if len(layer.inputs) > 1 else attribute(node, "axes", None)
        shape = model.tensors[layer.inputs[0]].shape
        if axes is not None and shape is not None and len(shape) == 4 and sorted(np.mod(axes, 4)) == [2, 3]:
            node.op_type = "GlobalAveragePool"
            del node.input[1:]
            del node.attribute[:]


def _separate_initializers(document: Document) -> None:
    """The quantizer converts an initializer for all its readers, also for those that are to stay in float."""
    graph = document.proto.graph
    floats = {one.name: one for one in graph.initializer if one.data_type == onnx.TensorProto.FLOAT}
    taken = tensor_names(graph)
    uses: Counter[str] = Counter()
    for node in graph.node:
        for place, name in enumerate(node.input):
            uses[name] += 1
            if name in floats and uses[name] > 1:
                node.input[place] = unused_name(name, taken)
                document.add(node.input[place], document.values(floats[name]))


def _name_nodes(graph: Any) -> None:
    """The quantizer is told which nodes to convert by their names, which may be empty or repeated."""
    taken: set[str] = set()
    for node in graph.node:
        node.name = unused_name(node.name or f"{node.op_type}_{next(iter(node.output), '')}", taken)
