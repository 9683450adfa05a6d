"""The gradient of a stretch of the graph. JAX differentiates; the stretch is computed again inside this one step."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ensue.errors import EnsueError
from ensue.tensor import trees
from ensue.tensor.program import Failure, Notes, Program, add_notes, cause_of, culprit, evaluate, taking_notes
from ensue.tensor.trees import Place, Slot


class Gradient(NamedTuple):
    """The action of `tensor.grad`."""

    program: Program
    wrt: Any  # with Slots for values of the program
    upstream: Any  # with Slots for its inputs; or None
    label: str = "grad"

    def named(self, inputs: Sequence[Any]) -> Any:
        return {"inputs": inputs}

    def __call__(self, inputs: Sequence[Any]) -> Any:
        try:
            return self._pulled_back(inputs)
        except EnsueError:
            raise
        except Exception as error:

            def attempt(start: Program) -> None:
                known = [Slot(n) for n in self._variables() if n < len(inputs) + len(start.lines)]
                Gradient(start, known, None)._pulled_back(inputs)

            label = culprit(self.program, len(inputs), attempt) if self.program.lines else self.label
            raise Failure(
                f"no gradient can pass the op '{label}': {cause_of(error)} Give the op gradient=, "
                "or put tensor.stop_gradient after it"
            ) from None

    def _variables(self) -> list[int]:
        return sorted({slot.number for slot in trees.leaves(self.wrt, lambda _: True).values()})

    def _pulled_back(self, inputs: Sequence[Any]) -> Any:
        variables = self._variables()
        values = evaluate(self.program, inputs) if variables[-1] >= len(inputs) else list(inputs)
        # A Python number can be varied only as an array, which must not be the one to widen the program.
        dtype = jnp.float64 if any(map(trees.is_wide_float, trees.arrays(inputs))) else jnp.float32
        for number in variables:
            values[number] = trees.mapped(lambda _, x: jnp.asarray(x, dtype) if type(x) is float else x, values[number])
        reals = {number: trees.leaves(values[number], trees.is_real) for number in variables}
        if not any(reals.values()):
            given = trees.described([values[number] for number in variables])
            raise Failure(f"wrt holds {given}, but only floating-point arrays have gradients; convert it in an op")
        # A variable that is computed from another is varied by adding to it, so that the other's gradient passes too.
        start = [[x if n < len(inputs) else jnp.zeros_like(x) for x in reals[n].values()] for n in variables]
        places: list[Place] = []
        inner_notes: list[Notes] = []

        def function(points: list[list[Any]]) -> tuple[list[Any], list[Any]]:
            at = {n: dict(zip(reals[n], point, strict=True)) for n, point in zip(variables, points, strict=True)}

            def nudged(number: int, value: Any) -> Any:
                if number not in at:
                    return value
                return trees.mapped(lambda place, x: x + at[number][place] if place in at[number] else x, value)

            given = [trees.replaced(values[n], at[n]) if n in at else values[n] for n in range(len(inputs))]
            with taking_notes() as notes:
                result = trees.resolved(self.program.result, evaluate(self.program, given, nudged))
            inner_notes.append(notes)
            outputs = trees.leaves(result, trees.is_real)
            if not outputs:
                raise Failure(f"tensor.grad was given {trees.described(result)}, but needs a floating-point result")
            places[:] = outputs
            return list(outputs.values()), notes.fits

        outputs, pull, fits = jax.vjp(function, start, has_aux=True)
        add_notes(dataclasses.replace(inner_notes[-1], fits=fits))
        (found,) = pull(self._cotangents(dict(zip(places, outputs, strict=True)), inputs))
        for number, gradients in zip(variables, found, strict=True):
            zeros = trees.filled(values[number], map(jnp.zeros_like, trees.arrays(values[number])))
            values[number] = trees.replaced(zeros, dict(zip(reals[number], gradients, strict=True)))
        return trees.resolved(self.wrt, values)

    def _cotangents(self, outputs: dict[Place, Any], inputs: Sequence[Any]) -> list[Any]:
        if self.upstream is None:
            return [jnp.ones_like(output) for output in outputs.values()]
        upstream = trees.resolved(self.upstream, inputs)
        given = trees.leaves(upstream, lambda _: True, stop=outputs)
        found = []
        for place, output in outputs.items():
            one = given.get(place)
            weight = jnp.asarray(1 if one is None else one, output.dtype)
            if place not in given or weight.shape not in ((), output.shape):
                wanted = trees.described({trees.dotted(at) or "result": array for at, array in outputs.items()})
                raise Failure(f"upstream holds {trees.described(upstream)}, but must be shaped like {wanted}")
            found.append(jnp.broadcast_to(weight, output.shape))
        return found
