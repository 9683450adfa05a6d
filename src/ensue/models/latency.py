"""How long models take for one batch on this machine, on one thread."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from ensue.models import formats
from ensue.models.model import Model
from ensue.models.reports import QuantizeReport
from ensue.models.samples.batch import Batch
from ensue.models.samples.feeds import Samples

_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 200
_SECONDS = 0.5
# Smaller differences are within the noise of timing.
_SLOWER_FACTOR = 1.1
_SLOWER_SECONDS = 1e-5


def add_latency(report: QuantizeReport, samples: Samples, quantized: Model, kernels: str | None) -> None:
    """Time the float model and the quantized one, and warn if the quantized one is slower."""
    float_seconds, seconds = _latencies([samples.model, quantized], next(samples.batches()), kernels)
    report["float_seconds"] = float_seconds
    report["seconds"] = seconds
    if seconds > float_seconds * _SLOWER_FACTOR + _SLOWER_SECONDS:
        factor = seconds / float_seconds
        report["warnings"].append(
            f"The quantized model is slower: on this machine it takes {factor:.1f} times as long."
        )


def _latencies(models: Sequence[Model], batch: Batch, kernels: str | None) -> list[float]:
    """Return each model's shortest time in seconds. They take turns, so that other work slows them alike."""
    runtimes = [formats.start(model, kernels, one_thread=True) for model in models]
    feeds = []
    for runtime in runtimes:
        runtime.run_real(batch.feeds, str(batch))  # The first run also loads the model.
        feeds.append(runtime.to_stored(batch.feeds))
    shortest = [math.inf] * len(models)
    deadline = time.perf_counter() + _SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for place, runtime in enumerate(runtimes):
            started = time.perf_counter()
            runtime.run(feeds[place], "")
            shortest[place] = min(shortest[place], time.perf_counter() - started)
    return shortest
