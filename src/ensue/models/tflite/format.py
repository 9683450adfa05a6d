"""The TFLite format behind the common interface."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from ensue.errors import Mistake
from ensue.models.interface import Format, ModelFile, Quantizer, Runtime
from ensue.models.model import Layer, Operands
from ensue.models.reports import SignatureSummary
from ensue.models.tflite import extraction, flatbuffer, weights
from ensue.models.tflite.graph import TfliteModel, store
from ensue.models.tflite.runtime import RESOLVERS, LiteRuntime
from ensue.models.tflite.schema import DTYPES, WEIGHTED, text, tflite


class Tflite(Format[TfliteModel]):
    """`.tflite` files, and their JSON form."""

    kernels = tuple(RESOLVERS)

    def load(self, path: Path) -> TfliteModel:
        model = TfliteModel(flatbuffer.read(path), str(path))
        if model.flat.externalBuffers:
            raise Mistake(f"{path} keeps its weights in other files, which Ensue does not read. Export it as one file.")
        for layer in model.layers:
            if layer.op in ("CONV_2D", "DEPTHWISE_CONV_2D") and layer.weighted and layer.weighted.bias is None:
                _add_bias(model, layer, layer.weighted)
        return TfliteModel(model.flat, model.title)

    def describe(self, path: Path) -> ModelFile:
        flat = flatbuffer.read(path)
        graphs = [TfliteModel(flat, str(path), number) for number in range(len(flat.subgraphs))]
        used = {tensor.buffer for graph in flat.subgraphs for tensor in graph.tensors}
        weight_bytes = sum(len(flat.buffers[number].data) for number in used if flat.buffers[number].data is not None)
        signatures = [_signature(signature, graphs[signature.subgraphIndex]) for signature in flat.signatureDefs]
        return ModelFile(graphs, weight_bytes, text(flat.description), signatures)

    def serialize(self, model: TfliteModel, source: Path | None = None) -> bytes:
        content = flatbuffer.pack(model.flat)
        return content if source is None else _with_attachments(content, source)

    def start(self, model: TfliteModel, kernels: str, keep: Sequence[int] = (), one_thread: bool = False) -> Runtime:
        return LiteRuntime(model, kernels, keep)  # LiteRT uses one thread by default.

    def extract(
        self, model: TfliteModel, layers: Sequence[Layer], inputs: list[int], outputs: list[int]
    ) -> TfliteModel:
        return extraction.extract(model, layers, inputs, outputs)

    def normalize(self, model: TfliteModel) -> TfliteModel:
        return weights.with_plain_weights(model)

    def quantizer(self, model: TfliteModel, recipe: str, io: str) -> Quantizer:
        from ensue.models.tflite.quantizer import TfliteQuantizer

        return TfliteQuantizer(model, recipe, io)


def _signature(signature: Any, model: TfliteModel) -> SignatureSummary:
    return {
        "name": text(signature.signatureKey),
        "subgraph": signature.subgraphIndex,
        "inputs": {text(end.name): model.names[end.tensorIndex] for end in signature.inputs},
        "outputs": {text(end.name): model.names[end.tensorIndex] for end in signature.outputs},
    }


def _add_bias(model: TfliteModel, layer: Layer, operands: Operands) -> None:
    """The format lets a convolution omit its bias, but LiteRT's kernels demand one."""
    source_grid, weight_grid = model.grids[operands.source], model.grids[operands.weights]
    axis = WEIGHTED[layer.op].axis
    shape = model.graph.tensors[operands.weights].shape[axis : axis + 1]
    bias = tflite.TensorT(shape, name=f"zero_bias_{layer.position}".encode())
    if source_grid and weight_grid:
        scale = np.ravel(source_grid.scale * weight_grid.scale)
        bias.type = tflite.TensorType.INT64 if source_grid.dtype == np.int16 else tflite.TensorType.INT32
        bias.quantization = tflite.QuantizationParametersT(scale=scale, zeroPoint=np.zeros(len(scale), np.int64))
    store(model.flat, bias, np.zeros(np.maximum(shape, 0), DTYPES[bias.type]))
    model.graph.operators[layer.position].inputs = [operands.source, operands.weights, len(model.graph.tensors)]
    model.graph.tensors.append(bias)


def _with_attachments(content: bytes, source: Path) -> bytes:
    """A model's metadata may name files, such as labels, that follow the flatbuffer as a zip archive."""
    file = BytesIO(content)
    try:
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(file, "a") as new:
            for member in old.infolist():
                new.writestr(member, old.read(member))
    except zipfile.BadZipFile:
        return content
    return file.getvalue()
