"""How far a quantized model's outputs are from the float one's."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable
from typing import IO, NamedTuple

import numpy as np

from ensue.models.grid import Array
from ensue.models.model import Model
from ensue.models.runtime import Runtime, not_a_number
from ensue.models.samples import Batch

# A few samples carry most of the error, so a few dozen measure it poorly. The search aims this many standard errors
# below the target, and settles for the target itself only if it must.
_CAUTION = 1.5


class Error(NamedTuple):
    """The worst output's mean squared error over its variance."""

    measured: float
    cautious: float


class Yardstick:
    """Samples with the float model's outputs, kept in `file`, since each trial reads them again."""

    @np.errstate(all="ignore")
    def __init__(self, model: Model, batches: Iterable[Batch], kernels: str, file: IO[bytes]) -> None:
        self.file, self.kernels, self.batches = file, kernels, 0
        self.places = [place for place, index in enumerate(model.outputs) if model.is_number(index)]
        runtime = Runtime(model, kernels)
        # Sums are taken about the first mean, which keeps the variance exact for outputs far from zero.
        centre, sums = None, np.zeros((len(self.places), 3))
        for batch in batches:
            outputs = self._outputs(runtime, batch)
            centre = centre or [values.mean() for values in outputs]
            for place, row, values, mean in zip(self.places, sums, outputs, centre, strict=True):
                if np.isnan(values).any():
                    raise not_a_number(model, model.outputs[place], batch)
                row += values.size, np.sum(values - mean), np.sum((values - mean) ** 2)
            pickle.dump((batch, outputs), file)
            self.batches += 1
        self.spread = np.maximum(sums[:, 2] - sums[:, 1] ** 2 / sums[:, 0], 1e-300)

    def _outputs(self, runtime: Runtime, batch: Batch) -> list[Array]:
        runtime.run_real(batch.feeds, batch)
        outputs = runtime.model.outputs
        return [batch.genuine(runtime.real(outputs[place])).astype(np.float64) for place in self.places]

    def error(self, model: Model) -> Error:
        """Measure the model as it runs in the ordinary way, with no tensors kept."""
        runtime, sums = Runtime(model, self.kernels), np.zeros((2, len(self.places)))
        self.file.seek(0)
        with np.errstate(all="ignore"):
            for _ in range(self.batches):
                batch, expected = pickle.load(self.file)
                pairs = zip(self._outputs(runtime, batch), expected, strict=True)
                noise = np.array([np.sum((a - b) ** 2) if a.shape == b.shape else math.inf for a, b in pairs])
                sums += noise, noise**2
            doubt = np.sqrt(np.maximum(sums[1] - sums[0] ** 2 / self.batches, 0))
            figures = (np.max(noise / self.spread, initial=0) for noise in (sums[0], sums[0] + _CAUTION * doubt))
            return Error(*(math.inf if math.isnan(figure) else float(figure) for figure in figures))
