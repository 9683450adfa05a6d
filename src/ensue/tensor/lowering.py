"""Turns the handles of a tensor program into ordinary function tasks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ensue import Handle, extension
from ensue.tensor import config, stretches, tasks
from ensue.tensor.clusters import asked_for, clusters
from ensue.tensor.exports import Export
from ensue.tensor.handles import LONGEST_LABEL, Kind, TensorHandle, is_tensor_step
from ensue.tensor.inference import infer
from ensue.tensor.ops import OpHandle
from ensue.tensor.steps import UNKNOWN, Numbering, Step, StepGraph
from ensue.tensor.trees import Slot

_UNCOMPILED = (Kind.HOST, Kind.LOAD, Kind.RESTORE, Kind.SAVE, Kind.PART, Kind.STOP)
_NAMES_SHOWN = 12


def lower(handles: list[Handle]) -> None:
    ours = [one for one in handles if isinstance(one, TensorHandle) and is_tensor_step(one)]
    new = [one for one in ours if not one.lowered and not one.planned]
    if not new:
        return
    sent = [one.jax_settings for one in new if one.jax_settings]
    settings = sent[0] if sent else config.current()
    graph = StepGraph(new, handles, settings["jax_enable_x64"])
    _name(new)
    exports = {}
    for step in graph.steps:
        if step.kind is Kind.GRAD:
            stretches.settle_gradient(step, graph)
        elif step.kind is Kind.EXPORT:
            exports[step] = stretches.settle_export(step, graph)
    infer(graph)
    lowering = _Lowering(clusters(graph.steps, _used_by_tasks(handles, graph)), exports, settings)
    for step in graph.steps:
        if step.own:
            lowering.lower(step)


def _used_by_tasks(handles: list[Handle], graph: StepGraph) -> set[Step]:
    """Return the steps that an ordinary task needs, or that any task waits for."""
    used = []
    for handle in handles:
        used += handle.after
        if not is_tensor_step(handle):
            used += handle.needs
    return {step for step in map(graph.find, used) if step is not None}


def _set_label(handle: Handle, label: str) -> None:
    extension.set_traits(handle, replace(extension.traits_of(handle), label=label))


def _name(handles: list[TensorHandle]) -> None:
    """Tell calls apart now, while they still have the arguments that the user wrote."""
    loads = [one for one in handles if one.kind is Kind.LOAD]
    others = [one for one in handles if one.kind is not Kind.LOAD and not extension.traits_of(one).hidden]
    names = extension.names_of(loads)
    for load in loads:  # For the moment a load is labelled with its file, so that its users are named after that.
        _set_label(load, str(extension.declaration_of(load).inputs[0]))
    names += extension.names_of(others)
    for handle, name in zip(loads + others, names, strict=True):
        _set_label(handle, name)
        # A name given in the decorator is shared by all calls, and is now part of the label.
        if isinstance(handle, OpHandle) and extension.options_of(handle).get("name") == handle.op.options.get("name"):
            handle.options(name=None)


def _constants(step: Step) -> dict[str, Any]:
    return {name: value for name, value in step.arguments.items() if type(value) in (bool, int, float, str)}


class _Lowering:
    """Declares the tasks for each step, given the clusters."""

    def __init__(self, found: dict[Step, list[Step]], exports: dict[Step, Export], settings: dict[str, Any]) -> None:
        self.clusters, self.exports, self.jax_settings = found, exports, settings
        self.cluster_of = {member: end for end, members in found.items() for member in members}
        # An op that only a gradient or an export uses is traced there, and shares that one's outcome.
        for step in sorted(self.cluster_of, key=lambda one: one.position):
            stack = list(step.stretch)
            while stack:
                member = stack.pop()
                if member.own and member not in self.cluster_of:
                    self.cluster_of[member] = self.cluster_of[step]
                    stack += member.stretch
        self.reported: dict[Step, list[Step]] = {end: [] for end in found}
        for step in sorted(self.cluster_of, key=lambda one: one.position):
            if step is not self.cluster_of[step] and step.kind is not Kind.LOAD and not step.hidden:
                self.reported[self.cluster_of[step]].append(step)
        self.outline_tasks: dict[Step, Handle] = {}

    def lower(self, step: Step) -> None:
        if step.kind is Kind.EXPORT:
            task = self._export_task(step)
        else:
            task = self._cluster_task(step, self.clusters.get(step) or asked_for(step, self.clusters))
        details = self._details(step)
        reports = tuple(one.name for one in self.reported.get(step, ()))
        for handle in step.handles:
            assert isinstance(handle, TensorHandle)
            handle.become(task)
            traits = replace(extension.traits_of(handle), details=details, reports=reports)
            if step not in self.clusters:
                handle.options(default=False)
                if step.kind is Kind.LOAD and "name" not in extension.options_of(handle):
                    traits = replace(traits, hidden=True)  # Its users map the file themselves.
            elif reports:
                traits = replace(traits, hidden=False)
            extension.set_traits(handle, traits)

    def _cluster_task(self, step: Step, members: list[Step]) -> Handle:
        numbering = Numbering(members)
        program = tasks.Sealed(numbering.program(Slot(numbering.numbers[step])))
        inputs = [one.source for one in numbering.inputs]
        to = step.arguments["to"] if step.kind is Kind.SAVE else None
        if all(one.kind in _UNCOMPILED and one.shard is None for one in members):
            return tasks.compute(program, inputs, to)
        outlines = [self._outline(one, step) for one in numbering.inputs]
        # By the op's label, and not by the step's name, so that the rounds of a loop share one trace.
        constants = {one.action.label: _constants(one) for one in members if one.kind is Kind.OP and one.action}
        traced = tasks.trace(program, outlines, self.jax_settings, step.options.get("gpus", 0), constants)
        return tasks.run(_as_part_of(step, traced, "trace"), inputs, self.jax_settings, to)

    def _export_task(self, step: Step) -> Handle:
        export = self.exports[step]
        feeds, frozen = step.inputs[: len(export.feeds)], [one.source for one in step.inputs[len(export.feeds) :]]
        shapes = [self._outline(one, step) for one in feeds]
        sealed = tasks.Sealed(export)
        content = _as_part_of(step, tasks.convert(sealed, shapes, frozen, self.jax_settings), "convert")
        checked = tasks.check(sealed, content, [one.source for one in feeds], frozen, self.jax_settings)
        return tasks.write(content, _as_part_of(step, checked, "check"), step.arguments["to"])

    def _outline(self, step: Step, user: Step) -> Any:
        """Return an input's outline or, if it is not known yet, a task that finds it: new data is not traced anew."""
        if step.outline is not UNKNOWN:
            return tasks.Sealed(step.outline)
        if step not in self.outline_tasks:
            task = self.outline_tasks[step] = tasks.describe(step.source)
            _set_label(task, f"shapes of {step.name[:LONGEST_LABEL]}")
            task.where = user.where
        return self.outline_tasks[step]

    def _details(self, step: Step) -> str:
        """Return the line that `why`, `graph` and `report` show for a step."""
        if step not in self.clusters:
            inside = f"in the cluster {self.cluster_of[step].name}" if step in self.cluster_of else ""
            return ", ".join(filter(None, (step.shapes, inside)))
        text = step.shapes
        if self.reported[step]:
            last = [] if step.kind in (Kind.SAVE, Kind.EXPORT) else [step]
            text = f"cluster of {_listed(self.reported[step] + last, ' -> ')}"
        files = [one for member in self.clusters[step] for one in member.inputs if one.kind is Kind.FILE]
        if text and files:
            text += f", from {_listed(list(dict.fromkeys(files)), ': ')}"
        return text


def _as_part_of(step: Step, task: Handle, verb: str) -> Handle:
    """Give a hidden task the place, the order and the options of the step that it works for."""
    task.where = step.where
    _set_label(task, f"{verb} {step.name}")
    options = {name: value for name, value in step.options.items() if name in tasks.SHARED_OPTIONS}
    return task.options(after=[one for handle in step.handles for one in handle.after], **options)


def _listed(steps: list[Step], link: str) -> str:
    if len(steps) > _NAMES_SHOWN:
        return f"{_listed(steps[:1], link)}; {len(steps) - 4} more; {_listed(steps[-3:], link)}"
    return "; ".join(f"{step.name}{link}{step.shapes}" if step.shapes else step.name for step in steps)
