"""Checks shapes and dtypes as the plan is made, as far as source files and given arrays tell them.

That runs the bodies of ops, in the process that tasks are forked from. A cache that an op filled there would hide a
file from the task that reads it, and a generator that it drew from would give the task other numbers. So the ops run in
a fork, and only texts for people come back: no result depends on what is inferred here.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ensue import extension, values
from ensue.errors import EnsueError, Mistake
from ensue.tensor import declare, files, isolation, trees
from ensue.tensor.checkpoints import Restore
from ensue.tensor.handles import Kind
from ensue.tensor.ops import evaluating
from ensue.tensor.program import Action, Apply, Line, NotYet, Program, failure, result_outline
from ensue.tensor.steps import UNKNOWN, Step, StepGraph
from ensue.tensor.trees import Slot


class _Findings(NamedTuple):
    shapes: dict[int, str]  # a description of each step's result, by its position
    mistake: str  # about the first step that does not fit its inputs


def infer(graph: StepGraph) -> None:
    """Set `outline` on sources, and `shapes` on all steps that can have it. Raises a Mistake if one does not fit."""
    # What a load waits for may write its file.
    steps = [step for step in graph.steps if step.own and not (step.kind is Kind.LOAD and step.waits)]
    seen: set[Step] = set()
    for step in steps:
        for source in step.inputs:
            if source.own or source in seen:
                continue
            seen.add(source)
            try:
                source.outline = _of_source(source, graph)
            except EnsueError as error:
                raise Mistake(f"{step.where}: {error}") from None
            if source.outline is not UNKNOWN:
                source.shapes = trees.described(source.outline)
    if not any(all(source.outline is not UNKNOWN for source in step.inputs) for step in steps):
        return
    findings = isolation.in_fork(functools.partial(_check, steps))
    if findings is None:
        return  # The tasks check the shapes when they trace.
    if findings.mistake:
        raise Mistake(findings.mistake)
    for position, shapes in findings.shapes.items():
        graph.steps[position].shapes = shapes


def _of_source(step: Step, graph: StepGraph) -> Any:
    """Return the outline of what comes into the program from outside."""
    if step.kind is Kind.GIVEN and not isinstance(step.source, extension.Variable):
        return trees.outline(files.as_input(step.source))
    if _is_source(step, graph) and step.source.suffix.lower() in files.SUFFIXES:
        return files.shapes(step.source, functools.partial(extension.read_head, step.source))
    reads_program = step.kind is Kind.TASK and extension.declaration_of(step.source).function is declare.content
    if reads_program and step.above and _is_source(step.above[0], graph):
        return step.above[0].source.read_bytes()
    return UNKNOWN


def _is_source(step: Step, graph: StepGraph) -> bool:
    return step.kind is Kind.FILE and graph.producer_of(step.source) is None and extension.is_source(step.source)


def _check(steps: list[Step]) -> _Findings:
    """Infer the outline of each step. This changes the steps, and so runs in the fork."""
    tracer = _Tracer()
    for step in steps:
        outlines = [one.outline for one in step.inputs]
        if step.action is None or any(outline is UNKNOWN for outline in outlines):
            continue
        try:
            step.outline = _of_step(step, outlines, tracer)
        except NotYet:
            pass
        except EnsueError as error:
            return _Findings({}, f"{step.where}: {error}")
    known = [step for step in steps if step.outline is not UNKNOWN]
    return _Findings({step.position: trees.described(step.outline) for step in known}, "")


def _of_step(step: Step, outlines: list[Any], tracer: _Tracer) -> Any:
    action = step.action
    assert action is not None
    if step.kind is Kind.SAVE:
        files.contents(action(outlines), Path(step.arguments["to"]))
        return UNKNOWN
    if step.kind is Kind.LOAD:
        return outlines[0]
    if isinstance(action, Restore):
        return action(outlines)
    if step.kind is not Kind.HOST:
        return tracer.outline(action, outlines)
    assert isinstance(action, Apply)
    try:
        with evaluating():
            return action.op.result_outline(action.named(outlines)) if action.op.shape else UNKNOWN
    except Exception as error:
        raise failure(action, outlines, error) from None


class _Tracer:
    """Finds the outlines of results, and traces a step that a loop repeats only once."""

    def __init__(self) -> None:
        self._by_call: dict[str, Any] = {}
        # By calls with their numbers blanked out: the first one's outline, and whether it holds for any numbers.
        self._first: dict[str, Any] = {}
        self._general: dict[str, bool] = {}

    def outline(self, action: Action, outlines: list[Any]) -> Any:
        key = values.digest_of((action, outlines))
        if key not in self._by_call:
            self._by_call[key] = self._of_new_call(action, outlines)
        return self._by_call[key]

    def _of_new_call(self, action: Action, outlines: list[Any]) -> Any:
        if not isinstance(action, Apply):
            return _traced(action, outlines)
        numbers = trees.leaves(action.arguments, trees.is_number)
        blanks = {place: type(number) for place, number in numbers.items()}
        key = values.digest_of((action._replace(arguments=trees.replaced(action.arguments, blanks)), outlines))
        if key not in self._first:
            self._first[key] = _traced(action, outlines)
            return self._first[key]
        if key not in self._general:
            self._general[key] = _holds_for_any_numbers(action, outlines, self._first[key])
        return self._first[key] if self._general[key] else _traced(action, outlines)


def _traced(action: Action, outlines: list[Any]) -> Any:
    line = Line(action, tuple(range(len(outlines))))
    return result_outline(Program((line,), Slot(len(outlines))), outlines)


def _holds_for_any_numbers(action: Apply, outlines: list[Any], expected: Any) -> bool:
    """Tell whether an op gives the expected outline when it cannot see the values of the numbers that it is given."""
    numbers = trees.leaves(action.arguments, trees.is_number)
    found = []

    def trace(*unknown: Any) -> None:
        arguments = trees.replaced(action.arguments, dict(zip(numbers, unknown, strict=True)))
        found.append(_traced(action._replace(arguments=arguments), outlines))

    try:
        jax.eval_shape(trace, *numbers.values())
        return values.digest_of(found[0]) == values.digest_of(expected)
    except Exception:
        return False  # It uses one as a length, or in an `if`.
