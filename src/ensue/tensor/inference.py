"""Shapes and dtypes at planning time, as far as source files and given arrays tell them."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from ensue import extension
from ensue.errors import EnsueError, Mistake
from ensue.tensor import declare, files
from ensue.tensor.handles import Kind
from ensue.tensor.ops import evaluating
from ensue.tensor.program import Apply, Line, NotYet, Program, failure, result_outline
from ensue.tensor.steps import UNKNOWN, Step, StepGraph
from ensue.tensor.trees import Slot, outline


def infer(graph: StepGraph) -> None:
    """Set the outline of every step that can have one. Raises a Mistake for the first that does not fit."""
    sources_seen: set[Step] = set()
    for step in graph.steps:
        if not step.own or (step.kind is Kind.LOAD and any(handle.after for handle in step.handles)):
            continue  # what such a load waits for may write its file
        try:
            for one in step.inputs:
                if not one.own and one not in sources_seen:
                    sources_seen.add(one)
                    one.outline = _of_source(one, graph)
            if step.action is not None and all(one.outline is not UNKNOWN for one in step.inputs):
                step.outline = _of_step(step, [one.outline for one in step.inputs])
        except NotYet:
            pass
        except EnsueError as error:
            raise Mistake(f"{step.where}: {error}") from None


def _of_source(step: Step, graph: StepGraph) -> Any:
    """Return the outline of what comes into the program from outside."""
    if step.kind is Kind.GIVEN and not isinstance(step.source, extension.Variable):
        return outline(files.as_input(step.source))
    if _is_source(step, graph) and step.source.suffix.lower() in files.SUFFIXES:
        return files.shapes(step.source, functools.partial(extension.read_head, step.source))
    reads_program = step.kind is Kind.TASK and extension.declaration_of(step.source).function is declare.content
    if reads_program and step.above and _is_source(step.above[0], graph):
        return step.above[0].source.read_bytes()
    return UNKNOWN


def _is_source(step: Step, graph: StepGraph) -> bool:
    return step.kind is Kind.FILE and graph.producer_of(step.source) is None and extension.is_source(step.source)


def _of_step(step: Step, outlines: list[Any]) -> Any:
    action = step.action
    assert action is not None
    if step.kind is Kind.SAVE:
        files.contents(action(outlines), Path(step.arguments["to"]))
        return UNKNOWN
    if step.kind is Kind.LOAD:
        return outlines[0]
    if step.kind is not Kind.HOST:
        line = Line(action, tuple(range(len(outlines))))
        return result_outline(Program((line,), Slot(len(outlines))), outlines)
    assert isinstance(action, Apply)
    try:
        with evaluating():
            return action.op.result_outline(action.named(outlines)) if action.op.shape else UNKNOWN
    except Exception as error:
        raise failure(action, outlines, error) from None
