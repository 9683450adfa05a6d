"""Bytes to LiteRT's object form of a model, and back."""

from __future__ import annotations

import copy
import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ensue.errors import Mistake
from ensue.models.contents import read_model
from ensue.models.tflite.schema import CODES, DTYPES, subgraph_fields, text, tflite

_IDENTIFIER = b"TFL3"
_MALFORMED = (struct.error, ArithmeticError, AttributeError, IndexError, TypeError, ValueError)


class _Strict(bytes):
    """Slices of a cut file would otherwise come back short, and pass for names or weights."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop > len(self):
            raise IndexError(key)
        return super().__getitem__(key)


class _AlignedBuffer(tflite.BufferT):  # type: ignore[misc]
    """The schema asks for weights on 16-byte borders, which microcontrollers need and the generated code forgets."""

    def Pack(self, builder: Any) -> Any:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)


def read(path: Path) -> Any:
    """Return the checked ModelT in a file of either form."""
    data = read_model(path, "the most that Ensue reads as a model.")
    if data[4:8] != _IDENTIFIER:
        data = _from_json(path, data)
    try:
        flat = unpack(data)
    except _MALFORMED:
        raise Mistake(f"{path} is cut short or damaged: it points outside itself. Copy or export it again.") from None
    fault = next(_faults(flat), None)
    if fault:
        raise Mistake(f"{path} is a damaged model: {fault}. Export it again.")
    return flat


def _from_json(path: Path, data: bytes) -> bytes:
    from ensue.models.tflite import json_form

    source = data.decode(json.detect_encoding(data), errors="replace")
    if not source.lstrip().startswith(("{", "//", "/*")):
        cause = "it has no TFL3 mark and is not JSON" if data else "it is empty"
        raise Mistake(
            f"{path} is not a TFLite model: {cause}. Give an .onnx or .tflite file, or the latter's JSON form."
        )
    try:
        flat = json_form.parse(source)
    except ValueError as error:
        raise Mistake(f"{path} is not the JSON form of a TFLite model: {error}") from None
    try:
        return pack(flat)
    except _MALFORMED as error:
        raise Mistake(f"{path} is not the JSON form of a TFLite model: a value misfits its field ({error})") from None


def unpack(data: bytes) -> Any:
    """Return a ModelT with lists where the file has none, both opcode fields in force, and all weights inside."""
    data = _Strict(data)
    flat = tflite.ModelT.InitFromPackedBuf(data)
    _lists(flat, "operatorCodes", "subgraphs", "buffers", "metadata", "signatureDefs")
    flat.buffers = flat.buffers or [tflite.BufferT()]
    for buffer in flat.buffers:
        if buffer.offset > 1:
            buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
        if buffer.data is not None and not len(buffer.data):
            buffer.data = None
        buffer.offset = buffer.size = 0
    for code in flat.operatorCodes:
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
        code.deprecatedBuiltinCode = min(code.builtinCode, CODES["PLACEHOLDER_FOR_GREATER_OP_CODES"])
    for signature in flat.signatureDefs:
        _lists(signature, "inputs", "outputs")
    for graph in flat.subgraphs:
        _lists(graph, "tensors", "inputs", "outputs", "operators")
        for tensor in graph.tensors:
            _lists(tensor, "shape")
        for operator in graph.operators:
            _lists(operator, "inputs", "outputs", "intermediates")
            offset = operator.largeCustomOptionsOffset
            if offset > 1:
                operator.customOptions = np.frombuffer(data, np.uint8, operator.largeCustomOptionsSize, offset)
            operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
    return flat


def _lists(table: Any, *fields: str) -> None:
    for field in fields:
        value = getattr(table, field)
        setattr(table, field, value.tolist() if isinstance(value, np.ndarray) else value or [])


def pack(flat: Any) -> bytes:
    import flatbuffers

    flat = copy.copy(flat)
    flat.buffers = [_AlignedBuffer(buffer.data) for buffer in flat.buffers or []]
    builder = flatbuffers.Builder(1024)
    builder.Finish(flat.Pack(builder), file_identifier=_IDENTIFIER)
    return bytes(builder.Output())


def _faults(flat: Any) -> Iterator[str]:
    """Yield each reference that leads nowhere, so that no later step has to check."""
    if not flat.subgraphs:
        yield "it has no subgraphs"
    if any(entry.buffer >= len(flat.buffers) for entry in flat.metadata):
        yield "its metadata names a buffer that is not there"
    for graph in flat.subgraphs:
        for index, tensor in enumerate(graph.tensors):
            fault = _tensor_fault(flat, tensor)
            if fault:
                yield f"tensor {text(tensor.name) or index} {fault}"
        if any(not 0 <= index < len(graph.tensors) for index in graph.inputs + graph.outputs):
            yield "an input or output names a tensor that is not there"
        for position, op in enumerate(graph.operators):
            if op.opcodeIndex >= len(flat.operatorCodes):
                yield f"operator {position} has no operator code"
            if any(not -1 <= index < len(graph.tensors) for index in op.inputs + op.outputs + op.intermediates):
                yield f"operator {position} names a tensor that is not there"
            for options, field in subgraph_fields(op):
                if any(not 0 <= index < len(flat.subgraphs) for index in np.ravel(getattr(options, field))):
                    yield f"operator {position} names a subgraph that is not there"
    for signature in flat.signatureDefs:
        if signature.subgraphIndex >= len(flat.subgraphs):
            yield f"signature {text(signature.signatureKey)} names a subgraph that is not there"
        count = len(flat.subgraphs[signature.subgraphIndex].tensors)
        if any(end.tensorIndex >= count for end in signature.inputs + signature.outputs):
            yield f"signature {text(signature.signatureKey)} names a tensor that is not there"


def _tensor_fault(flat: Any, tensor: Any) -> str | None:
    if tensor.buffer >= len(flat.buffers):
        return "names a buffer that is not there"
    data = flat.buffers[tensor.buffer].data
    if data is not None and tensor.type in DTYPES and tensor.sparsity is None:
        needed = math.prod(tensor.shape) * DTYPES[tensor.type].itemsize
        if len(data) < needed or min(tensor.shape, default=0) < 0:
            return f"has {len(data)} bytes where its shape needs {needed}"
    grid = tensor.quantization
    if grid is not None and grid.scale is not None and not np.isfinite(grid.scale).all():
        return "has a scale that is not a number"
    return None
