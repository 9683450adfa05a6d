"""Quantized ONNX models, made by ONNX Runtime's quantizers."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantizationMode, QuantType, TensorsData
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
from onnxruntime.quantization.quant_utils import add_infer_metadata

from ensue.models.interface import Quantizer, Range, Refused
from ensue.models.model import Layer
from ensue.models.onnx import workarounds
from ensue.models.onnx.file import Document, lightened, replace_all, sort_nodes
from ensue.models.onnx.graph import OnnxModel
from ensue.models.onnx.grouping import COPYING_OPS
from ensue.models.onnx.schema import attribute, is_standard

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# The ops that ONNX Runtime can run on integers. The quantizer knows more, but rounding around those gains nothing.
_STATIC_OPS = (*_PRODUCTS, "Add", "Concat", "Gather", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax")
_FOLLOWING_OPS = (*COPYING_OPS, "Clip", "Relu", "Resize", "Split")
_BLOCK_SIZES = {4: 32, 8: 128}  # How many weights share a scale, by their bits.


class _OnnxQuantizer(Quantizer):
    """What the recipes have in common: the copy that a quantizer works on, and the tidying after it."""

    def __init__(self, model: OnnxModel) -> None:
        self.model = model

    @abstractmethod
    def _has_form(self, layer: Layer) -> bool: ...

    @abstractmethod
    def _quantize(self, document: Document, layers: Sequence[Layer], ranges: Mapping[int, Range]) -> Any:
        """Return the quantized ModelProto. `document` may be changed."""

    def supports(self, layer: Layer) -> bool:
        model = self.model
        if not is_standard(model.node(layer).domain) or not self._has_form(layer):
            return False
        constants = [model.constant(index) for index in layer.inputs if model.is_float(index)]
        return model.is_float(layer.outputs[0]) and all(one is None or np.isfinite(one).all() for one in constants)

    def build(self, layers: Sequence[Layer], ranges: Mapping[int, Range]) -> OnnxModel:
        source = self.model
        document = source.document.copy()
        graph = document.proto.graph
        needed = {source.names[index] for layer in layers for index in layer.inputs}
        for initializer in graph.initializer:
            if initializer.name in needed:
                document.take_in(initializer)
        graph.value_info.extend(
            source.types[name] for node in graph.node for name in node.output if name in source.types
        )
        add_infer_metadata(document.proto)  # This stops the quantizer from inferring them again through a file.
        try:
            with _logging_disabled():
                proto = self._quantize(document, layers, ranges)
        except (ValueError, RuntimeError, LookupError, TypeError, AssertionError) as error:
            raise Refused(f"The quantizer refused {source.title}: {error} Try --keep-float on that layer.") from None
        del proto.graph.value_info[:]
        replace_all(proto.metadata_props, list(source.document.proto.metadata_props))
        title = f"the quantized form of {source.title}"
        sort_nodes(proto.graph, title)
        result = lightened(proto, source.document.weights)
        workarounds.join_equal_initializers(result)
        return OnnxModel(result, title)

    def _is_stored(self, index: int | None) -> bool:
        return index is not None and self.model.tensors[index].stored_bytes is not None and self.model.is_float(index)

    def _names(self, layers: Sequence[Layer]) -> list[str]:
        return [self.model.node(layer).name for layer in layers]


class StaticQuantizer(_OnnxQuantizer):
    """The QDQ form: int8 weights with a scale for each channel, and activations on calibrated ranges."""

    def __init__(self, model: OnnxModel, recipe: str, io: str) -> None:
        super().__init__(model)
        self.io = io
        if recipe == "int16":
            self.activations = QuantType.QUInt16
        elif io == "int8":
            self.activations = QuantType.QInt8
        else:
            # On x86, ONNX Runtime leaves many ops with signed activations in float. ResNet-18 took 2.7 times as long.
            self.activations = QuantType.QUInt8

    def follows_input(self, layer: Layer) -> bool:
        return layer.op in _FOLLOWING_OPS or (layer.op == "Gather" and not self._is_stored(layer.operands[0]))

    def _has_form(self, layer: Layer) -> bool:
        if layer.op == "Clip":
            return self._clips_around_zero(layer)
        if layer.weighted is not None and layer.op != "MatMul":
            operands = [index for index in (layer.weighted.weights, layer.weighted.bias) if index is not None]
            return all(map(self._is_stored, operands)) and self._has_bias_per_channel(layer)
        return layer.op in _STATIC_OPS or layer.op in _FOLLOWING_OPS

    def _clips_around_zero(self, layer: Layer) -> bool:
        """The quantizer drops a Clip and lets the range do its work, but every range holds zero."""
        for limit, sign in zip(layer.operands[1:], (-1, 1), strict=False):
            if limit is not None:
                values = self.model.constant(limit)
                if values is None or values * sign < 0:
                    return False
        return True

    def _has_bias_per_channel(self, layer: Layer) -> bool:
        """The quantizer gives the bias the scales of the weights, which fit only if it has a value for each."""
        assert layer.weighted is not None
        if layer.weighted.bias is None:
            return True
        weights, bias = (
            self.model.tensors[index].shape or () for index in (layer.weighted.weights, layer.weighted.bias)
        )
        channels_first = layer.op == "Conv" or attribute(self.model.node(layer), "transB", 0)
        return bias == (weights[0 if channels_first else 1],)

    def _quantize(self, document: Document, layers: Sequence[Layer], ranges: Mapping[int, Range]) -> Any:
        model = self.model
        named = {model.names[index]: tuple(np.array(end, np.float32) for end in ends) for index, ends in ranges.items()}
        quantizer = _qdq_quantizer(document.proto, QuantType.QInt8, self.activations, named)
        quantizer.nodes_to_quantize = set(self._names(layers))
        quantizer.op_types_to_quantize = {layer.op for layer in layers}
        ends = [model.names[index] for index in (*model.inputs, *model.outputs) if model.is_float(index)]
        if self.io != "float":
            for name in ends:
                quantizer.quantize_activation_tensor(name)
        proto = quantizer.quantize_model()
        float_nodes = {node.name for node in model.document.proto.graph.node} - set(self._names(layers))
        workarounds.keep_float_paths(proto.graph, float_nodes, float_outputs=self.io == "float")
        if self.io != "float":
            workarounds.make_ends_int8(proto.graph, set(ends))
        workarounds.shield_float_weights(proto.graph, float_nodes)
        return proto


class DynamicQuantizer(_OnnxQuantizer):
    """Weights in 8 bits, and activations quantized on the range that they have in each run."""

    def _has_form(self, layer: Layer) -> bool:
        if layer.op == "Gather":
            return self._is_stored(layer.operands[0])
        if layer.op == "Gemm" and not _is_plain_gemm(self.model.node(layer)):
            return False
        if layer.op == "Conv":
            return all(map(self._is_stored, layer.inputs[1:]))
        if layer.op == "LSTM":
            return all(map(self._is_stored, layer.operands[1:3]))
        return layer.op in ("Gemm", "MatMul") and self._is_stored(layer.operands[1])

    def _quantize(self, document: Document, layers: Sequence[Layer], ranges: Mapping[int, Range]) -> Any:
        return _quantize_dynamically(document, _with_split_gemms(self._names(layers)))


class WeightQuantizer(_OnnxQuantizer):
    """Weights in 8 or 4 bits, and float activations. Tables that Gather reads get 8 bits."""

    def __init__(self, model: OnnxModel, bits: int) -> None:
        super().__init__(model)
        self.bits = bits

    def _has_form(self, layer: Layer) -> bool:
        if layer.op == "Gather":
            return self._is_stored(layer.operands[0])
        if layer.op == "Gemm" and not _is_plain_gemm(self.model.node(layer)):
            return False
        if layer.weighted is None or not self._is_stored(layer.weighted.weights):
            return False
        return layer.op != "MatMul" or len(self.model.tensors[layer.weighted.weights].shape or ()) == 2

    def _quantize(self, document: Document, layers: Sequence[Layer], ranges: Mapping[int, Range]) -> Any:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        # This step also turns each Gemm into a MatMul, which is the only product that has a kernel for small weights.
        proto = _quantize_dynamically(document, self._names([layer for layer in layers if layer.op == "Gather"]))
        products = _with_split_gemms(self._names([layer for layer in layers if layer.op in ("Gemm", "MatMul")]))
        others = [node.name for node in proto.graph.node if node.name not in products]
        others += [node.name for node in workarounds.inner_nodes(proto.graph)]
        MatMulNBitsQuantizer(proto, self.bits, _BLOCK_SIZES[self.bits], nodes_to_exclude=others).process()
        quantizer = _qdq_quantizer(proto, QuantType.QInt4 if self.bits == 4 else QuantType.QInt8, QuantType.QUInt8, {})
        for layer in layers:
            if layer.op in ("Conv", "ConvTranspose"):
                axis = 0 if layer.op == "Conv" else 1
                quantizer.quantize_weight_tensor_per_channel(self.model.names[layer.inputs[1]], axis)
        proto = quantizer.quantize_model()
        if self.bits == 4:
            proto.ir_version = max(proto.ir_version, 10)  # The first with 4-bit tensors.
        return proto


def _qdq_quantizer(proto: Any, weights: Any, activations: Any, ranges: dict[str, Any]) -> Any:
    """Return a quantizer that has not been given any node to convert yet."""
    return QDQQuantizer(
        proto,
        per_channel=True,
        reduce_range=False,
        weight_qType=weights,
        activation_qType=activations,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=[],
        extra_options={"QDQOpTypePerChannelSupportToAxis": {"MatMul": -1}},
    )


def _quantize_dynamically(document: Document, names: list[str]) -> Any:
    for initializer in document.proto.graph.initializer:
        document.take_in(initializer)  # This quantizer passes the model through a file.
    quantizer = ONNXQuantizer(
        document.proto,
        per_channel=True,
        reduce_range=False,
        mode=QuantizationMode.IntegerOps,
        static=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=None,
        nodes_to_quantize=names,
        nodes_to_exclude=[],
        op_types_to_quantize=["Conv", "Gather", "LSTM", "MatMul"] if names else [],
        extra_options={"MatMulConstBOnly": True},
    )
    return quantizer.quantize_model()


def _is_plain_gemm(node: Any) -> bool:
    """The quantizer can split only these into a MatMul and an Add."""
    return [attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)] == [1, 1, 0]


def _with_split_gemms(names: list[str]) -> list[str]:
    """Add the names that the quantizer gives to the MatMul that it makes of a Gemm."""
    return names + [f"{name}_MatMul" for name in names]


@contextmanager
def _logging_disabled() -> Iterator[None]:
    """The quantizers write their advice to the root logger."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
