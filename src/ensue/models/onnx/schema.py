"""The ONNX libraries, and the few facts about ONNX's structures that several modules need."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ensue.errors import missing_extra

try:
    import onnx
    import onnxruntime
except ModuleNotFoundError:
    raise missing_extra("onnx", "Working on ONNX files") from None

__all__ = ["DTYPES", "attribute", "is_standard", "onnx", "onnxruntime", "reads", "subgraphs", "type_name"]

_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
DTYPES: dict[int, np.dtype[Any]] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): np.dtype(name) for name in _NUMBERS
}


def type_name(code: int) -> str:
    if code in DTYPES:
        return DTYPES[code].name
    if code and code in onnx.TensorProto.DataType.values():
        return str(onnx.TensorProto.DataType.Name(code)).lower()
    return "unknown"


def is_standard(domain: str) -> bool:
    return domain in ("", "ai.onnx")


def attribute(node: Any, name: str, default: Any) -> Any:
    for one in node.attribute:
        if one.name == name:
            return onnx.helper.get_attribute_value(one)
    return default


def subgraphs(node: Any) -> Iterator[Any]:
    """Yield the bodies of a branch or a loop."""
    for one in node.attribute:
        if one.HasField("g"):
            yield one.g
        yield from one.graphs


def reads(node: Any) -> list[str]:
    """Return the names of a node's inputs, and of the outer tensors that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)] + [value.name for value in graph.output]
        names += [name for name in used if name not in own]
    return names
