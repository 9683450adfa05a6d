"""Samples, checked and scaled, in the batches that a model's inputs take."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from ensue.errors import Mistake
from ensue.models.grid import Array, Shape
from ensue.models.model import Model
from ensue.models.options import Preprocessing
from ensue.models.samples import reading
from ensue.models.samples.batch import Batch
from ensue.models.samples.shapes import feed_shape, layouts
from ensue.models.samples.source import Source

# Each named scale as the mean to take off pixels of 0 to 255, and the number to divide them by.
_SCALES = {
    "raw": ((0.0,), (1.0,)),
    "unit": ((0.0,), (255.0,)),
    "signed": ((127.5,), (127.5,)),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}
# The kinds of samples that each option applies to. Elsewhere it would be ignored, which the user cannot have meant.
_APPLIES_TO = {
    "size": ("images", "sounds", "random"),
    "fit": ("images",),
    "bgr": ("images",),
    "rate": ("sounds",),
    "columns": ("table",),
}


class Samples:
    """The samples for one model. They are read afresh on each pass."""

    def __init__(self, data: object, model: Model, preprocessing: Preprocessing) -> None:
        self.model = model
        self.preprocessing = preprocessing
        self.sources, self.warnings, self.kind = reading.read(data, model, preprocessing)
        self.is_random = self.kind == "random"
        for option, kinds in _APPLIES_TO.items():
            if getattr(preprocessing, option) != getattr(Preprocessing(), option) and self.kind not in kinds:
                raise Mistake(f"--{option} does not apply to {self.sources[0]}. Leave it out.")
        possible = []
        for source, index in zip(self.sources, model.inputs, strict=True):
            _check(source)
            possible.append(layouts(source, model.tensors[index]))
            if not possible[-1]:
                raise Mistake(
                    f"The shape of {source} is {source.shape}, so each sample is {source.shape[1:]}, but "
                    f"{self._takes(index)}. Save one row for each sample, in that shape."
                )
        shared = [grouping for grouping in possible[0] if all(grouping in found for found in possible)]
        if not shared:
            shapes = ", ".join(f"{source} has shape {source.shape}" for source in self.sources)
            raise Mistake(f"The inputs need the same number of samples, one row each, but {shapes}.")
        self.count, self.batch_size = shared[0]
        self.shapes = [found[shared[0]] for found in possible]

    def batches(self, wanted: Callable[[int], bool] | None = None) -> Iterator[Batch]:
        """Yield values in the inputs' own types. `wanted` picks samples by their numbers."""
        rows = enumerate(zip(*(source.rows(self.count) for source in self.sources), strict=True))
        chosen = ((number, row) for number, row in rows if wanted is None or wanted(number))
        while group := dict(islice(chosen, self.batch_size)):
            feeds = []
            for place in range(len(self.sources)):
                feeds.append(self._feed(place, {number: row[place] for number, row in group.items()}))
            yield Batch(list(group), self.batch_size, feeds)

    def real_batches(self) -> Iterator[Batch]:
        """Yield values in dequantized units."""
        grids = [self.model.grids[index] for index in self.model.inputs]
        for batch in self.batches():
            feeds = [grid.real(feed) if grid else feed for grid, feed in zip(grids, batch.feeds, strict=True)]
            yield batch._replace(feeds=feeds)

    def _takes(self, index: int) -> str:
        return f"input {self.model.label(index)} of {self.model.title} takes {self.model.shape_text(index)}"

    def _feed(self, place: int, rows: dict[int, Array]) -> Array:
        """Join the rows of one batch. Repeats fill up a last batch."""
        shape = self._shape(place, rows)
        row_shape = shape if self.batch_size == 1 else (1, *shape[1:])
        converted = [self._convert(place, number, row.reshape(row_shape)) for number, row in rows.items()]
        if self.batch_size == 1:
            return np.require(converted[0], requirements="C")
        return np.resize(np.concatenate(converted), shape)

    def _shape(self, place: int, rows: dict[int, Array]) -> Shape:
        source, index = self.sources[place], self.model.inputs[place]
        if not source.shapes_may_differ:
            return self.shapes[place]
        shapes = []
        for number, row in rows.items():
            shape = feed_shape(row.shape, self.model.tensors[index], self.batch_size)
            if shape is None:
                raise Mistake(f"{source.place(number)} has shape {row.shape}, but {self._takes(index)}.")
            shapes.append(shape)
        if len(set(shapes)) > 1:
            raise Mistake(f"{self._takes(index)}, so the samples of a batch need one size, and {source} have several.")
        return shapes[0]

    def _convert(self, place: int, number: int, row: Array) -> Array:
        index = self.model.inputs[place]
        dtype, grid = self.model.tensors[index].dtype, self.model.grids[index]
        assert dtype is not None
        where = self.sources[place].place
        if row.dtype.kind == "f" and not np.isfinite(row).all():
            fault = "NaN" if np.isnan(row).any() else "an infinite value"
            raise Mistake(f"{where(number)} has {fault}. Mend or drop it.")
        if self.model.is_real(index):
            row = self._scaled(row)
        if grid and row.dtype != dtype:
            return grid.stored(row)
        with np.errstate(all="ignore"):
            values = row.astype(dtype, copy=False)
        fits = np.isfinite(values).all() if dtype.kind == "f" else np.array_equal(values, row)
        if not fits:
            raise Mistake(
                f"{where(number)} has a value that {dtype}, the type of input {self.model.label(index)}, cannot hold. "
                "Mend or drop it."
            )
        return values

    def _scaled(self, row: Array) -> Array:
        """Apply the named scale, and then the mean and the standard deviation."""
        options = self.preprocessing
        if options.scale is not None and self.kind != "sounds":
            mean, deviation = _SCALES[options.scale]
            if options.bgr:
                mean, deviation = mean[::-1], deviation[::-1]
            row = (row - self._per_channel(mean, row)) / self._per_channel(deviation, row)
        if options.mean:
            row = row - self._per_channel(options.mean, row)
        if options.std:
            row = row / self._per_channel(options.std, row)
        return row

    def _per_channel(self, figures: tuple[float, ...], row: Array) -> Array:
        """Shape one figure, or one for each channel, to be broadcast against a row."""
        values = np.array(figures, np.float32)
        if len(figures) == 1:
            return values.reshape(())
        layout = self.preprocessing.layout
        fits_last = row.shape[-1:] == values.shape and layout != "nchw"
        fits_first = row.shape[-3:-2] == values.shape and row.ndim > 2 and layout != "nhwc"
        if fits_last and fits_first:
            raise Mistake(f"Samples of shape {row.shape} do not show where their channels are. Give --layout.")
        if fits_last:
            return values
        if fits_first:
            return values.reshape(-1, 1, 1)
        raise Mistake(f"The scaling has figures for {len(figures)} channels, but the samples have shape {row.shape}.")


def _check(source: Source) -> None:
    if source.dtype.kind not in "biuf":
        raise Mistake(f"The type of {source} is {source.dtype}. Save plain numbers, in rows of one shape.")
    if min(source.shape, default=1) <= 0:
        raise Mistake(f"There are no samples in {source}: it is empty, with shape {source.shape}.")
