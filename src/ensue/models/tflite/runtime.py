"""A model in LiteRT's interpreter."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ensue.models.grid import Array, Shape
from ensue.models.interface import Refused, Runtime
from ensue.models.tflite import flatbuffer
from ensue.models.tflite.graph import TfliteModel

RESOLVERS = {"xnnpack": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}


class LiteRuntime(Runtime):
    """The tensors to keep are made outputs, for otherwise their memory is reused."""

    model: TfliteModel

    def __init__(self, model: TfliteModel, kernels: str, keep: Sequence[int] = ()) -> None:
        self.model = model
        # XNNPACK reads sparse weights as if they were dense, unless a DENSIFY comes first.
        self.kernels = "builtin" if kernels == "xnnpack" and _computes_on_sparse_weights(model) else kernels
        flat, graph = copy.copy(model.flat), copy.copy(model.graph)
        graph.outputs = graph.outputs + sorted(set(keep) - set(graph.outputs))
        flat.subgraphs = [graph, *flat.subgraphs[1:]]
        self.content = flatbuffer.pack(flat)
        # Resetting reaches variable tensors only. Resource variables last as long as their interpreter.
        self.has_resources = any(layer.op == "VAR_HANDLE" for layer in model.layers)
        self.has_state = any(tensor.isVariable for tensor in graph.tensors)
        self.interpreter: Any = None
        self.shapes: list[Shape] = []

    def run(self, feeds: Sequence[Array], subject: str) -> None:
        shapes = [feed.shape for feed in feeds]
        if self.interpreter is None or self.has_resources or shapes != self.shapes:
            self._start(shapes)
        try:
            if self.has_state:
                self.interpreter.reset_all_variables()
            for index, feed in zip(self.model.inputs, feeds, strict=True):
                self.interpreter.set_tensor(index, feed)
            self.interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise self._refusal(f"run {self.model.title} on {subject}", error) from None

    def stored(self, index: int) -> Array:
        try:
            values: Array = self.interpreter.get_tensor(index)
        except ValueError as error:
            raise self._refusal(f"compute {self.model.names[index]} of {self.model.title}", error) from None
        return values

    def _start(self, shapes: list[Shape]) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        resolver = OpResolverType[RESOLVERS[self.kernels]]
        try:
            with stderr_discarded():
                self.interpreter = Interpreter(model_content=self.content, experimental_op_resolver_type=resolver)
                for index, shape in zip(self.model.inputs, shapes, strict=True):
                    if shape != self.model.tensors[index].usual_shape:
                        self.interpreter.resize_tensor_input(index, shape)
                self.interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise self._refusal(f"load {self.model.title}", error) from None
        self.shapes = shapes

    def _refusal(self, attempt: str, error: Exception) -> Refused:
        said = " ".join(str(error).split())
        for layer in self.model.layers:
            kind, _, name = layer.op.partition(":")
            if kind == "CUSTOM" and name in said:
                unsupported = f"custom op {name}"
            elif kind.startswith("UNKNOWN"):
                unsupported = f"op {kind}"
            else:
                continue
            return Refused(
                f"LiteRT cannot {attempt}: layer {self.model.listed(layer.outputs)} uses the unsupported "
                f"{unsupported}. Take the parts around it with `ensue model cut`."
            )
        return Refused(f"LiteRT cannot {attempt} with the {self.kernels} kernels: {said or 'it gives no reason'}")


def _computes_on_sparse_weights(model: TfliteModel) -> bool:
    read = [index for layer in model.layers if layer.weighted for index in layer.inputs]
    return any(model.graph.tensors[index].sparsity is not None for index in read)


@contextmanager
def stderr_discarded() -> Iterator[None]:
    """LiteRT announces its delegate on descriptor 2 and has no switch for that. Its errors are in its exceptions."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
