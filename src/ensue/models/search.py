"""The search for few layers to leave in float.

A layer's local error says little about its effect on the outputs, and picking layers one by one on a few samples fits
their noise. So each layer is first tried as the only quantized one, which measures its harm apart from the others'.
A few candidates of each size are built from that. All this uses the tuning samples. The held-out samples have no part
in calibrating or choosing, and only confirm a choice.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ensue.models.candidates import Builder, Candidate
from ensue.models.confidence import Losses
from ensue.models.grid import Array
from ensue.models.interface import Refused
from ensue.models.metrics import Measurement, Reference
from ensue.models.options import STATIC_RECIPES

CONFIDENCE = 0.95
# Each look at the held-out samples is a chance to pass by luck, so the risk is shared out among them.
_ATTEMPTS = 3
_CONFIDENCE_OF_ATTEMPT = 1 - (1 - CONFIDENCE) / _ATTEMPTS
# Most losses have no upper limit. An unseen sample is taken to be at most this many times worse than any that was seen.
_UNSEEN_FACTOR = 2

_CLIPS = (0.001, 0.01, 0.1)
# Clipping costs most on samples too rare to be among those given. On ResNet a clipped range that won narrowly was six
# times worse on unseen samples, so it has to win by this factor.
_CLIP_GAIN = 2
_MOST_GROUPS = 256
_BATCHES_FOR_HARM = 32


class Outcome(NamedTuple):
    """A candidate, and what the held-out samples say about it."""

    candidate: Candidate
    measurement: Measurement
    upper_bound: float
    worst_loss: Array

    def more_samples(self, given: int, target: float) -> int | None:
        """Return how many samples to add to those given, to show that an error within the target is no luck."""
        growth = self.measurement.chosen.growth_needed(self.worst_loss, _CONFIDENCE_OF_ATTEMPT, target)
        return None if growth is None else math.ceil(given * (growth - 1))


class _Trial(NamedTuple):
    """A candidate's result on the tuning samples."""

    upper_bound: float
    mse: float  # This decides between candidates that change the same number of answers.
    losses: Losses | None  # None if the candidate cannot be built or run.


class Search:
    """Finds the smallest set of float layers that meets a bound. Every trial is remembered."""

    def __init__(self, builder: Builder, tuning: Reference, held_out: Reference, clip: float) -> None:
        self.builder = builder
        self.tuning = tuning
        self.held_out = held_out
        self.clip = clip
        self.other_clips = _CLIPS if builder.recipe in STATIC_RECIPES and not clip else ()
        self.positions = [layer.position for layer in builder.choices]
        self.with_weights = {
            layer.position
            for layer in builder.choices
            if layer.weighted and layer.weighted.weights in builder.model.fixed
        }
        # "Few" is up to three quarters. In a tiny model one bad tensor takes more: its producer and its readers.
        self.most = min(max(len(self.positions) * 3 // 4, 4), len(self.positions) - 1)
        if builder.recipe == "integer-only":
            self.most = 0
        self.trials: dict[Candidate, _Trial] = {}
        self.harm: dict[int, float] = {}

    def run(self, target: float) -> Outcome:
        """Return the first outcome whose bound is within `target`, or else the best one."""
        outcomes: list[Outcome] = []
        aim = target
        for _ in range(_ATTEMPTS):
            found = self._smallest_within(aim)
            candidate = found or min(self.trials, key=self._order)
            outcomes.append(self._confirm(candidate))
            if outcomes[-1].upper_bound <= target or found is None:
                break
            # The tuning samples were too hopeful. Aim lower by as much as they were off, and a margin.
            aim = 0.8 * self.trials[candidate].upper_bound * target / outcomes[-1].upper_bound
        return min(outcomes, key=lambda outcome: outcome.upper_bound)

    def _confirm(self, candidate: Candidate) -> Outcome:
        measurement = self.held_out.measure(self.builder.build(candidate))
        worst = self._worst_loss(measurement.chosen, self.trials[candidate].losses)
        return Outcome(candidate, measurement, measurement.chosen.upper_bound(worst, _CONFIDENCE_OF_ATTEMPT), worst)

    def _worst_loss(self, *seen: Losses | None) -> Array:
        """Return the worst loss to reckon with on an unseen sample, for each output."""
        values = np.concatenate([losses.values for losses in seen if losses is not None])
        largest: Array = values.max(axis=0)
        metric = self.tuning.metric
        # A user's metric that has given only 0 or 1 counts mistakes, and the next sample may be one.
        if metric.counts_answers or (metric.is_users and np.isin(values, (0, 1)).all()):
            return np.ones_like(largest)
        return _UNSEEN_FACTOR * largest

    def _order(self, candidate: Candidate) -> tuple[float, float]:
        if candidate not in self.trials:
            self.trials[candidate] = self._try(candidate)
        return self.trials[candidate].upper_bound, self.trials[candidate].mse

    def _try(self, candidate: Candidate) -> _Trial:
        try:
            losses, mse = self.tuning.measure(self.builder.build(candidate))
        except Refused:
            return _Trial(math.inf, math.inf, None)
        return _Trial(losses.upper_bound(self._worst_loss(losses), _CONFIDENCE_OF_ATTEMPT), mse.error(), losses)

    def _smallest_within(self, aim: float) -> Candidate | None:
        """Double the number of float layers until a candidate passes, then bisect to within a tenth."""
        too_few, size = -1, 0
        while True:
            best = self._passing(size, aim)
            if best is not None:
                break
            if size >= self.most:
                return None
            too_few, size = size, min(max(2 * size, 1), self.most)
        while size - too_few > 1 + size // 10:
            middle = (too_few + size) // 2
            smaller = self._passing(middle, aim)
            if smaller is None:
                too_few = middle
            else:
                size, best = middle, smaller
        return best

    def _passing(self, size: int, aim: float) -> Candidate | None:
        """Return the best candidate with this many float layers, if its bound is within `aim`."""
        candidates = [Candidate(floats, self.clip) for floats in self._sets(size)]
        if not candidates:
            return None
        best = min(candidates, key=self._order)
        if self.trials[best].upper_bound <= aim:
            return best
        clipped = min((best._replace(clip=clip) for clip in self.other_clips), key=self._order, default=None)
        if clipped is None or self.trials[clipped].upper_bound > aim:
            return None
        return clipped if self.trials[clipped].mse * _CLIP_GAIN < self.trials[best].mse else None

    def _sets(self, size: int) -> list[frozenset[int]]:
        """Return the most harmful layers, the most harmful run of layers, the first ones and the last ones."""
        if size == 0:
            return [frozenset()]
        if not self.harm:
            self.harm = self._measure_harm()
        positions = self.positions
        by_harm = sorted(positions, key=lambda position: -self.harm[position])
        # With all its weights in float a model would pass, and not be quantized.
        if self.with_weights:
            by_harm.remove([position for position in by_harm if position in self.with_weights][-1])
        sums = np.cumsum([0, *(self.harm[position] for position in positions)])
        start = int(np.argmax(sums[size:] - sums[:-size]))
        sets = map(frozenset, (by_harm[:size], positions[start : start + size], positions[:size], positions[-size:]))
        return [floats for floats in dict.fromkeys(sets) if not self.with_weights or self.with_weights - floats]

    def _measure_harm(self) -> dict[int, float]:
        """Return the output error with each layer, or in a very deep model each few, as the only quantized one."""
        width = math.ceil(len(self.positions) / _MOST_GROUPS)
        by_metric: dict[int, float] = {}
        by_mse: dict[int, float] = {}
        for start in range(0, len(self.positions), width):
            group = self.positions[start : start + width]
            alone = Candidate(frozenset(self.positions).difference(group), self.clip)
            try:
                losses, mse = self.tuning.measure(self.builder.build(alone), _BATCHES_FOR_HARM)
                errors = losses.error(), mse.error()
            except Refused:
                errors = math.inf, math.inf
            for position in group:
                by_metric[position] = min(errors[0], 1e6)
                by_mse[position] = min(errors[1], 1e6)
        # A metric that counts changed answers is zero for most single layers, and so cannot order them.
        if 2 * np.count_nonzero(list(by_metric.values())) <= len(by_metric):
            return by_mse
        return by_metric
