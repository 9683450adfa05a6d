"""The verbs of `ensue model`, as tasks. Each call declares work and returns its handle.

A model is a path or a handle that stands for one. So are samples, which may also be a handle that stands for an array
or a dict of arrays. Nothing here imports NumPy or LiteRT: only a task that really runs pays for them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ensue import Handle, out, out_dir
from ensue.errors import Mistake, suggestion
from ensue.models import tasks

__all__ = ["compare", "cut", "inspect", "quantize", "run"]

MODES = ("whole-model", "int-per-layer", "float-per-layer")
KERNELS = ("xnnpack", "builtin", "reference")
ENDS = ("float", "int8")

Source = str | os.PathLike[str] | Handle
Target = str | os.PathLike[str]
Names = str | int | Iterable[str | int]


def inspect(model: Source) -> Handle:
    """Stand for a dict of the model's inputs, outputs, signatures, layers, tensors and sizes."""
    return tasks.inspect(_source(model))


def run(
    model: Source, data: Any, to: Target | None = None, *, kernels: str = "xnnpack", report: bool = False
) -> Handle:
    """Stand for the outputs on all samples: the file `to`, or else an array, or a dict of them if there are several.

    With `report`, stand for their shapes and first values instead.
    """
    if to is not None and Path(to).suffix not in (".npy", ".npz"):
        raise Mistake(f"Outputs are written as .npy or .npz, and {os.fspath(to)} is neither. Change its ending.")
    return tasks.run(
        _source(model), _source(data), target(to, model, data), _choice("kernels", kernels, KERNELS), report
    )


def cut(model: Source, to: Target | None = None, *, inputs: Names = (), outputs: Names = ()) -> Handle:
    """Stand for the file with the part between these tensors; without one, for its summary and `content`."""
    return tasks.cut(_source(model), target(to, model), _names(inputs), _names(outputs))


def quantize(
    model: Source,
    data: Any,
    to: Target | None = None,
    *,
    keep_float: Names = (),
    max_error: float | None = None,
    clip: float = 0.0,
    io: str = "float",
    kernels: str = "xnnpack",
) -> Handle:
    """Stand for the int8 file; without one, for its `content`, its error and the layers that stay in float."""
    if max_error is not None and not (isinstance(max_error, int | float) and max_error >= 0):
        raise Mistake(f"The largest error is {max_error!r}, but must be a number from 0 up, such as 0.01.")
    if not (isinstance(clip, int | float) and 0 <= clip < 50):
        raise Mistake(f"The share to clip is {clip!r}, but must be a percentage below 50, such as 0.01.")
    choices = {
        "keep_float": _names(keep_float),
        "max_error": max_error,
        "clip": float(clip),
        "io": _choice("io", io, ENDS),
        "kernels": _choice("kernels", kernels, KERNELS),
    }
    file, model, data = target(to, model, data), _source(model), _source(data)
    ranges = tasks.calibrate(model, data, hold_out=max_error is not None)
    return tasks.quantize(model, data, ranges, file, **choices)


def compare(
    model: Source,
    quantized: Source,
    data: Any,
    *,
    mode: str = "whole-model",
    dump: Target | None = None,
    kernels: str = "xnnpack",
) -> Handle:
    """Stand for a dict whose `layers` hold the error of each layer, in execution order."""
    choices = _choice("mode", mode, MODES), _choice("kernels", kernels, KERNELS)
    folder = None if dump is None else out_dir(_apart(dump, model, quantized, data))
    return tasks.compare(_source(model), _source(quantized), _source(data), folder, *choices)


def _source(given: Any) -> Any:
    return Path(given) if isinstance(given, str | os.PathLike) and not isinstance(given, Handle) else given


def target(to: Target | None, *sources: Any) -> os.PathLike[str] | None:
    """Declare a file as output, unless the same call reads it."""
    return None if to is None else out(_apart(to, *sources))


def _apart(to: Target, *sources: Any) -> Target:
    if any(isinstance(one, Path) and one.resolve() == Path(to).resolve() for one in map(_source, sources)):
        raise Mistake(f"{os.fspath(to)} is both read and written. Give the result a file of its own.")
    return to


def _names(given: Names) -> list[str]:
    return [str(given)] if isinstance(given, str | int) else [str(name) for name in given]


def _choice(what: str, given: str, known: tuple[str, ...]) -> str:
    if given not in known:
        raise Mistake(f"{what} is {given!r}, but must be one of {', '.join(known)}.{suggestion(str(given), known)}")
    return given
