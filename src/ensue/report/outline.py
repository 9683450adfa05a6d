"""The graph as people see it: with what tasks added when they last ran, and without the tasks that Ensue adds."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ensue.engine import targets
from ensue.engine.build import Build
from ensue.engine.work import extension_of
from ensue.errors import Mistake
from ensue.graph.order import upstream
from ensue.plan.graph import StaleExtension
from ensue.plan.task import Task
from ensue.project.history import History
from ensue.records import Outcome

_MOST_ARROWS = 1000  # that folding one task away may make; past this it stays, and the drawing grows linearly


class Box(NamedTuple):
    task: Task
    names: list[str]  # its own, and those that it reports for
    needs: list[str]  # names of the tasks of other boxes
    parent: str  # the box that added it


def replay(build: Build, names: Iterable[str], returned: dict[str, str] | None = None) -> list[Task]:
    """Return these tasks, those that they need and those that they last returned; each after what it waits for.

    `returned` is filled with the task that each one returned.
    """
    graph, context, returned = build.project.graph, build.context, {} if returned is None else returned

    def edges(task: Task) -> list[Task]:
        record = build.project.history.record(task.name)
        if record and record.entry.value and record.entry.value.dynamic:
            # The build file may have changed since, so that the tasks no longer fit in.
            with contextlib.suppress(StaleExtension, Mistake, OSError):
                data = extension_of(context, record.entry.value, record.entry.unsigned)
                returned[task.name] = graph.extend(task, data).name
        return [graph[name] for name in (*task.needs, returned.get(task.name)) if name]

    return upstream([graph[name] for name in names], edges)


def outline(build: Build) -> dict[str, Box]:
    """Return the boxes of the request's targets and all that leads to them, or of all tasks; each after its needs."""
    project, request, plan = build.project, build.request, build.project.graph.plan
    returned: dict[str, str] = {}
    boxes, behind = _folded(replay(build, plan.tasks, returned), returned, project.history)
    chosen = [name for target in request.targets for name in targets.named(target, request.here, project)]
    goals = [one for name in chosen for one in (name, *behind.get(name, ()))]
    if not chosen:  # A task that another reports for is in that one's box.
        goals = [name for name in boxes if name not in plan.stand_ins]

    def edges(task: Task) -> list[Task]:
        box = boxes[task.name]
        return [boxes[name].task for name in (box.parent, *box.needs) if name]

    kept = upstream([boxes[name].task for name in goals if name in boxes], edges)
    if chosen and not kept:
        raise Mistake(f"no task adds '{chosen[0]}' to the graph any more; `ensue graph` shows the tasks")
    return {task.name: boxes[task.name] for task in kept}


def _folded(
    tasks: list[Task], returned: dict[str, str], history: History
) -> tuple[dict[str, Box], dict[str, list[str]]]:
    """Return the boxes, and for each task the boxes on which its users depend."""
    shown = {}
    for task in tasks:
        record = history.record(task.name) if task.spec.traits.hidden else None
        shown[task.name] = task.shown_as(failed=record is not None and record.outcome is Outcome.FAILED)
    users: Counter[str] = Counter()
    for task in reversed(tasks):
        users[returned.get(task.name, "")] += users[task.name]
        users.update(dict.fromkeys(task.needs, 1 if shown[task.name] else users[task.name]))
    depths = {task.name: task.depth for task in tasks}
    boxes: dict[str, Box] = {}
    behind: dict[str, list[str]] = {}
    for task in tasks:
        needs = list(dict.fromkeys(one for name in task.needs for one in behind.get(name, ())))
        names = shown[task.name]
        if not names and min(len(needs), users[task.name]) > 1 and len(needs) * users[task.name] > _MOST_ARROWS:
            names = [task.name]
        if names:
            boxes[task.name] = Box(task, names, needs, task.parent)
        own, results = [task.name] if names else needs, behind.get(returned.get(task.name, ""), [])
        # An arrow already leads from a task to those that it added.
        behind[task.name] = results if any(depths[one] > task.depth for one in results) else own + results
    return {name: box if box.parent in boxes else box._replace(parent="") for name, box in boxes.items()}, behind
