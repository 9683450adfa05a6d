"""The values that each tensor of a float model takes on samples. Nothing here depends on their order."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

import numpy as np

from ensue.errors import Mistake
from ensue.models import formats
from ensue.models.interface import Range
from ensue.models.model import Model
from ensue.models.samples.batch import not_a_number
from ensue.models.samples.feeds import Samples
from ensue.models.tally import MASK_SIZE

# Values are counted by sign, exponent and four bits of mantissa, which gives bins 3 to 6% wide at every size. Even bins
# would need a second pass, and one far outlier would put everything else into one of them.
_SHIFT = 19
_BINS = 1 << (32 - _SHIFT)
_FEWEST_TO_SPLIT = 8


@dataclass(frozen=True)
class Histogram:
    """The values of one tensor. Only the bins that are not empty are listed."""

    low: float
    high: float
    bins: list[int]
    counts: list[int]

    def is_mask(self) -> bool:
        """Say whether the tensor holds an attention mask or an infinity. No grid can hold that and ordinary values."""
        return self.low <= -MASK_SIZE or self.high == math.inf

    def range(self, clip: float) -> Range:
        """Return a range that holds zero and leaves out at most `clip` percent of the values at each end."""
        low, high = min(self.low, 0.0), max(self.high, 0.0)
        if clip and self.bins:
            clipped_low, clipped_high = self._percentiles(clip)
            clipped = Range(min(max(clipped_low, low), 0.0), max(min(clipped_high, high), 0.0))
            # Of a sparse tensor, clipping may leave nothing but zeros.
            if clipped.high - clipped.low > 1e-30:
                return clipped
        if high == low:
            # Any grid holds a tensor that is always zero, but kernels refuse the tiny scale that it would get.
            return Range(0.0, 1.0)
        return Range(low, high)

    def _percentiles(self, percent: float) -> tuple[float, float]:
        bins = np.array(self.bins, np.uint32)
        outer_edges = ((bins << _SHIFT) | ((1 << _SHIFT) - 1)).view(np.float32)
        order = np.argsort(outer_edges)
        edges, counts = outer_edges[order], np.array(self.counts)[order]
        spare = counts.sum() * percent / 100
        from_below = np.searchsorted(np.cumsum(counts), spare, "right")
        from_above = np.searchsorted(np.cumsum(counts[::-1]), spare, "right")
        return float(edges[from_below]), float(edges[-1 - from_above])


Calibration = dict[str, Histogram]  # By the name of the tensor.


def is_held_out(number: int) -> bool:
    """Say whether a sample is kept for confirming a search.

    One of each two is drawn at random, so that neither sorted nor interleaved classes fall to one side.
    """
    return random.Random(number // 2).randrange(2) == number % 2


def is_for_tuning(number: int) -> bool:
    return not is_held_out(number)


def check_splittable(samples: Samples) -> None:
    if samples.count < _FEWEST_TO_SPLIT:
        raise Mistake(
            f"Holding samples out takes at least {_FEWEST_TO_SPLIT}, and there are {samples.count}. Add more."
        )


def normalized(source: Model) -> Model:
    """Return the form of a float model that is calibrated and quantized."""
    if source.is_quantized():
        raise Mistake(f"{source.title} is already quantized. Give the float model that it was made from.")
    model: Model = formats.for_model(source).normalize(source)
    return model


def measure(samples: Samples, hold_out: bool) -> Calibration:
    model = normalized(samples.model)
    if hold_out:
        check_splittable(samples)
    watched = [index for index in (*model.inputs, *model.producer) if model.is_float(index)]
    runtime = formats.start(model, None, watched)
    lows = dict.fromkeys(watched, math.inf)
    highs = dict.fromkeys(watched, -math.inf)
    counts = {index: np.zeros(_BINS, np.int64) for index in watched}
    for batch in samples.batches(is_for_tuning if hold_out else None):
        runtime.run(batch.feeds, str(batch))
        for index in watched:
            values = batch.without_repeats(runtime.real(index)).ravel()
            low = float(values.min(initial=math.inf))
            if math.isnan(low):
                raise not_a_number(model, index, batch)
            lows[index] = min(lows[index], low)
            highs[index] = max(highs[index], float(values.max(initial=-math.inf)))
            counts[index] += np.bincount(values.view(np.uint32) >> _SHIFT, minlength=_BINS)
    calibration = {}
    for index in watched:
        bins = np.flatnonzero(counts[index])
        histogram = Histogram(lows[index], highs[index], bins.tolist(), counts[index][bins].tolist())
        calibration[model.names[index]] = histogram
    return calibration
