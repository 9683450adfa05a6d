"""Weights that were stored small, made float32 again, which is what the quantizer starts from."""

from __future__ import annotations

import numpy as np

from ensue.errors import Mistake
from ensue.models import flatbuffer
from ensue.models.model import Layer, Model, store
from ensue.models.schema import WEIGHTED, tflite

_WEIGHTS = {op: places.weights for op, places in WEIGHTED.items()} | {"BATCH_MATMUL": 1}


def widened(source: Model) -> Model:
    """Return a copy without float16 or integer weights. Tensors keep their numbers."""
    if source.is_quantized():
        raise Mistake(f"{source.title} is already quantized. Give the float model that it was made from.")
    model = Model(flatbuffer.unpack(flatbuffer.pack(source.flat)), source.title)
    small = {index for index in model.fixed if index in model.producer}
    small.update(index for layer in model.layers if (index := weights_of(layer)) is not None and model.grids[index])
    found = {index: values for index in sorted(small) if (values := model.constant(index)) is not None}
    for index, values in found.items():
        tensor = model.tensors[index]
        tensor.type, tensor.quantization = tflite.TensorType.FLOAT32, None
        store(model.flat, tensor, values.astype(np.float32))
    model.graph.operators = [layer.operator for layer in model.layers if not found.keys() & layer.outputs]
    return Model(model.flat, model.title)


def weights_of(layer: Layer) -> int | None:
    return layer.operand(_WEIGHTS[layer.op]) if layer.op in _WEIGHTS else None
