"""Chooses between JAX's 32-bit and 64-bit mode for an op, from its own inputs alone.

Only 64-bit floats select 64-bit mode. An op that is given 64-bit integers and no such floats needs something of each:
64-bit mode would change its random numbers and widen its floats, and 32-bit mode would cut its integers short. It is
traced in both. A result comes from the 64-bit trace where that differs only by keeping integers whole, and else from
the 32-bit trace. The integers that go into the latter are checked to fit when the program runs.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ensue.tensor import trees

Function = Callable[[Sequence[Any]], Any]  # from an op's inputs to its result

_RANDOM_PRIMITIVES = ("random_bits", "random_gamma")


class Evaluation(NamedTuple):
    result: Any
    fits: list[Any]  # a traced boolean for each 64-bit array that was narrowed: did it lose nothing?


def evaluate(function: Function, inputs: Sequence[Any], portable: bool) -> Evaluation:
    """Call an op on traced inputs. With `portable`, no 64-bit float is used even between two integers."""
    arrays = trees.arrays(inputs)
    wide = frozenset(number for number, array in enumerate(arrays) if trees.is_wide_integer(array))
    has_wide_floats = any(map(trees.is_wide_float, arrays))
    if has_wide_floats or not wide:
        with jax.enable_x64(has_wide_floats):
            return Evaluation(function(inputs), [])
    try:
        narrow = _Trace(function, inputs, x64=False)
    except Exception as error:
        return _without_narrow_trace(function, inputs, error)
    try:
        whole = _Trace(function, inputs, x64=True)
    except Exception:
        whole = None  # For instance, the state of a loop became a 64-bit float.
    if whole is not None and whole.shapes() != narrow.shapes():
        return Evaluation(whole.result(_narrow_floats(whole.run(arrays))), [])

    from_whole = [False] * len(narrow.shapes())
    if whole is not None:
        from_whole = [_keeps_integers_only(origin, arrays, wide, portable) for origin in whole.origins()]
    if narrow.jaxpr.effects and not all(from_whole):
        from_whole = [False] * len(from_whole)  # What it prints must be printed once, so only one trace can run.
    if whole is not None and all(from_whole):
        return Evaluation(whole.result(_narrow_floats(whole.run(arrays))), [])

    narrowed = set(wide) if narrow.jaxpr.effects else set()
    for origin, is_whole in zip(narrow.origins(), from_whole, strict=True):
        if not is_whole:
            narrowed |= origin.inputs & wide
    with jax.enable_x64(True):
        cut = [_to_32_bits(array) if number in wide else array for number, array in enumerate(arrays)]
        fits = [jnp.all(cut[number].astype(arrays[number].dtype) == arrays[number]) for number in sorted(narrowed)]
    results = narrow.run(cut)
    if whole is not None and any(from_whole):
        for number, array in enumerate(_narrow_floats(whole.run(arrays))):
            if from_whole[number]:
                results[number] = array
    return Evaluation(narrow.result(results), fits)


def _without_narrow_trace(function: Function, inputs: Sequence[Any], error: Exception) -> Evaluation:
    """An op that cannot be traced in 32-bit mode, as when it holds a large constant, runs in 64-bit mode."""
    whole = _Trace(function, inputs, x64=True)
    if any(origin.random for origin in whole.origins()):
        raise error
    return Evaluation(whole.result(_narrow_floats(whole.run(trees.arrays(inputs)))), [])


class _Origin(NamedTuple):
    """What goes into a traced value."""

    inputs: frozenset[int] = frozenset()  # the numbers of the op's arrays
    random: bool = False
    wide_floats: bool = False


def _keeps_integers_only(origin: _Origin, arrays: list[Any], wide: frozenset[int], portable: bool) -> bool:
    """Tell whether a result of the 64-bit trace is what 32-bit mode would give if its integers were long enough."""
    if origin.random or not origin.inputs & wide:
        return False
    if not origin.wide_floats:
        return True
    # Floats that are made from integers alone, such as their mean, are rounded once at the end.
    return not portable and not any(trees.is_real(arrays[number]) for number in origin.inputs)


class _Trace:
    """An op as traced in one mode."""

    def __init__(self, function: Function, inputs: Sequence[Any], x64: bool) -> None:
        def flat(*arrays: Any) -> list[Any]:
            result = function(trees.filled(inputs, arrays))
            self._outline = trees.outline(result)
            return trees.arrays(result)

        self._x64 = x64
        with jax.enable_x64(x64), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype .*int64")
            shapes = trees.abstract([trees.Shape(one.shape, _canonical(one.dtype)) for one in trees.arrays(inputs)])
            self.jaxpr = jax.make_jaxpr(flat)(*shapes)

    def shapes(self) -> list[tuple[trees.Place, tuple[Any, ...]]]:
        return [(place, one.shape) for place, one in trees.leaves(self._outline, trees.is_array).items()]

    def run(self, arrays: list[Any]) -> list[Any]:
        with jax.enable_x64(self._x64):
            return list(core.jaxpr_as_fun(self.jaxpr)(*arrays))

    def result(self, arrays: list[Any]) -> Any:
        return trees.filled(self._outline, arrays)

    def origins(self) -> list[_Origin]:
        """Return the origin of each result. A loop or a nested `jit` counts as one operation."""
        jaxpr = self.jaxpr.jaxpr
        known = {variable: _Origin(frozenset([number])) for number, variable in enumerate(jaxpr.invars)}

        def origin_of(atom: Any) -> _Origin:
            return known.get(atom, _Origin()) if isinstance(atom, core.Var) else _Origin()

        for equation in jaxpr.eqns:
            origins = [*map(origin_of, equation.invars), *map(_own_origin, with_nested(equation))]
            merged = _Origin(
                frozenset().union(*(origin.inputs for origin in origins)),
                any(origin.random for origin in origins),
                any(origin.wide_floats for origin in origins),
            )
            known.update(dict.fromkeys(equation.outvars, merged))
        return list(map(origin_of, jaxpr.outvars))


def with_nested(equation: Any) -> Iterator[Any]:
    """Yield an equation of a jaxpr, and those of the loops, branches and calls inside it."""
    yield equation
    for inner in core.jaxprs_in_params(equation.params):
        for nested in inner.eqns:
            yield from with_nested(nested)


def _own_origin(equation: Any) -> _Origin:
    # A Python number is a weakly typed 64-bit scalar, which takes the type of the array that it meets.
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars) if hasattr(atom.aval, "dtype")]
    wide_floats = any(trees.is_wide_float(aval) and (aval.shape or not aval.weak_type) for aval in avals)
    return _Origin(random=equation.primitive.name in _RANDOM_PRIMITIVES, wide_floats=wide_floats)


def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def _to_32_bits(array: Any) -> Any:
    with jax.enable_x64(False):
        dtype: np.dtype[Any] = _canonical(array.dtype)
    with jax.enable_x64(True):
        return array.astype(dtype)


def _narrow_floats(arrays: list[Any]) -> list[Any]:
    return [_to_32_bits(array) if trees.is_wide_float(array) else array for array in arrays]
