"""The types and shapes of an ONNX graph's tensors, which files need not state."""

from __future__ import annotations

import re
from typing import Any

from ensue.models.onnx.file import Document
from ensue.models.onnx.runtime import open_session
from ensue.models.onnx.schema import onnx


def infer(document: Document) -> dict[str, Any]:
    """Return a ValueInfoProto for each computed tensor and input whose type can be told."""
    proto = document.copy().proto
    graph = proto.graph
    # What a file states goes stale when someone frees its batch axis, so it is used only where nothing else is known.
    stated = {value.name: value for value in document.proto.graph.value_info}
    del graph.value_info[:]
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        inferred = graph
    found = {value.name: value for value in (*inferred.value_info, *graph.output, *graph.input) if _has_type(value)}
    unknown = [name for node in graph.node for name in node.output if name and name not in found]
    if unknown:
        found = stated | _from_runtime(Document(proto, document.weights), unknown) | found
    return found


def _has_type(value: Any) -> bool:
    kind = value.type.WhichOneof("value")
    return kind is not None and (kind != "tensor_type" or bool(value.type.tensor_type.elem_type))


def _from_runtime(document: Document, names: list[str]) -> dict[str, Any]:
    """The library `onnx` does not know ONNX Runtime's own ops, nor so what follows them. The runtime does."""
    try:
        outputs = open_session(document, names, "reference", one_thread=True).get_outputs()
    except Exception:
        return {}  # A model that cannot run can still be inspected and cut. Running it reports the cause.
    found = {}
    for output in outputs:
        element = re.fullmatch(r"tensor\((\w+)\)", output.type)
        if element:
            code = onnx.TensorProto.DataType.Value(element[1].upper())
            # The runtime gives an empty shape both for a scalar and where it knows nothing.
            found[output.name] = onnx.helper.make_tensor_value_info(output.name, code, output.shape or None)
    return found
