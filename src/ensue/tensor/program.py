"""A part of the graph as data, and how to evaluate it on traced arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import traceback
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import jax

from ensue import extension
from ensue.errors import EnsueError
from ensue.tensor import sharding, trees, widths
from ensue.tensor.ops import Op, evaluating

_LONGEST_CAUSE = 600

# Set while only shapes are inferred. That happens in a fork, where no backend of JAX can be used.
shapes_only: ContextVar[bool] = ContextVar("shapes_only", default=False)
# Set while a program is traced for a file, to run in another runtime.
exporting: ContextVar[bool] = ContextVar("exporting", default=False)


class Action(Protocol):
    """What one line of a program does."""

    @property
    def label(self) -> str: ...

    def named(self, inputs: Sequence[Any]) -> Any:
        """Return the inputs under the names by which the user knows them."""

    def __call__(self, inputs: Sequence[Any]) -> Any: ...


class Apply(NamedTuple):
    """Calls an op."""

    op: Op
    arguments: dict[str, Any]  # with a Slot for each input
    x64: bool = False  # The user has switched JAX's 64-bit mode on.
    replays: bool = False  # It is a host op that has run, and the last input is its result.

    @property
    def label(self) -> str:
        return self.op.label

    def named(self, inputs: Sequence[Any]) -> Any:
        return trees.resolved(self.arguments, inputs)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        # An op may update its arguments, which other ops of the same program must not see.
        arguments = {name: trees.copied(value) for name, value in self.named(inputs).items()}
        return self.op.apply(arguments, inputs[-1] if self.replays else None)


class Gather(NamedTuple):
    """Puts its inputs into one value."""

    label: str
    template: Any

    def named(self, inputs: Sequence[Any]) -> Any:
        return trees.resolved(self.template, inputs)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.named(inputs)


class Line(NamedTuple):
    """One step of a program."""

    action: Action
    inputs: tuple[int, ...]  # numbers of values: the program's inputs come first, then each line's result
    shard: sharding.Shard | None = None
    name: str = ""  # only in an export: what to call its layers, if not by the action's label


class Program(NamedTuple):
    """Holds no names of tasks and no positions in files, so that only edits that matter change its digest."""

    lines: tuple[Line, ...]
    result: Any  # with a Slot for each value


class Failure(EnsueError):
    """An op could not be traced. The message says which."""


class NotYet(Failure):
    """The shapes cannot be had while planning, so they wait for the task."""


class NotConvertible(Exception):
    """A format, its converter or its runtime lacks something, or gets it wrong."""


@dataclasses.dataclass
class Notes:
    """What is learned about a program as it is traced."""

    takes_numbers: bool = False  # An op was given a Python number.
    narrowed: list[str] = dataclasses.field(default_factory=list)  # the op's label, for each array that it narrowed
    fits: list[Any] = dataclasses.field(default_factory=list)  # for each of those, a traced boolean: see `widths`


_notes: ContextVar[Notes] = ContextVar("notes")


@contextlib.contextmanager
def taking_notes() -> Iterator[Notes]:
    notes = Notes()
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def add_notes(more: Notes) -> None:
    notes = _notes.get()
    notes.takes_numbers |= more.takes_numbers
    notes.narrowed += more.narrowed
    notes.fits += more.fits


def evaluate(
    program: Program, inputs: Sequence[Any], adjust: Callable[[int, Any], Any] = lambda _, value: value
) -> list[Any]:
    """Return all values of a program. `adjust` may replace each line's result before anything uses it."""
    values = list(inputs)
    for line in program.lines:
        result = _evaluate_line(line, [values[number] for number in line.inputs])
        values.append(adjust(len(values), result))
    return values


def _evaluate_line(line: Line, inputs: list[Any]) -> Any:
    """An op's dtypes follow from its own inputs, and no weak type leaves it: where borders fall must not show."""
    action = line.action

    def call(inputs: Sequence[Any]) -> Any:
        result = action(inputs)
        return trees.filled(result, map(_strongly_typed, trees.arrays(result)))

    try:
        with jax.named_scope(line.name or action.label):
            if isinstance(action, Apply) and not action.op.host and not action.x64:
                result, fits = widths.evaluate(call, inputs, portable=exporting.get())
                add_notes(Notes(narrowed=[action.label] * len(fits), fits=fits))
            else:
                with jax.enable_x64(trees.is_wide(inputs) or (isinstance(action, Apply) and action.x64)):
                    result = call(inputs)
        if isinstance(action, Apply) and trees.leaves(action.named(inputs), trees.is_number):
            add_notes(Notes(takes_numbers=True))
        if line.shard is None or shapes_only.get():
            return result
        return sharding.spread(result, line.shard)
    except (Failure, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, jax.errors.UnexpectedTracerError) and shapes_only.get():
            raise NotYet from None  # A helper has kept an array from the trace of another op.
        raise failure(action, inputs, error) from None


def _strongly_typed(array: Any) -> Any:
    if not isinstance(array, jax.Array):
        return jax.numpy.asarray(array)
    return jax.lax.convert_element_type(array, array.dtype) if array.weak_type else array


def failure(action: Action, inputs: Sequence[Any], error: Exception) -> Failure:
    given = trees.described(action.named(inputs))
    return Failure(f"the op '{action.label}'{_line_of(error)} cannot take {given}: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    """Return an exception's message, without the paragraphs of advice that JAX adds."""
    if isinstance(error, EnsueError | NotConvertible):
        return str(error)
    text = str(error).strip().partition("\nThe error occurred while tracing")[0].partition("\n\n")[0]
    if isinstance(error, jax.errors.JAXTypeError):
        text += " (an op is traced, so use jax.numpy and jax.lax on its arrays, or give it host=True)"
    return f"{type(error).__name__}: {text[:_LONGEST_CAUSE]}"


def _line_of(error: Exception) -> str:
    """Return the last place in the project's code that an exception passed, in brackets."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = frame.filename.removeprefix(f"{extension.project_root()}{os.sep}")
        if not os.path.isabs(file) and file[0] != "<" and "site-packages" not in file:
            return f" ({file}:{frame.lineno})"
    return ""


class Outputs(NamedTuple):
    """What the arrays that a traced program returns mean: first those of its result, then one for each narrowing."""

    outline: Any
    narrowed: tuple[str, ...]  # labels of ops

    def value(self, arrays: Sequence[Any]) -> Any:
        """Return the result of a run. Raises if an op has lost part of an integer."""
        count = len(arrays) - len(self.narrowed)
        for label, fits in zip(self.narrowed, arrays[count:], strict=True):
            if not fits:
                raise Failure(
                    f"the op '{label}' was given integers that need 64 bits, and uses them with 32-bit floats or "
                    "random numbers, where JAX would cut them short. Compute with them in an op of their own, "
                    "or set jax_enable_x64"
                )
        return trees.filled(self.outline, arrays[:count])


class Flat:
    """A program as JAX wants it: a function from arrays to arrays. Tracing it sets `outputs` and `takes_numbers`."""

    def __init__(self, program: Program, outlines: Sequence[Any]) -> None:
        self.program, self.outlines = program, outlines
        self.outputs = Outputs(None, ())
        self.takes_numbers = False
        self.__name__ = "program"

    def __call__(self, *arrays: Any) -> list[Any]:
        with evaluating(), taking_notes() as notes:
            values = evaluate(self.program, trees.filled(self.outlines, arrays))
        result = trees.resolved(self.program.result, values)
        self.outputs = Outputs(trees.outline(result), tuple(notes.narrowed))
        self.takes_numbers = notes.takes_numbers
        return trees.arrays(result) + notes.fits


def result_outline(program: Program, outlines: Sequence[Any]) -> Any:
    """Infer shapes and dtypes."""
    function, token = Flat(program, outlines), shapes_only.set(True)
    try:
        with jax.enable_x64(trees.is_wide(outlines)):
            jax.eval_shape(function, *trees.abstract(outlines))
    finally:
        shapes_only.reset(token)
    return function.outputs.outline


def culprit(program: Program, inputs: int, attempt: Callable[[Program], object]) -> str:
    """Return the label of the first line at which `attempt` fails, for faults that show only after tracing.

    `attempt` gets the program up to some line, with the values of all those lines as its result.
    """

    def fails(last: int) -> bool:
        try:
            attempt(Program(program.lines[: last + 1], [trees.Slot(inputs + number) for number in range(last + 1)]))
        except Exception:
            return True
        return False

    first = bisect_left(range(len(program.lines) - 1), True, key=fails)
    return program.lines[first].action.label
