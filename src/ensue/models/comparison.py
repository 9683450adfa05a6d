"""A float model against its quantized form, layer by layer."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np

from ensue.errors import Mistake
from ensue.models.arrays import Appender
from ensue.models.blame import suspects
from ensue.models.matching import computing, match
from ensue.models.model import Model
from ensue.models.pairs import Local, Pair, Whole
from ensue.models.predictions import rows_of
from ensue.models.runtime import not_a_number
from ensue.models.samples import Batch, Samples
from ensue.models.tally import Tally


def compare(exact: Model, samples: Samples, rough: Model, mode: str, dump: Path | None, kernels: str) -> dict[str, Any]:
    if exact.is_quantized() and not rough.is_quantized():
        raise Mistake(f"{exact.title} is quantized and {rough.title} is not. Give the float model first.")
    twins = match(exact, rough)
    made = [index for layer in computing(exact) for index in layer.outputs if exact.is_number(index)]
    wanted = [index for index in made if index in twins]
    rows = {index: _Row(exact, index, rough, twins[index]) for index in wanted}
    if dump:
        for place, row in enumerate(rows.values()):
            row.dump_to(dump, place)
    source = (
        Whole(exact, rough, twins, kernels)
        if mode == "whole-model"
        else Local(exact, rough, twins, kernels, on_int=mode == "int-per-layer")
    )
    with np.errstate(all="ignore"):
        for batch in samples.batches():
            for pair in source.pairs(batch, wanted):
                rows[pair.tensor].add(pair, batch)
        order, notes = suspects(exact, rough, twins, {index: row.suspicion() for index, row in rows.items()})
    ranks = {index: rank for rank, index in enumerate(order, 1)}
    return {
        "mode": mode,
        "samples": samples.count,
        "kernels": kernels,
        "layers": [{**row.figures(), "rank": ranks[index], "note": notes.get(index)} for index, row in rows.items()],
        "unmatched": [exact.names[index] for index in made if index not in twins],
    }


class _Row:
    def __init__(self, exact: Model, index: int, rough: Model, twin: int) -> None:
        self.exact, self.index, self.rough, self.twin = exact, index, rough, twin
        self.tally, self.own = Tally(rough.grids[twin]), Tally(None)
        self.files: list[Appender] = []

    def dump_to(self, folder: Path, place: int) -> None:
        stem = f"{place:03}-" + re.sub(r"[^A-Za-z0-9_]+", "_", self.exact.names[self.index])[-80:].strip("_")
        self.files = [Appender(folder / f"{stem}.{side}.npy") for side in ("float", "quantized")]

    def add(self, pair: Pair, batch: Batch) -> None:
        if pair.exact.size != pair.rough.size:
            raise Mistake(
                f"{self.exact.names[self.index]} has shape {pair.exact.shape} in {self.exact.title} and "
                f"{pair.rough.shape} in {self.rough.title}. Compare a model with its own quantized form."
            )
        mine, theirs = pair.exact, pair.rough.reshape(pair.exact.shape)
        if not self.tally.add(batch.genuine(mine), batch.genuine(theirs)):
            where = (self.rough, self.twin) if np.isfinite(mine).all() else (self.exact, self.index)
            raise not_a_number(*where, batch, "NaN" if np.isnan([mine, theirs]).any() else "an infinite value")
        if pair.fair is not None:
            self.own.add(batch.genuine(pair.fair), batch.genuine(theirs))
        for file, values in zip(self.files, (mine, theirs), strict=False):
            file.add(rows_of(self.exact, self.index, values, batch))

    def suspicion(self) -> float:
        """Return noise over signal, less the noise that came in with the previous layer's grid."""
        return (self.own if self.own.count else self.tally).noise / (self.tally.signal + 1e-30)

    def figures(self) -> dict[str, Any]:
        return {
            "name": self.exact.names[self.index],
            "op": self.exact.producer[self.index].op,
            **self.tally.figures(),
            "index": self.index,
            "quantized_name": self.rough.names[self.twin],
            "files": [file.path.name for file in self.files],
        }
