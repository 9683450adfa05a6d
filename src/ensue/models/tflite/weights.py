"""Weights that were stored small or sparse, made plain float32 again, which is what the quantizer starts from."""

from __future__ import annotations

import copy

import numpy as np

from ensue.models.grid import Array
from ensue.models.tflite import flatbuffer
from ensue.models.tflite.graph import TfliteModel, store
from ensue.models.tflite.runtime import LiteRuntime
from ensue.models.tflite.schema import CODES, tflite


def with_plain_weights(source: TfliteModel) -> TfliteModel:
    """Return a copy without sparse, float16 or integer weights. Tensors keep their numbers."""
    model = TfliteModel(flatbuffer.unpack(flatbuffer.pack(source.flat)), source.title)
    for index, tensor in enumerate(model.graph.tensors):
        if tensor.sparsity is not None and model.data(index) is not None:
            store(model.flat, tensor, _dense(model, index))
            tensor.sparsity = None
    converted = {index for index in model.fixed if index in model.producer}
    integers = {layer.weighted.weights for layer in model.layers if layer.weighted}
    integers = {index for index in integers if model.grids[index]}
    constants = {index: model.constant(index) for index in sorted(converted | integers)}
    plain = {index: values for index, values in constants.items() if values is not None}
    for index, values in plain.items():
        tensor = model.graph.tensors[index]
        tensor.type = tflite.TensorType.FLOAT32
        tensor.quantization = None
        store(model.flat, tensor, values.astype(np.float32))
    needed = [layer for layer in model.layers if plain.keys().isdisjoint(layer.outputs)]
    model.graph.operators = [model.graph.operators[layer.position] for layer in needed]
    return TfliteModel(model.flat, model.title)


def _dense(model: TfliteModel, index: int) -> Array:
    """Have LiteRT unpack a sparse tensor, in a model that is one DENSIFY."""
    sparse = copy.copy(model.graph.tensors[index])
    buffers = [tflite.BufferT(), model.flat.buffers[sparse.buffer]]
    sparse.buffer = 1
    dense = tflite.TensorT(sparse.shape, sparse.type, name=b"dense")
    graph = tflite.SubGraphT([sparse, dense], [], [1], [tflite.OperatorT(0, [0], [1])])
    code = tflite.OperatorCodeT(CODES["DENSIFY"], builtinCode=CODES["DENSIFY"])
    flat = tflite.ModelT(model.flat.version, [code], [graph], buffers=buffers, signatureDefs=[])
    runtime = LiteRuntime(TfliteModel(flat, f"the sparse weights {model.names[index]} of {model.title}"), "builtin")
    runtime.run([], "no input")
    return runtime.stored(1)
