"""The commands that only ask: why, list and log."""

from __future__ import annotations

import os
import sys
import time

from ensue.cli import project
from ensue.cli.display import Display, duration, printable
from ensue.engine import targets
from ensue.engine.graph import Node
from ensue.engine.locks import Locks, log_path
from ensue.errors import Mistake
from ensue.records import Record


class Quiet(Display):
    """Shows what the build file prints, and nothing about tasks."""

    def finished(self, node: Node) -> None:
        pass


def why(argv: list[str]) -> int:
    request = project.request_of(
        project.parser("why").parse_args(argv).words, project.enter(), mode="dry", keep_going=True
    )
    if not request.targets:
        raise Mistake("name a task or an output, as in `ensue why build/app`")
    with Quiet() as display, project.session_for(request, display) as session:
        graph = session.open().world.graph
        stand_ins = graph.plan["stand_ins"]
        reporters = (stand_ins[name] for name in request.targets if name in stand_ins)
        session.request = request._replace(targets=(*request.targets, *reporters))
        session.perform()
        for name in session.chosen:
            node = graph.nodes.get(name)
            lines = [f"{name} ({node.spec.where})" if node else name]
            lines += [f"  {node.spec.options['details']}"] if node and "details" in node.spec.options else []
            if name in stand_ins and not (node and node.record):  # the task that reports for it comes next
                print("\n".join(map(printable, lines)))
                continue
            lines += _past(node.record if node and node.record else session.history.record(name))
            lines += (
                _present(node, graph.nodes)
                if node and node.outcome
                else ["  now: not in the graph until the task that adds it has run"]
            )
            if node and not session.is_traced(node):
                lines.append(f"  not traced: {session.untraced_because or 'it has trace=False'}")
            print("\n".join(map(printable, lines)))
    return 0


def _past(record: Record | None) -> list[str]:
    if record is None:
        return ["  last: it has never run here"]
    origin = record.entry.origin
    lines = [f"  last: {record.outcome}, because", *(f"    {reason}" for reason in record.reasons)]
    lines.append(f"  origin: run {origin.run} on {origin.host} at {origin.time}, which took {duration(origin.seconds)}")
    if record.note:
        lines.append(f"  {'error' if record.outcome == 'failed' else 'not in the cache'}: {record.note}")
    return lines


def _present(node: Node, nodes: dict[str, Node]) -> list[str]:
    if node.outcome == "up-to-date":
        return ["  now: up-to-date" + f", but '{node.awaited}', which it returns, is not" * node.broken]
    lines = [f"  now: {node.outcome}, because", *(f"    {reason}" for reason in (*node.reasons, node.error) if reason)]
    causes, seen = [], {node.name}
    for one in (todo := [node]):
        earlier = [
            nodes[name] for name in (*one.needs, one.awaited) if name and name not in seen and nodes[name].broken
        ]
        seen.update(need.name for need in earlier)
        todo += earlier
        causes += [need for need in earlier if need.outcome in ("would-run", "failed")]
    return lines + [f"    '{cause.name}': {'; '.join(cause.reasons) or cause.error}" for cause in causes[:8]]


def list_tasks(argv: list[str]) -> int:
    request = project.request_of(project.parser("list").parse_args(argv).words, project.enter(), mode="dry")
    with Quiet() as display, project.session_for(request, display) as session:
        world = session.open().world
        plan = world.graph.plan
        names = [name for target in request.targets for name in targets.named(target, request.here, world)]
        defaults, hidden = set(plan["defaults"]), plan["hidden"]
        rows = []
        for name in names or plan["specs"]:
            if name in plan["specs"] and name not in hidden:
                spec = world.graph[name].spec
                outputs = ", ".join(path for _, path, _, _ in spec.outputs if path != name)
                notes = [spec.where, "(only when named)" * (name not in defaults), outputs and f"-> {outputs}"]
                rows.append((name, "  ".join(filter(None, notes))))
        if any(name not in plan["specs"] for name in session.history.tables["task"]):
            from ensue.report.outline import replay

            added = [node for node in replay(session, plan["specs"]) if node.parent and node.shown_as]
            rows += [(node.name, f"added by {node.parent}") for node in added if not names or node.name in names]
        rows += [] if names else [(f"{name}={value}", "parameter") for name, value in plan["params"].items()]
    width = min(max((len(name) for name, _ in rows), default=0), 48)
    sys.stdout.write("".join(f"{printable(name):<{width}}  {printable(about)}\n" for name, about in rows))
    return 0


def log(argv: list[str]) -> int:
    parser = project.parser("log")
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing while the task runs")
    given = parser.parse_intermixed_args(argv)
    request = project.request_of(given.words, project.enter(), mode="dry")
    if not request.targets:
        raise Mistake("name the task whose output you want, as in `ensue log train`")
    with Quiet() as display, project.session_for(request, display) as session:
        names = [
            one for one in request.targets if one in session.history.tables["task"] or os.path.exists(log_path(one))
        ]
        for target in (one for one in request.targets if one not in names):
            names += targets.named(target, request.here, session.open().world)
        for name in names:
            if len(names) > 1:
                print(f"==> {printable(name)} <==", flush=True)
            _copy_log(name, session.locks if given.follow else None)
    return 0


def _copy_log(name: str, locks: Locks | None) -> None:
    position = 0
    while True:
        running = locks is not None and locks.is_held(name)
        try:
            with open(log_path(name), "rb") as file:
                file.seek(position if position <= os.fstat(file.fileno()).st_size else 0)
                while data := file.read(1 << 20):
                    sys.stdout.buffer.write(data)
                position = file.tell()
        except FileNotFoundError:
            position = 0
        sys.stdout.buffer.flush()
        if not running:
            return
        time.sleep(0.1)
