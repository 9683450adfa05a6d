"""The real numbers that a quantized tensor can hold."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ensue.models.schema import DTYPES

Array = np.ndarray[Any, np.dtype[Any]]


class Grid(NamedTuple):
    """Real = scale × (stored − zero). Both are scalars, or shaped to broadcast along the tensor's channel axis."""

    scale: Any
    zero: Any
    dtype: np.dtype[Any]

    def real(self, stored: Array) -> Array:
        values = stored.astype(np.float32)
        values -= self.zero
        values *= self.scale
        return values

    def stored(self, real: Array) -> Array:
        limits = np.iinfo(self.dtype)
        steps = np.rint(real / np.float64(self.scale)) + self.zero
        return np.asarray(np.clip(steps, limits.min, limits.max), self.dtype)

    def limits(self) -> tuple[float, float]:
        """Return the lowest and highest real number that round onto the grid."""
        limits = np.iinfo(self.dtype)
        low, high = (self.scale * (end - self.zero) for end in (limits.min - 0.5, limits.max + 0.5))
        return float(np.min(low)), float(np.max(high))


def grid_of(tensor: Any) -> Grid | None:
    """Return None for a tensor that holds its values as they are, or in blocks."""
    found, dtype = tensor.quantization, DTYPES.get(tensor.type)
    if found is None or found.scale is None or not np.any(found.scale) or dtype is None or dtype.kind not in "iu":
        return None
    scale = np.asarray(found.scale, np.float32)
    zero = np.asarray(found.zeroPoint if found.zeroPoint is not None and len(found.zeroPoint) else [0], np.float32)
    if len(scale) == 1:
        return Grid(scale[0], zero[0], dtype)
    # Converters give the bias of a depthwise convolution the axis of its weights.
    axis = min(found.quantizedDimension, len(tensor.shape) - 1)
    if axis < 0 or tensor.shape[axis] != len(scale) or len(zero) not in (1, len(scale)):
        return None
    along = [-1] + [1] * (len(tensor.shape) - axis - 1)
    return Grid(scale.reshape(along), zero.reshape(along), dtype)
