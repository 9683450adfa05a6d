"""What a model file holds, as plain data."""

from __future__ import annotations

from pathlib import Path

from ensue.models import formats
from ensue.models.model import Layer, Model
from ensue.models.reports import GraphSummary, LayerSummary, ModelSummary, QuantizationSummary, TensorSummary


def summarize(path: Path) -> ModelSummary:
    chosen = formats.for_file(path)
    file = chosen.describe(path)
    main, *others = map(_graph, file.graphs)
    return {
        "bytes": chosen.size_on_disk(path),
        "weight_bytes": file.weight_bytes,
        "description": file.description,
        "signatures": file.signatures,
        "inputs": main["inputs"],
        "outputs": main["outputs"],
        "layers": main["layers"],
        "tensors": main["tensors"],
        "subgraphs": others,
    }


def _graph(model: Model) -> GraphSummary:
    tensors = [_tensor(model, index) for index in range(len(model.tensors))]
    return {
        "inputs": [tensors[index] for index in model.inputs],
        "outputs": [tensors[index] for index in model.outputs],
        "layers": [_layer(model, layer) for layer in model.layers],
        "tensors": tensors,
    }


def _layer(model: Model, layer: Layer) -> LayerSummary:
    return {
        "name": model.listed(layer.outputs[:1]),
        "op": layer.op,
        "inputs": list(layer.operands),
        "outputs": layer.outputs,
        "weight_bytes": sum(model.tensors[index].stored_bytes or 0 for index in set(layer.inputs)),
    }


def _tensor(model: Model, index: int) -> TensorSummary:
    tensor = model.tensors[index]
    quantization: QuantizationSummary | None = None
    if tensor.quantization is not None:
        scale, zero, axis = tensor.quantization
        quantization = {"scale": scale.tolist(), "zero_point": zero.tolist(), "axis": axis}
    signature = None if tensor.shape is None else list(tensor.shape)
    return {
        "index": index,
        "name": tensor.name,
        "dtype": tensor.type_name,
        "shape": signature if tensor.usual_shape is None else list(tensor.usual_shape),
        "shape_signature": signature,
        "quantization": quantization,
        "bytes": tensor.stored_bytes or 0,
    }
