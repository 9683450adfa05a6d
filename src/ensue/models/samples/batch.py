"""The samples of one run of a model."""

from __future__ import annotations

from typing import NamedTuple

from ensue.errors import Mistake
from ensue.models.grid import Array
from ensue.models.model import Model


class Batch(NamedTuple):
    """What one run is fed. That is one sample, unless the model was exported with a fixed, larger batch."""

    numbers: list[int]
    size: int  # It is above len(numbers) in a last batch that was filled up with repeats.
    feeds: list[Array]

    def __str__(self) -> str:
        first, last = self.numbers[0], self.numbers[-1]
        return f"sample {first}" if first == last else f"one of samples {first} to {last}"

    def rows(self, values: Array) -> Array | None:
        """Return a tensor with one row for each real sample, or else for the batch; None if repeats are mixed in."""
        if values.shape[:1] == (self.size,):
            return values[: len(self.numbers)]
        return values[None] if self.size == len(self.numbers) else None

    def without_repeats(self, values: Array) -> Array:
        return values[: len(self.numbers)] if values.shape[:1] == (self.size,) else values


def not_a_number(model: Model, index: int, batch: Batch, value: str = "NaN") -> Mistake:
    return Mistake(
        f"On {batch} (counted from 0), {model.title} gives {value} in tensor {model.names[index]}. "
        "Drop that sample, or mend the model."
    )
