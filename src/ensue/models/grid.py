"""The real numbers that a quantized tensor can hold."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Shape = tuple[int, ...]


class Quantization(NamedTuple):
    """The parameters as a file states them: one scale and zero point, or one for each channel along `axis`."""

    scale: Array
    zero: Array
    axis: int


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
        scale = np.float64(self.scale)
        low = scale * (limits.min - 0.5 - self.zero)
        high = scale * (limits.max + 0.5 - self.zero)
        return float(np.min(low)), float(np.max(high))


def grid_of(stated: Quantization | None, dtype: np.dtype[Any] | None, shape: Shape | None) -> Grid | None:
    """Return None for a tensor that holds its values as they are, or in blocks."""
    if stated is None or not np.any(stated.scale) or dtype is None or dtype.kind not in "iu":
        return None
    scale = np.asarray(stated.scale, np.float32)
    zero = np.asarray(stated.zero if len(stated.zero) else [0], np.float32)
    if len(scale) == 1:
        return Grid(scale[0], zero[0], dtype)
    if not shape:
        return None
    # Converters give the bias of a depthwise convolution the axis of its weights.
    axis = min(stated.axis, len(shape) - 1)
    if axis < 0 or shape[axis] != len(scale) or len(zero) not in (1, len(scale)):
        return None
    along_axis = [-1] + [1] * (len(shape) - axis - 1)
    return Grid(scale.reshape(along_axis), zero.reshape(along_axis), dtype)
