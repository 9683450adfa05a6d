"""A float model against its quantized form, layer by layer."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from ensue.errors import Mistake
from ensue.models import formats, sensitivity
from ensue.models.grid import Array
from ensue.models.matching import fused_layers, match
from ensue.models.model import Model
from ensue.models.pairs import Pair, PerLayer, WholeModel
from ensue.models.predictions import rows_of
from ensue.models.reports import Comparison, LayerError
from ensue.models.samples.arrays import Appender
from ensue.models.samples.batch import Batch, not_a_number
from ensue.models.samples.feeds import Samples
from ensue.models.suitability import range_warnings
from ensue.models.tally import Tally

_LONGEST_FILE_STEM = 80


def compare(samples: Samples, rough: Model, mode: str, dump: Path | None, kernels: str | None) -> Comparison:
    """Compare the model that the samples were read for with `rough`, its quantized form."""
    exact = samples.model
    if exact.is_quantized() and not rough.is_quantized():
        raise Mistake(f"{exact.title} is quantized and {rough.title} is not. Give the float model first.")
    twins = match(exact, rough)
    kernels = formats.for_model(exact).kernels_for(exact, kernels)
    made = [index for layer in exact.computing_layers() for index in layer.outputs if exact.is_number(index)]
    wanted = [index for index in made if index in twins]
    rows = {index: _Row(exact, index, rough, twins) for index in wanted}
    measured = {index for row in rows.values() for layer in row.layers for index in layer.outputs}
    if dump:
        for place, row in enumerate(rows.values()):
            row.dump_to(dump, place)
    source: WholeModel | PerLayer
    if mode == "whole-model":
        source = WholeModel(exact, rough, twins, kernels)
    else:
        source = PerLayer(exact, rough, twins, kernels, on_int=mode == "int-per-layer")
    with np.errstate(all="ignore"):
        for batch in samples.batches():
            for pair in source.pairs(batch, wanted):
                rows[pair.tensor].add(pair, batch)
        ranking = sensitivity.rank(exact, rough, twins, {index: row.noise() for index, row in rows.items()})
    ranks = {index: rank for rank, index in enumerate(ranking.order, 1)}
    return {
        "mode": mode,
        "samples": samples.count,
        "kernels": kernels,
        "layers": [row.report(ranks[index], ranking.notes.get(index)) for index, row in rows.items()],
        "unmatched": [exact.names[index] for index in made if index not in twins and index not in measured],
        "warnings": samples.warnings + range_warnings(samples, rough, [twins[index] for index in exact.inputs]),
    }


class _Row:
    """The figures of one tensor and its twin, and the files that they are dumped to."""

    def __init__(self, exact: Model, index: int, rough: Model, twins: dict[int, int]) -> None:
        self.exact = exact
        self.index = index
        self.rough = rough
        self.twin = twins[index]
        self.layers = fused_layers(exact, index, rough, twins)
        self.tally = Tally(rough.grids[self.twin])
        # Where the mode can tell them apart: the layer's own noise, and that which the rounding of its input causes.
        self.own = Tally(None)
        self.incoming = Tally(None)
        self.files: list[Appender] = []

    def dump_to(self, folder: Path, place: int) -> None:
        name = re.sub(r"[^A-Za-z0-9_]+", "_", self.exact.names[self.index])[-_LONGEST_FILE_STEM:].strip("_")
        self.files = [Appender(folder / f"{place:03}-{name}.{side}.npy") for side in ("float", "quantized")]

    def add(self, pair: Pair, batch: Batch) -> None:
        if pair.exact.size != pair.rough.size:
            raise Mistake(
                f"On {batch}, {self.exact.names[self.index]} has shape {pair.exact.shape} in {self.exact.title} and "
                f"{pair.rough.shape} in {self.rough.title}. Compare a model with its own quantized form, and if the "
                "shape depends on the values, cut both before that layer."
            )
        exact, rough = pair.exact, pair.rough.reshape(pair.exact.shape)
        if not self.tally.add(batch.without_repeats(exact), batch.without_repeats(rough)):
            raise self._not_finite(exact, rough, batch)
        if pair.on_rounded is not None:
            self.own.add(batch.without_repeats(pair.on_rounded), batch.without_repeats(rough))
            self.incoming.add(batch.without_repeats(exact), batch.without_repeats(pair.on_rounded))
        for file, values in zip(self.files, (exact, rough), strict=False):
            file.add(rows_of(self.exact, self.index, values, batch))

    def _not_finite(self, exact: Array, rough: Array, batch: Batch) -> Mistake:
        value = "NaN" if np.isnan([exact, rough]).any() else "an infinite value"
        if np.isfinite(exact).all():
            return not_a_number(self.rough, self.twin, batch, value)
        return not_a_number(self.exact, self.index, batch, value)

    def noise(self) -> sensitivity.Noise:
        own = self.own.noise if self.own.count else self.tally.noise
        variation = self.tally.variation() + 1e-30
        return sensitivity.Noise(own / variation, self.incoming.noise / variation)

    def report(self, rank: int, note: str | None) -> LayerError:
        return {
            "name": self.exact.names[self.index],
            "op": "+".join(layer.op for layer in self.layers),
            **self.tally.figures(),
            "index": self.index,
            "quantized_name": self.rough.names[self.twin],
            "files": [file.path.name for file in self.files],
            "rank": rank,
            "note": note,
        }
