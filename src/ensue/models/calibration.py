"""The values that each tensor of a float model takes on samples. Nothing here depends on their order."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from ensue.errors import Mistake
from ensue.models.model import Model
from ensue.models.runtime import Runtime, not_a_number
from ensue.models.samples import Samples
from ensue.models.weights import widened

# Values are counted by sign, exponent and four bits of mantissa: bins 3 to 6% wide at every size. Even bins would need
# a second pass, and one far outlier would put everything else into one of them.
_SHIFT = 19
_BINS = 1 << (32 - _SHIFT)
FEWEST_TO_SPLIT = 8
_SHARES = ("calibrate", "calibrate", "search", "confirm")


def share(name: str) -> Callable[[int], bool]:
    """Deal each four samples out at random, so that neither sorted nor interleaved classes fall to one side."""
    return lambda number: random.Random(number // 4).sample(_SHARES, 4)[number % 4] == name


def measure(source: Model, samples: Samples, hold_out: bool) -> dict[str, Any]:
    """Return the minimum, maximum and a histogram of every float tensor, by its number."""
    model = widened(source)
    if hold_out and samples.count < FEWEST_TO_SPLIT:
        raise Mistake(f"Holding samples out takes at least {FEWEST_TO_SPLIT}, and there are {samples.count}. Add more.")
    watched = [index for index in (*model.inputs, *model.producer) if model.is_float(index)]
    runtime = Runtime(model, "xnnpack", watched)
    found: dict[int, dict[str, Any]] = {index: {"min": math.inf, "max": -math.inf} for index in watched}
    counts = {index: np.zeros(_BINS, np.int64) for index in watched}
    used = 0
    for batch in samples.batches(share("calibrate")) if hold_out else samples.batches():
        runtime.run(batch.feeds, batch)
        used += len(batch.numbers)
        for index, seen in found.items():
            values = batch.genuine(runtime.real(index)).ravel()
            low, high = float(values.min(initial=math.inf)), float(values.max(initial=-math.inf))
            if math.isnan(low):
                raise not_a_number(model, index, batch)
            if low == -math.inf or high == math.inf:
                seen.setdefault("infinite", str(batch))
            seen["min"], seen["max"] = min(seen["min"], low), max(seen["max"], high)
            counts[index] += np.bincount(values.view(np.uint32) >> _SHIFT, minlength=_BINS)
    for index, seen in found.items():
        bins = np.flatnonzero(counts[index])
        seen.update(name=model.names[index], bins=bins.tolist(), counts=counts[index][bins].tolist())
    return {"samples": used, "tensors": found}


def range_of(seen: dict[str, Any], clip: float) -> tuple[float, float]:
    """Return a range that holds zero and leaves out at most `clip` percent of the values at each end."""
    low, high = min(seen["min"], 0.0), max(seen["max"], 0.0)
    if clip and seen["bins"] and "infinite" not in seen:
        bins = np.array(seen["bins"], np.uint32)
        outer = ((bins << _SHIFT) | ((1 << _SHIFT) - 1)).view(np.float32)  # Each bin's edge away from zero.
        order = np.argsort(outer)
        edges, counts = outer[order], np.array(seen["counts"])[order]
        spare = counts.sum() * clip / 100
        first, last = (int(np.searchsorted(np.cumsum(side), spare, "right")) for side in (counts, counts[::-1]))
        clipped = min(max(float(edges[first]), low), 0.0), max(min(float(edges[-1 - last]), high), 0.0)
        if clipped[1] - clipped[0] > 1e-30:  # Else all that a sparse tensor has to say would be cut off.
            low, high = clipped
    # Any grid holds a tensor that is always zero, but kernels refuse the tiny scale that the quantizer would choose.
    return (low, high) if high > low else (0.0, 1.0)
