"""The order in which to suspect layers."""

from __future__ import annotations

import numpy as np

from ensue.models.matching import origin
from ensue.models.model import Layer, Model
from ensue.models.schema import WEIGHTED

_TOLERANCE = 0.05
# Kernels that move stored values without looking at either scale.
_COPYING = ("AVERAGE_POOL_2D", "MAX_POOL_2D", "PAD", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE")


def suspects(
    exact: Model, rough: Model, twins: dict[int, int], errors: dict[int, float]
) -> tuple[list[int], dict[int, str]]:
    """Return the tensors of `errors` from the worst down, and a note on each whose scale misleads the next layer.

    Kernels ignore the scale stored with a bias, and assume input scale × weight scale; others assume that input and
    output share a scale. So a wrong scale also ruins the layer after it, which often shows the larger error. That
    error goes to its cause.
    """
    blamed, notes, sound = dict(errors), {}, set()
    back = {theirs: mine for mine, theirs in twins.items()}
    for index, error in reversed(errors.items()):
        theirs = rough.producer.get(twins[index])
        factor = theirs and _input_misfit(exact, exact.producer[index], rough, theirs)
        if not theirs or not factor:
            continue
        cause = back.get(origin(rough, theirs.inputs[WEIGHTED[theirs.op].source if theirs.op in WEIGHTED else 0]))
        if abs(factor - 1) <= _TOLERANCE:
            sound.add(cause)
        elif cause is not None and cause in blamed and (theirs.op in WEIGHTED or index in sound):
            blamed[cause] = max(blamed[cause], error)
            notes[cause] = f"its scale is {factor:.3g} times the one that the next layer was built for"
    # The sort is stable, so a cause stays ahead of the layer whose error it took on.
    return sorted(blamed, key=lambda index: -blamed[index]), notes


def _input_misfit(exact: Model, mine: Layer, rough: Model, theirs: Layer) -> float | None:
    """Return a layer's input scale over the one that it assumes, or None if that cannot be told."""
    if theirs.op in _COPYING:
        source, result = rough.grids[theirs.inputs[0]], rough.grids[theirs.outputs[0]]
        return float(np.max(source.scale) / np.max(result.scale)) if source and result else None
    places = WEIGHTED.get(theirs.op)
    if places is None or mine.op != theirs.op or len(theirs.inputs) <= places.bias or len(mine.inputs) < 2:
        return None
    source, weights, bias = (rough.grids[theirs.inputs[place]] for place in places[:3])
    wanted, stored = exact.constant(mine.inputs[places.weights]), rough.constant(theirs.inputs[places.weights])
    if not (source and weights and bias) or wanted is None or stored is None or wanted.shape != stored.shape:
        return None
    if abs(np.sum(wanted * (stored - wanted))) > _TOLERANCE * np.sum(wanted**2):
        return None  # The weights' own scale is off, which is this layer's fault.
    return float(np.max(source.scale) * np.max(weights.scale) / np.max(bias.scale))
