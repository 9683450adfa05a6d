"""What importing a module did outside it. That counts for every task, and the declarations around it must not.

Whatever a module does to its own globals, or through a function to those of another, shows in their values.
"""

from __future__ import annotations

import ast
import inspect
from functools import partial
from types import FunctionType

from ensue.fingerprint.code import calls, pure, syntax
from ensue.fingerprint.code.bytecode import Chain
from ensue.fingerprint.code.frames import ENSUE, LIBRARY, Frame, Target, calls_of, methods_of
from ensue.fingerprint.code.nodes import Node
from ensue.fingerprint.code.reach import Reach
from ensue.fingerprint.code.scopes import Scope, Scopes
from ensue.fingerprint.code.syntax import Statement

_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.comprehension, ast.If, ast.While, ast.For, ast.With, ast.Match)


class Effects:
    """Finds the statements that had effects at import, and makes the nodes by which they count."""

    def __init__(self, scopes: Scopes) -> None:
        self.scopes = scopes
        self.reach = Reach(scopes, self._link_import, self._link_calls)
        self._frames: dict[object, Frame] = {}
        self._effectful: dict[Frame, bool] = {}
        self._methods = methods_of(scopes)

    def for_every_task(self) -> list[Node]:
        acting = [frame for frame in map(self._frame, self.scopes.loaded) if self._acts(frame)]
        nodes = [*map(self._node, acting)]
        if len(acting) > 1:  # The last to set something wins.
            names = {frame.scope.path: frame.scope.name for frame in acting}
            order = [names[path] for path in self.scopes.modules.sources if path in names]
            nodes.append(Node("order of import-time effects", lambda node: node.note(order)))
        return nodes

    def _link_import(self, node: Node, scope: Scope) -> None:
        """A module that was loaded since counts only for the code that reaches it."""
        if scope not in self.scopes.loaded and self._acts(self._frame(scope)):
            node.edges.append(self._node(self._frame(scope)))

    def _link_calls(self, node: Node) -> None:
        """An object without a digest may have been made or changed by any call of the project's code at import."""

        def fill(frame: Frame, calling: Node) -> None:
            self._count(calling, frame, {*frame.callees}, sliced=False)

        for frame in map(self._frame, self.scopes.loaded):
            if frame.callees:
                name = f"import-time calls in {frame.scope.name}"
                node.edges.append(self.reach.graph.node("calls", name, partial(fill, frame), frame))

    def _frame(self, subject: Scope | FunctionType) -> Frame:
        if subject not in self._frames:
            if isinstance(subject, Scope):
                self._frames[subject] = Frame(self.scopes, self._methods, subject)
            else:
                scope = self.scopes.of(subject.__globals__)
                self._frames[subject] = Frame(self.scopes, self._methods, scope, subject, self._frame(scope))
        return self._frames[subject]

    def _acts(self, start: Frame) -> bool:
        """Whether running this changes something outside, itself or through the functions that it calls."""
        if start not in self._effectful:
            callers: dict[Frame, list[Frame]] = {start: []}
            frames = [start]
            for frame in frames:
                for callee in self._called(frame) if frame not in self._effectful else ():
                    if callee not in callers:
                        frames.append(callee)
                    callers.setdefault(callee, []).append(frame)
            acting = [frame for frame in frames if self._effectful.setdefault(frame, False) or frame.effects]
            for frame in acting:
                self._effectful[frame] = True
                acting += callers.pop(frame, ())
        return self._effectful[start]

    def _called(self, frame: Frame) -> list[Frame]:
        return [self._frame(function) for functions in frame.callees.values() for function in functions]

    def _node(self, frame: Frame) -> Node:
        where = frame.scope.name
        if frame.function:
            where += "." + frame.function.__code__.co_qualname
        return self.reach.graph.node("effects", f"import-time effects of {where}", partial(self._fill, frame), frame)

    def _acting_callees(self, frame: Frame, statement: Statement) -> list[Frame]:
        return [*filter(self._acts, map(self._frame, frame.callees.get(statement, ())))]

    def _fill(self, frame: Frame, node: Node) -> None:
        chosen = set(frame.effects)
        last = None
        for statement in frame.callees:
            callees = self._acting_callees(frame, statement)
            if statement in chosen or not callees:
                continue
            if any(map(self._takes_arguments, callees)) or any(isinstance(p, _CONDITIONAL) for p in statement.executed):
                chosen.add(statement)
                continue
            # Its arguments shape only the tasks that it declares, so only its place counts, and not a repetition.
            if statement.parent:
                chosen.add(statement.parent)
            before = sum(other.index < statement.index for other in chosen)
            place = (before, statement.parent and statement.parent.digest, statement.branch)
            if last != (place, callees):
                last = (place, callees)
                node.note(place)
                for callee in callees:
                    node.link(self._node(callee))
        self._note_imports(node, frame, chosen)
        self._count(node, frame, chosen, sliced=True)

    def _note_imports(self, node: Node, frame: Frame, chosen: set[Statement]) -> None:
        """Note where, among these statements, each module with effects of its own is first imported."""
        places: dict[str, int] = {}
        for statement in frame.body.statements:
            for entry in statement.summary.imports if isinstance(statement.node, ast.Import | ast.ImportFrom) else ():
                scope = self.scopes.named(frame.scope.absolute(entry.module, entry.level))
                if scope in self.scopes.loaded and scope is not None and self._acts(self._frame(scope)):
                    places.setdefault(scope.name, sum(other.index < statement.index for other in chosen))
        node.note(places)

    def _takes_arguments(self, frame: Frame) -> bool:
        """Whether the effects of a function may depend on what it is given."""
        assert frame.function is not None
        code = frame.function.__code__
        arguments = inspect.getargs(code)
        parameters = {*arguments.args, arguments.varargs, arguments.varkw}
        acting = frame.effects.union(found for found in frame.callees if self._acting_callees(frame, found))
        used = (chain[0] for statement in _slice(frame, acting) for chain in statement.summary.globals)
        return not parameters.isdisjoint(used)

    def _count(self, node: Node, frame: Frame, chosen: set[Statement], sliced: bool) -> None:
        """Make these statements count, with those that lead up to them and the values that they use."""
        for statement in _slice(frame, chosen):
            node.note(statement.digest, statement.depth, statement.branch)
            callees = self._acting_callees(frame, statement) if sliced else []
            for callee in callees:
                node.link(self._node(callee))
            # A function called for its effects may also declare tasks, so only its effects count.
            partly = {id(callee.function) for callee in callees}
            skipped = {
                syntax.dotted(call) for call in statement.discarded if id(frame.target(call.func).value) in partly
            }
            self.reach.code(node, frame.scope, statement.summary, self._globals_used(node, frame, statement, skipped))
            self._mark_reads(node, frame, statement, skipped)
        if frame.function is not None and self._takes_arguments(frame):
            self.reach.value(node, frame.scope, (frame.function.__defaults__, frame.function.__kwdefaults__))

    def _globals_used(self, node: Node, frame: Frame, statement: Statement, skipped: set[Chain]) -> list[Chain]:
        """Return the globals whose values a statement used and still hold. What else it used is counted here."""
        chains = []
        for chain in statement.summary.globals:
            library = frame.imported_library(chain[0])
            if library:  # It has done its work, however reflective it is.
                node.note(library)
            elif chain not in skipped:
                chains.append(chain)
        if frame.outer is not None:
            chains = [chain for chain in chains if not self._count_local(node, frame, frame.outer, chain)]
        chains = [chain for chain in chains if _is_settled(frame, chain[0], statement)]
        if isinstance(statement.node, syntax.Definition) and frame.function is None:
            chains.append((statement.node.name,))
        return chains

    def _count_local(self, node: Node, frame: Frame, module: Frame, chain: Chain) -> bool:
        """Count what a function called at import finds under a name, and say whether that is all there is to it."""
        name = chain[0]
        if name in frame.cells:
            self.reach.value(node, frame.scope, frame.cells[name])
            return True
        for entry in frame.imports.get(name, ()):
            self.reach.through(node, frame.scope, frame.scope, entry, chain[1:], frozenset())
        binders = {other for other in module.body.touching.get(name, ()) if name in other.binds}
        if name not in frame.locals and len(binders) > 1:  # It may have held something else when the call was made.
            self._count(node, module, binders, sliced=False)
        return name in frame.locals

    def _mark_reads(self, node: Node, frame: Frame, statement: Statement, skipped: set[Chain]) -> None:
        """Note whether the statement may have read a file, a variable or a parameter."""
        for call in calls_of(statement):
            found = frame.target(call.func)
            chain = syntax.dotted(call.func) or ("", getattr(call.func, "attr", ""))
            if chain in skipped or (found.owner != ENSUE and self._is_quiet(frame, found, chain)):
                continue
            node.sees_import = True
            node.sees_params |= found.owner != LIBRARY
        stored = [target.value for target in statement.targets if isinstance(target, ast.Subscript)]
        stored += [call.func.value for call in statement.discarded if isinstance(call.func, ast.Attribute)]
        for part in statement.executed:
            if isinstance(part, ast.Name | ast.Attribute) and part not in stored:
                node.sees_import |= frame.target(part).path == ("os", "environ")

    def _is_quiet(self, frame: Frame, found: Target, chain: Chain) -> bool:
        if found.owner == LIBRARY:
            return calls.is_quiet(found.path) and (pure.is_known_package(found.path[0]) or calls.is_setter(found.path))
        return not frame.is_project_code(found.value) and chain[-1] not in self._methods and calls.is_quiet(chain)


def _slice(frame: Frame, chosen: set[Statement]) -> list[Statement]:
    """Add the heads above the statements, and the sources of each name whose value at the time is gone."""
    found = set(chosen)
    queue = [*chosen]
    for statement in queue:
        needed = [statement.parent] if statement.parent else []
        for name in {chain[0] for chain in statement.summary.globals}:
            if not _is_settled(frame, name, statement):
                needed += _sources(frame, name, statement)
        queue += [other for other in needed if other not in found]
        found.update(needed)
    return sorted(found, key=lambda statement: statement.index)


def _is_settled(frame: Frame, name: str, statement: Statement) -> bool:
    """Whether the name is a global that still holds what it held when the statement ran."""
    if frame.function is not None:
        return name not in frame.locals
    touching = frame.body.touching.get(name, [])
    if touching and frame.holds_unknown_object(name):
        return False
    if name in frame.imports:  # Changes to another module's object are effects themselves.
        touching = [other for other in touching if name in other.binds]
    return not touching or (touching[-1].index < statement.index and not _share_loop(touching[-1], statement))


def _sources(frame: Frame, name: str, statement: Statement) -> list[Statement]:
    found = []
    for other in reversed(frame.body.touching.get(name, [])):
        if name in frame.imports and name not in other.binds:
            continue
        if other.index < statement.index or _share_loop(other, statement):
            found.append(other)
            if other.index < statement.index and name in other.binds and _always_precedes(other, statement):
                if not isinstance(other.node, ast.AugAssign):
                    break
    return found


def _share_loop(one: Statement, other: Statement) -> bool:
    return one.loop is not None and one.loop is other.loop


def _always_precedes(earlier: Statement, statement: Statement) -> bool:
    above: Statement | None = statement
    while above is not None:
        if above is earlier:
            return True
        if (above.parent, above.branch) == (earlier.parent, earlier.branch) and not isinstance(earlier.node, ast.For):
            return True
        above = above.parent
    return False
