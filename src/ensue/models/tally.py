"""The running difference between a tensor and its quantized twin."""

from __future__ import annotations

import math

import numpy as np

from ensue.models.grid import Array, Grid
from ensue.models.reports import ErrorFigures

# Attention masks put huge or infinite values where a softmax should give zero. They would drown every other value.
MASK_SIZE = 1e8


class Tally:
    """Sums over all the values seen so far, so that no sample has to be kept."""

    def __init__(self, grid: Grid | None) -> None:
        self.grid = grid
        self.low, self.high = grid.limits() if grid else (-math.inf, math.inf)
        self.count = 0
        self.outside = 0
        self.noise = 0.0
        self.signal = 0.0
        self.total = 0.0

    def add(self, exact: Array, rough: Array) -> bool:
        """Return False, and count nothing, if either holds NaN or only one is infinite. Call it under `np.errstate`."""
        exact, rough = exact.ravel(), rough.ravel()
        if exact.dtype != np.float32:
            exact = exact.astype(np.float64)
        noise, signal, total = _sums(exact, rough)
        if not noise + signal < MASK_SIZE**2:
            noise, signal, total = _sums_without_mask(exact, rough)
        if not math.isfinite(noise + signal):
            return False
        self.count += exact.size
        self.noise += noise
        self.signal += signal
        self.total += total
        if self.grid:
            self.outside += int(np.count_nonzero(exact < self.low)) + int(np.count_nonzero(exact > self.high))
        return True

    def variation(self) -> float:
        """Return the signal without its constant offset, which carries no information and hides noise.

        A hundredth of the signal always counts, or else a constant tensor would look infinitely noisy.
        """
        return max(self.signal - self.total**2 / max(self.count, 1), self.signal / 100)

    def figures(self) -> ErrorFigures:
        """Where a figure has no finite value it is None, so that the result is valid JSON."""
        mse = self.noise / max(self.count, 1)
        step = float(np.mean(self.grid.scale)) if self.grid else None
        return {
            "mse": mse,
            "step": step,
            "rmse_over_step": math.sqrt(mse) / step if step else None,
            "snr_db": 10 * math.log10(self.signal / self.noise) if self.signal and self.noise else None,
            "saturation": self.outside / max(self.count, 1) if self.grid else None,
        }


def _sums(exact: Array, rough: Array) -> tuple[float, float, float]:
    """Return the sums of the squared differences, of the squared float values, and of the float values."""
    difference = rough - exact
    return float(difference @ difference), float(exact @ exact), float(exact.sum())


def _sums_without_mask(exact: Array, rough: Array) -> tuple[float, float, float]:
    """Leave out the places that are hugely negative, or the same infinity, on both sides."""
    masked = (exact <= -MASK_SIZE) & (rough <= -MASK_SIZE)
    masked |= np.isinf(exact) & (exact == rough)
    return _sums(exact[~masked].astype(np.float64), rough[~masked])
