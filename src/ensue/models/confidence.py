"""An upper confidence bound on a model's error, from its losses on a few samples.

A few samples carry most of a classifier's error, so the normal approximation is far too hopeful. This is Gaffke's
bound: the samples get random weights that sum to one, as in the Bayesian bootstrap, and so does one imaginary sample
with the worst loss. For losses of 0 or 1 it is the Clopper-Pearson bound.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ensue.models.grid import Array

_DRAWS = 2000
_MOST_GROWTH = 1024


class Losses(NamedTuple):
    """A row for each sample, and a column for each output. A column's error is its losses' sum over its divisors'."""

    values: Array
    divisors: Array

    def error(self) -> float:
        """Return the error of the worst output."""
        return float(_worst_ratio(self.values.sum(axis=0), self.divisors.sum(axis=0)))

    def upper_bound(self, worst: Array, confidence: float, growth: float = 1.0) -> float:
        """Return a bound on the error over all samples like these. `worst` is the imaginary sample's row.

        With `growth`, return what the bound would be if there were that many times the samples, with the same losses.
        """
        random = np.random.default_rng(0)
        losses, divisors = np.empty((2, _DRAWS, self.values.shape[1]))
        with np.errstate(all="ignore"):
            for draw in range(_DRAWS):
                weights = random.standard_gamma(growth, len(self.values))
                imaginary = random.standard_exponential()
                losses[draw] = weights @ self.values + imaginary * worst
                divisors[draw] = weights @ self.divisors + imaginary * self.divisors.mean(axis=0)
        return float(np.quantile(_worst_ratio(losses, divisors), confidence, method="higher"))

    def growth_needed(self, worst: Array, confidence: float, target: float) -> float | None:
        """Return how many times the samples would bring the bound down to `target`, or None if no number would."""
        growth = 1.0
        while self.error() < target and growth < _MOST_GROWTH:
            growth *= 1.25
            if self.upper_bound(worst, confidence, growth) <= target:
                return growth
        return None


def _worst_ratio(losses: Array, divisors: Array) -> Array:
    """The outputs lie along the last axis. No loss is no error, and a loss that is not a number is infinite."""
    with np.errstate(all="ignore"):
        ratios = np.where(losses == 0, 0, losses / divisors)
    return np.asarray(np.where(np.isnan(ratios), math.inf, ratios).max(axis=-1, initial=0))
