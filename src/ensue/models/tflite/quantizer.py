"""Quantized TFLite models, made by ai-edge-quantizer and kept clear of its faults."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ensue.errors import missing_extra
from ensue.models.grid import Array
from ensue.models.interface import Quantizer, Range, Refused
from ensue.models.model import Layer
from ensue.models.options import STATIC_RECIPES
from ensue.models.tflite.graph import TfliteModel
from ensue.models.tflite.runtime import stderr_discarded
from ensue.models.tflite.schema import CODES, WEIGHTED
from ensue.models.tflite.workarounds import Rewritten, pattern, tag

try:
    import ai_edge_quantizer
    from ai_edge_quantizer import qtyping
    from ai_edge_quantizer.utils.tfl_flatbuffer_utils import TFL_OP_CODE_TO_NAME
except ModuleNotFoundError:
    raise missing_extra("models", "Quantizing") from None

# A bias is stored in steps of input scale × weight scale, so a channel with tiny weights overflows int32. Its weights
# get a coarser scale instead. The spare bits are for the sum of products, and for an input scale finer than expected.
_BIAS_STEPS = 2.0**28
_ALL_OPS = qtyping.TFLOperationName.ALL_SUPPORTED


class TfliteQuantizer(Quantizer):
    """Holds the rewritten model, which stays the same from one build to the next."""

    def __init__(self, model: TfliteModel, recipe: str, io: str) -> None:
        self.model = model
        self.recipe = recipe
        self.io = io
        self.rewritten = Rewritten(model)
        # The quantizer is asked which ops its recipe covers.
        self.everything = ai_edge_quantizer.recipe_manager.RecipeManager()
        self._configure(self.everything, ".*", qtyping.QuantGranularity.CHANNELWISE)

    def supports(self, layer: Layer) -> bool:
        model = self.model
        if not layer.outputs or not self._has_form(layer):
            return False
        if layer.weighted is not None:
            if not model.is_float(layer.weighted.weights):
                return False
            # Only BATCH_MATMUL has an integer kernel for operands that are computed.
            if layer.op != "BATCH_MATMUL" or self.recipe not in STATIC_RECIPES:
                operands = [index for index in (layer.weighted.weights, layer.weighted.bias) if index is not None]
                if any(model.data(index) is None for index in operands):
                    return False
        if any(model.graph.tensors[index].isVariable for index in layer.inputs):
            return False
        constants = [model.constant(index) for index in layer.inputs]
        if any(values is not None and not np.isfinite(values).all() for values in constants):
            return False
        return any(map(model.is_float, layer.inputs))

    def _has_form(self, layer: Layer) -> bool:
        name = TFL_OP_CODE_TO_NAME.get(CODES.get(layer.op))
        # The quantizer would leave a composite's subgraph in float.
        if name is None or layer.op == "STABLEHLO_COMPOSITE":
            return False
        algorithm, _ = self.everything.get_quantization_configs(name, "")
        return bool(algorithm != "no_quantize")

    def _configure(self, recipe: Any, layers: str, granularity: Any) -> None:
        if self.recipe in STATIC_RECIPES:
            recipe.add_static_config(layers, _ALL_OPS, 16 if self.recipe == "int16" else 8, 8, granularity)
        elif self.recipe == "weight-only":
            recipe.add_weight_only_config(layers, _ALL_OPS, 8, granularity)
        else:
            recipe.add_dynamic_config(layers, _ALL_OPS, 4 if self.recipe == "int4" else 8, granularity)

    def build(self, layers: Sequence[Layer], ranges: Mapping[int, Range]) -> TfliteModel:
        quantizer = ai_edge_quantizer.Quantizer(self.rewritten.content)
        chosen = [layer.outputs[0] for layer in layers]
        if self.io != "float":
            chosen += self.model.inputs + self.rewritten.outputs
        self._configure(quantizer, pattern(chosen), qtyping.QuantGranularity.CHANNELWISE)
        # This kernel reads one scale for all the weights. Given one for each channel, it loads, and gives zeros.
        products = [layer.outputs[0] for layer in layers if layer.op == "BATCH_MATMUL"]
        self._configure(quantizer, pattern(products), qtyping.QuantGranularity.TENSORWISE)
        if self.io == "float":
            quantizer.update_quantization_recipe(".", qtyping.TFLOperationName.INPUT, algorithm_key="no_quantize")
        statistics = self._statistics(layers, ranges) if ranges else None
        try:
            with warnings.catch_warnings(action="ignore"), stderr_discarded():
                result = quantizer.quantize(statistics, enable_progress_bar=False, enable_progress_report=False)
        except (ValueError, RuntimeError, LookupError, TypeError, AttributeError) as error:
            said = self.rewritten.with_real_names(str(error))
            raise Refused(f"The quantizer refused {self.model.title}: {said} Try --keep-float on that layer.") from None
        return self.rewritten.restore(bytes(result.quantized_model))

    def _statistics(self, layers: Sequence[Layer], ranges: Mapping[int, Range]) -> dict[str, dict[str, Any]]:
        """Return the ranges in the form of the quantizer's own calibration."""
        bounds: dict[int, tuple[Array, Array]] = {}
        for index, (low, high) in ranges.items():
            ones = [1] * len(self.model.graph.tensors[index].shape)
            bounds[index] = np.full(ones, low), np.full(ones, high)
        for layer in layers:
            bound = self._weight_bound(layer, ranges)
            if bound is not None:
                bounds[self.rewritten.weights[layer.position]] = -bound, bound
        return {tag(index): {"min": np.float32(low), "max": np.float32(high)} for index, (low, high) in bounds.items()}

    def _weight_bound(self, layer: Layer, ranges: Mapping[int, Range]) -> Array | None:
        """Return for each channel a bound on the weights that leaves room for the bias."""
        operands = layer.weighted
        if operands is None or operands.bias is None or operands.source not in ranges:
            return None
        axis = WEIGHTED[layer.op].axis
        weights, bias = self.model.constant(operands.weights), self.model.constant(operands.bias)
        if weights is None or bias is None or weights.shape[axis : axis + 1] != (bias.size,):
            return None
        low, high = ranges[operands.source]
        input_scale = (high - low) / (65535 if self.recipe == "int16" else 255)
        other_axes = tuple(other for other in range(weights.ndim) if other != axis)
        largest = np.abs(weights).max(other_axes, keepdims=True)
        return np.asarray(np.maximum(largest, np.abs(bias).reshape(largest.shape) * 127 / (input_scale * _BIAS_STEPS)))
