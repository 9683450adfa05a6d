"""What a model file holds, as plain data."""

from __future__ import annotations

from typing import Any

from ensue.models.model import Layer, Model
from ensue.models.schema import TYPES, text


def summarize(flat: Any, size: int) -> dict[str, Any]:
    models = [Model(flat, "", index) for index in range(len(flat.subgraphs))]
    main, *others = (_graph(model) for model in models)
    return {
        "bytes": size,
        "weight_bytes": sum(
            len(data)
            for buffer in {tensor.buffer for model in models for tensor in model.tensors}
            if (data := flat.buffers[buffer].data) is not None
        ),
        "description": text(flat.description),
        "signatures": [_signature(signature, models[signature.subgraphIndex]) for signature in flat.signatureDefs],
        **main,
        "subgraphs": others,
    }


def _signature(signature: Any, model: Model) -> dict[str, Any]:
    return {
        "name": text(signature.signatureKey),
        "subgraph": signature.subgraphIndex,
        "inputs": {text(end.name): model.names[end.tensorIndex] for end in signature.inputs},
        "outputs": {text(end.name): model.names[end.tensorIndex] for end in signature.outputs},
    }


def _graph(model: Model) -> dict[str, Any]:
    tensors = [_tensor(model, index) for index in range(len(model.tensors))]
    return {
        "inputs": [tensors[index] for index in model.inputs],
        "outputs": [tensors[index] for index in model.outputs],
        "layers": [_layer(model, layer, tensors) for layer in model.layers],
        "tensors": tensors,
    }


def _layer(model: Model, layer: Layer, tensors: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "name": model.names[layer.outputs[0]] if layer.outputs else "",
        "op": layer.op,
        "inputs": [index if index >= 0 else None for index in layer.operator.inputs],
        "outputs": layer.outputs,
        "weight_bytes": sum(tensors[index]["bytes"] for index in {*layer.inputs}),
    }


def _tensor(model: Model, index: int) -> dict[str, Any]:
    tensor, data = model.tensors[index], model.data(index)
    grid, quantization = tensor.quantization, None
    if grid is not None and grid.scale is not None and len(grid.scale):
        zeros = [] if grid.zeroPoint is None else grid.zeroPoint.tolist()
        quantization = {"scale": grid.scale.tolist(), "zero_point": zeros, "axis": grid.quantizedDimension}
    return {
        "index": index,
        "name": model.names[index],
        "dtype": TYPES.get(tensor.type, "unknown"),
        "shape": tensor.shape,
        "shape_signature": tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature.tolist(),
        "quantization": quantization,
        "bytes": 0 if data is None else len(data),
    }
