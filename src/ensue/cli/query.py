"""The commands that only ask: why and list."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import Counter

from ensue import paths
from ensue.cli.affected import readers_of
from ensue.cli.command_text import command_lines
from ensue.cli.display import Quiet
from ensue.cli.invocation import Invocation
from ensue.engine import targets
from ensue.engine.build import Build
from ensue.engine.events import Mode
from ensue.errors import Mistake
from ensue.plan.graph import Graph
from ensue.plan.task import Task, TaskResult
from ensue.reasons import MOST_REASONS
from ensue.records import Outcome, Record
from ensue.text import duration, printable

_WIDEST_NAME = 48
_LARGEST_FAMILY = 20  # With more tasks than this, it is folded.


def why(invocation: Invocation) -> int:
    if not invocation.targets:
        raise Mistake("name a task or an output, as in `ensue why build/app`")
    request = invocation.request(mode=Mode.DRY, keep_going=True)
    with Quiet() as display, invocation.build(request, display) as build:
        stand_ins = build.open().project.graph.plan.stand_ins
        of_tasks = [target for target in request.targets if not _explain_source(build, target)]
        if not of_tasks:
            return 0
        reporters = (stand_ins[name] for name in of_tasks if name in stand_ins)
        build.request = request._replace(targets=(*of_tasks, *reporters))
        build.perform()
        for name in build.chosen:
            print("\n".join(map(printable, explanation(build, name))))
    return 0


def _explain_source(build: Build, target: str) -> bool:
    """If the target is a file that no task makes, say which tasks use it."""
    path = paths.normal(os.path.join(build.request.here, target), build.project.root)
    if not os.path.lexists(path):
        return False
    with contextlib.suppress(Mistake):
        targets.named(target, build.request.here, build.project)
        return False
    readers = readers_of(build, [path])
    print(f"{printable(path)} is a source, which {'these tasks use:' if readers else 'no task is known to use'}")
    for name in readers:
        print(f"  {printable(name)}")
    return True


def explanation(build: Build, name: str) -> list[str]:
    graph, record = build.project.graph, build.project.history.record(name)
    task = graph.loaded.get(name)
    lines = [f"{name} ({task.spec.where})" if task else name]
    if task and task.spec.traits.details:
        lines.append(f"  {task.spec.traits.details}")
    if name in graph.plan.stand_ins and not record:  # The task that reports for it comes next.
        return lines
    if task and not task.spec.options.lenient:  # Then its details are the command, without what Ensue adds to it.
        lines += [f"  {line}" for line in command_lines(task, graph)]
    lines += _past(record)
    if record:
        from ensue.cli.past import made_with

        lines += made_with(name, record.entry)
    if not task or not task.result:
        return [*lines, "  now: not in the graph until the task that adds it has run"]
    lines += _present(task, task.result, graph)
    if not build.checker.manifests.is_traced(task):
        lines.append(f"  not traced: {build.checker.observer.probe.untraced_because() or _untraced_by_option(task)}")
    return lines


def _untraced_by_option(task: Task) -> str:
    if task.spec.options.service:
        return "it is a service"
    return "it is interactive" if task.spec.options.interactive else "it has trace=False"


def _past(record: Record | None) -> list[str]:
    if record is None:
        return ["  last: it has never run here"]
    origin = record.entry.origin
    lines = [f"  last: {record.outcome.value}, because", *(f"    {reason}" for reason in record.reasons)]
    lines.append(f"  origin: run {origin.run} on {origin.host} at {origin.time}, which took {duration(origin.seconds)}")
    if record.note:
        lines.append(f"  {'error' if record.outcome is Outcome.FAILED else 'not in the cache'}: {record.note}")
    return lines


def _present(task: Task, result: TaskResult, graph: Graph) -> list[str]:
    if result.outcome is Outcome.UP_TO_DATE:
        if task.final_result.outcome is Outcome.UP_TO_DATE:
            return ["  now: up-to-date"]
        return [f"  now: up-to-date, but '{result.returned}', which it returns, is not"]
    lines = [f"  now: {'would be restored' if result.predicted else result.outcome.value}, because"]
    lines += [f"    {reason}" for reason in (*result.reasons, result.error) if reason]
    for cause in _causes(task, graph)[:MOST_REASONS]:
        assert cause.result
        lines.append(f"    '{cause.name}': {'; '.join(map(str, cause.result.reasons)) or cause.result.error}")
    return lines


def _causes(task: Task, graph: Graph) -> list[Task]:
    """Return the tasks before this one that are due by themselves, the nearest first."""
    causes, seen, todo = [], {task.name}, [task]
    for one in todo:
        for need in (graph[name] for name in (*one.needs, one.returned) if name and name not in seen):
            seen.add(need.name)
            if need.result and need.result.outcome in (Outcome.WOULD_RUN, Outcome.FAILED):
                causes.append(need)
            if need.result and need.final_result.outcome is not Outcome.UP_TO_DATE:
                todo.append(need)
    return causes


def list_tasks(invocation: Invocation) -> int:
    request = invocation.request(mode=Mode.DRY)
    with Quiet() as display, invocation.build(request, display) as build:
        project = build.open().project
        plan = project.graph.plan
        names = [name for target in request.targets for name in targets.named(target, request.here, project)]
        shown = [name for name in names or plan.tasks if name in plan.tasks and name not in plan.hidden]
        rows = [(name, _about(project.graph[name])) for name in shown]
        if any(name not in plan.tasks for name in project.history.recorded):
            from ensue.report.outline import replay

            added = [task for task in replay(build, plan.tasks) if task.parent and task.shown_as(False)]
            rows += [(task.name, f"added by {task.parent}") for task in added if not names or task.name in names]
        if not names:
            rows = _folded(rows)
            rows += [(f"{name}={value}", "parameter") for name, value in plan.params.items()]
    width = min(max((len(name) for name, _ in rows), default=0), _WIDEST_NAME)
    sys.stdout.write("".join(f"{printable(name):<{width}}  {printable(about)}\n" for name, about in rows))
    return 0


def _folded(rows: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Give each large family of tasks one row, under a pattern that lists them."""
    sizes = Counter(_family(name) for name, _ in rows)
    folded: dict[str, str] = {}
    for name, about in rows:
        family = _family(name)
        if sizes[family] > _LARGEST_FAMILY:
            folded.setdefault(family, f"{sizes[family]:,} tasks, such as {name}  {about}")
        else:
            folded[name] = about
    return list(folded.items())


def _family(name: str) -> str:
    if name.endswith("]") and "[" in name:
        return name.partition("[")[0] + "[*]"
    folder, file = os.path.split(name)
    suffix = os.path.splitext(file)[1]
    return f"{folder}/*{suffix}" if folder and suffix else name


def _about(task: Task) -> str:
    notes = [task.spec.where]
    if not task.spec.options.default:
        notes.append("(only when named)")
    if outputs := [output.path for output in task.spec.outputs if output.path != task.name]:
        notes.append(f"-> {', '.join(outputs)}")
    if task.spec.traits.about:
        notes.append(task.spec.traits.about)
    return "  ".join(notes)
