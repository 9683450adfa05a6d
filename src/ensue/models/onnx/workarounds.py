"""Changes to what ONNX Runtime's quantizer writes, so that a layer left in float really computes in float."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ensue.models.onnx.file import Document
from ensue.models.onnx.normalizing import remove_unused, tensor_names, unused_name
from ensue.models.onnx.schema import onnx, subgraphs


def inner_nodes(graph: Any) -> Iterator[Any]:
    """Yield the nodes of all the subgraphs of a graph."""
    for node in graph.node:
        for inner in subgraphs(node):
            yield from inner.node
            yield from inner_nodes(inner)


def _producers(graph: Any) -> dict[str, Any]:
    return {name: node for node in graph.node for name in node.output}


def _rename(graph: Any, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


def _before_rounding(name: str, producers: dict[str, Any]) -> str | None:
    """Return the tensor that a QuantizeLinear and a DequantizeLinear have turned into this one."""
    for op in ("DequantizeLinear", "QuantizeLinear"):
        if name not in producers or producers[name].op_type != op:
            return None
        name = producers[name].input[0]
    return name


def keep_float_paths(graph: Any, float_nodes: set[str], float_outputs: bool) -> None:
    """The quantizer rounds a tensor for all its readers if one needs that. Let the others read a float result as it is.

    This keeps the residual path of a transformer in float while its products are quantized.
    """
    producers = _producers(graph)
    inputs = {value.name for value in graph.input} if float_outputs else set()

    def unrounded(name: str) -> str:
        source = _before_rounding(name, producers)
        if source is not None and (source in inputs or (source in producers and producers[source].name in float_nodes)):
            return source
        return name

    for node in graph.node:
        if node.name in float_nodes:
            node.input[:] = list(map(unrounded, node.input))
    if float_outputs:
        for value in graph.output:
            source = unrounded(value.name)
            if source != value.name and source not in inputs:
                _rename(graph, {source: value.name, value.name: source})
                producers = _producers(graph)


def shield_float_weights(graph: Any, float_nodes: set[str]) -> None:
    """When it loads a model, ONNX Runtime quantizes the float weights of an op that lies between two quantized ones.

    It does so with one scale for all channels. A Sum of one tensor, which it does not optimize away, hides the pattern.
    """
    producers = _producers(graph)
    taken = tensor_names(graph)
    for node in list(graph.node):
        if node.name in float_nodes and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            source = node.input[0]
            if source in producers and producers[source].op_type == "DequantizeLinear":
                node.input[0] = unused_name(f"{source}_float", taken)
                graph.node.append(onnx.helper.make_node("Sum", [source], [node.input[0]], node.input[0]))


def make_ends_int8(graph: Any, ends: set[str]) -> None:
    """Remove the conversions at the graph's inputs and outputs. The integer tensors take over their names."""
    names = {}
    for node in list(graph.node):
        if node.op_type == "QuantizeLinear" and any(value.name == node.input[0] for value in graph.input):
            names[node.output[0]] = node.input[0]
            graph.node.remove(node)
        elif node.op_type == "DequantizeLinear" and any(value.name == node.output[0] for value in graph.output):
            names[node.input[0]] = node.output[0]
            names[node.output[0]] = node.input[0]  # Other layers may read the output.
    _rename(graph, names)
    for value in (*graph.input, *graph.output):
        if value.name in ends and value.name in names.values():
            value.type.tensor_type.elem_type = onnx.TensorProto.INT8


def join_equal_initializers(document: Document) -> None:
    """Shared weights were given to each reader separately. Share those that are still equal."""
    alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    names = {}
    for name, values in document.weights.items():
        earlier = alike[values.shape, values.dtype, values.ravel()[:64].tobytes()]
        same = next((other for other in earlier if np.array_equal(document.weights[other], values)), None)
        if same is None:
            earlier.append(name)
        else:
            names[name] = same
    _rename(document.proto.graph, names)
    remove_unused(document)
