"""Turns tensor nodes into ordinary function tasks."""

from __future__ import annotations

from typing import Any

from ensue.graph.freeze import names_of
from ensue.graph.handle import Handle
from ensue.graph.order import upstream
from ensue.tensor import stretches, tasks, trees
from ensue.tensor.clusters import asked_for, clusters
from ensue.tensor.exports import Export
from ensue.tensor.inference import infer
from ensue.tensor.node import Node, jax_settings
from ensue.tensor.steps import UNKNOWN, Graph, Numbering, Step, is_node
from ensue.tensor.trees import Slot

_UNCOMPILED = ("host", "load", "save", "part", "stop")
_NAMES_SHOWN = 12


def lower(handles: list[Handle]) -> list[Handle]:
    if not any(isinstance(handle, Node) for handle in handles) and not any(map(_uses_node, handles)):
        return handles
    handles = upstream(list(handles), lambda one: [need for need in (*one.needs, *one.after) if not need.planned])
    nodes = [one for one in handles if isinstance(one, Node) and is_node(one) and not (one.lowered or one.planned)]
    if not nodes:
        return handles
    graph = Graph(nodes, handles)
    _name(nodes)
    exports = {}
    for step in graph.steps:
        if step.kind == "grad":
            stretches.settle_gradient(step, graph)
        elif step.kind == "export":
            exports[step] = stretches.settle_export(step, graph)
    infer(graph)
    used = [need for one in handles for need in (*(() if is_node(one) else one.needs), *one.after)]
    found = clusters(graph.steps, {step for step in map(graph.find, used) if step})
    lowering = _Lowering(found, exports, next(filter(None, (node.jax_settings for node in nodes)), jax_settings()))
    for step in graph.steps:
        if step.own:
            lowering.replace(step)
    for handle in handles:
        if not handle.planned:
            handle.options()  # forgets its ident, which was that of the declaration
    return handles


def _uses_node(handle: Handle) -> bool:
    return any(isinstance(need, Node) for need in (*handle.needs, *handle.after))


def _name(nodes: list[Node]) -> None:
    """Tell calls apart now, by the arguments that the user wrote."""
    loads = [node for node in nodes if node.kind == "load"]
    names = names_of([*loads])
    for node in loads:
        node.settings["label"] = node.declared.inputs[0][1]  # so that its users are named after the file
    names |= names_of([node for node in nodes if node.kind != "load" and "hidden" not in node.settings])
    for node in nodes:
        node.settings["label"] = names.get(node.ident, node.label)
        if node.op and node.settings.get("name") == node.op.settings.get("name"):
            node.settings.pop("name", None)


def _constants(step: Step) -> dict[str, Any]:
    return {name: value for name, value in step.arguments.items() if type(value) in (bool, int, float, str)}


class _Lowering:
    def __init__(self, found: dict[Step, list[Step]], exports: dict[Step, Export], settings: dict[str, Any]) -> None:
        self.clusters, self.exports, self.settings = found, exports, settings
        self.ends = {member: end for end, members in found.items() for member in members}
        # An op that only a gradient or an export uses is traced there, and shares that one's outcome.
        for step in sorted(self.ends, key=lambda one: one.position):
            stack = list(step.stretch)
            while stack:
                if (member := stack.pop()).own and member not in self.ends:
                    self.ends[member] = self.ends[step]
                    stack += member.stretch
        self.reported: dict[Step, list[Step]] = {end: [] for end in found}
        for step in sorted(self.ends, key=lambda one: one.position):
            if step is not self.ends[step] and step.kind != "load" and "hidden" not in step.settings:
                self.reported[self.ends[step]].append(step)
        self.outlines: dict[Step, Handle] = {}

    def replace(self, step: Step) -> None:
        members = self.clusters.get(step) or asked_for(step, self.clusters)
        task = self._export(step) if step.kind == "export" else self._cluster(step, members)
        if details := self._details(step):
            task.settings["details"] = details
        if self.reported.get(step):
            task.settings["reports"] = [one.name for one in self.reported[step]]
        settings = task.settings
        for node in step.handles:
            assert isinstance(node, Node)
            task.settings = settings
            node.become(task)
            node.lowered = True
            if step not in self.clusters:
                node.settings["default"] = False
                if step.kind == "load" and "name" not in node.settings:
                    node.settings["hidden"] = True  # its users map the file themselves
            elif self.reported[step] and node.settings.pop("hidden", False):
                node.settings.setdefault("default", False)

    def _cluster(self, step: Step, members: list[Step]) -> Handle:
        numbering = Numbering(members)
        program = tasks.Sealed(numbering.program(Slot(numbering.numbers[step])))
        inputs, to = [one.source for one in numbering.inputs], step.arguments.get("to") if step.kind == "save" else None
        if all(one.kind in _UNCOMPILED and "shard" not in one.settings for one in members):
            return tasks.compute(program, inputs, to)
        outlines = [self._outline(one, step) for one in numbering.inputs]
        constants = {one.name: _constants(one) for one in members if one.kind == "op"}
        traced = tasks.trace(program, outlines, self.settings, step.settings.get("gpus", 0), constants)
        return tasks.run(self._hidden(traced, "trace", step), inputs, self.settings, to)

    def _export(self, step: Step) -> Handle:
        export, to = self.exports[step], step.arguments["to"]
        feeds = [self._outline(one, step) for one in step.inputs[: len(export.feeds)]]
        frozen = [one.source for one in step.inputs[len(export.feeds) :]]
        converted = tasks.convert(
            tasks.Sealed(export), feeds, frozen, str(to).rpartition(".")[2].lower(), self.settings
        )
        return tasks.write(self._hidden(converted, "convert", step), to)

    def _outline(self, step: Step, user: Step) -> Any:
        """Return an input's outline or, if it is not known yet, a task that finds it: new data is not traced anew."""
        if step.outline is not UNKNOWN:
            return tasks.Sealed(step.outline)
        if step not in self.outlines:
            self.outlines[step] = tasks.describe(step.source)
            self.outlines[step].settings["label"] = f"shapes of {step.name[:60]}"
            self.outlines[step].where = user.handles[0].where
        return self.outlines[step]

    def _hidden(self, task: Handle, verb: str, step: Step) -> Handle:
        task.where = step.handles[0].where
        task.after = [one for handle in step.handles for one in handle.after]
        task.settings["label"] = f"{verb} {step.name}"
        task.settings |= {name: step.settings[name] for name in tasks.SHARED_OPTIONS if name in step.settings}
        return task

    def _details(self, step: Step) -> str:
        result = "" if step.outline is UNKNOWN else trees.described(step.outline)
        if step not in self.clusters:
            inside = f"in the cluster {self.ends[step].name}" if step in self.ends else ""
            return ", ".join(filter(None, (result, inside)))
        ops = [*self.reported[step], *([step] if step.kind not in ("save", "export") else [])]
        text = f"cluster of {_listed(ops, ' -> ')}" if self.reported[step] else result
        read = {one: None for member in self.clusters[step] for one in member.inputs if one.kind == "file"}
        return f"{text}, from {_listed(list(read), ': ')}" if text and read else text


def _listed(steps: list[Step], link: str) -> str:
    if len(steps) > _NAMES_SHOWN:
        return f"{_listed(steps[:1], link)}; {len(steps) - 4} more; {_listed(steps[-3:], link)}"
    return "; ".join(one.name + f"{link}{trees.described(one.outline)}" * (one.outline is not UNKNOWN) for one in steps)
