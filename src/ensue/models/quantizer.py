"""One int8 model from a float one and its calibration, made by ai-edge-quantizer and kept clear of its faults."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from ensue.errors import Mistake, missing_extra
from ensue.models.calibration import range_of
from ensue.models.disguise import Disguise, pattern, tag
from ensue.models.model import Layer, Model
from ensue.models.runtime import Refused, hushed
from ensue.models.schema import CODES, WEIGHTED
from ensue.models.weights import weights_of, widened

try:
    from ai_edge_quantizer import Quantizer, qtyping
    from ai_edge_quantizer.utils.tfl_flatbuffer_utils import TFL_OP_CODE_TO_NAME
except ModuleNotFoundError:
    raise missing_extra("models", "Quantizing") from None

# A bias is stored in steps of input scale × weight scale, so a channel with tiny weights overflows int32. Its weights
# get a coarser scale instead. The spare bits are for the sum of products, and for an input scale finer than expected.
_BIAS_STEPS = 2.0**28
# The quantizer knows these, but has no int8 form for the one, and would leave the other's subgraph in float.
_FLOAT_ONLY = ("EMBEDDING_LOOKUP", "STABLEHLO_COMPOSITE")


class Recipe:
    """What stays the same from one trial to the next."""

    def __init__(self, source: Model, calibration: dict[str, Any], io: str) -> None:
        self.source, self.model, self.io = source, widened(source), io
        self.seen: dict[int, dict[str, Any]] = calibration["tensors"]
        self.layers = [layer for layer in self.model.layers if self._quantizable(layer)]
        self.disguise = Disguise(self.model)

    def _quantizable(self, layer: Layer) -> bool:
        model, weights = self.model, weights_of(layer)
        if CODES.get(layer.op) not in TFL_OP_CODE_TO_NAME or layer.op in _FLOAT_ONLY or not layer.outputs:
            return False
        if weights is not None and not model.is_float(weights):
            return False
        if layer.op in WEIGHTED:
            # Integer kernels take neither weights nor a bias that are computed.
            operands = (weights, layer.operand(WEIGHTED[layer.op].bias))
            if any(index is not None and (index in model.producer or index not in model.fixed) for index in operands):
                return False
        if any(model.tensors[index].isVariable for index in layer.inputs):
            return False
        constants = (model.constant(index) for index in layer.inputs)
        return any(map(model.is_float, layer.inputs)) and all(c is None or np.isfinite(c).all() for c in constants)

    def build(self, floats: Collection[int], clip: float) -> Model:
        """Return the model with all its quantizable layers in int8, but for those at the positions `floats`."""
        chosen = [layer for layer in self.layers if layer.position not in floats]
        ends = [] if self.io == "float" else [*self.model.inputs, *self.disguise.fences[: len(self.model.outputs)]]
        ranges = self._ranges(chosen, clip)
        quantizer, ops = Quantizer(self.disguise.content), qtyping.TFLOperationName
        # Its kernel reads one scale for all the weights. Given one for each channel, it loads, and gives zeros.
        whole = [layer.outputs[0] for layer in chosen if layer.op == "BATCH_MATMUL"]
        quantizer.add_static_config(pattern([*(layer.outputs[0] for layer in chosen), *ends]), ops.ALL_SUPPORTED, 8, 8)
        quantizer.add_static_config(pattern(whole), ops.ALL_SUPPORTED, 8, 8, qtyping.QuantGranularity.TENSORWISE)
        if self.io == "float":
            quantizer.update_quantization_recipe(".", ops.INPUT, algorithm_key="no_quantize")
        try:
            with warnings.catch_warnings(action="ignore"), hushed():
                content = quantizer.quantize(ranges, enable_progress_bar=False, enable_progress_report=False)
        except (ValueError, RuntimeError, LookupError, TypeError, AttributeError) as error:
            said = self.disguise.plain(str(error))
            raise Refused(f"The quantizer refused {self.model.title}: {said} Try --keep-float on that layer.") from None
        return self.disguise.remove(bytes(content.quantized_model))

    def _ranges(self, chosen: list[Layer], clip: float) -> dict[str, dict[str, Any]]:
        model = self.model
        ends = [] if self.io == "float" else model.inputs + model.outputs
        for index in (*ends, *(index for layer in chosen for index in layer.inputs + layer.outputs)):
            if sample := self.seen.get(index, {}).get("infinite"):
                raise Mistake(
                    f"On {sample} (counted from 0), {model.title} gives an infinite value in tensor "
                    f"{model.names[index]}. Drop that sample, or --keep-float the layers that make and read the tensor."
                )
        ranges: dict[int, Any] = {index: range_of(seen, clip) for index, seen in self.seen.items()}
        shaped = {i: [np.full([1] * len(model.tensors[i].shape), end) for end in span] for i, span in ranges.items()}
        for layer in chosen:
            if (bound := self._weight_bound(layer, ranges)) is not None:
                weights = self.disguise.weights[layer.position]
                bound = np.maximum(bound, shaped[weights][1]) if weights in shaped else bound
                shaped[weights] = [-bound, bound]
        return {tag(index): {"min": np.float32(low), "max": np.float32(high)} for index, (low, high) in shaped.items()}

    def _weight_bound(self, layer: Layer, ranges: dict[int, Any]) -> Any:
        """Return for each channel a bound on the weights that leaves room for the bias."""
        places = WEIGHTED.get(layer.op)
        if places is None or layer.operand(places.source) not in ranges or len(layer.inputs) <= places.bias:
            return None
        weights, bias = (self.model.constant(layer.inputs[place]) for place in (places.weights, places.bias))
        if weights is None or bias is None or weights.shape[places.axis :][:1] != (bias.size,):
            return None
        low, high = ranges[layer.inputs[places.source]]
        bound = np.abs(weights).max(tuple(n for n in range(weights.ndim) if n != places.axis), keepdims=True)
        return np.maximum(bound, np.abs(bias).reshape(bound.shape) * 127 / ((high - low) / 255 * _BIAS_STEPS))
