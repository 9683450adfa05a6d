"""A model's outputs on samples."""

from __future__ import annotations

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ensue.errors import Mistake
from ensue.models import formats
from ensue.models.grid import Array
from ensue.models.model import Model
from ensue.models.reports import OutputSummary
from ensue.models.samples.arrays import Appender, check_row_shape
from ensue.models.samples.batch import Batch, not_a_number
from ensue.models.samples.feeds import Samples

_SHOWN_SAMPLES = 10
_SHOWN_VALUES = 16


def collect(samples: Samples, kernels: str | None) -> Array | dict[str, Array]:
    """Return the one output, or several by name."""
    batches = list(_outputs(samples, kernels))
    joined = {name: np.concatenate([outputs[name] for outputs in batches]) for name in batches[0]}
    return next(iter(joined.values())) if len(joined) == 1 else joined


def write(samples: Samples, to: Path | None, kernels: str | None) -> list[OutputSummary]:
    """Write the outputs if there is a file for them, and return their shapes and first values."""
    model = samples.model
    names = list(dict.fromkeys(map(model.label, model.outputs)))
    if to and to.suffix == ".npy" and len(names) != 1:
        raise Mistake(f"{model.title} has {len(names)} outputs, and {to} can hold one. Write an .npz file.")
    summaries = {name: OutputSummary(name=name, shape=[0], dtype="", first=[]) for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: Appender(Path(scratch, str(place))) for place, name in enumerate(names)}
        for outputs in _outputs(samples, kernels):
            for name, rows in outputs.items():
                _add_to_summary(summaries[name], rows)
                if to:
                    files[name].add(rows)
        if to:
            _gather({name: file.path for name, file in files.items()}, to)
    return list(summaries.values())


def rows_of(model: Model, index: int, values: Array, batch: Batch) -> Array:
    rows = batch.rows(values)
    if rows is None:
        raise Mistake(
            f"{model.title} takes {batch.size} samples at once, but {model.names[index]} has shape {values.shape}, "
            f"with no row for each. Give a multiple of {batch.size} samples."
        )
    return rows


def _add_to_summary(summary: OutputSummary, rows: Array) -> None:
    summary["shape"] = [summary["shape"][0] + len(rows), *rows.shape[1:]]
    summary["dtype"] = rows.dtype.name
    for row in rows[: _SHOWN_SAMPLES - len(summary["first"])]:
        values = row.ravel()[:_SHOWN_VALUES].tolist()
        # JSON has no infinity.
        summary["first"].append([value if math.isfinite(value) else str(value) for value in values])


def _outputs(samples: Samples, kernels: str | None) -> Iterator[dict[str, Array]]:
    """Yield each batch's outputs in real units, one row for each sample."""
    model = samples.model
    runtime = formats.start(model, kernels)
    strange = [index for index in model.outputs if not model.is_number(index)]
    if strange:
        runtime.run(next(samples.batches()).feeds, "the first sample")  # An unknown op would be the real cause.
        raise Mistake(f"Output {model.listed(strange)} of {model.title} does not hold real numbers. Cut it off first.")
    first_shapes: dict[int, tuple[int, ...]] = {}
    for batch in samples.batches():
        runtime.run(batch.feeds, str(batch))
        outputs = {}
        for index in model.outputs:
            rows = rows_of(model, index, runtime.real(index), batch)
            if np.isnan(rows).any():
                raise not_a_number(model, index, batch)
            check_row_shape(model.label(index), first_shapes.setdefault(index, rows.shape[1:]), rows)
            outputs[model.label(index)] = rows
        yield outputs


def _gather(files: dict[str, Path], to: Path) -> None:
    if to.suffix == ".npy":
        shutil.copyfile(next(iter(files.values())), to)
        return
    with zipfile.ZipFile(to, "w") as archive:
        for name, file in files.items():
            # A bare ZipInfo has a fixed date, so equal outputs make equal files.
            entry = zipfile.ZipInfo(f"{name}.npy")
            with file.open("rb") as source, archive.open(entry, "w", force_zip64=True) as member:
                shutil.copyfileobj(source, member)
