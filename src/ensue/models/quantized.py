"""A quantized model file: chosen, tried in the stock runtime, and set beside the float model."""

from __future__ import annotations

import math
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile

from ensue.errors import Mistake
from ensue.models import formats
from ensue.models.calibration import Calibration, check_splittable, is_for_tuning, is_held_out
from ensue.models.candidates import Builder, Candidate
from ensue.models.metrics import Measurement, Metric, Reference, metric_for
from ensue.models.model import Model
from ensue.models.options import QuantizeOptions
from ensue.models.reports import BoundReport, QuantizeReport
from ensue.models.samples.feeds import Samples
from ensue.models.search import CONFIDENCE, Outcome, Search
from ensue.models.suitability import range_warnings

_BATCHES_MEASURED = 64
# A model that gives the mean answer to every input has an error of 1.
_USELESS_MSE = 0.5


def make(path: Path, samples: Samples, calibration: Calibration, options: QuantizeOptions) -> QuantizeReport:
    """Return the report, with the file as its `content`. A search that fails gives its best model."""
    source = samples.model
    model_format = formats.for_model(source)
    builder = Builder(source, calibration, options)
    metric = metric_for(options.metric)
    bound = None
    measurement: Measurement | None
    if options.max_error is None:
        candidate = Candidate(frozenset(), options.clip)
        result = builder.build(candidate)
        measurement = _measure(samples, result, metric, options.kernels)
    else:
        outcome = _search(samples, builder, metric, options, options.max_error)
        candidate, measurement = outcome.candidate, outcome.measurement
        result = builder.build(candidate)
        bound = _bound_report(outcome, samples.count, options.max_error)
    if options.kernels is not None:
        first = next(samples.real_batches())
        formats.start(result, None).run_real(first.feeds, str(first))  # It must also run as it will be deployed.
    content = model_format.serialize(result, path)
    report: QuantizeReport = {
        "recipe": options.recipe,
        "bytes": len(content),
        "float_bytes": model_format.size_on_disk(path),
        "int8_layers": len(builder.quantized_layers(candidate)),
        "float_layers": builder.left_in_float(candidate),
        "clip": candidate.clip,
        "metric": metric.name,
        "error": None if measurement is None else _finite(measurement.chosen.error()),
        "held_out": bound is not None,
        "bound": bound,
        "warnings": samples.warnings + range_warnings(samples, source, source.inputs),
        "content": content,
    }
    report["warnings"] += _drawbacks(report, measurement)
    return report


def _measure(samples: Samples, result: Model, metric: Metric, kernels: str | None) -> Measurement | None:
    """Return None if the float model's outputs never vary, which leaves the error undefined."""
    with TemporaryFile() as file:
        reference = Reference(samples.model, islice(samples.batches(), _BATCHES_MEASURED), metric, kernels, file)
        measurement = reference.measure(result)
    return measurement if reference.varies else None


def _search(samples: Samples, builder: Builder, metric: Metric, options: QuantizeOptions, target: float) -> Outcome:
    check_splittable(samples)
    model = samples.model
    with TemporaryFile() as first, TemporaryFile() as second:
        tuning = Reference(model, samples.batches(is_for_tuning), metric, options.kernels, first)
        held_out = Reference(model, samples.batches(is_held_out), metric, options.kernels, second)
        if not (tuning.varies and held_out.varies):
            raise Mistake(
                f"{model.title} gives the same outputs on all samples, so no error can be measured. Vary them."
            )
        return Search(builder, tuning, held_out, options.clip).run(target)


def _bound_report(outcome: Outcome, given: int, target: float) -> BoundReport:
    met = outcome.upper_bound <= target
    return {
        "max_error": target,
        "met": met,
        "upper": _finite(outcome.upper_bound),
        "confidence": CONFIDENCE,
        "samples": len(outcome.measurement.chosen.values),
        "more_samples": None if met else outcome.more_samples(given, target),
    }


def _drawbacks(report: QuantizeReport, measurement: Measurement | None) -> list[str]:
    """Say in which ways the result is worse than the float model."""
    found = []
    if measurement is None:
        found.append("The error is unknown, since the float model's outputs do not vary across these samples.")
    elif measurement.mse.error() >= _USELESS_MSE:
        found.append(
            f"The quantized model is useless: an output's MSE is {measurement.mse.error():.3g} times its variance "
            "across samples, and a constant answer would give 1. Try --max-error, or another --recipe."
        )
    if report["bytes"] >= report["float_bytes"]:
        found.append(f"The quantized model is larger: {report['bytes']:,} bytes, from {report['float_bytes']:,}.")
    return found


def _finite(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None
