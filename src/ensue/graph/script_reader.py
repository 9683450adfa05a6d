"""Reads the statements that a script or notebook has run, for those that may have set something in a library."""

from __future__ import annotations

import ast
import inspect
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from ensue.graph import script_bytecode, script_callees, setters, unknown_calls
from ensue.graph.script_callees import Callee, present_value
from ensue.graph.script_names import Binding, Expression, InLibrary, Item, Scope, Unclear, library_named, place_of
from ensue.graph.script_prompt import is_typed
from ensue.graph.script_text import blocks_of, calls_in, definition_of, holds, is_main_guard, targets_in, tree_of
from ensue.graph.setters import Kind

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_EXITS = (ast.Break, ast.Continue, ast.Return)
_DEEPEST_CALL = 30
_MOST_ROUNDS = 200  # Of all the loops that are followed round by round.
_NOT_RUN_BY_A_CALL = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Condition(NamedTuple):
    test: Expression | None = None  # Without one, nothing tells whether the statement ran.
    outcome: bool = True
    items: list[Any] | None = None  # For a loop, what `test` was taken to give. A later statement may disprove that.


Conditions = tuple[Condition, ...]


class Found(NamedTuple):
    kind: Kind
    place: InLibrary
    arguments: Expression | None = None  # It gives the positional ones and the keywords.
    conditions: Conditions = ()
    call: ast.Call | None = None
    leading: Expression | None = None  # It gives the positional arguments but the last.

    @property
    def shape(self) -> object:
        """What a call says apart from its value. A later call of the same shape is taken to replace it."""
        if self.call is None:
            return self.place
        if setters.runs_sql(self.place):
            return self.place, constant_text(self.call).partition("=")[0]
        if not setters.takes_one_value(self.place):
            return self.place, ast.unparse(self.call)
        return self.place, *map(ast.unparse, self.call.args[:-1]), *(one.arg for one in self.call.keywords)


def constant_text(call: ast.Call) -> str:
    return " ".join(one.value for one in ast.walk(call) if isinstance(one, ast.Constant) and isinstance(one.value, str))


def items_of(iterable: Expression) -> list[Any]:
    """Raises Unclear. Only plain collections are read, since going through any other object may do work."""
    value = iterable.value()
    if type(value).__module__ != "builtins" or not isinstance(value, Iterable):
        raise Unclear
    return list(itertools.islice(value, _MOST_ROUNDS + 1))


def _unpacked(target: ast.expr, value: Any) -> Iterator[tuple[str, Binding]]:
    """Yield what a loop's variables get from one item. Raises Unclear."""
    if isinstance(target, ast.Name):
        yield target.id, Item(value)
    elif isinstance(target, ast.Tuple) and isinstance(value, tuple | list) and len(value) == len(target.elts):
        for inner, part in zip(target.elts, value, strict=True):
            yield from _unpacked(inner, part)
    else:
        raise Unclear


class Reader:
    def __init__(self) -> None:
        self.found: list[Found] = []
        self._modules: dict[int, Scope] = {}
        self._calling: list[CodeType] = []
        self._without_settings: set[CodeType] = set()
        self._methods = script_callees.Methods()
        self._has_raised_warnings = False
        self._rounds_left = _MOST_ROUNDS

    def module_scope(self, namespace: dict[str, Any]) -> Scope:
        if id(namespace) not in self._modules:
            scope = self._modules[id(namespace)] = Scope(namespace)
            for node in tree_of(namespace.get("__file__") or "").body:
                if isinstance(node, ast.Import | ast.ImportFrom):
                    scope.bind_imports(node)
        return self._modules[id(namespace)]

    def read_ended(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Read an earlier statement at the prompt, or the script that `python -i` ran before it."""
        is_bytecode = is_typed(code.co_filename)
        body = script_bytecode.statements_of(code) if is_bytecode else tree_of(code.co_filename).body
        self.read(body, self.module_scope(namespace), ())

    def read_frame(self, frame: FrameType, from_main_block: bool) -> None:
        code, scope = frame.f_code, self.module_scope(frame.f_globals)
        if is_typed(code.co_filename):
            scope = scope if code.co_name == "<module>" else Scope(frame.f_locals, scope)
            self.read(script_bytecode.statements_of(code, frame.f_lasti), scope, ())
        elif code.co_name == "<module>":
            body = tree_of(code.co_filename).body
            if from_main_block:  # Tasks repeat the rest as they import the build file.
                guards = (at for at, one in enumerate(body) if isinstance(one, ast.If) and is_main_guard(one))
                body = body[next(guards, len(body)) :]
            self._read_until(frame.f_lineno, body, scope)
        elif definition := definition_of(code, code.co_filename):
            for decorator in definition.decorator_list:
                place = scope.library_of(decorator.func) if isinstance(decorator, ast.Call) else None
                if place and setters.is_context(place):
                    self._enter(decorator, scope)
            self._read_until(frame.f_lineno, definition.body, Scope(frame.f_locals, scope))

    def _read_until(self, line: int, block: Sequence[ast.stmt], scope: Scope) -> None:
        """Read what has run of a block that is now at this line."""
        self.read([node for node in block if (node.end_lineno or 0) < line], scope, ())
        node = next((node for node in block if holds([node], line)), None)
        inner = next((one for one in blocks_of(node) if holds(one, line)), None) if node else None
        if node is None or inner is None:
            return
        if isinstance(node, ast.For | ast.AsyncFor | ast.While):  # An earlier round may have run all of it.
            self.read(node.body, scope, (Condition(),))
        for item in getattr(node, "items", ()):
            self._enter(item.context_expr, scope)
        self._assign(node, scope, ())
        self._read_until(line, inner, scope)

    def _enter(self, context: ast.expr, scope: Scope) -> None:
        """Read the head of a block that is still open."""
        if not isinstance(context, ast.Call):
            self._refuse_entered(context, scope, ())
        elif place := scope.library_of(context.func):
            if setters.is_context(place):
                self._note_call(Kind.CONTEXT, place, context, scope, ())
            elif unknown_calls.may_set_for_a_block(place):
                self._note_call(Kind.REFUSAL, place, context, scope, ())
            else:
                self._note_patch(place, context, scope)
        else:
            for callee in script_callees.entered_by(context, scope):
                self._read_function(callee, context, scope, (), is_entered=True)

    def _refuse_entered(self, context: ast.expr, scope: Scope, conditions: Conditions) -> None:
        """Nothing tells for how long a context holds that was made in one place and entered in another."""
        call = context if isinstance(context, ast.Call) else None
        if isinstance(context, ast.Name) and (binding := scope.owner_of(context.id).bindings.get(context.id)):
            call = binding.call
        place = call and scope.library_of(call.func)
        if call and place and (setters.is_context(place) or unknown_calls.may_set_for_a_block(place)):
            self._note_call(Kind.REFUSAL, place, call, scope, conditions)

    def read(self, block: Sequence[ast.stmt], scope: Scope, conditions: Conditions) -> None:
        """Read statements that have run if the conditions held."""
        for node in block:
            if isinstance(node, ast.Import | ast.ImportFrom):
                scope.bind_imports(node)
            elif isinstance(node, _DEFINITIONS):
                scope.bindings[node.name] = Binding()
            elif isinstance(node, ast.If):
                self._read_calls(node, scope, conditions)
                test = scope.expression(node.test)
                self.read(node.body, scope, (*conditions, Condition(test, True)))
                self.read(node.orelse, scope, (*conditions, Condition(test, False)))
                if self._calling and isinstance(node.body[-1], ast.Return):
                    conditions = (*conditions, Condition(test, False))
            elif isinstance(node, ast.With) and not node.body:  # This is how bytecode gives a block that is open.
                self._enter(node.items[0].context_expr, scope)
            elif isinstance(node, ast.For):
                self._read_loop(node, scope, conditions)
            else:
                self._read_other(node, scope, conditions)

    def _read_loop(self, node: ast.For, scope: Scope, conditions: Conditions) -> None:
        """Follow a loop that has ended round by round, if it calls a setter and its rounds can be told."""
        iterable, before, bindings = scope.expression(node.iter), len(self.found), dict(scope.bindings)
        self._read_other(node, scope, conditions)
        if not any(one.call for one in self.found[before:]) or any(isinstance(one, _EXITS) for one in ast.walk(node)):
            return
        after, scope.bindings = scope.bindings, bindings
        try:
            items = items_of(iterable)
            rounds = [dict(_unpacked(node.target, item)) for item in items]
        except Unclear:
            scope.bindings = after
            return
        if len(rounds) <= self._rounds_left:
            self._rounds_left -= len(rounds)
            del self.found[before:]
            for variables in rounds:
                scope.bindings |= variables
                self.read(node.body, scope, (*conditions, Condition(iterable, items=items)))
            self.read(node.orelse, scope, conditions)
        scope.bindings = after

    def _read_other(self, node: ast.stmt, scope: Scope, conditions: Conditions) -> None:
        self._read_calls(node, scope, conditions)
        self._assign(node, scope, conditions)
        for block in filter(None, blocks_of(node)):
            is_handler = any(block is handler.body for handler in getattr(node, "handlers", ()))
            is_sure = isinstance(node, ast.With | ast.AsyncWith | ast.Try) and not is_handler
            self.read(block, scope, conditions if is_sure else (*conditions, Condition()))

    def _assign(self, node: ast.stmt, scope: Scope, conditions: Conditions) -> None:
        for target in targets_in(node):
            if isinstance(target, ast.Name):
                binding = Binding()
                if isinstance(node, ast.Assign) and target in node.targets:
                    is_sure = all(one.items is not None for one in conditions)
                    binding = Binding(scope.library_of(node.value), scope.expression(node.value) if is_sure else None)
                    if isinstance(node.value, ast.Call) and scope.library_of(node.value.func):
                        binding.call, binding.shared = node.value, place_of(scope.present.get(target.id))
                scope.bindings[target.id] = binding
            elif place := scope.library_of(target):
                if setters.can_be_a_setting(place):
                    self.found.append(Found(Kind.ASSIGNMENT, place))
            else:  # The object is no longer as earlier statements saw it.
                while isinstance(target, ast.Attribute | ast.Subscript):
                    target = target.value
                if isinstance(target, ast.Name):
                    scope.owner_of(target.id).bindings[target.id] = Binding()

    def _read_calls(self, node: ast.stmt, scope: Scope, conditions: Conditions) -> None:
        for call, is_sure in calls_in(node):
            is_dropped = isinstance(node, ast.Expr) and call is node.value
            self._read_call(call, is_dropped, scope, conditions if is_sure else (*conditions, Condition()))

    def _read_call(self, call: ast.Call, is_dropped: bool, scope: Scope, conditions: Conditions) -> None:
        function = call.func
        if place := scope.library_of(function):
            self._read_library_call(place, call, is_dropped, scope, conditions)
        elif isinstance(function, ast.Name) and function.id == "setattr":
            self._note_attribute(call, scope)
        elif isinstance(function, ast.Attribute) and function.attr == "__enter__":
            self._refuse_entered(function.value, scope, conditions)
        elif isinstance(function, ast.Attribute) and function.attr == "enter_context" and call.args:
            self._refuse_entered(call.args[0], scope, conditions)
        elif isinstance(function, ast.Attribute) and (method := _setting_method(function, is_dropped, scope)):
            self._note_call(Kind.REFUSAL, method, call, scope, conditions)
        else:
            for callee in script_callees.called_by(call, scope, self._methods):
                self._read_function(callee, call, scope, conditions if callee.is_sure else (*conditions, Condition()))

    def _read_library_call(
        self, place: InLibrary, call: ast.Call, is_dropped: bool, scope: Scope, conditions: Conditions
    ) -> None:
        if setters.runs_sql(place):
            self._note_call(Kind.CALL, place, call, scope, conditions)
        elif setters.only_asks(place, len(call.args) + len(call.keywords)):
            return
        elif setters.is_setter(place, bool(call.args or call.keywords)):
            if not _changes_own_object(call, scope) and (place.package != "warnings" or self._concerns_errors(call)):
                self._note_call(Kind.CALL, place, call, scope, conditions)
        elif container := unknown_calls.container_changed_by(place):
            self.found.append(Found(Kind.CONTENTS, container))
        elif unknown_calls.may_set(place, is_dropped) and not _fills_own_object(call, scope):
            self._note_call(Kind.REFUSAL, place, call, scope, conditions)
        else:
            self._note_patch(place, call, scope)

    def _note_patch(self, function: InLibrary, call: ast.Call, scope: Scope) -> None:
        """What `mock.patch` has put into a library is an assignment like any other."""
        if str(function).endswith("mock.patch.object"):
            self._note_attribute(call, scope)
        elif str(function).endswith("mock.patch") and call.args and isinstance(call.args[0], ast.Constant):
            package, *names = str(call.args[0].value).split(".")
            if place := library_named(package):
                for name in names:
                    place = place.attribute(name)
                if setters.can_be_a_setting(place):
                    self.found.append(Found(Kind.ASSIGNMENT, place))

    def _note_attribute(self, call: ast.Call, scope: Scope) -> None:
        """Note a call like `setattr(library, "name", value)`."""
        holder = scope.library_of(call.args[0]) if len(call.args) > 1 else None
        if holder is None or not setters.can_be_a_setting(holder.attribute("_")):
            return
        name = call.args[1]
        if not isinstance(name, ast.Constant):
            self._note_call(Kind.REFUSAL, holder, call, scope, ())
        elif setters.can_be_a_setting(place := holder.attribute(str(name.value))):
            self.found.append(Found(Kind.ASSIGNMENT, place))

    def _concerns_errors(self, call: ast.Call) -> bool:
        """A filter of warnings changes no result until one has made errors of them."""
        is_error = bool(call.args) and getattr(call.args[0], "value", None) == "error"
        self._has_raised_warnings |= is_error and any(action == "error" for action, *_ in warnings.filters)
        return self._has_raised_warnings

    def _read_function(
        self, callee: Callee, call: ast.Call, caller: Scope, conditions: Conditions, is_entered: bool = False
    ) -> None:
        """A generator that `is_entered` as a context has run up to its `yield`."""
        function, code = callee.function, callee.function.__code__
        if code in self._calling or code in self._without_settings or len(self._calling) == _DEEPEST_CALL:
            return
        definition = definition_of(code, code.co_filename)
        is_waiting = bool(code.co_flags & _NOT_RUN_BY_A_CALL)
        if definition is None or (is_waiting and not is_entered):
            return
        module = self.module_scope(function.__globals__)
        scope, signature = Scope({}, module), definition.args
        positional = [one.arg for one in (*signature.posonlyargs, *signature.args)]
        defaults = [*zip(positional[::-1], signature.defaults[::-1], strict=False)]
        defaults += [
            (one.arg, node) for one, node in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if node
        ]
        given = [
            *zip(positional[1:] if callee.is_bound else positional, call.args, strict=False),
            *((one.arg or "", one.value) for one in call.keywords),
        ]
        scope.bindings = {name: Binding() for name in code.co_varnames}
        if all(name and not isinstance(node, ast.Starred) for name, node in given):
            scope.bindings |= {name: Binding(None, module.expression(node)) for name, node in defaults}
            scope.bindings |= {name: Binding(caller.library_of(node), caller.expression(node)) for name, node in given}
        before = len(self.found)
        self._calling.append(code)
        if not is_waiting:
            self.read(definition.body, scope, conditions)
        elif is_typed(code.co_filename):
            self.read(script_bytecode.statements_before_yield(code), scope, conditions)
        else:
            line = min((one.lineno for one in ast.walk(definition) if isinstance(one, ast.Yield)), default=0)
            self._read_until(line, definition.body, scope)
        self._calling.pop()
        if len(self.found) == before:
            self._without_settings.add(code)

    def _note_call(self, kind: Kind, place: InLibrary, call: ast.Call, scope: Scope, conditions: Conditions) -> None:
        names: list[ast.expr | None] = [ast.Constant(one.arg) if one.arg else None for one in call.keywords]
        both = [ast.Tuple(call.args, ast.Load()), ast.Dict(names, [one.value for one in call.keywords])]
        arguments = scope.expression(ast.fix_missing_locations(ast.Tuple(both, ast.Load())))
        leading = scope.expression(ast.fix_missing_locations(ast.Tuple(call.args[:-1], ast.Load())))
        self.found.append(Found(kind, place, arguments, conditions, call, leading))


def _setting_method(method: ast.Attribute, is_dropped: bool, scope: Scope) -> InLibrary | None:
    """Return the place of a library's method that reaches past the script's object, and sets something."""
    if isinstance(method.value, ast.Call):
        maker = scope.library_of(method.value.func)
        return maker and unknown_calls.setting_method(unknown_calls.value_at(maker), method.attr, is_dropped)
    return unknown_calls.setting_method(type(present_value(method.value, scope)), method.attr, is_dropped)


def _changes_own_object(call: ast.Call, scope: Scope) -> bool:
    """As `networkx.set_node_attributes(graph, …)` does. That object reaches the tasks that use it as any value."""
    return len(call.args) + len(call.keywords) > 1 and _works_on_own_object(call, scope)


def _works_on_own_object(call: ast.Call, scope: Scope) -> bool:
    if not call.args or scope.library_of(call.args[0]):
        return False
    first = present_value(call.args[0], scope)
    return first is not None and not isinstance(first, str | int | float | type | FunctionType | Enum)


def _fills_own_object(call: ast.Call, scope: Scope) -> bool:
    """As `cv2.circle(image, …)` does. A dict is more likely to hold options."""
    return _works_on_own_object(call, scope) and not isinstance(present_value(call.args[0], scope), dict)
