"""The page of `ensue report`: the last run that did work, laid over the graph. account.js draws it."""

from __future__ import annotations

import contextlib
import os
import time
from importlib.resources import files
from typing import Any

from ensue import paths
from ensue.engine.build import Build
from ensue.engine.secrets import masked_data
from ensue.engine.summary import LAST_RUN, WORKED, LastRun, Row
from ensue.errors import EnsueError
from ensue.project.locks import log_path
from ensue.provenance import journal
from ensue.provenance.contents import Contents, word_of
from ensue.provenance.reader import reading
from ensue.reasons import Why
from ensue.records import Outcome, Record
from ensue.report.outline import Box, outline, replay
from ensue.report.page import page
from ensue.report.past import Past
from ensue.report.previews import Previews
from ensue.report.timeline import spans, without_waits
from ensue.spec import Command, TaskSpec

Task = dict[str, Any]  # As the page's script reads it.


def render(build: Build, last: LastRun, error: str = "") -> str:
    """`error` says why the build file could not be planned. The graph is then the last that was stored, if any."""
    rows, boxes = {row.name: without_waits(row, last.loading) for row in last.rows}, outline(build)
    private = _private(build, boxes)
    tasks = _tasks(build, boxes, rows, _wanted(build, last), private)
    project, notices = os.path.basename(build.project.root), _notices(last, error)
    params = {} if last.run and build.request.source.params else build.project.graph.plan.params
    past: dict[str, Any] = {"runs": [], "results": []}
    try:
        with reading(build.project.root) as reader:
            if run := reader.run_with_id(last.run):
                params = {name: word_of(item) for name, item in run.params.items()}
            for latest in reader.runs(1):
                if latest.id != last.run and (run or not last.run):
                    notices.append(f"Run {latest.id} ({latest.status}) came later, and is shown only under History.")
            contents, only = Contents(reader, build.project.store), boxes if build.request.targets else None
            past = Past(reader, contents, only, boxes.keys() - private).data()
    except EnsueError as trouble:
        notices.append(f"Earlier runs are left out: {trouble}")
    data = {
        "project": project,
        "run": last.run,
        "seconds": last.seconds,
        "loading": last.loading,
        "params": params,
        "notices": notices,
        "critical": _critical_path(tasks),
        "tasks": [{field: item for field, item in task.items() if item} for task in tasks],
        "past": past,
    }
    script = _part("drawing.js") + _part("account.js") + _part("past.js")
    shown = masked_data(data, build.context.secrets.common())
    return page(f"{project}: Ensue report", _part("account.html"), shown, script, _part("account.css"))


def _notices(last: LastRun, error: str) -> list[str]:
    notices = [f"The build file has an error, so the graph may be old or missing: {error}"] if error else []
    for run in journal.unrecorded():
        if run.id != last.run:
            standing = "is still going on" if run.status == journal.RUNNING else "was cut short"
            notices.append(f"Run {run.id} {standing}, and is not shown.")
    return notices + _later_run_without_work(last)


def _later_run_without_work(last: LastRun) -> list[str]:
    try:
        ended = os.path.getmtime(paths.NO_WORK)
        if last.run and ended <= os.path.getmtime(LAST_RUN):
            return []
        with open(paths.NO_WORK, encoding="utf-8", errors="replace") as file:
            error = file.read()
    except OSError:
        return []
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(ended))
    return [f"The latest run, at {when}, " + (f"was refused: {error}" if error else "had nothing to do.")]


def _private(build: Build, boxes: dict[str, Box]) -> set[str]:
    """Return the tasks whose files may hold a secret."""
    private: set[str] = set()
    for name, box in boxes.items():
        record = build.project.history.record(name)
        is_given_one = any(one.secret for one in box.task.spec.variables) or bool(record and record.secret)
        if is_given_one or not private.isdisjoint((*box.needs, box.parent)):
            private.add(name)
    return private


def _is_replaced(build: Build, name: str, task: Task) -> bool:
    """Tell whether a later run has touched a task, so that its log and result are not those of the run shown."""
    if task["outcome"] in ("not-run", "skipped"):
        return False
    with contextlib.suppress(OSError):
        if os.path.getmtime(log_path(name)) > os.path.getmtime(LAST_RUN):
            return True
    record = build.project.history.record(name)
    return bool(record and task["origin"] and record.entry.origin != task["origin"])


def _part(name: str) -> str:
    return files("ensue.report").joinpath(name).read_text("utf-8")


def _wanted(build: Build, last: LastRun) -> set[str]:
    """Return the tasks that the run asked for. It has no row for those that its certificate vouched for."""
    goals = [build.project.ownership.planned_ancestor(name) for name in last.targets]
    goals = goals or (build.project.graph.plan.defaults if last.run else [])
    return {task.name for task in replay(build, filter(None, goals))}


def _tasks(
    build: Build, boxes: dict[str, Box], rows: dict[str, Row], wanted: set[str], private: set[str]
) -> list[Task]:
    numbers = {name: number for number, name in enumerate(boxes)}
    lanes = {row.name: span.lane for span in spans(rows.values()) for row in span.rows}
    tasks: list[Task] = []
    for name, box in boxes.items():
        spec, record = box.task.spec, build.project.history.record(name)
        row = rows.get(name if name in box.names else box.names[0])
        task = {"name": ", ".join(box.names), "needs": [numbers[need] for need in box.needs], **_declared(spec, record)}
        task |= _from_row(row, lanes) if row else _from_record(record, name in wanted)
        tasks.append(task | {"parent": [numbers[box.parent]] if box.parent else []})
    previews = Previews(build)
    # There is room for only so much: failures come first, then the ends of the graph.
    for name in sorted(reversed(boxes), key=lambda name: tasks[numbers[name]]["outcome"] != "failed"):
        record, task = build.project.history.record(name), tasks[numbers[name]]
        task["arguments"] = previews.arguments(boxes[name].task)
        if _is_replaced(build, name, task):
            task["note"] = "a later run has worked on it, so its log and result are left out"
            continue
        if task["outcome"] != "skipped":
            task["log"] = previews.log(name, task["outcome"] == "failed")
        if task["outcome"] not in ("skipped", "failed"):
            task |= {"result": previews.result(record), "outputs": previews.outputs(record, name in private)}
    if not build.request.targets:
        drawn = {name for box in boxes.values() for name in box.names}
        gone = {"note": "it is not in the graph as that is now"}
        tasks += [{"name": name, **_from_row(row, lanes), **gone} for name, row in rows.items() if name not in drawn]
    return tasks


def _declared(spec: TaskSpec, record: Record | None) -> Task:
    note = ""
    if record and not spec.fixed.items() <= record.manifest.items():
        note = "its command or arguments have changed since it ran"
    elif record and record.note and record.outcome is not Outcome.FAILED:
        note = f"not in the cache: {record.note}"
    command = spec.action.text[:2000] if isinstance(spec.action, Command) else ""
    return {"where": spec.where, "command": command, "details": spec.traits.details, "note": note}


def _from_row(row: Row, lanes: dict[str, int]) -> Task:
    task: Task = {"outcome": row.outcome.value, "reasons": row.reasons, "origin": row.origin}
    if row.outcome in WORKED:
        task |= {"started": round(row.started, 4), "seconds": row.seconds, "lane": lanes[row.name]}
    return task


def _from_record(record: Record | None, is_wanted: bool) -> Task:
    if record is None:
        return {"outcome": "not-run", "reasons": ["it has never run here"]}
    origin = record.entry.origin
    if is_wanted and not record.due:
        return {"outcome": "up-to-date", "reasons": [Why.NOTHING_CHANGED.value], "origin": origin}
    earlier = [f"it was no part of this run; its last outcome was: {record.outcome.value}"]
    if record.outcome is Outcome.FAILED:
        earlier.append(record.note)
    return {"outcome": "not-run", "reasons": earlier, "origin": origin}


def _critical_path(tasks: list[Task]) -> list[int]:
    """Return the chain of tasks that took longest in this run: more cores could not have made it shorter than that."""
    totals: list[float] = []
    before: list[int | None] = []
    for task in tasks:
        earlier = [one for one in (*task.get("needs", ()), *task.get("parent", ())) if one < len(totals)]
        before.append(slowest := max(earlier, key=totals.__getitem__, default=None))
        totals.append(task.get("seconds", 0.0) + (0.0 if slowest is None else totals[slowest]))
    path, at = [], max(range(len(tasks)), key=totals.__getitem__, default=None)
    while at is not None and totals[at]:
        path.append(at)
        at = before[at]
    return path[::-1]
