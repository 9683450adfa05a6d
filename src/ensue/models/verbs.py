"""The public functions of `ensue.models`. They check their arguments and declare tasks."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from ensue import Handle, out, out_dir
from ensue.errors import Mistake, suggestion
from ensue.models import options, tasks
from ensue.models.options import FunctionInFile, MetricChoice, Preprocessing, QuantizeOptions, RandomSamples

Source = str | os.PathLike[str] | Handle
Target = str | os.PathLike[str]
Names = str | int | Iterable[str | int]


def inspect(model: Source) -> Handle:
    """Stand for a dict of the model's inputs, outputs, signatures, layers, tensors and sizes."""
    return tasks.inspect(_source(model))


def run(
    model: Source,
    data: Any = None,
    to: Target | None = None,
    *,
    random: int | None = None,
    kernels: str | None = None,
    report: bool = False,
    **preprocessing: Any,
) -> Handle:
    """Stand for the outputs on all samples: the file `to`, or else an array, or a dict of them if there are several.

    `random` is a number of random samples to use in place of `data`. With `report`, the handle stands for the outputs'
    shapes and first values.
    """
    if to is not None and Path(to).suffix not in (".npy", ".npz"):
        raise Mistake(f"Outputs are written as .npy or .npz, and {os.fspath(to)} is neither. Change its ending.")
    if (data is None) == (random is None):
        raise Mistake("Give either samples with --data, or a number of random ones with --random.")
    samples = _source(data) if random is None else RandomSamples(_count("random", random))
    file = output(to, model, data)
    return tasks.run(_source(model), samples, _preprocessing(preprocessing), file, _kernels(kernels), report)


def cut(model: Source, to: Target | None = None, *, inputs: Names = (), outputs: Names = ()) -> Handle:
    """Stand for the file with the part between these tensors; without one, for its summary and `content`."""
    return tasks.cut(_source(model), output(to, model), _names(inputs), _names(outputs))


def quantize(
    model: Source,
    data: Any,
    to: Target | None = None,
    *,
    recipe: str = "int8",
    keep_float: Names = (),
    max_error: float | None = None,
    metric: MetricChoice = "mse",
    clip: float = 0.0,
    io: str | None = None,
    kernels: str | None = None,
    report: bool = False,
    **preprocessing: Any,
) -> Handle:
    """Stand for the quantized file. With `report` or without a file, stand for its error, size, speed and layers."""
    if max_error is not None and not (isinstance(max_error, int | float) and 0 <= max_error < math.inf):
        raise Mistake(f"The largest error is {max_error!r}, but must be a number from 0 up, such as 0.01.")
    if not (isinstance(clip, int | float) and 0 <= clip < 50):
        raise Mistake(f"The share to clip is {clip!r}, but must be a percentage below 50, such as 0.01.")
    chosen = QuantizeOptions(
        recipe=_choice("recipe", recipe, options.RECIPES),
        keep_float=tuple(_names(keep_float)),
        max_error=max_error,
        metric=_metric(metric),
        clip=float(clip),
        io=_choice("io", io or ("int8" if recipe == "integer-only" else "float"), options.ENDS),
        kernels=_kernels(kernels),
    )
    _check_together(chosen)
    file = output(to, model, data)
    model, data, prepared = _source(model), _source(data), _preprocessing(preprocessing)
    calibration: Any = {}
    if recipe in options.STATIC_RECIPES:
        calibration = tasks.calibrate(model, data, prepared, hold_out=max_error is not None)
    made = tasks.apply_recipe(model, data, prepared, calibration, chosen)
    if max_error is not None:
        name = os.fspath(model) if isinstance(model, Path) else "The model"
        best = None if to is None else tasks.keep_best(made, name, os.fspath(_apart(_best_name(to), model, data)))
        made = tasks.check_bound(made, name, best)
    if report and file is not None:
        return tasks.save(tasks.quantize(made, model, data, prepared, chosen.kernels, None), file)
    return tasks.quantize(made, model, data, prepared, chosen.kernels, file)


def compare(
    model: Source,
    quantized: Source,
    data: Any,
    *,
    mode: str = "whole-model",
    dump: Target | None = None,
    kernels: str | None = None,
    **preprocessing: Any,
) -> Handle:
    """Stand for a dict whose `layers` hold the error of each layer, in execution order."""
    folder = None if dump is None else out_dir(_apart(dump, model, quantized, data))
    return tasks.compare(
        _source(model),
        _source(quantized),
        _source(data),
        _preprocessing(preprocessing),
        folder,
        _choice("mode", mode, options.MODES),
        _kernels(kernels),
    )


def output(to: Target | None, *sources: Any) -> os.PathLike[str] | None:
    """Declare a file as output, unless the same call reads it."""
    return None if to is None else out(_apart(to, *sources))


def _apart(to: Target, *sources: Any) -> Target:
    for source in map(_source, sources):
        if isinstance(source, Path) and source.resolve() == Path(to).resolve():
            raise Mistake(f"{os.fspath(to)} is both read and written. Give the result a file of its own.")
    return to


def _best_name(to: Target) -> Path:
    path = Path(to)
    return path.with_name(f"{path.stem}.best{path.suffix}")


def _source(given: Any) -> Any:
    return Path(given) if isinstance(given, str | os.PathLike) and not isinstance(given, Handle) else given


def _check_together(chosen: QuantizeOptions) -> None:
    if chosen.recipe == "integer-only" and (chosen.keep_float or chosen.io == "float"):
        raise Mistake("The recipe integer-only leaves nothing in float. Use --recipe int8 with those options.")
    if chosen.io == "int8" and chosen.recipe not in ("int8", "integer-only"):
        raise Mistake(f"The recipe {chosen.recipe} has no int8 activations, so it cannot have --io int8.")
    if chosen.clip and chosen.recipe not in options.STATIC_RECIPES:
        raise Mistake(f"The recipe {chosen.recipe} has no calibrated ranges, so it cannot have --clip.")


def _metric(given: MetricChoice) -> MetricChoice:
    if callable(given):
        return given
    file, colon, name = str(given).rpartition(":")
    if colon:
        return FunctionInFile(Path(file), name)
    return _choice("metric", str(given), (*options.METRICS, "FILE.py:FUNCTION"))


def _preprocessing(given: dict[str, Any]) -> Preprocessing:
    known = [field.name for field in fields(Preprocessing)]
    for name in given:
        if name not in known:
            raise Mistake(f"There is no option '{name}'.{suggestion(name, known)}")
    given = {name: value for name, value in given.items() if value is not None}
    chosen = Preprocessing(
        scale=_choice("scale", given["scale"], options.SCALES) if "scale" in given else None,
        mean=_numbers("mean", given.get("mean", ())),
        std=_numbers("std", given.get("std", ())),
        layout=_choice("layout", given["layout"], options.LAYOUTS) if "layout" in given else None,
        size=tuple(_count("size", length) for length in _numbers("size", given.get("size", ()))),
        fit=_choice("fit", given.get("fit", "crop"), options.FITS),
        bgr=bool(given.get("bgr")),
        rate=_count("rate", given["rate"]) if "rate" in given else None,
        columns=tuple(_names(given.get("columns", ()))),
    )
    if 0 in chosen.std:
        raise Mistake("std holds 0, but samples are divided by it. Give 1 for a channel that needs no scaling.")
    return chosen


def _numbers(what: str, given: Any) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, given)) if isinstance(given, Iterable) else (float(given),)
    except (TypeError, ValueError):
        numbers = (math.nan,)
    if isinstance(given, str) or not all(map(math.isfinite, numbers)):
        raise Mistake(f"{what} is {given!r}, but must be a number or a list of numbers.")
    return numbers


def _count(what: str, given: object) -> int:
    if not isinstance(given, int | float) or given < 1 or given != int(given):
        raise Mistake(f"{what} is {given!r}, but must be a whole number from 1 up.")
    return int(given)


def _names(given: Names) -> list[str]:
    return [str(given)] if isinstance(given, str | int) else [str(name) for name in given]


def _kernels(given: str | None) -> str | None:
    return None if given is None else _choice("kernels", given, options.KERNELS)


def _choice(what: str, given: str, known: tuple[str, ...]) -> str:
    if given not in known:
        raise Mistake(f"{what} is {given!r}, but must be one of {', '.join(known)}.{suggestion(str(given), known)}")
    return given
