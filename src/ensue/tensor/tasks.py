"""The functions that tensor steps become.

A cluster has two keys. The hidden `trace` is keyed by source and shapes, and gives the program in its normal form;
`run` is keyed by that and by the data. An edit that leaves the computation alone stops at `trace`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jax

from ensue.extension import Traits, task_function
from ensue.tensor import config, executables, exports, files, stablehlo, trees
from ensue.tensor.ops import evaluating
from ensue.tensor.program import Flat

# Options of a cluster that its hidden tasks need too.
SHARED_OPTIONS = ("env", "cwd", "wrap", "ignore", "trace", "gpus", "timeout", "retries", "always")


class Sealed:
    """Passes a structure to a task as one value, where each of its leaves would otherwise be named and packed."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _describe(value: Any) -> Sealed:
    return Sealed(trees.outline(files.as_input(value)))


def _trace(program: Sealed, shapes: list[Sealed], settings: dict[str, Any], gpus: int, op: dict[str, Any]) -> Any:
    """The last two are only for the manifest: a sharded program is traced for so many devices, and reasons should
    name the constant that changed."""
    outlines = [one.value for one in shapes]
    config.apply(settings, trees.is_wide(outlines))
    function = Flat(program.value, outlines)
    try:
        exported = stablehlo.exported(function, trees.abstract(outlines))
    except NotImplementedError as error:
        if not any(word in str(error) for word in ("callback", "Effect")):
            raise
        return program  # It calls back into Python. StableHLO does not hold that code, so the source stands for it.
    return bytes(stablehlo.normalised(exported).serialize()), function.result


def _run(program: Any, inputs: list[Any], settings: dict[str, Any], to: Path | None) -> Any:
    inputs = files.as_input(inputs)
    config.apply(settings, trees.is_wide(inputs))
    if isinstance(program, Sealed):
        function = Flat(program.value, trees.outline(inputs))
        arrays = jax.block_until_ready(jax.jit(function)(*trees.arrays(inputs)))  # type: ignore[no-untyped-call]
        jax.effects_barrier()  # type: ignore[no-untyped-call]
        return _finished(trees.filled(function.result, arrays), to)
    data, result = program
    return _finished(trees.filled(result, executables.execute(data, trees.arrays(inputs), settings)), to)


def _compute(program: Sealed, inputs: list[Any], to: Path | None) -> Any:
    """Evaluate steps that need no compiler: a host op, or loading, picking and saving."""
    values = files.as_input(inputs)
    with evaluating():
        for line in program.value.lines:
            values.append(line.action([values[number] for number in line.inputs]))
    return _finished(trees.resolved(program.value.result, values), to)


def _finished(value: Any, to: Path | None) -> Any:
    return value if to is None else files.write(value, to)


def _convert(program: Sealed, shapes: list[Sealed], frozen: list[Any], form: str, settings: dict[str, Any]) -> bytes:
    feeds, frozen = [one.value for one in shapes], files.as_input(frozen)
    config.apply(settings, trees.is_wide([feeds, frozen]))
    return exports.content(program.value, feeds, frozen, form)


def _write(program: bytes, to: Path) -> None:
    to.write_bytes(program)


describe = task_function(_describe, Traits(hidden=True), default=False)
trace = task_function(_trace, Traits(hidden=True, explains=True, device=True), default=False, env=["XLA_FLAGS"])
run = task_function(_run, Traits(device=True, cpu_features=True), env=["XLA_FLAGS"])
compute = task_function(_compute, Traits())
convert = task_function(_convert, Traits(hidden=True, explains=True, device=True), default=False, env=["XLA_FLAGS"])
write = task_function(_write, Traits())
