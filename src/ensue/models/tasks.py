"""What runs when a verb's task is due. The imports are inside, so that asking again loads none of them."""

from __future__ import annotations

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ensue import EnsueError, Handle, out, task
from ensue.models.options import Preprocessing, QuantizeOptions
from ensue.models.reports import Comparison, ModelSummary, QuantizeReport, RunReport

if TYPE_CHECKING:
    from ensue.models.calibration import Calibration
    from ensue.models.samples.feeds import Samples


@task
def inspect(model: Path) -> ModelSummary:
    from ensue.models.summary import summarize

    return summarize(model)


@task
def run(
    model: Path, data: Any, preprocessing: Preprocessing, to: Path | None, kernels: str | None, report: bool
) -> Any:
    from ensue.models import predictions
    from ensue.models.suitability import range_warnings

    samples = _samples(model, data, preprocessing)
    if to is None and not report:
        result: Any = predictions.collect(samples, kernels)
    else:
        outputs = predictions.write(samples, to, kernels)
        result = to
    warnings = samples.warnings + range_warnings(samples, samples.model, samples.model.inputs)
    if report:
        return RunReport(samples=samples.count, outputs=outputs, warnings=warnings)
    _print(warnings)
    return result


@task
def cut(model: Path, to: Path | None, inputs: list[str], outputs: list[str]) -> ModelSummary | Path:
    from ensue.models import formats, parts
    from ensue.models.summary import summarize

    part = parts.cut(formats.load(model), inputs, outputs)
    content = formats.for_model(part).serialize(part)
    if to is not None:
        write(to, content)
        return to
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "part")
        file.write_bytes(content)
        return {**summarize(file), "content": content}


@task(default=False)
def calibrate(model: Path, data: Any, preprocessing: Preprocessing, hold_out: bool) -> Calibration:
    from ensue.models.calibration import measure

    return measure(_samples(model, data, preprocessing), hold_out)


@task(default=False)
def apply_recipe(
    model: Path, data: Any, preprocessing: Preprocessing, calibration: Calibration, options: QuantizeOptions
) -> QuantizeReport:
    """Make the quantized model. Writing it is a task apart, so that a refusal leaves an earlier file in place."""
    from ensue.models.quantized import make

    return make(model, _samples(model, data, preprocessing), calibration, options)


@task
def quantize(
    made: QuantizeReport,
    model: Path,
    data: Any,
    preprocessing: Preprocessing,
    kernels: str | None,
    to: Path | None,
) -> QuantizeReport | Path:
    """Time the quantized model beside the float one, and write it."""
    from ensue.models import formats
    from ensue.models.latency import add_latency

    with TemporaryDirectory() as scratch:
        file = Path(scratch, "quantized")
        file.write_bytes(made["content"])
        add_latency(made, _samples(model, data, preprocessing), formats.load(file), kernels)
    if to is None:
        return made
    write(to, made["content"])
    _print(made["warnings"])
    return to


@task
def save(made: ModelSummary | QuantizeReport, to: Path) -> ModelSummary | QuantizeReport:
    """Write a result's `content` and stand for the rest. As a task apart, it makes another file name cost nothing."""
    write(to, made.pop("content"))
    return made


@task(default=False)
def keep_best(made: QuantizeReport, model_name: str, best: str) -> Handle | None:
    """If the search failed, write its best model. The file is declared here, since otherwise it is no output."""
    if made["bound"] is None or made["bound"]["met"]:
        return None
    return write_best(made["content"], out(best)).options(name=f"write_best[{model_name}, {Path(best).name}]")


@task
def write_best(content: bytes, to: Path) -> Path:
    write(to, content)
    return to


@task(default=False)
def check_bound(made: QuantizeReport, model_name: str, best: Path | None) -> QuantizeReport:
    if made["bound"] is None or made["bound"]["met"]:
        return made
    message = _failure(made, model_name)
    raise EnsueError(message if best is None else f"{message} The best model is in {best}.")


@task
def compare(
    model: Path,
    quantized: Path,
    data: Any,
    preprocessing: Preprocessing,
    dump: Path | None,
    mode: str,
    kernels: str | None,
) -> Comparison:
    from ensue.models import comparison, formats

    return comparison.compare(_samples(model, data, preprocessing), formats.load(quantized), mode, dump, kernels)


def write(to: Path, content: bytes) -> None:
    try:
        to.write_bytes(content)
    except OSError as error:
        raise EnsueError(f"Cannot write {to}: {error.strerror}.") from None


def _samples(model: Path, data: Any, preprocessing: Preprocessing) -> Samples:
    from ensue.models import formats
    from ensue.models.samples.feeds import Samples

    return Samples(data, formats.load(model), preprocessing)


def _print(warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def _failure(made: QuantizeReport, model_name: str) -> str:
    bound = made["bound"]
    assert bound is not None
    chosen = [layer for layer in made["float_layers"] if layer["reason"] in ("asked", "search")]
    measured = "no finite error" if made["error"] is None else f"{made['error']:.3g}"
    message = (
        f"{model_name} cannot be quantized within an error of {bound['max_error']:g} with {bound['confidence']:.0%} "
        f"confidence. The best found, with {len(chosen)} layers left in float, has {measured} on {bound['samples']} "
        "held-out samples"
    )
    if bound["upper"] is not None:
        message += f", and may have up to {bound['upper']:.3g} on others"
    if bound["more_samples"] is not None:
        return f"{message}. Add about {bound['more_samples']:,} more samples to confirm it, or raise --max-error."
    message += ". Raise --max-error or try another --recipe"
    if chosen:
        numbers = " ".join(layer["name"] if layer["index"] is None else str(layer["index"]) for layer in chosen)
        message += f", or search on from there with --keep-float {numbers}"
    return f"{message}."
