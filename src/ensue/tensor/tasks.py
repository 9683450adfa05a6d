"""The functions that tensor steps become.

A cluster has two keys. The hidden `trace` is keyed by source and shapes, and gives the program in its normal form;
`run` is keyed by that and by the data. An edit that leaves the computation alone stops at `trace`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import jax

from ensue.extension import Traits, task_function
from ensue.tensor import config, executables, exports, files, literals, stablehlo, trees
from ensue.tensor.ops import evaluating
from ensue.tensor.program import Flat, Outputs

# Options of a cluster that its hidden tasks need too.
SHARED_OPTIONS = ("env", "cwd", "wrap", "ignore", "trace", "gpus", "timeout", "retries", "always")


class Sealed:
    """Passes a structure to a task as one value, where each of its leaves would otherwise be named and packed."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Traced(NamedTuple):
    """A cluster's program, with nothing left of its source."""

    exported: bytes
    scalars: list[Any]  # what it takes after the cluster's own arrays: see `literals`
    outputs: Outputs


def _describe(value: Any) -> Sealed:
    return Sealed(trees.outline(files.as_input(value)))


def _trace(
    program: Sealed, shapes: list[Sealed], settings: dict[str, Any], gpus: int, op: dict[str, Any]
) -> Traced | Sealed:
    """Trace a cluster.

    The last two arguments are only for the key and its reasons: a sharded program is traced for so many devices, and
    a reason should name the constant that changed.
    """
    outlines = [one.value for one in shapes]
    config.apply(settings, trees.is_wide(outlines))
    function = Flat(program.value, outlines)
    try:
        exported = stablehlo.normalised(stablehlo.exported(function, trees.abstract(outlines)))
    except NotImplementedError as error:
        if not any(word in str(error) for word in ("callback", "Effect")):
            raise
        return program  # It calls back into Python. StableHLO does not hold that code, so the source stands for it.
    scalars: list[Any] = []
    if function.takes_numbers:
        exported, scalars = literals.lifted(exported)
    return Traced(bytes(exported.serialize()), scalars, function.outputs)


def _run(program: Traced | Sealed, inputs: list[Any], settings: dict[str, Any], to: Path | None) -> Any:
    inputs = files.as_input(inputs)
    config.apply(settings, trees.is_wide(inputs))
    if isinstance(program, Traced):
        arrays = executables.execute(program.exported, trees.arrays(inputs) + program.scalars, settings)
        return _returned_or_written(program.outputs.value(arrays), to)
    function = Flat(program.value, trees.outline(inputs))
    arrays = jax.block_until_ready(jax.jit(function)(*trees.arrays(inputs)))  # type: ignore[no-untyped-call]
    jax.effects_barrier()  # type: ignore[no-untyped-call]
    return _returned_or_written(function.outputs.value(arrays), to)


def _compute(program: Sealed, inputs: list[Any], to: Path | None) -> Any:
    """Evaluate steps that need no compiler: a host op, or loading, picking and saving."""
    values = files.as_input(inputs)
    with evaluating():
        for line in program.value.lines:
            values.append(line.action([values[number] for number in line.inputs]))
    return _returned_or_written(trees.resolved(program.value.result, values), to)


def _returned_or_written(value: Any, to: Path | None) -> Any:
    if to is None:
        return value
    files.write(value, to)
    return None


def _convert(program: Sealed, shapes: list[Sealed], frozen: list[Any], settings: dict[str, Any]) -> bytes:
    feeds, frozen = [one.value for one in shapes], files.as_input(frozen)
    config.apply(settings, trees.is_wide([feeds, frozen]))
    return exports.content(program.value, feeds, frozen)


def _check(program: Sealed, content: bytes, feeds: list[Any], frozen: list[Any], settings: dict[str, Any]) -> bool:
    """The result is always the same, so new data is checked without writing the file again."""
    feeds, frozen = files.as_input(feeds), files.as_input(frozen)
    config.apply(settings, trees.is_wide([feeds, frozen]))
    exports.check(program.value, content, feeds, frozen)
    return True


def _write(program: bytes, checked: bool, to: Path) -> None:
    to.write_bytes(program)


describe = task_function(_describe, Traits(hidden=True), default=False)
trace = task_function(_trace, Traits(hidden=True, explains=True, device=True), default=False, env=["XLA_FLAGS"])
run = task_function(_run, Traits(device=True, cpu_features=True), env=["XLA_FLAGS"])
compute = task_function(_compute, Traits())
convert = task_function(_convert, Traits(hidden=True, explains=True, device=True), default=False, env=["XLA_FLAGS"])
check = task_function(_check, Traits(hidden=True, device=True), default=False, env=["XLA_FLAGS"])
write = task_function(_write, Traits())
