"""A stretch of the graph as data, and how to evaluate it on traced arrays."""

from __future__ import annotations

import os
import traceback
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import jax

from ensue import extension
from ensue.errors import EnsueError
from ensue.tensor import sharding, trees
from ensue.tensor.ops import Op, evaluating

_LONGEST_CAUSE = 600

# Set while only shapes are inferred, in the process that tasks are forked from: no backend may start there.
shapes_only: ContextVar[bool] = ContextVar("shapes_only", default=False)


class Action(Protocol):
    @property
    def label(self) -> str: ...

    def named(self, inputs: Sequence[Any]) -> Any:
        """Return the inputs under the names by which the user knows them."""

    def __call__(self, inputs: Sequence[Any]) -> Any: ...


class Apply(NamedTuple):
    op: Op
    arguments: dict[str, Any]  # with a Slot for each input
    replays: bool = False  # it is a host op that has run, and the last input is its result

    @property
    def label(self) -> str:
        return self.op.label

    def named(self, inputs: Sequence[Any]) -> Any:
        return trees.resolved(self.arguments, inputs)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.op.apply(self.named(inputs), inputs[-1] if self.replays else None)


class Gather(NamedTuple):
    """Puts its inputs into one value."""

    label: str
    template: Any

    def named(self, inputs: Sequence[Any]) -> Any:
        return trees.resolved(self.template, inputs)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.named(inputs)


class Line(NamedTuple):
    action: Action
    inputs: tuple[int, ...]  # numbers of values: the program's inputs come first, then each line's result
    shard: sharding.Shard | None = None


class Program(NamedTuple):
    """Holds no names of tasks and no positions in files, so that only edits that matter change its digest."""

    lines: tuple[Line, ...]
    result: Any  # with a Slot for each value


class Failure(EnsueError):
    """An op could not be traced. The message says which."""


class NotConvertible(Exception):
    """The converter, or the runtime that it converts for, lacks something."""


class NotYet(Failure):
    """The shapes cannot be had without a backend, so they wait for the task."""


def evaluate(
    program: Program, inputs: Sequence[Any], adjust: Callable[[int, Any], Any] = lambda _, value: value
) -> list[Any]:
    """Return all values of a program. `adjust` may replace each line's result before anything uses it."""
    values = list(inputs)
    for line in program.lines:
        values.append(adjust(len(values), _step(line, [values[number] for number in line.inputs])))
    return values


def _step(line: Line, inputs: list[Any]) -> Any:
    # An op's dtypes follow from its own inputs alone, and no weak type leaves it: where borders fall must not show.
    try:
        with jax.enable_x64(trees.is_wide(inputs)):
            result = line.action(inputs)
            result = trees.filled(result, map(_typed, trees.arrays(result)))
        return result if line.shard is None or shapes_only.get() else sharding.spread(result, line.shard)
    except (Failure, MemoryError):
        raise
    except Exception as error:
        raise failure(line.action, inputs, error) from None


def _typed(array: Any) -> Any:
    if not isinstance(array, jax.Array):
        return jax.numpy.asarray(array)
    return jax.lax.convert_element_type(array, array.dtype) if array.weak_type else array


def failure(action: Action, inputs: Sequence[Any], error: Exception) -> Failure:
    given = trees.described(action.named(inputs))
    return Failure(f"the op '{action.label}'{_line_of(error)} cannot take {given}: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    if isinstance(error, EnsueError):
        return str(error)
    text = str(error).strip().partition("\nThe error occurred while tracing")[0].partition("\n\n")[0]
    if isinstance(error, jax.errors.JAXTypeError):
        text += " (an op is traced, so use jax.numpy and jax.lax on its arrays, or give it host=True)"
    return f"{type(error).__name__}: {text[:_LONGEST_CAUSE]}"


def _line_of(error: Exception) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = frame.filename.removeprefix(f"{extension.project_root()}{os.sep}")
        if not os.path.isabs(file) and file[0] != "<" and "site-packages" not in file:
            return f" ({file}:{frame.lineno})"
    return ""


class Flat:
    """A program as JAX wants it: a function from arrays to arrays. After tracing, `result` has the result's outline."""

    def __init__(self, program: Program, outlines: Sequence[Any]) -> None:
        self.program, self.outlines = program, outlines
        self.result: Any = None
        self.__name__ = "program"

    def __call__(self, *arrays: Any) -> list[Any]:
        with evaluating():
            values = evaluate(self.program, trees.filled(self.outlines, arrays))
        result = trees.resolved(self.program.result, values)
        self.result = trees.outline(result)
        return trees.arrays(result)


def result_outline(program: Program, outlines: Sequence[Any]) -> Any:
    """Infer shapes and dtypes."""
    function, token = Flat(program, outlines), shapes_only.set(True)
    try:
        with jax.enable_x64(trees.is_wide(outlines)):
            jax.eval_shape(function, *trees.abstract(outlines))
    finally:
        shapes_only.reset(token)
    return function.result


def culprit(program: Program, inputs: int, attempt: Callable[[Program], object]) -> str:
    """Return the label of the first line at which `attempt` fails, for faults that show only after tracing."""

    def fails(last: int) -> bool:
        try:
            attempt(Program(program.lines[: last + 1], [trees.Slot(inputs + number) for number in range(last + 1)]))
        except Exception:
            return True
        return False

    first = bisect_left(range(len(program.lines) - 1), True, key=fails)
    return program.lines[first].action.label
