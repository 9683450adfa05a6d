"""Signs that samples are not in the range that a model was made for, such as pixels of 0 to 255 in place of 0 to 1."""

from __future__ import annotations

import math
from itertools import islice

import numpy as np

from ensue.models import formats
from ensue.models.grid import Array, Grid
from ensue.models.model import Layer, Model, Role
from ensue.models.parts import part
from ensue.models.samples.batch import Batch
from ensue.models.samples.feeds import Samples

_BATCHES_CHECKED = 16
_MOST_OUTSIDE = 0.05
_LEAST_USED = 1 / 16
# In trained models, the first layer's products and its bias are of a similar size. The usual mistakes change the
# products by a factor of 58 to 255.
_MOST_IMBALANCE = 30
_LARGEST_NORMALIZED = 10
_ADVICE = "Check --scale, --mean and --std."


def range_warnings(samples: Samples, model: Model, inputs: list[int]) -> list[str]:
    """Check the samples against `model`, whose `inputs` stand for those that the samples were read for."""
    if samples.is_random:
        return []
    batches = list(islice(samples.real_batches(), _BATCHES_CHECKED))
    grids = [_input_grid(model, index) for index in inputs]
    if not any(grids):
        return _first_layer_warnings(samples.model, batches)
    warnings = []
    for place, grid in enumerate(grids):
        if grid is not None:
            values = [batch.feeds[place] for batch in batches]
            warnings += _grid_warnings(f"input {model.label(inputs[place])} of {model.title}", grid, values)
    return warnings


def _input_grid(model: Model, index: int) -> Grid | None:
    """Return the grid of an input, or that which a float input is converted to."""
    converted = [layer.outputs[0] for layer in model.consumers[index] if layer.role is Role.CONVERTS]
    return next(filter(None, (model.grids[one] for one in (index, *converted))), None)


def _grid_warnings(subject: str, grid: Grid, feeds: list[Array]) -> list[str]:
    low, high = grid.limits()
    least = min(float(feed.min()) for feed in feeds)
    greatest = max(float(feed.max()) for feed in feeds)
    outside = float(np.mean([np.mean((feed < low) | (feed > high)) for feed in feeds]))
    ranges = f"The samples span {least:.3g} to {greatest:.3g}, but {subject} was quantized for {low:.3g} to {high:.3g}"
    if outside > _MOST_OUTSIDE:
        return [f"{ranges}, so {outside:.0%} of their values are cut off. {_ADVICE}"]
    if max(greatest, 0) - min(least, 0) < (high - low) * _LEAST_USED:
        return [f"{ranges}, so they use little of its range. {_ADVICE}"]
    return []


def _first_layer_warnings(model: Model, batches: list[Batch]) -> list[str]:
    """A float model states no range. So set what the samples add to the first layer against what its bias does."""
    layer = _first_layer_with_bias(model)
    if layer is None:
        return []
    layers, reached = model.upstream(layer.outputs[:1], lambda index: index in model.inputs)
    if len(reached) != 1 or not model.is_real(reached[0]):
        return []
    assert layer.weighted is not None and layer.weighted.bias is not None
    bias = model.constant(layer.weighted.bias)
    if bias is None or not bias.any():
        return []
    head = part(model, layers, reached, layer.outputs[:1])
    runtime = formats.start(head, None, one_thread=True)
    place = model.inputs.index(reached[0])
    changes = []
    with np.errstate(all="ignore"):
        for batch in batches:
            runtime.run_real([np.zeros_like(batch.feeds[place])], "zeros")
            at_rest = runtime.real(head.outputs[0])
            runtime.run_real([batch.feeds[place]], str(batch))
            changes.append(np.mean((runtime.real(head.outputs[0]) - at_rest) ** 2, dtype=np.float64))
        ratio = math.sqrt(np.mean(changes) / np.mean(bias**2, dtype=np.float64))
    largest = max(float(np.abs(batch.feeds[place]).max()) for batch in batches)
    # Some models have almost no bias, so samples of an ordinary size get no warning.
    if ratio > _MOST_IMBALANCE and largest > _LARGEST_NORMALIZED:
        size = "large"
    elif ratio < 1 / _MOST_IMBALANCE and largest <= _LARGEST_NORMALIZED:
        size = "small"
    else:
        return []
    return [
        f"The samples may be too {size} for input {model.label(reached[0])} of {model.title}: they move its first "
        f"layer by {ratio:.3g} times that layer's bias. {_ADVICE}"
    ]


def _first_layer_with_bias(model: Model) -> Layer | None:
    first = next((layer for layer in model.layers if layer.weighted is not None), None)
    if first is None or first.weighted is None or first.weighted.bias is None:
        return None
    return first
