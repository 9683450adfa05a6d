"""How far a quantized model's outputs are from the float one's. Every metric gives an error: 0 is best."""

from __future__ import annotations

import math
import pickle
import runpy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from ensue.errors import Mistake
from ensue.models import formats
from ensue.models.confidence import Losses
from ensue.models.grid import Array, Shape
from ensue.models.interface import Runtime
from ensue.models.model import Model
from ensue.models.options import FunctionInFile, MetricChoice
from ensue.models.samples.batch import Batch, not_a_number

Outputs = dict[str, Array]  # Of one sample, by name.


class Metric(NamedTuple):
    """A way to score one sample."""

    name: str
    # It takes the float and the quantized outputs, and gives one loss for each output, or one for all.
    losses: Callable[[Outputs, Outputs], list[float]]
    counts_answers: bool = False  # A loss is a share of wrong answers, so any sample may have a loss of 1.
    is_users: bool = False


class Measurement(NamedTuple):
    """One model's losses by the chosen metric, and by `mse`, which is always taken."""

    chosen: Losses
    mse: Losses


def _each_output(loss: Callable[[Array, Array], float]) -> Callable[[Outputs, Outputs], list[float]]:
    def losses(exact: Outputs, rough: Outputs) -> list[float]:
        return [
            loss(exact[name], rough[name]) if exact[name].shape == rough[name].shape else math.inf for name in exact
        ]

    return losses


def _squared_error(exact: Array, rough: Array) -> float:
    return float(np.sum(np.where(exact == rough, 0, exact - rough) ** 2))


def _disagreement(exact: Array, rough: Array) -> float:
    """Return the share of answers that differ. The classes lie along the last axis that is longer than 1."""
    if exact.size == 1 and exact == np.rint(exact):
        return float(exact.item() != np.rint(rough).item())  # The output is the class itself.
    if exact.size < 2:
        raise Mistake("The metric top1 needs a score for each class, but an output has one value. Use another metric.")
    return float(np.mean(exact.squeeze().argmax(-1) != rough.squeeze().argmax(-1)))


def _cosine_distance(exact: Array, rough: Array) -> float:
    lengths = np.linalg.norm(exact) * np.linalg.norm(rough)
    if lengths == 0:
        return 0.0 if np.array_equal(exact, rough) else 1.0
    return max(1 - float(np.vdot(exact, rough) / lengths), 0.0)


MSE = Metric("mse", _each_output(_squared_error))
_BUILT_IN = {
    "mse": MSE,
    "top1": Metric("top1", _each_output(_disagreement), counts_answers=True),
    "cosine": Metric("cosine", _each_output(_cosine_distance)),
}


def metric_for(choice: MetricChoice) -> Metric:
    if isinstance(choice, str):
        return _BUILT_IN[choice]
    function = _function_in(choice) if isinstance(choice, FunctionInFile) else choice
    name = getattr(function, "__name__", "the given function")

    def losses(exact: Outputs, rough: Outputs) -> list[float]:
        loss = function(_for_user(exact), _for_user(rough))
        if np.size(loss) != 1 or np.asarray(loss).dtype.kind not in "biuf" or np.asarray(loss).item() < 0:
            raise Mistake(
                f"The metric {name} returned {loss!r}. It must return one sample's error, a number from 0 up."
            )
        return [float(np.asarray(loss).item())]

    return Metric(name, losses, is_users=True)


def _function_in(named: FunctionInFile) -> Callable[[Any, Any], float]:
    sys.path.append(str(named.file.parent))  # It may import the modules beside it.
    function: Callable[[Any, Any], float] | None = runpy.run_path(str(named.file)).get(named.name)
    if not callable(function):
        raise Mistake(f"{named.file} has no function '{named.name}'. Give the metric as FILE.py:FUNCTION.")
    return function


def _for_user(outputs: Outputs) -> Array | Outputs:
    """Return copies, since the function may change its arguments."""
    copies = {name: values.copy() for name, values in outputs.items()}
    return next(iter(copies.values())) if len(copies) == 1 else copies


class Reference:
    """Samples with the float model's outputs. They are kept in `file`, since each trial reads them again."""

    @np.errstate(all="ignore")
    def __init__(
        self, model: Model, batches: Iterable[Batch], metric: Metric, kernels: str | None, file: IO[bytes]
    ) -> None:
        self.file = file
        self.metric = metric
        self.kernels = kernels
        self.places = {model.label(index): place for place, index in enumerate(model.outputs) if model.is_number(index)}
        self.batch_count = 0
        runtime = formats.start(model, kernels)
        for batch in batches:
            samples = self._run(runtime, batch)
            for name, place in self.places.items():
                if any(np.isnan(outputs[name]).any() for outputs in samples):
                    raise not_a_number(model, model.outputs[place], batch)
            pickle.dump((batch, samples), file)
            self.batch_count += 1
        self.deviations, self.varies = self._deviations()
        self.count = len(self.deviations)

    @np.errstate(all="ignore")
    def measure(self, model: Model, most_batches: int | None = None) -> Measurement:
        """Measure the model as it runs in the ordinary way, with no tensors kept."""
        runtime = formats.start(model, self.kernels)
        squared, chosen = [], []
        for batch, expected in self._stored(most_batches):
            for exact, rough in zip(expected, self._run(runtime, batch), strict=True):
                squared.append(MSE.losses(exact, rough))
                if self.metric is not MSE:
                    chosen.append(self.metric.losses(exact, rough))
        mse = Losses(np.array(squared), self.deviations[: len(squared)])
        if self.metric is MSE:
            return Measurement(mse, mse)
        return Measurement(Losses(np.array(chosen), np.ones(np.shape(chosen))), mse)

    def _run(self, runtime: Runtime, batch: Batch) -> list[Outputs]:
        """Return each sample's outputs. A batch counts as one sample if an output has no row for each."""
        runtime.run_real(batch.feeds, str(batch))
        outputs = {
            name: runtime.real(runtime.model.outputs[place]).astype(np.float64) for name, place in self.places.items()
        }
        if any(values.shape[:1] != (batch.size,) for values in outputs.values()):
            return [outputs]
        return [{name: values[row, ...] for name, values in outputs.items()} for row in range(len(batch.numbers))]

    def _stored(self, most_batches: int | None = None) -> Iterator[tuple[Batch, list[Outputs]]]:
        self.file.seek(0)
        for _ in range(min(self.batch_count, most_batches or self.batch_count)):
            yield pickle.load(self.file)

    def _finite_outputs(self) -> Iterator[Outputs]:
        """Yield each sample's outputs with zeros in place of infinities, which have no variance."""
        for _, samples in self._stored():
            for outputs in samples:
                yield {name: np.nan_to_num(values, posinf=0, neginf=0) for name, values in outputs.items()}

    def _deviations(self) -> tuple[Array, bool]:
        """Return each sample's squared distance from the mean of all, for each output, and whether any varies.

        The mean is taken for each place in an output by itself. A model that gives the same answer to every input thus
        has an error of 1, however large the fixed differences between places are.
        """
        means = self._means()
        deviations, sizes = [], []
        for outputs in self._finite_outputs():
            deviations.append([np.sum((values - means[name]) ** 2) for name, values in outputs.items()])
            sizes.append([np.sum(values**2) for values in outputs.values()])
        # Less variation than this is float32's rounding.
        varying = np.sum(deviations, axis=0) > 1e-13 * np.sum(sizes, axis=0)
        # An output that never varies, such as a detector's anchors, is held against its own size.
        return np.where(varying, deviations, sizes), bool(varying.any())

    def _means(self) -> Outputs:
        """Return each output's mean across samples, and also along the axes whose length differs between them."""
        shapes: dict[str, set[Shape]] = defaultdict(set)
        for outputs in self._finite_outputs():
            for name, values in outputs.items():
                shapes[name].add(values.shape)
        sums: dict[str, Any] = defaultdict(float)
        counts: dict[str, Any] = defaultdict(float)
        axes = {name: _differing_axes(seen) for name, seen in shapes.items()}
        for outputs in self._finite_outputs():
            for name, values in outputs.items():
                summed = values.sum(axes[name], keepdims=axes[name] is not None)
                sums[name] += summed
                counts[name] += values.size / max(np.size(summed), 1)
        return {name: sums[name] / max(counts[name], 1) for name in sums}


def _differing_axes(shapes: set[Shape]) -> tuple[int, ...] | None:
    """Return None, which NumPy takes for all axes, if even their number differs."""
    if len({len(shape) for shape in shapes}) > 1:
        return None
    return tuple(axis for axis, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1)
