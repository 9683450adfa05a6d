"""The declared graph as lowering sees it: one step for each distinct declaration, file or array."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ensue import Handle, extension
from ensue.errors import Mistake
from ensue.extension import Output, Variable
from ensue.tensor import declare, trees
from ensue.tensor.calls import Call
from ensue.tensor.checkpoints import Restore
from ensue.tensor.handles import Kind, TensorHandle, is_tensor_step
from ensue.tensor.ops import OpHandle
from ensue.tensor.program import Action, Apply, Gather, Line, Program
from ensue.tensor.sharding import Shard
from ensue.tensor.trees import Slot

UNKNOWN = object()  # the outline of a value whose shapes only a task can find

_OPTIONS_OF_MEMBERS = frozenset({"name", "default"})  # those that a step can have in the middle of a cluster


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """One value of the graph."""

    kind: Kind
    position: int  # later than that of all that it depends on
    source: Any  # the argument that brings its value to a task: a handle, a path or a value
    handles: list[Handle] = dataclasses.field(default_factory=list)  # the equal declarations that it stands for
    own: bool = False  # It is being lowered now, and was not planned earlier.
    action: Action | None = None
    inputs: list[Step] = dataclasses.field(default_factory=list)  # what `action` takes
    above: list[Step] = dataclasses.field(default_factory=list)  # all that it depends on directly
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)  # with a Slot for each of `inputs`
    stretch: list[Step] = dataclasses.field(default_factory=list)  # what a gradient or an export traces for itself
    outline: Any = UNKNOWN  # of a source file or a given array
    shapes: str = ""  # a description of its result, if planning could find that

    @property
    def options(self) -> dict[str, Any]:
        return extension.options_of(self.handles[0]) if self.handles else {}

    @property
    def hidden(self) -> bool:
        return bool(self.handles) and extension.traits_of(self.handles[0]).hidden

    @property
    def shard(self) -> Shard | None:
        shard: Shard | None = self._own_option("shard")
        return shard

    @property
    def name(self) -> str:
        if not self.handles:
            return str(self.source)
        return str(self.options.get("name") or self.handles[0].label)

    @property
    def where(self) -> str:
        return self.handles[0].where

    @property
    def waits(self) -> bool:
        """Tell whether it has the option `after`."""
        return any(handle.after for handle in self.handles)

    @property
    def needs_own_task(self) -> bool:
        """Tell whether it has options that only a task of its own can honour."""
        if self._own_option("keep") or self.waits:
            return True
        return not _OPTIONS_OF_MEMBERS.issuperset(self.options)

    def _own_option(self, name: str) -> Any:
        return self.source.own_option(name) if isinstance(self.source, TensorHandle) else None


class StepGraph:
    """The steps of some new tensor handles and of all above them, each after those that it depends on."""

    def __init__(self, new: list[TensorHandle], handles: list[Handle], x64: bool) -> None:
        self._x64 = x64
        self.steps: list[Step] = []
        self._producers = {path: one for one in handles for path in extension.declaration_of(one).outputs}
        self._by_handle: dict[Handle, Step] = {}
        self._by_path: dict[Path, Step] = {}
        # Only a gradient or an export can need what lies above a handle that was planned earlier.
        self._deep = any(handle.kind in (Kind.GRAD, Kind.EXPORT) for handle in new)
        by_ident: dict[str, Step] = {}
        for handle in extension.upstream(list[Handle](new), self._edges):
            if handle.ident not in by_ident:
                by_ident[handle.ident] = self._step_for(handle)
            step = self._by_handle[handle] = by_ident[handle.ident]
            step.handles.append(handle)

    def find(self, handle: Handle) -> Step | None:
        return self._by_handle.get(handle)

    def producer_of(self, path: Path) -> Handle | None:
        """Return the task that declares a file, or a folder above it, as its output."""
        for candidate in (path, *path.parents):
            if candidate in self._producers:
                return self._producers[candidate]
        return None

    def _edges(self, handle: Handle) -> list[Handle]:
        if handle.planned and not self._deep:
            return []
        declared = extension.declaration_of(handle)
        producers = [self.producer_of(path) for path in declared.inputs]
        return declared.needs + [producer for producer in producers if producer is not None]

    def _add(self, kind: Kind, source: Any) -> Step:
        step = Step(kind, len(self.steps), source)
        self.steps.append(step)
        return step

    def _file(self, path: Path) -> Step:
        if path not in self._by_path:
            step = self._by_path[path] = self._add(Kind.FILE, path)
            producer = self.producer_of(path)
            if producer is not None:
                step.above = self._holders([producer])
        return self._by_path[path]

    def _holders(self, handles: Iterable[Handle]) -> list[Step]:
        """Return the steps that hold the values of handles. A plain load is its file, which each task maps itself."""
        found = []
        for step in map(self.find, handles):
            if step is None:
                continue  # It is part of a cycle, which the engine reports.
            is_plain_load = step.kind is Kind.LOAD and not step.needs_own_task and step.shard is None
            found.append(step.inputs[0] if is_plain_load else step)
        return found

    def _step_for(self, handle: Handle) -> Step:
        declared = extension.declaration_of(handle)
        needs_known = all(self.find(need) for need in declared.needs)
        if needs_known and isinstance(handle, TensorHandle) and is_tensor_step(handle):
            return self._tensor_step(handle)
        above = self._holders(declared.needs) + [self._file(path) for path in declared.inputs]
        step = self._add(Kind.TASK, handle)
        step.above = above
        if needs_known and declared.function is extension.part:
            # A part of an ordinary task's result can be traced, so that a gradient passes it.
            key = extension.arguments_of(handle)["key"]
            if isinstance(key, str | bytes | int | float | None):
                step.inputs, step.arguments = above, {"whole": Slot(0), "key": key}
                step.action = Apply(declare.picked, step.arguments)
        return step

    def _tensor_step(self, handle: TensorHandle) -> Step:
        inputs: dict[Step, int] = {}

        def slot_for(step: Step) -> Slot:
            return Slot(inputs.setdefault(step, len(inputs)))

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, Handle):
                return slot_for(self._holders([leaf])[0])
            if isinstance(leaf, Output):
                if handle.kind not in (Kind.SAVE, Kind.EXPORT):
                    problem = f"the op '{handle.label}' cannot write {leaf}"
                    raise Mistake(f"{handle.where}: {problem}; return the value, and use tensor.save")
                return leaf
            if isinstance(leaf, Path):
                return slot_for(self._file(leaf))
            if type(leaf) in (np.float64, np.int64, np.bool_, np.str_):
                # NumPy's default scalars are numbers that happen to be 64-bit, and must not widen the program.
                return leaf.item()
            if isinstance(leaf, Variable) or trees.leaves(leaf, lambda one: hasattr(type(one), "__array__")):
                return slot_for(self._add(Kind.GIVEN, leaf))
            return leaf

        arguments = extension.arguments_of(handle, convert)
        step = self._add(handle.kind, handle)
        step.own = not handle.planned and not handle.lowered
        step.arguments = arguments
        step.inputs = step.above = list(inputs)
        step.action = _action_of(handle, arguments, self._x64)
        if handle.kind is Kind.RESTORE:
            step.above = [step.inputs[arguments["file"].number]]  # No value of `like` reaches the result.
        return step


def _action_of(handle: TensorHandle, arguments: dict[str, Any], x64: bool) -> Action | None:
    if isinstance(handle, OpHandle):
        return Apply(handle.op, arguments, x64)
    if handle.kind is Kind.PART:
        return Apply(declare.picked, arguments)
    if handle.kind is Kind.CALL:
        return Call(arguments["arrays"])
    if handle.kind is Kind.LOAD:
        return Gather("load", arguments["file"])
    if handle.kind is Kind.RESTORE:
        return Restore(arguments["file"], arguments["like"])
    if handle.kind is Kind.SAVE:
        return Gather("save", arguments["value"])
    return None  # Gradients and exports are settled in `stretches`.


class Numbering:
    """Numbers the values of a program that computes `members`. What else they or `wanted` need are its inputs."""

    def __init__(self, members: list[Step], wanted: Iterable[Step] = (), first: Iterable[Step] = ()) -> None:
        self.members = sorted(members, key=lambda step: step.position)
        inside = set(members)
        outside = [one for step in self.members for one in step.inputs if one not in inside]
        # A host op among other steps is not run again: its stored result comes in too.
        self._replayed = {step: None for step in self.members if step.kind is Kind.HOST and wanted}
        outside += [*(one for one in wanted if one not in inside), *self._replayed]
        self.inputs = list(dict.fromkeys([*first, *outside]))
        self._outer = {step: number for number, step in enumerate(self.inputs)}
        self.numbers = self._outer | {step: number for number, step in enumerate(self.members, len(self.inputs))}

    def program(self, result: Any) -> Program:
        return Program(tuple(map(self._line, self.members)), result)

    def _line(self, step: Step) -> Line:
        assert step.action is not None
        action, inputs = step.action, [self.numbers[one] for one in step.inputs]
        if step in self._replayed and isinstance(action, Apply):
            action, inputs = action._replace(replays=True), [*inputs, self._outer[step]]
        return Line(action, tuple(inputs), step.shard)
