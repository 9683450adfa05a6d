"""Runs an exported file beside JAX, since a converter can give a model that loads and computes something else."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from ensue.tensor import trees, widths
from ensue.tensor.program import Flat, NotConvertible, Program

# From the feeds and the outline of the result, to the arrays that the file computes.
Runner = Callable[[list[Any], Any], list[Any]]

_MOST_ROWS = 64  # of a feed with a batch axis, which may be a whole data set
_TIES = 1e-4  # the share of an integer result that may differ: rounding decides a near tie, as in `argmax`
_NOISE_FACTOR = 8  # how much larger than JAX's own rounding error the file's may be


class Differs(NotConvertible):
    """The file runs, and gives other results than JAX."""


def check(
    program: Program, run: Runner, feeds: list[Any], frozen: list[Any], batched: list[bool], tolerance: float
) -> None:
    """Raise NotConvertible unless the file agrees with the program.

    The feeds' own values come first. They may be zeros that only give a shape, so made-up values follow.
    """
    lengths = [len(array) for feed in _chosen(feeds, batched) for array in trees.arrays(feed) if array.shape]
    rows = min([_MOST_ROWS, *lengths])
    own = _Reference(program, _with_rows(feeds, batched, max(rows, 1)), frozen)
    own.compare(run, tolerance, "its feeds")
    if own.has_open_loop():
        return  # It might never end on other values.
    for sample in _made_up(feeds, batched):
        reference = _Reference(program, sample, frozen)
        try:
            reference.compare(run, tolerance, "random feeds")
        except NotConvertible:
            if reference.is_defined():
                raise


def _chosen(feeds: list[Any], batched: list[bool]) -> list[Any]:
    return [feed for feed, has_batch in zip(feeds, batched, strict=True) if has_batch]


def _with_rows(feeds: list[Any], batched: list[bool], rows: int) -> list[Any]:
    """Cut or repeat the feeds that have a batch axis, to so many rows."""

    def resized(array: Any) -> Any:
        if not array.shape:
            return array
        if not len(array):
            return np.zeros((rows, *array.shape[1:]), array.dtype)
        return array[np.arange(rows) % len(array)]

    pairs = zip(feeds, batched, strict=True)
    return [trees.filled(feed, map(resized, trees.arrays(feed))) if has_batch else feed for feed, has_batch in pairs]


def _made_up(feeds: list[Any], batched: list[bool]) -> Iterator[list[Any]]:
    """Yield feeds with both signs, and then small positive ones, which suit a logarithm or an index."""
    random = np.random.default_rng(0)
    for rows, low, high in (3, -8, 8), (1, 0, 2):
        sample = _with_rows(feeds, batched, rows)
        arrays = []
        for array in trees.arrays(sample):
            if trees.is_key(array):
                arrays.append(array)
            elif array.dtype == np.bool_:
                arrays.append(np.asarray(random.random(array.shape) < 0.5))
            else:
                least = 0 if jnp.issubdtype(array.dtype, np.unsignedinteger) else low
                arrays.append(np.asarray(random.uniform(least, high, array.shape)).astype(array.dtype))
        yield trees.filled(sample, arrays)


def as_numpy(array: Any) -> Any:
    return np.asarray(jax.random.key_data(array) if trees.is_key(array) else array)


class _Reference:
    """What JAX makes of one set of feeds."""

    def __init__(self, program: Program, feeds: list[Any], frozen: list[Any]) -> None:
        self._program, self._feeds, self._inputs = program, feeds, [*feeds, *frozen]
        self._function = Flat(program, trees.outline(self._inputs))
        self._jitted = jax.jit(self._function)

    def compare(self, run: Runner, tolerance: float, what: str) -> None:
        arrays = self._jitted(*trees.arrays(self._inputs))
        result = self._function.outputs.value(arrays)
        pairs = zip(run(self._feeds, result), trees.arrays(result), strict=True)
        precise: list[Any] | None = None
        for number, (found, expected) in enumerate([map(as_numpy, pair) for pair in pairs]):
            if found.shape != expected.shape:
                raise NotConvertible(f"the file gives the shape {found.shape} where JAX gives {expected.shape}")
            wrong = _wrong(found, expected, tolerance, 0.0)
            if wrong.any() and trees.is_real(expected):
                # Where terms cancel, rounding alone can exceed any relative tolerance.
                precise = self._in_float64() if precise is None else precise
                wrong = _wrong(found, expected, tolerance, _rounding(expected, precise[number]) if precise else 0.0)
            if wrong.sum() > (0 if trees.is_real(expected) else _TIES * wrong.size):
                raise Differs(f"on {what}, the file gives {found[wrong][0]!s} where JAX gives {expected[wrong][0]!s}")

    def _in_float64(self) -> list[Any]:
        """Return the arrays of the result as computed from 64-bit inputs, or none if the program cannot take those."""
        arrays = trees.arrays(self._inputs)
        arrays = [np.asarray(one, np.promote_types(one.dtype, "f8")) if trees.is_real(one) else one for one in arrays]
        function = Flat(self._program, trees.outline(trees.filled(self._inputs, arrays)))
        try:
            with jax.enable_x64(True):
                return list(map(as_numpy, jax.jit(function)(*arrays)))
        except Exception:
            return []

    def has_open_loop(self) -> bool:
        jaxpr = self._jitted.trace(*trees.arrays(self._inputs)).jaxpr
        return any(one.primitive.name == "while" for equation in jaxpr.eqns for one in widths.with_nested(equation))

    def is_defined(self) -> bool:
        """Tell whether the program meets no NaN, no division by zero and no index out of range."""
        try:
            checked = checkify.checkify(self._function, errors=checkify.automatic_checks)
            error, _ = jax.jit(checked)(*trees.arrays(self._inputs))
        except Exception:
            return True
        return error.get() is None


def _wrong(found: Any, expected: Any, tolerance: float, rounding: float) -> Any:
    """Return a mask of the elements that differ."""
    if not trees.is_real(expected):
        return np.asarray(found != expected)
    epsilon = float(jnp.finfo(expected.dtype).eps)  # type: ignore[no-untyped-call]
    tolerance = max(tolerance, _NOISE_FACTOR * epsilon)
    found, expected = (one.astype(np.promote_types(one.dtype, "f8")) for one in (found, expected))
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    typical = float(np.median(sizes)) if sizes.size else 0.0
    return np.asarray(~np.isclose(found, expected, tolerance, tolerance * typical + rounding, equal_nan=True))


def _rounding(expected: Any, precise: Any) -> float:
    """Return how far rounding may move an element of a result, from the distance to its 64-bit form."""
    with np.errstate(over="ignore", invalid="ignore"):
        distances = np.abs(expected.astype(precise.dtype) - precise)
        comparable = np.isfinite(distances) & np.isfinite(precise.astype(expected.dtype))
    return _NOISE_FACTOR * float(distances[comparable].max(initial=0))
