"""LiteRT's generated classes, and the few facts about them that the classes do not state."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ensue.errors import missing_extra

try:
    from ai_edge_litert import schema_py_generated as tflite
except ModuleNotFoundError:
    raise missing_extra("models", "Working on model files") from None

__all__ = ["CODES", "DTYPES", "OPS", "TYPES", "Weighted", "WEIGHTED", "members", "subgraph_fields", "text", "tflite"]


def members(enumeration: type) -> dict[str, int]:
    return {name: value for name, value in vars(enumeration).items() if not name.startswith("_")}


CODES = members(tflite.BuiltinOperator)
OPS = {code: name for name, code in CODES.items()}
TYPES = {code: name.lower() for name, code in members(tflite.TensorType).items()}
_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
DTYPES: dict[int, np.dtype[Any]] = {code: np.dtype(name) for code, name in TYPES.items() if name in _NUMBERS}


class Weighted(NamedTuple):
    """Where an op finds its operands, and which axis of its weights runs over output channels."""

    source: int
    weights: int
    bias: int
    axis: int


WEIGHTED = {
    "CONV_2D": Weighted(0, 1, 2, axis=0),
    "DEPTHWISE_CONV_2D": Weighted(0, 1, 2, axis=3),
    "FULLY_CONNECTED": Weighted(0, 1, 2, axis=0),
    "TRANSPOSE_CONV": Weighted(2, 1, 3, axis=0),
}


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="backslashreplace")


def subgraph_fields(operator: Any) -> list[tuple[Any, str]]:
    """Return the options and field names by which loops, branches and composites refer to other subgraphs."""
    return [
        (options, field)
        for options in (operator.builtinOptions, operator.builtinOptions2)
        if options is not None
        for field, value in vars(options).items()
        if value is not None and ("subgraph" in field.lower() or field == "calledComputations")
    ]
