"""Shapes and dtypes at planning time, as far as source files and given arrays tell them."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from ensue.errors import EnsueError, Mistake
from ensue.graph.arguments import Variable
from ensue.graph.context import current
from ensue.graph.declare import head
from ensue.tensor import declare, files
from ensue.tensor.ops import evaluating
from ensue.tensor.program import Apply, Line, NotYet, Program, failure, result_outline
from ensue.tensor.steps import UNKNOWN, Graph, Step
from ensue.tensor.trees import Slot, outline


def infer(graph: Graph) -> None:
    """Set the outline of every step that can have one. Raises a Mistake for the first that does not fit."""
    sources_seen: set[Step] = set()
    for step in graph.steps:
        if not step.own or (step.kind == "load" and any(handle.after for handle in step.handles)):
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
            raise Mistake(f"{step.handles[0].where}: {error}") from None


def _of_source(step: Step, graph: Graph) -> Any:
    if step.kind == "given":
        return UNKNOWN if isinstance(step.source, Variable) else outline(files.as_input(step.source))
    if step.kind == "file" and step.source.suffix.lower() in files.SUFFIXES and _is_source(step.source, graph):
        return files.shapes(step.source, functools.partial(head, step.source))
    if step.kind == "task" and step.source.action is declare.content and step.above and step.above[0].kind == "file":
        if _is_source(path := step.above[0].source, graph):
            return path.read_bytes()
    return UNKNOWN


def _is_source(path: Path, graph: Graph) -> bool:
    # Inside a task the rest of the graph is out of sight, so any file may be one that is yet to be made.
    if current.running or graph.maker_of(str(path)) is not None or current.made(str(path)):
        return False
    try:
        head(path, 0)
    except OSError:
        return False  # the engine says what is wrong with it, if a task that runs needs it
    return True


def _of_step(step: Step, outlines: list[Any]) -> Any:
    action = step.action
    assert action is not None
    if step.kind == "save":
        files.contents(action(outlines), Path(step.arguments["to"]))
        return UNKNOWN
    if step.kind == "load":
        return outlines[0]
    if step.kind != "host":
        line = Line(action, tuple(range(len(outlines))))
        return result_outline(Program((line,), Slot(len(outlines))), outlines)
    assert isinstance(action, Apply)
    try:
        with evaluating():
            return action.op.result_outline(action.named(outlines)) if action.op.shape else UNKNOWN
    except Exception as error:
        raise failure(action, outlines, error) from None
