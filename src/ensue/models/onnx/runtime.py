"""A graph in ONNX Runtime, on the CPU."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ensue.models.grid import Array
from ensue.models.interface import Refused, Runtime
from ensue.models.model import Model
from ensue.models.onnx.file import Document
from ensue.models.onnx.schema import onnxruntime

LEVELS = {
    "optimized": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
    "reference": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
}
_FATAL_ONLY = 4  # Its errors are in its exceptions too.


def open_session(document: Document, keep: Iterable[str], kernels: str, one_thread: bool) -> Any:
    """Load a graph with the tensors `keep` as further outputs. The document must outlive the session."""
    proto = document.copy().proto
    outputs = {value.name for value in proto.graph.output}
    for name in dict.fromkeys(keep):
        if name not in outputs:
            proto.graph.output.add(name=name)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = LEVELS[kernels]
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = 1 if one_thread else _thread_count()
    # Two models take turns here, and the idle threads of one would take the cores from the other.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    weights = [onnxruntime.OrtValue.ortvalue_from_numpy(values) for values in document.weights.values()]
    if weights:
        options.add_external_initializers(list(document.weights), weights)
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def _thread_count() -> int:
    """Left to itself, ONNX Runtime takes all the machine's cores, whatever this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal():
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


class OnnxRuntime(Runtime):
    """ONNX Runtime's errors have no common class below Exception, so that is what is caught."""

    def __init__(self, model: Model, document: Document, kernels: str, keep: Sequence[int], one_thread: bool) -> None:
        self.model = model
        self.document = document
        wanted = dict.fromkeys([*model.outputs, *keep])
        self.fetched = [index for index in wanted if index not in model.inputs]
        self.names = [model.names[index] for index in self.fetched]
        self.values: dict[int, Array] = {}
        try:
            self.session = open_session(document, self.names, kernels, one_thread)
        except Exception as error:
            raise self._refusal(f"load {model.title}", error) from None

    def run(self, feeds: Sequence[Array], subject: str) -> None:
        self.values = dict(zip(self.model.inputs, feeds, strict=True))
        try:
            results = self.session.run(self.names, {self.model.names[i]: feed for i, feed in self.values.items()})
        except Exception as error:
            raise self._refusal(f"run {self.model.title} on {subject}", error) from None
        self.values.update(zip(self.fetched, results, strict=False))

    def stored(self, index: int) -> Array:
        return self.values[index]

    def _refusal(self, attempt: str, error: Exception) -> Refused:
        said = " ".join(str(error).split())
        unknown = re.search(r"(\w+)\(-?\d+\) is not a registered function/op|No Op registered for (\w+)", said)
        for layer in self.model.layers:
            if unknown and layer.op in unknown.groups():
                return Refused(
                    f"ONNX Runtime cannot {attempt}: layer {self.model.listed(layer.outputs)} uses the unknown op "
                    f"{layer.op}. Take the parts around it with `ensue model cut`."
                )
        said = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", said)
        return Refused(f"ONNX Runtime cannot {attempt}: {said}")
