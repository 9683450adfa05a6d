"""The choices that a user makes, as the records that tasks receive. This module imports nothing slow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODES = ("whole-model", "int-per-layer", "float-per-layer")
KERNELS = ("xnnpack", "builtin", "optimized", "reference")
ENDS = ("float", "int8")
RECIPES = ("int8", "int16", "integer-only", "dynamic", "weight-only", "int4")
# These recipes quantize activations on fixed ranges, so they need a calibration.
STATIC_RECIPES = ("int8", "int16", "integer-only")
METRICS = ("mse", "top1", "cosine")
SCALES = ("raw", "unit", "signed", "imagenet")
LAYOUTS = ("nhwc", "nchw")
FITS = ("crop", "stretch")


@dataclass(frozen=True)
class Preprocessing:
    """How the values in sample files become a model's input. docs/models.md describes each field."""

    scale: str | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    layout: str | None = None
    size: tuple[int, ...] = ()
    fit: str = "crop"
    bgr: bool = False
    rate: int | None = None
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class RandomSamples:
    """Stands in for a file of samples."""

    count: int


@dataclass(frozen=True)
class FunctionInFile:
    """A metric that the command line names as FILE.py:FUNCTION."""

    file: Path
    name: str


MetricChoice = str | FunctionInFile | Callable[[Any, Any], float]


@dataclass(frozen=True)
class QuantizeOptions:
    """All that `quantize` is told besides the model and the samples."""

    recipe: str = "int8"
    keep_float: tuple[str, ...] = ()
    max_error: float | None = None
    metric: MetricChoice = "mse"
    clip: float = 0.0
    io: str = "float"
    kernels: str | None = None
