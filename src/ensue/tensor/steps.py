"""The declared graph as lowering sees it: one step for each distinct declaration, file or array."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ensue import paths, values
from ensue.errors import Mistake
from ensue.graph import builtin
from ensue.graph.arguments import Arguments, Variable, build
from ensue.graph.declare import out
from ensue.graph.handle import Handle
from ensue.graph.order import upstream
from ensue.tensor import declare, trees
from ensue.tensor.calls import Call
from ensue.tensor.node import Node
from ensue.tensor.program import Action, Apply, Gather, Line, Program
from ensue.tensor.trees import Slot

_NAMING = frozenset({"name", "label", "hidden", "default", "shard"})


class Step:
    def __init__(self, kind: str, position: int, source: Any) -> None:
        self.kind = kind  # a Node's kind, "host", or what comes from outside: "task", "file" or "given"
        self.position = position  # later than all that it depends on
        self.source = source  # the argument that brings its value to a task
        self.handles: list[Handle] = []
        self.own = False  # it is being lowered now
        self.action: Action | None = None
        self.inputs: list[Step] = []  # what `action` takes
        self.above: list[Step] = []  # all that it depends on
        self.arguments: dict[str, Any] = {}  # as declared, with a Slot for each of `inputs`
        self.stretch: list[Step] = []  # the steps that a gradient or an export traces for itself
        self.outline: Any = UNKNOWN

    @property
    def settings(self) -> dict[str, Any]:
        return self.handles[0].settings if self.handles else {}

    @property
    def name(self) -> str:
        return str(self.settings.get("name") or (self.handles[0].label if self.handles else self.source))

    @property
    def has_options(self) -> bool:
        """Tell whether it has options that only a task of its own can honour."""
        return not _NAMING.issuperset(self.settings) or any(handle.after for handle in self.handles)


UNKNOWN = object()


class Graph:
    """The steps of some new nodes and of all above them, in order."""

    def __init__(self, nodes: list[Node], handles: list[Handle]) -> None:
        self.steps: list[Step] = []
        self.makers = {path: handle for handle in handles for _, path, _, _ in handle.arguments.outputs}
        self._known: dict[str, Step] = {}
        # Only a gradient or an export can need what lies above a handle that was planned earlier.
        self._deep = any(node.kind in ("grad", "export") for node in nodes)
        for handle in upstream(list[Handle](nodes), self._edges):
            if handle.ident not in self._known:
                self._known[handle.ident] = self._step_for(handle)
            self._known[handle.ident].handles.append(handle)

    def find(self, handle: Handle) -> Step | None:
        return self._known.get(handle.ident)

    def maker_of(self, path: str) -> Handle | None:
        return next((self.makers[one] for one in (path, *paths.parents(path)) if one in self.makers), None)

    def _edges(self, handle: Handle) -> list[Handle]:
        if handle.planned and not self._deep:
            return []
        given = declared(handle)
        makers = [self.maker_of(path) for _, path in given.inputs]
        return [*(need for _, need in given.needs), *(maker for maker in makers if maker is not None)]

    def _add(self, kind: str, source: Any) -> Step:
        self.steps.append(step := Step(kind, len(self.steps), source))
        return step

    def _file(self, path: str) -> Step:
        if (key := f"file {path}") not in self._known:
            self._known[key] = step = self._add("file", Path(path))
            maker = self.maker_of(path)
            step.above = self._found([] if maker is None else [maker])
        return self._known[key]

    def _found(self, handles: Iterable[Handle]) -> list[Step]:
        """Return the steps that hold the values of handles. A plain load is its file, which each task maps itself."""
        steps = [
            step for step in map(self.find, handles) if step
        ]  # some are missing in a cycle, which the engine names
        bare = [step.kind == "load" and not step.has_options and "shard" not in step.settings for step in steps]
        return [step.inputs[0] if is_bare else step for step, is_bare in zip(steps, bare, strict=True)]

    def _step_for(self, handle: Handle) -> Step:
        given = declared(handle)
        known = all(self.find(need) for _, need in given.needs)
        if known and is_node(handle):
            assert isinstance(handle, Node)
            return self._node_step(handle)
        above = self._found(need for _, need in given.needs) + [self._file(path) for _, path in given.inputs]
        step = self._add("task", handle)
        step.above = above
        if known and handle.action is builtin.part and type(key := given.tree["key"]) is not tuple:
            step.inputs, step.arguments = above, {"whole": Slot(0), "key": key}
            step.action = Apply(declare.picked, step.arguments)
        return step

    def _node_step(self, node: Node) -> Step:
        inputs: dict[Step, int] = {}

        def leaf(part: tuple[Any, ...]) -> Any:
            if part[0] == "handle":
                (found,) = self._found([node.declared.needs[part[1]][1]])
            elif part[0] == "env":
                found = self._add("given", Variable(*part[2:]))
            elif part[0] == "path":
                if any(path == part[1] for _, path, _, _ in node.declared.outputs):
                    return _output(node, part[1])
                found = self._file(part[1])
            else:
                value = values.unpack(node.declared.blobs[part[1]])
                # NumPy's default scalars are numbers that happen to be 64-bit, and must not widen the program.
                if type(value) in (np.float64, np.int64, np.bool_, np.str_):
                    return value.item()
                if not trees.leaves(value, lambda one: hasattr(type(one), "__array__")):
                    return value
                found = self._add("given", value)
            return Slot(inputs.setdefault(found, len(inputs)))

        arguments = {name: build(part, leaf) for name, part in node.declared.tree.items()}
        step = self._add("host" if node.op and node.op.host else node.kind, node)
        step.own, step.arguments = not node.planned and not node.lowered, arguments
        step.inputs = step.above = list(inputs)
        if node.op:
            step.action = Apply(node.op, arguments)
        elif node.kind == "call":
            step.action = Call(arguments["arrays"])
        elif node.kind in ("load", "save"):
            step.action = Gather(node.kind, arguments["file" if node.kind == "load" else "value"])
        return step


def _output(node: Node, path: str) -> Any:
    if node.kind not in ("save", "export"):
        raise Mistake(f"{node.where}: the op '{node.label}' cannot write {path}; return the value, and use tensor.save")
    return out(path)


def is_node(handle: Handle) -> bool:
    """Tell whether a handle still means what it was declared to. One that was given a value by `feed` does not."""
    return isinstance(handle, Node) and (handle.lowered or handle.arguments is handle.declared)


def declared(handle: Handle) -> Arguments:
    return handle.declared if isinstance(handle, Node) and is_node(handle) else handle.arguments


class Numbering:
    """Numbers the values of a program that computes `members`. What else they or `wanted` need are its inputs."""

    def __init__(self, members: list[Step], wanted: Iterable[Step] = (), first: Iterable[Step] = ()) -> None:
        self.members = sorted(members, key=lambda step: step.position)
        inside = set(members)
        outside = [one for step in self.members for one in step.inputs if one not in inside]
        # A host op among other steps is not run again: its stored result comes in too.
        self._replayed = {step: None for step in self.members if step.kind == "host" and wanted}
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
        return Line(action, tuple(inputs), step.settings.get("shard"))
