"""A model in LiteRT's interpreter."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ensue.errors import Mistake
from ensue.models import flatbuffer
from ensue.models.grid import Array
from ensue.models.model import Model
from ensue.models.samples import Batch
from ensue.models.schema import DTYPES

_RESOLVERS = {"xnnpack": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}


class Refused(Mistake):
    """The runtime cannot load or run a model."""


class Runtime:
    """Runs each batch from a clean state.

    `keep` names tensors to read besides the outputs. They are made outputs too, for otherwise their memory is reused.
    That can stop the runtime from fusing layers, so figures about the outputs alone come from a Runtime without it.
    """

    def __init__(self, model: Model, kernels: str, keep: Sequence[int] = ()) -> None:
        self.model, self.kernels = model, kernels
        flat, graph = copy.copy(model.flat), copy.copy(model.graph)
        graph.outputs = graph.outputs + sorted({*keep} - {*graph.outputs})
        flat.subgraphs = [graph, *flat.subgraphs[1:]]
        self.content = flatbuffer.pack(flat)
        # Resetting reaches variable tensors only. Resource variables last as long as their interpreter.
        self.has_resources = any(layer.op == "VAR_HANDLE" for layer in model.layers)
        self.has_state = any(tensor.isVariable for tensor in model.tensors)
        self.interpreter: Any = None
        self.shapes: list[tuple[int, ...]] = []

    def run(self, feeds: Sequence[Array], batch: Batch) -> None:
        """Run on values in the inputs' own types; `batch` is named if that fails."""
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
            raise self._refusal(f"run {self.model.title} on {batch}", error) from None

    def run_real(self, feeds: Sequence[Array], batch: Batch) -> None:
        """Run on values in dequantized units."""
        model = self.model
        stored = [
            grid.stored(feed) if (grid := model.grids[index]) else feed.astype(DTYPES[model.tensors[index].type])
            for index, feed in zip(model.inputs, feeds, strict=True)
        ]
        self.run(stored, batch)

    def real(self, index: int) -> Array:
        """Return a tensor of the last run, in dequantized units."""
        try:
            values: Array = self.interpreter.get_tensor(index)
        except ValueError as error:
            raise self._refusal(f"compute {self.model.names[index]} of {self.model.title}", error) from None
        return grid.real(values) if (grid := self.model.grids[index]) else values

    def _start(self, shapes: list[tuple[int, ...]]) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        resolver = OpResolverType[_RESOLVERS[self.kernels]]
        try:
            with hushed():
                self.interpreter = Interpreter(model_content=self.content, experimental_op_resolver_type=resolver)
                for index, shape in zip(self.model.inputs, shapes, strict=True):
                    if list(shape) != self.model.tensors[index].shape:
                        self.interpreter.resize_tensor_input(index, shape)
                self.interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise self._refusal(f"load {self.model.title}", error) from None
        self.shapes = shapes

    def _refusal(self, attempt: str, error: Exception) -> Refused:
        said = " ".join(str(error).split())
        for layer in self.model.layers:
            kind, _, name = layer.op.partition(":")
            if (kind == "CUSTOM" and name in said) or kind.startswith("UNKNOWN"):
                return Refused(
                    f"LiteRT cannot {attempt}: layer {self.model.listed(layer.outputs)} uses the unsupported "
                    f"{'custom op ' + name if name else 'op ' + kind}. Take the parts around it with `ensue model cut`."
                )
        return Refused(f"LiteRT cannot {attempt} with the {self.kernels} kernels: {said or 'it gives no reason'}")


@contextmanager
def hushed() -> Iterator[None]:
    """LiteRT announces its delegate on descriptor 2 and has no switch for that. Its errors are in its exceptions."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def not_a_number(model: Model, index: int, batch: Batch, value: str = "NaN") -> Mistake:
    return Mistake(
        f"On {batch} (counted from 0), {model.title} gives {value} in tensor {model.names[index]}. "
        "Drop that sample, or mend the model."
    )
