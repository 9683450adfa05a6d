"""Makes a model for any batch size from two that were converted for fixed sizes.

With an unknown size the converter recognises few patterns: a softmax becomes dozens of operators, which the quantizer
cannot take. But LiteRT works out shapes as it runs, so a model for one size serves for all once its constants no longer
hold that size. Those constants are the ones in which the two models differ.
"""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

SIZES = (5, 7)

_Code = schema.BuiltinOperator
# The operators that take the shape of their result, and which of their inputs it is.
_SHAPE_INPUT = {_Code.RESHAPE: 1, _Code.BROADCAST_TO: 1, _Code.TRANSPOSE_CONV: 0}
_INTEGERS = {schema.TensorType.INT32: np.int32, schema.TensorType.INT64: np.int64}


class _DependsOnSize(Exception):
    """The models differ in a way that cannot be left to the runtime."""


def generalised(first: bytes, second: bytes) -> bytes | None:
    """Take the models for the two `SIZES`. Return None if the size matters to more than shapes, as for a mean."""
    model, other = map(flatbuffer_utils.read_model_from_bytearray, (first, second))
    try:
        _require(len(model.subgraphs) == len(other.subgraphs))
        _require(list(map(_packed, model.operatorCodes)) == list(map(_packed, other.operatorCodes)))
        for number in range(len(model.subgraphs)):
            _Subgraph(model, other, number).generalise()
    except _DependsOnSize:
        return None
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _require(condition: object) -> None:
    if not condition:
        raise _DependsOnSize


def _packed(table: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(table.Pack(builder))
    return bytes(builder.Output())


def _for_one_sample(first: Any, second: Any) -> tuple[Any, Any]:
    """Given a shape at the two sizes, return it at size 1, and which of its lengths grow with the size."""
    first, second = np.array(first, np.int64), np.array(second, np.int64)
    _require(first.shape == second.shape)
    grows = first != second
    _require(np.array_equal(first[grows] * SIZES[1], second[grows] * SIZES[0]))
    return np.where(grows, first // SIZES[0], first), grows


class _Subgraph:
    """Edits one subgraph of the first model, by comparing it with the same one of the second."""

    def __init__(self, model: Any, other: Any, number: int) -> None:
        self._model, self._other, self._number = model, other, number
        self._graph, self._twin = model.subgraphs[number], other.subgraphs[number]
        self._operators: list[Any] = []  # the new list
        self._size: int | None = None  # the tensor that holds the batch size, once an operator computes it
        self._lengths: dict[int, Any] = {}  # the shapes, at the first size, of the tensors that are no constants
        self._shapes: dict[tuple[int, ...], int] = {}

    def generalise(self) -> None:
        graph, twin = self._graph, self._twin
        _require((graph.inputs, graph.outputs) == (twin.inputs, twin.outputs))
        _require(len(graph.operators) == len(twin.operators))
        pairs = dict(zip(graph.inputs or [], twin.inputs or [], strict=True))
        constants = []
        for operator, same in zip(graph.operators, twin.operators, strict=True):
            _require(_without_tensors(operator) == _without_tensors(same) and len(operator.inputs) == len(same.inputs))
            differing = []
            for position, (index, twin_index) in enumerate(zip(operator.inputs, same.inputs, strict=True)):
                if index in pairs or index < 0:
                    _require(pairs.get(index, -1) == twin_index)
                elif not self._equal_constants(index, twin_index):
                    differing.append(position)
            constants.append(differing)
            pairs.update(zip(operator.outputs, same.outputs, strict=True))
        _require(all(index in pairs or self._equal_constants(index, index) for index in graph.outputs))
        self._lengths = {index: graph.tensors[index].shape for index in pairs}
        for index, twin_index in pairs.items():
            self._set_shape(graph.tensors[index], graph.tensors[index].shape, twin.tensors[twin_index].shape)
        for operator, same, differing in zip(graph.operators, twin.operators, constants, strict=True):
            for position in differing:
                operator.inputs[position] = self._replacement(operator, same, position)
            self._operators.append(operator)
        graph.operators = self._operators
        self._drop_unused_tensors()

    def _equal_constants(self, index: int, twin_index: int) -> bool:
        tensor, twin = self._graph.tensors[index], self._twin.tensors[twin_index]
        data, twin_data = self._model.buffers[tensor.buffer].data, self._other.buffers[twin.buffer].data
        return tensor.shape == twin.shape and np.array_equal(data, twin_data)

    @staticmethod
    def _set_shape(tensor: Any, first: Any, second: Any) -> None:
        shape, grows = _for_one_sample(first or [], second or [])
        if grows.any():
            tensor.shape, tensor.shapeSignature = shape.tolist(), np.where(grows, -1, shape).tolist()

    def _replacement(self, operator: Any, same: Any, position: int) -> int:
        """Return a tensor to take the place of a constant that depends on the size."""
        code = flatbuffer_utils.get_builtin_code_from_operator_code(self._model.operatorCodes[operator.opcodeIndex])
        tensor, twin = self._graph.tensors[operator.inputs[position]], self._twin.tensors[same.inputs[position]]
        if tensor.shape != twin.shape:
            return self._repeated(tensor, twin)
        _require(tensor.type in _INTEGERS)
        first, second = _integers(self._model, tensor), _integers(self._other, twin)
        one, grows = _for_one_sample(first, second)
        if code == _Code.RESHAPE and grows.sum() == 1:
            return self._constant(np.where(grows, -1, one), tensor.type)
        if _SHAPE_INPUT.get(code) == position:
            return self._computed_shape(one, grows)
        # What is left must be a slice that takes the whole of each axis that grows.
        _require(code in (_Code.SLICE, _Code.STRIDED_SLICE) and position == 2 and operator.inputs[0] in self._lengths)
        lengths = np.array(self._lengths[operator.inputs[0]])
        _require(len(lengths) == len(first) and np.array_equal(first[grows], lengths[grows]))
        whole = self._twin.tensors[same.inputs[0]].shape
        _require(np.array_equal(second[grows], np.array(whole)[grows]))
        if code == _Code.SLICE:
            return self._constant(np.where(grows, -1, one), tensor.type)
        operator.builtinOptions.endMask |= sum(1 << int(axis) for axis in np.flatnonzero(grows))
        return self._constant(np.where(grows, 0, one), tensor.type)

    def _repeated(self, tensor: Any, twin: Any) -> int:
        """The converter folds `jnp.zeros((batch, 4))` and the like into a constant. This repeats one row instead."""
        one, grows = _for_one_sample(tensor.shape, twin.shape)
        first = _bytes(self._model, tensor).reshape(*tensor.shape, -1)
        second = _bytes(self._other, twin).reshape(*twin.shape, -1)
        part = first[tuple(slice(1) if axis_grows else slice(None) for axis_grows in grows)]
        _require((first == part).all() and (second == part).all())
        row = self._tensor(part.shape[:-1], tensor.type, part.tobytes())
        result = self._computed(_Code.BROADCAST_TO, [row, self._computed_shape(one, grows)], one, tensor.type)
        self._set_shape(self._graph.tensors[result], tensor.shape, twin.shape)
        return result

    def _computed_shape(self, one: Any, grows: Any) -> int:
        """Return a tensor that holds a shape, computed from the batch size when the model runs."""
        key = (*one.tolist(), *grows.tolist())
        if key not in self._shapes:
            factors, fixed = self._constant(np.where(grows, one, 0)), self._constant(np.where(grows, 0, one))
            growing = self._computed(_Code.MUL, [self._batch_size(), factors], one.shape)
            self._shapes[key] = self._computed(_Code.ADD, [growing, fixed], one.shape)
        return self._shapes[key]

    def _batch_size(self) -> int:
        if self._size is None:
            tensors = self._graph.tensors
            batched = [one for one in self._graph.inputs if (tensors[one].shapeSignature or [0])[0] == -1]
            batched = [one for one in batched if tensors[one].shape[0] == 1]
            _require(batched)
            shape = self._computed(_Code.SHAPE, batched[:1], [len(tensors[batched[0]].shape)])
            self._size = self._computed(_Code.SLICE, [shape, self._constant([0]), self._constant([1])], [1])
        return self._size

    def _tensor(self, shape: Any, kind: int, data: bytes | None = None) -> int:
        name = f"batch_{self._number}_{len(self._graph.tensors)}".encode()
        self._model.buffers.append(schema.BufferT(data=None if data is None else np.frombuffer(data, np.uint8)))
        buffer = len(self._model.buffers) - 1
        self._graph.tensors.append(schema.TensorT(list(map(int, shape)), kind, buffer, name, hasRank=True))
        return len(self._graph.tensors) - 1

    def _constant(self, values: Any, kind: int = schema.TensorType.INT32) -> int:
        return self._tensor([len(values)], kind, np.array(values, _INTEGERS[kind]).tobytes())

    def _computed(self, code: int, inputs: list[int], shape: Any, kind: int = schema.TensorType.INT32) -> int:
        """Add an operator, and return its result."""
        codes = list(map(flatbuffer_utils.get_builtin_code_from_operator_code, self._model.operatorCodes))
        if code not in codes:
            codes.append(code)
            old_code = min(code, _Code.PLACEHOLDER_FOR_GREATER_OP_CODES)
            version = 2 if code == _Code.BROADCAST_TO else 1  # It has no first version.
            self._model.operatorCodes.append(schema.OperatorCodeT(old_code, version=version, builtinCode=code))
        operator = schema.OperatorT(codes.index(code), inputs, [self._tensor(shape, kind)])
        if code in _OPTIONS:
            operator.builtinOptionsType, operator.builtinOptions = _OPTIONS[code]
        self._operators.append(operator)
        return int(operator.outputs[0])

    def _drop_unused_tensors(self) -> None:
        graph = self._graph
        lists = [graph.inputs, graph.outputs]
        for operator in graph.operators:
            lists += [operator.inputs, operator.outputs, operator.intermediates]
        used = sorted({index for indices in lists for index in indices or [] if index >= 0})
        new_index = {old: new for new, old in enumerate(used)} | {-1: -1}
        graph.tensors = [graph.tensors[index] for index in used]
        for indices in filter(None, lists):
            indices[:] = [new_index[index] for index in indices]
        for signature in self._model.signatureDefs or []:
            if signature.subgraphIndex == self._number:
                for end in (*signature.inputs, *signature.outputs):
                    end.tensorIndex = new_index[end.tensorIndex]


_OPTIONS = {
    _Code.SHAPE: (schema.BuiltinOptions.ShapeOptions, schema.ShapeOptionsT(schema.TensorType.INT32)),
    _Code.MUL: (schema.BuiltinOptions.MulOptions, schema.MulOptionsT()),
    _Code.ADD: (schema.BuiltinOptions.AddOptions, schema.AddOptionsT()),
}


def _without_tensors(operator: Any) -> tuple[Any, ...]:
    options = [_packed(one) for one in (operator.builtinOptions, operator.builtinOptions2) if one is not None]
    return operator.opcodeIndex, options, operator.customOptions


def _bytes(model: Any, tensor: Any) -> Any:
    data = model.buffers[tensor.buffer].data
    _require(data is not None)
    return np.frombuffer(data, np.uint8)


def _integers(model: Any, tensor: Any) -> Any:
    _require(len(tensor.shape or []) == 1)
    return _bytes(model, tensor).view(_INTEGERS[tensor.type])
