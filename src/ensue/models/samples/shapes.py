"""How the shape of saved samples maps to the shape of a model's input."""

from __future__ import annotations

from typing import NamedTuple

from ensue.models.grid import Shape
from ensue.models.model import FREE, Tensor
from ensue.models.samples.source import Source


class Grouping(NamedTuple):
    """How many samples an array holds, and how many of them the model takes at once."""

    samples: int
    batch_size: int


def layouts(source: Source, tensor: Tensor) -> dict[Grouping, Shape]:
    """Map each way to read the array to the shape that is then fed. The best way is first."""
    found: dict[Grouping, Shape] = {}
    if source.shape:
        count, row = source.shape[0], source.shape[1:]
        sizes = [1]
        if tensor.shape and tensor.shape[0] > 1:
            sizes.append(tensor.shape[0])
        for size in sizes:
            fed = feed_shape(row, tensor, size)
            if fed is not None:
                found[Grouping(count, size)] = fed
    if not source.shapes_may_differ:
        fed = feed_shape(source.shape, tensor, 1)  # One sample needs no axis of samples.
        if fed is not None:
            found.setdefault(Grouping(1, 1), fed)
    return found


def feed_shape(row: Shape, tensor: Tensor, batch_size: int) -> Shape | None:
    """Return the shape in which to feed `batch_size` rows, or None if they do not fit."""
    wanted = tensor.shape
    if wanted is None:
        return (1, *row)
    usual = tensor.usual_shape or tuple(1 if length == FREE else length for length in wanted)
    if batch_size > 1:
        fed = _fit(row, wanted[1:], usual[1:])
        return None if fed is None else (batch_size, *fed)
    # A free first axis takes one sample. A free axis elsewhere takes what the samples have.
    single = (1, *wanted[1:]) if wanted[:1] == (FREE,) else wanted
    for shape in (single, usual):
        fed = _fit(row, shape, usual)
        if fed is not None:
            return fed
    return None


def _fit(row: Shape, wanted: Shape, usual: Shape) -> Shape | None:
    """Return the shape to feed a row in, if it differs from the wanted one in free axes and axes of length 1 alone."""
    for shape in (row, (1, *row), (*row, 1), (1, *row, 1), (1, 1, *row)):
        if len(shape) == len(wanted) and all(want in (FREE, have) for want, have in zip(wanted, shape, strict=True)):
            return shape
    fixed = tuple(default if want == FREE else want for want, default in zip(wanted, usual, strict=True))
    if [length for length in fixed if length != 1] == [length for length in row if length != 1]:
        return fixed
    return None
