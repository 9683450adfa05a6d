"""A model's outputs on samples."""

from __future__ import annotations

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ensue.errors import Mistake
from ensue.models.arrays import Appender
from ensue.models.grid import Array
from ensue.models.model import Model
from ensue.models.runtime import Runtime, not_a_number
from ensue.models.samples import Batch, Samples

SHOWN_SAMPLES, SHOWN_VALUES = 10, 16


def collect(model: Model, samples: Samples, kernels: str) -> Array | dict[str, Array]:
    batches = list(_outputs(model, samples, kernels))
    joined = {name: np.concatenate([outputs[name] for outputs in batches]) for name in batches[0]}
    return next(iter(joined.values())) if len(joined) == 1 else joined


def write(model: Model, samples: Samples, to: Path | None, kernels: str) -> dict[str, Any]:
    """Write the outputs if there is a file for them, and return their shapes and first values."""
    names = list(dict.fromkeys(map(model.label, model.outputs)))
    if to and to.suffix == ".npy" and len(names) != 1:
        raise Mistake(f"{model.title} has {len(names)} outputs, and {to} can hold one. Write an .npz file.")
    found: dict[str, dict[str, Any]] = {name: {"name": name, "shape": [0], "first": []} for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: Appender(Path(scratch, str(place))) for place, name in enumerate(names)}
        for outputs in _outputs(model, samples, kernels):
            for name, rows in outputs.items():
                count = found[name]["shape"][0] + len(rows)
                found[name].update(shape=[count, *rows.shape[1:]], dtype=rows.dtype.name)
                shown = rows[: SHOWN_SAMPLES - len(found[name]["first"])]
                found[name]["first"] += [list(map(_plain, row.ravel()[:SHOWN_VALUES].tolist())) for row in shown]
                if to:
                    files[name].add(rows)
        if to:
            _gather({name: file.path for name, file in files.items()}, to)
    return {"samples": samples.count, "outputs": list(found.values())}


def _plain(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)  # JSON has no infinity.


def _outputs(model: Model, samples: Samples, kernels: str) -> Iterator[dict[str, Array]]:
    """Yield each batch's outputs in real units, one row for each sample."""
    if strange := [index for index in model.outputs if not model.is_number(index)]:
        raise Mistake(f"Output {model.listed(strange)} of {model.title} does not hold real numbers. Cut it off first.")
    runtime = Runtime(model, kernels)
    for batch in samples.batches():
        runtime.run(batch.feeds, batch)
        outputs = {index: rows_of(model, index, runtime.real(index), batch) for index in model.outputs}
        for index, rows in outputs.items():
            if np.isnan(rows).any():
                raise not_a_number(model, index, batch)
        yield {model.label(index): rows for index, rows in outputs.items()}


def rows_of(model: Model, index: int, values: Array, batch: Batch) -> Array:
    rows = batch.rows(values)
    if rows is None:
        raise Mistake(
            f"{model.title} takes {batch.size} samples at once, but {model.names[index]} has shape {values.shape}, "
            f"with no row for each. Give a multiple of {batch.size} samples."
        )
    return rows


def _gather(files: dict[str, Path], to: Path) -> None:
    if to.suffix == ".npy":
        shutil.copyfile(next(iter(files.values())), to)
        return
    with zipfile.ZipFile(to, "w") as archive:
        for name, file in files.items():
            # A bare ZipInfo has a fixed date, so equal outputs make equal files.
            with (
                file.open("rb") as source,
                archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member,
            ):
                shutil.copyfileobj(source, member)
