"""The graph as people see it: with what tasks added when they last ran, and without the tasks that Ensue adds."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ensue.engine import targets
from ensue.engine.graph import Node, StaleExtension
from ensue.engine.session import Session
from ensue.errors import Mistake
from ensue.graph.order import upstream

_MOST_ARROWS = 1000  # that folding one task away may make; past this it stays, and the drawing grows linearly


class Box(NamedTuple):
    node: Node
    names: list[str]  # its own, and those that it reports for
    needs: list[str]  # names of the nodes of other boxes
    parent: str  # the box that added it


def replay(session: Session, names: Iterable[str]) -> list[Node]:
    """Return these tasks, those that they need and those that they last returned; each after what it waits for."""
    graph = session.world.graph

    def edges(node: Node) -> list[Node]:
        node.record = node.record or session.history.record(node.name)
        value = node.record and node.record.entry.value
        if value and value.grows and value.blob and not node.awaited:
            # The build file may have changed since, so that the tasks no longer fit in.
            with contextlib.suppress(StaleExtension, Mistake, OSError):
                node.awaited = graph.extend(node, session.extension_of(node)).name
        return [graph[name] for name in (*node.needs, node.awaited) if name]

    return upstream([graph[name] for name in names], edges)


def outline(session: Session) -> dict[str, Box]:
    """Return the boxes of the request's targets and all that leads to them, or of all tasks; each after its needs."""
    world, request = session.world, session.request
    nodes = replay(session, world.graph.plan["specs"])
    boxes, behind = _folded(nodes)
    chosen = [name for target in request.targets for name in targets.named(target, request.here, world)]
    goals = [one for name in chosen for one in (name, *behind.get(name, ()))]
    if not chosen:  # an op inside a cluster is in that cluster's box
        goals = [name for name in boxes if name not in world.graph.plan["stand_ins"]]

    def edges(node: Node) -> list[Node]:
        box = boxes[node.name]
        return [boxes[name].node for name in (box.parent, *box.needs) if name]

    kept = upstream([boxes[name].node for name in goals if name in boxes], edges)
    if chosen and not kept:
        raise Mistake(f"no task adds '{chosen[0]}' to the graph any more; `ensue graph` shows the tasks")
    return {node.name: boxes[node.name] for node in kept}


def _folded(nodes: list[Node]) -> tuple[dict[str, Box], dict[str, list[str]]]:
    """Return the boxes, and for each task the boxes on which its users depend."""
    for node in nodes:
        node.outcome = "failed" if node.record and node.record.outcome == "failed" else ""  # see `shown_as`
    users: Counter[str] = Counter()
    for node in reversed(nodes):
        users[node.awaited] += users[node.name]
        users.update(dict.fromkeys(node.needs, 1 if node.shown_as else users[node.name]))
    depths = {node.name: node.depth for node in nodes}
    boxes: dict[str, Box] = {}
    behind: dict[str, list[str]] = {}
    for node in nodes:
        needs = list(dict.fromkeys(one for name in node.needs for one in behind.get(name, ())))
        crowded = min(len(needs), users[node.name]) > 1 and len(needs) * users[node.name] > _MOST_ARROWS
        if names := node.shown_as or [node.name] * crowded:
            boxes[node.name] = Box(node, names, needs, node.parent)
        own, returned = [node.name] if names else needs, behind.get(node.awaited, [])
        # An arrow already leads from a task to those that it added.
        behind[node.name] = returned if any(depths[one] > node.depth for one in returned) else own + returned
    return {name: box._replace(parent=box.parent * (box.parent in boxes)) for name, box in boxes.items()}, behind
