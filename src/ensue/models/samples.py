"""Samples as people save them, turned into what a model's inputs take."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ensue.errors import Mistake
from ensue.models.arrays import Rows, arrays_in
from ensue.models.grid import Array
from ensue.models.model import Model
from ensue.models.schema import DTYPES, TYPES


class Batch(NamedTuple):
    """What one invocation is fed. That is one sample, unless the model was exported with a fixed, larger batch."""

    numbers: list[int]
    size: int  # Above len(numbers) in a last batch that was filled up with repeats.
    feeds: list[Array]

    def __str__(self) -> str:
        first, last = self.numbers[0], self.numbers[-1]
        return f"sample {first}" if first == last else f"one of samples {first} to {last}"

    def rows(self, values: Array) -> Array | None:
        """Return a tensor with one row for each real sample, or else for the batch; None if repeats are mixed in."""
        if values.shape[:1] == (self.size,):
            return values[: len(self.numbers)]
        return values[None] if self.size == len(self.numbers) else None

    def genuine(self, values: Array) -> Array:
        """Return a tensor without the repeats."""
        return values[: len(self.numbers)] if values.shape[:1] == (self.size,) else values


class Samples:
    def __init__(self, data: object, model: Model) -> None:
        self.model = model
        self.arrays = _assign(data, model)
        layouts = [_layouts(array, model, index) for array, index in zip(self.arrays, model.inputs, strict=True)]
        for array, index, found in zip(self.arrays, model.inputs, layouts, strict=True):
            _check(array, model, index, bool(found))
        shared = [key for key in layouts[0] if all(key in found for found in layouts)]
        if not shared:
            shapes = ", ".join(f"{array} has shape {array.shape}" for array in self.arrays)
            raise Mistake(f"The inputs need the same number of samples, one row each, but {shapes}.")
        self.count, self.size = shared[0]
        self.shapes = [found[shared[0]] for found in layouts]

    def batches(self, wanted: Callable[[int], bool] = lambda number: True) -> Iterator[Batch]:
        rows = enumerate(zip(*(array.rows(self.count) for array in self.arrays), strict=True))
        chosen = (row for row in rows if wanted(row[0]))
        while group := list(islice(chosen, self.size)):
            feeds = [
                np.resize(np.stack([self._convert(place, number, row[place]) for number, row in group]), shape)
                for place, shape in enumerate(self.shapes)
            ]
            yield Batch([number for number, _ in group], self.size, feeds)

    def _convert(self, place: int, number: int, row: Array) -> Array:
        index = self.model.inputs[place]
        dtype, grid = DTYPES[self.model.tensors[index].type], self.model.grids[index]
        if row.dtype.kind == "f" and not np.isfinite(row).all():
            fault = "NaN" if np.isnan(row).any() else "an infinite value"
        elif grid and row.dtype != dtype:
            return grid.stored(row)
        else:
            with np.errstate(all="ignore"):
                values = row.astype(dtype, copy=False)
            if np.isfinite(values).all() if dtype.kind == "f" else np.array_equal(values, row):
                return values
            fault = f"a value that {dtype}, the type of input {self.model.label(index)}, cannot hold"
        raise Mistake(f"In {self.arrays[place]}, sample {number} (counted from 0) has {fault}. Mend or drop it.")


def _assign(data: object, model: Model) -> list[Rows]:
    """Return an array for each input: by name, never by order."""
    arrays, path = arrays_in(data), data if isinstance(data, Path) else "the value given as samples"
    if not arrays:
        raise Mistake(f"There are no samples in {path}: it is empty. Save samples with numpy.savez, one row each.")
    if not model.inputs:
        raise Mistake(f"{model.title} has no inputs to feed samples to.")
    named = [next((arrays[name] for name in model.aliases(index) if name in arrays), None) for index in model.inputs]
    if all(named):
        return [array for array in named if array]
    if len(model.inputs) == 1:
        # Labels saved beside the images are no reason to refuse.
        fitting = [array for array in arrays.values() if len(arrays) == 1 or _layouts(array, model, model.inputs[0])]
        if len(fitting) == 1:
            return fitting
    wanted = ", ".join(f"'{model.label(index)}' {tuple(model.tensors[index].shape)}" for index in model.inputs)
    held = ", ".join(f"{repr(name) if name else 'one array'} {array.shape}" for name, array in arrays.items())
    raise Mistake(f"{model.title} takes {wanted}, but {path} holds {held}. Save an .npz with arrays of those names.")


def _check(array: Rows, model: Model, index: int, fits: bool) -> None:
    tensor, name = model.tensors[index], model.label(index)
    if not model.is_number(index):
        raise Mistake(f"Input {name} of {model.title} takes {TYPES.get(tensor.type)}; Ensue feeds real numbers only.")
    if array.dtype.kind not in "biuf":
        raise Mistake(f"The type of {array} is {array.dtype}. Save plain numbers, in rows of one shape.")
    if min(array.shape, default=1) <= 0:
        raise Mistake(f"There are no samples in {array}: it is empty, with shape {array.shape}.")
    if not fits:
        raise Mistake(
            f"The shape of {array} is {array.shape}, so each sample is {array.shape[1:]}, but input {name} of "
            f"{model.title} takes {tuple(tensor.shape)}. Save one row for each sample, in that shape."
        )


def _layouts(array: Rows, model: Model, index: int) -> dict[tuple[int, int], tuple[int, ...]]:
    """Map each way to read the array, as (samples, samples per batch), to the shape that is fed. The best is first."""
    tensor = model.tensors[index]
    shape, signature = tensor.shape, tensor.shapeSignature
    free = shape if signature is None or len(signature) != len(shape) else list(signature)
    # A free batch axis takes one sample; a free axis elsewhere takes what the samples have.
    single = [1, *free[1:]] if free and free[0] < 0 else free
    found: dict[tuple[int, int], tuple[int, ...]] = {}
    if array.shape:
        count, row = array.shape[0], array.shape[1:]
        if (fed := _fit(row, single, shape)) is not None or (fed := _fit(row, shape, shape)) is not None:
            found[count, 1] = fed
        if shape and shape[0] > 1 and (fed := _fit(row, free[1:], shape[1:])) is not None:
            found.setdefault((count, shape[0]), (shape[0], *fed))
    if (fed := _fit(array.shape, single, shape)) is not None:
        found.setdefault((1, 1), fed)
    return found


def _fit(row: tuple[int, ...], wanted: list[int], default: list[int]) -> tuple[int, ...] | None:
    """Return the shape to feed a row in, if it differs from the wanted one in free axes and axes of length 1 alone."""
    for shape in (row, (1, *row), (*row, 1), (1, *row, 1)):
        if len(shape) == len(wanted) and all(
            want < 0 or want == have for want, have in zip(wanted, shape, strict=True)
        ):
            return shape
    fixed = tuple(have if want < 0 else int(want) for want, have in zip(wanted, default, strict=True))
    return fixed if [n for n in fixed if n != 1] == [n for n in row if n != 1] else None
