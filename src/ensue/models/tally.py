"""The running difference between a tensor and its quantized twin."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ensue.models.grid import Array, Grid


class Tally:
    def __init__(self, grid: Grid | None) -> None:
        self.grid = grid
        self.low, self.high = grid.limits() if grid else (-math.inf, math.inf)
        self.count = self.outside = 0
        self.noise = self.signal = 0.0

    def add(self, exact: Array, rough: Array) -> bool:
        """Return False, and count nothing, if either holds NaN or only one is infinite. Call it under `np.errstate`."""
        exact, rough = exact.ravel(), rough.ravel()
        if exact.dtype != np.float32:
            exact = exact.astype(np.float64)
        difference = rough - exact
        noise, signal = float(difference @ difference), float(exact @ exact)
        if not math.isfinite(noise + signal):
            # Squares beyond float32, or a mask of infinities that both sides share.
            kept = ~(np.isinf(exact) & (exact == rough))
            wide = exact[kept].astype(np.float64)
            difference = rough[kept] - wide
            noise, signal = float(difference @ difference), float(wide @ wide)
            if not math.isfinite(noise + signal):
                return False
        self.count, self.noise, self.signal = self.count + exact.size, self.noise + noise, self.signal + signal
        if self.grid:
            self.outside += int(np.count_nonzero(exact < self.low) + np.count_nonzero(exact > self.high))
        return True

    def figures(self) -> dict[str, Any]:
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
