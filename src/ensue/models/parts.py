"""A stretch of a model, as a model of its own."""

from __future__ import annotations

from collections.abc import Sequence

from ensue.errors import Mistake
from ensue.models import formats
from ensue.models.model import Layer, Model


def part(model: Model, layers: list[Layer], inputs: list[int], outputs: list[int]) -> Model:
    extracted: Model = formats.for_model(model).extract(model, layers, inputs, outputs)
    return extracted


def cut(model: Model, start: Sequence[str], end: Sequence[str]) -> Model:
    """Return the part between named tensors. No names stand for the model's own inputs or outputs."""
    inputs = list(dict.fromkeys(map(model.find, start)))
    outputs = list(dict.fromkeys(map(model.find, end))) or model.outputs
    given = set(inputs or model.inputs)
    layers, reached = model.upstream(outputs, lambda index: index in given or index in model.inputs)
    if not layers:
        raise Mistake(f"No layer of {model.title} lies before {model.listed(outputs)} and after the part's inputs.")
    unused = [index for index in inputs if index not in reached]
    if unused:
        raise Mistake(f"{model.listed(outputs)} does not depend on {model.listed(unused)}. Start the cut earlier.")
    if not given.issuperset(reached):
        raise Mistake(
            f"The part also needs {model.listed(_bypasses(model, layers, given, outputs))}, which cannot be computed "
            f"from {model.listed(inputs)}. Add that to --from, or cut where the branches have joined."
        )
    return part(model, layers, inputs or [index for index in model.inputs if index in reached], outputs)


def _bypasses(model: Model, layers: list[Layer], given: set[int], outputs: list[int]) -> list[int]:
    """Return the tensors by which other branches enter what follows from `given`."""
    after = set(given)
    entering: list[int] = []
    for layer in layers:
        if after.intersection(layer.inputs):
            entering += model.flowing(layer)
            entering += [index for index in layer.inputs if index in model.sizes_only]
            after.update(layer.outputs)
    return [index for index in dict.fromkeys(entering + outputs) if index not in after]
