"""The search for few layers to leave in float.

A layer's local error says little about its effect on the outputs, and picking layers one by one on a few samples fits
their noise. So each layer is first tried as the only one in int8, which measures its effect apart from the others'.
Few candidates are built from that, smallest first. One that passes on the search samples must pass again on samples
that had no part in choosing it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ensue.errors import EnsueError
from ensue.models.quantizer import Recipe
from ensue.models.runtime import Refused
from ensue.models.weights import weights_of
from ensue.models.yardstick import Error, Yardstick

_CLIPS = (0.0, 0.001, 0.01, 0.1)
_MOST_GROUPS = 64
# Clipping costs most on samples too rare to be among those held out. On ResNet a clipped range that won narrowly was
# six times worse on unseen samples, so it has to win by this factor.
_CLIP_GAIN = 2


class Candidate(NamedTuple):
    floats: frozenset[int]
    clip: float


class Search:
    def __init__(self, recipe: Recipe, kept: frozenset[int], clip: float, trial: Yardstick, confirm: Yardstick) -> None:
        self.recipe, self.kept, self.trial, self.confirm = recipe, kept, trial, confirm
        self.clips = (clip,) if clip else _CLIPS
        self.free = [layer.position for layer in recipe.layers if layer.position not in kept]
        self.weighted = {layer.position for layer in recipe.layers if weights_of(layer) is not None} - kept
        # "Few" is up to three quarters. In a tiny model one bad tensor takes more: its maker and its readers.
        self.most = min(max(len(self.free) * 3 // 4, 4), len(self.free) - 1)
        self.errors: dict[tuple[Candidate, Yardstick], Error] = {}

    def run(self, target: float) -> tuple[Candidate, float]:
        """Return the first candidate within `target`, and the larger of its errors on the two held-out shares."""
        tried = []
        for sets in self._rounds():
            found = [Candidate(self.kept | floats, clip) for floats in sets for clip in self.clips]
            found = [candidate for candidate in found if self._worth_clipping(candidate)]
            tried += found
            for candidate in sorted(found, key=lambda candidate: (candidate.clip, self._error(candidate, self.trial))):
                if all(self._error(candidate, half).cautious <= target for half in (self.trial, self.confirm)):
                    return candidate, self._both(candidate)
        tried.sort(key=lambda candidate: self._error(candidate, self.trial))
        best = min(tried[:3], key=self._both)
        if self._both(best) <= target:
            return best, self._both(best)
        model = self.recipe.model
        numbers = " ".join(str(model.layers[position].outputs[0]) for position in sorted(best.floats))
        raise EnsueError(
            f"{model.title} cannot be quantized within an error of {target:g}: the best found, with {len(best.floats)} "
            f"of {len(self.recipe.layers)} layers in float, has {self._both(best):.3g}. Raise --max-error"
            + (f", or search on from there with --keep-float {numbers}." if numbers else ".")
        )

    def _both(self, candidate: Candidate) -> float:
        return max(self._error(candidate, self.trial), self._error(candidate, self.confirm)).measured

    def _worth_clipping(self, candidate: Candidate) -> bool:
        plain = candidate._replace(clip=self.clips[0])
        return candidate == plain or all(
            self._error(candidate, half).measured * _CLIP_GAIN < self._error(plain, half).measured
            for half in (self.trial, self.confirm)
        )

    def _error(self, candidate: Candidate, samples: Yardstick) -> Error:
        if (candidate, samples) not in self.errors:
            try:
                self.errors[candidate, samples] = samples.error(self.recipe.build(*candidate))
            except Refused:
                self.errors[candidate, samples] = Error(math.inf, math.inf)
        return self.errors[candidate, samples]

    def _rounds(self) -> Iterator[list[frozenset[int]]]:
        """Yield ever larger sets to leave in float: the most harmful layers, the most harmful run, and both ends."""
        yield [frozenset()]
        harm = self._harm()
        worst = sorted(self.free, key=lambda position: -harm[position])
        sums = np.cumsum([0, *(harm[position] for position in self.free)])
        size = 0
        while size < self.most:
            size = min(self.most, size + 1 + size // 6)
            start = int(np.argmax(sums[size:] - sums[:-size]))
            sets = map(frozenset, (worst[:size], self.free[start : start + size], self.free[:size], self.free[-size:]))
            # With all its weights in float a model would pass, and not be quantized.
            yield [chosen for chosen in dict.fromkeys(sets) if not self.weighted or self.weighted - chosen]

    def _harm(self) -> dict[int, float]:
        """Return the output error with each layer, or in a deep model each few, alone in int8."""
        width, everything = -(-len(self.free) // _MOST_GROUPS), self.kept.union(self.free)
        harm = {}
        for start in range(0, len(self.free), width):
            group = self.free[start : start + width]
            error = self._error(Candidate(everything.difference(group), self.clips[0]), self.trial)
            harm.update(dict.fromkeys(group, min(error.measured, 1e6)))
        return harm
