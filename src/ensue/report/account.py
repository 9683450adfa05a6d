"""The page of `ensue report`: the last run that did work, laid over the graph. account.js draws it."""

from __future__ import annotations

import os
from importlib.resources import files
from typing import Any

from ensue.engine import targets
from ensue.engine.events import Row
from ensue.engine.graph import Node
from ensue.engine.session import Session
from ensue.records import Origin
from ensue.report.exhibits import Exhibits
from ensue.report.outline import Box, outline, replay
from ensue.report.page import page
from ensue.report.timeline import WORKED, spans

Task = dict[str, Any]


def render(session: Session, last: dict[str, Any]) -> str:
    """`last` is what the run left in LAST_RUN; it is empty if nothing has run."""
    rows = {row[0]: Row._make((*row[:4], row[4] and Origin(*row[4]), row[5])) for row in last.get("rows", ())}
    tasks = _tasks(session, outline(session), rows, _wanted(session, last))
    project = os.path.basename(session.root)
    data = {
        "project": project,
        "run": last.get("run", ""),
        "seconds": last.get("seconds", 0),
        "params": session.world.graph.plan["params"],
        "critical": _critical_path(tasks),
        "tasks": [{field: item for field, item in task.items() if item} for task in tasks],
    }
    script = _part("drawing.js") + _part("account.js")
    return page(f"{project}: Ensue report", _part("account.html"), data, script, _part("account.css"))


def _part(name: str) -> str:
    return files("ensue.report").joinpath(name).read_text("utf-8")


def _wanted(session: Session, last: dict[str, Any]) -> set[str]:
    """Return the tasks that the run asked for. It has no row for those that its certificate vouched for."""
    goals = [targets.planned_ancestor(name, session.world) for name in last.get("targets", ())]
    goals = goals or (session.world.graph.plan["defaults"] if last else [])
    return {node.name for node in replay(session, filter(None, goals))}


def _tasks(session: Session, boxes: dict[str, Box], rows: dict[str, Row], wanted: set[str]) -> list[Task]:
    numbers = {name: number for number, name in enumerate(boxes)}
    lanes = {row.name: span.lane for span in spans(rows.values()) for row in span.rows}
    tasks: list[Task] = []
    private: set[str] = set()  # those whose files may hold a secret
    for name, box in boxes.items():
        node, row = box.node, rows.get(name if name in box.names else box.names[0])
        if any(secret for *_, secret in node.spec.variables) or not private.isdisjoint((*box.needs, box.parent)):
            private.add(name)
        task = {"name": ", ".join(box.names), "needs": [numbers[need] for need in box.needs], **_declared(node)}
        task |= _from_row(row, lanes) if row else _from_record(node, name in wanted)
        tasks.append(task | {"parent": [numbers[box.parent]] if box.parent else []})
    exhibits = Exhibits(session)
    # There is room for only so much: failures come first, then the ends of the graph.
    for name in sorted(reversed(boxes), key=lambda name: tasks[numbers[name]]["outcome"] != "failed"):
        node, task = boxes[name].node, tasks[numbers[name]]
        task["arguments"] = exhibits.arguments(node)
        if task["outcome"] != "skipped":
            task["log"] = exhibits.log(name, task["outcome"] == "failed")
        if task["outcome"] not in ("skipped", "failed"):
            task |= {"result": exhibits.result(node), "outputs": exhibits.outputs(node, name in private)}
    if not session.request.targets:
        drawn = {name for box in boxes.values() for name in box.names}
        gone = {"note": "it is not in the build file as that is now"}
        tasks += [{"name": name, **_from_row(row, lanes), **gone} for name, row in rows.items() if name not in drawn]
    return tasks


def _declared(node: Node) -> Task:
    spec, record = node.spec, node.record
    edited = record and record.key and not spec.fixed.items() <= record.manifest.items()
    note = record and record.note and record.outcome != "failed" and f"not in the cache: {record.note}"
    return {
        "where": spec.where,
        "command": spec.command and str(spec.action)[:2000],
        "details": spec.options.get("details"),
        "note": "its command or arguments have changed since it ran" if edited else note,
    }


def _from_row(row: Row, lanes: dict[str, int]) -> Task:
    task: Task = {"outcome": row.outcome, "reasons": row.reasons, "origin": row.origin}
    if row.outcome in WORKED:
        task |= {"started": round(row.started, 4), "seconds": row.seconds, "lane": lanes[row.name]}
    return task


def _from_record(node: Node, wanted: bool) -> Task:
    record = node.record
    if record is None:
        return {"outcome": "not-run", "reasons": ["it has never run here"]}
    origin = record.entry.origin
    if wanted and not record.due:
        return {"outcome": "up-to-date", "reasons": ["nothing that it depends on has changed"], "origin": origin}
    earlier = [f"in an earlier run: {record.outcome}", *record.reasons, *[record.note] * (record.outcome == "failed")]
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
