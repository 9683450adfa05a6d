"""Judge the statements that run at import: those of a module, and those of the functions that they call."""

from __future__ import annotations

import ast
import builtins
import functools
import sys
from collections.abc import Iterator, MutableMapping
from functools import cached_property
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ensue.fingerprint.code import calls, definitions, pure, syntax
from ensue.fingerprint.code.bytecode import Chain
from ensue.fingerprint.code.objects import is_ours
from ensue.fingerprint.code.scopes import MISSING, Scope, Scopes, attribute, imports_of, namespace_of

LIBRARY, OTHER, OWN, ENSUE = "a library's", "another module's", "this module's", "Ensue's"
_MAX_ALIASES = 20
_ATTRIBUTE_SETTERS = (("builtins", "setattr"), ("builtins", "delattr"))
_APPLIERS = (("builtins", "map"), ("functools", "partial"))  # Their first argument is a function that gets called.
_BUILTIN_METHODS = {name for cls in (dict, list, set, str) for name in vars(cls)}

Methods = dict[str, list[tuple[type, FunctionType]]]


class Target(NamedTuple):
    """What an expression such as `np.random.seed` stands for."""

    owner: str
    path: Chain = ()  # For a library's, from its top-level package.
    value: Any = MISSING


class Frame:
    """The body of a module, or of one of its functions."""

    def __init__(
        self,
        scopes: Scopes,
        methods: Methods,
        scope: Scope,
        function: FunctionType | None = None,
        outer: Frame | None = None,
    ) -> None:
        self.scopes = scopes
        self.scope = scope
        self.function = function
        self.outer = outer  # For a function, its module's.
        self.methods = methods
        self.body, self.imports = scope.body, scope.imports
        self.locals: set[str] = set()
        self.cells: dict[str, Any] = {}
        if function is not None:
            code = function.__code__
            node = scope.functions.get((code.co_firstlineno, code.co_name)) if code.co_filename == scope.path else None
            self.body = syntax.Body(node.body if node else [])
            self.imports = imports_of(self.body)
            self.locals = {*code.co_varnames, *code.co_cellvars}
            self.cells = definitions.cells_of(function)

    @cached_property
    def callees(self) -> dict[syntax.Statement, list[FunctionType]]:
        """The project's functions that each statement calls."""
        found = {statement: [*self._callees(statement)] for statement in self.body.statements}
        return {statement: functions for statement, functions in found.items() if functions}

    @cached_property
    def effects(self) -> set[syntax.Statement]:
        """The statements that themselves change something outside the module."""
        return {statement for statement in self.body.statements if self._is_effect(statement)}

    def target(self, expression: ast.expr, aliases: int = _MAX_ALIASES) -> Target:
        chain = syntax.dotted(expression)
        if not chain:
            return Target(OWN)
        found = self._root(chain[0], aliases)
        for name in chain[1:]:
            found = self._member(found, name)
        if found.owner == LIBRARY and not all(map(calls.gives_shared_state, syntax.called_within(expression))):
            return Target(OWN)  # As in `pd.read_csv(path).set_index`.
        return found

    def imported_library(self, name: str) -> Chain:
        """What in a library an import statement bound to this name, if anything."""
        frame = self if self.outer is None or name in self.locals or name in self.cells else self.outer
        found = frame._root(name, 0) if name in frame.imports else Target(OWN)
        return found.path if found.owner == LIBRARY else ()

    def _root(self, name: str, aliases: int) -> Target:
        if self.outer is not None and name not in self.locals and name not in self.cells:
            return self.outer._root(name, aliases)
        namespace = self.cells if self.function else self.scope.namespace or {}
        value = namespace.get(name, MISSING)
        for entry in self.imports.get(name, ()):
            base = self.scope.absolute(entry.base, entry.level)
            found = Target(OTHER if self.scopes.named(base) else LIBRARY, (*base.split("."),), sys.modules.get(base))
            for inner in entry.attributes:
                found = self._member(found, inner)
            return self._known(found)
        found = self._known(Target(OWN, (), value))
        binders = self.body.touching.get(name, ())
        if value is MISSING and not binders and name not in self.locals and hasattr(builtins, name):
            return Target(LIBRARY, ("builtins", name))
        if found.owner == OWN and not binders and "*" in self.imports:
            return found._replace(owner=OTHER)
        if found.owner == OWN and aliases and name in self._origins:
            # One alias of each name is followed, or a name that is rebound from itself would take for ever.
            shared = self.target(self._origins[name], aliases - 1)
            if shared.owner in (LIBRARY, OTHER):
                return shared
        return found

    @cached_property
    def _origins(self) -> dict[str, ast.expr]:
        """For names that may be another's object under a new name, as in `rc = plt.rcParams`, the expression."""
        found: dict[str, ast.expr] = {}
        for statement in self.body.statements:
            match statement.node:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                    | ast.For(target=ast.Name(id=name), iter=ast.Tuple(elts=[value, *_]) | ast.List(elts=[value, *_]))
                ):
                    if syntax.dotted(value) and all(map(calls.gives_shared_state, syntax.called_within(value))):
                        found.setdefault(name, value)
        return found

    def _member(self, found: Target, name: str) -> Target:
        namespace = namespace_of(found.value)
        value = namespace.get(name, MISSING) if namespace else attribute(found.value, name)
        inner = Target(found.owner, (*found.path, name), value)
        return inner if found.owner in (LIBRARY, ENSUE) else self._known(inner)

    def _known(self, found: Target) -> Target:
        """Correct the owner by the value, which may have come through an assignment or another module."""
        value = found.value
        name = namespace_of(value).get("__name__")
        if name:
            owner = OTHER if self.scopes.is_project_module(value) else LIBRARY
            found = Target(owner, (*name.split("."),), value)
        name = self.scopes.library_name(value) if found.owner != LIBRARY and callable(value) else None
        if name:
            found = Target(LIBRARY, (*name.split("."),), value)
        if is_ours(value) or (found.owner == LIBRARY and found.path[0] == "ensue"):
            return found._replace(owner=ENSUE)
        return found

    def _callees(self, statement: syntax.Statement) -> Iterator[FunctionType]:
        expressions = [call.func for call in calls_of(statement)] + _decorators(statement)
        for call in calls_of(statement):
            if syntax.dotted(call.func) == ("map",):
                expressions += call.args[:1]
        for expression in expressions:
            found = self.target(expression)
            value = found.value
            if found.owner == ENSUE:
                continue
            if value is MISSING and found.owner == OWN and isinstance(expression, ast.Attribute):
                yield from self._methods_for(expression)
            if issubclass(type(value), type):
                candidates = [attribute(value, name) for name in ("__new__", "__init__", "__post_init__", "__enter__")]
            else:
                candidates = [_unwrapped(value, self.scopes), attribute(type(value), "__call__")]
            yield from filter(self.scopes.is_project_function, candidates)

    def _methods_for(self, expression: ast.Attribute) -> list[FunctionType]:
        """The receiver's class is unknown, so any method of that name may run: for `self`, any within its family."""
        candidates = self.methods.get(expression.attr, [])
        if self.function and syntax.dotted(expression)[:-1] in (("self",), ("cls",), ("super",)):
            homes = [cls for cls, method in self.methods.get(self.function.__name__, ()) if method is self.function]
            if homes:
                return [method for cls, method in candidates if cls in homes[0].__mro__ or homes[0] in cls.__mro__]
        return [] if expression.attr in _BUILTIN_METHODS else [method for _, method in candidates]

    def _is_effect(self, statement: syntax.Statement) -> bool:
        if any(self._call_is_effect(call, call in statement.discarded) for call in calls_of(statement)):
            return True
        if self._keeps_result_in_vain(statement):
            return True
        owners = {self.target(part).owner for part in self._changed_by(statement)}
        if LIBRARY in owners or (OTHER in owners and not self._declares(statement)):
            return True
        return any(self._registers(decorator, statement) for decorator in _decorators(statement))

    def _call_is_effect(self, call: ast.Call, dropped: bool) -> bool:
        found = self.target(call.func)
        if found.owner == ENSUE or found.path in _ATTRIBUTE_SETTERS:
            return False
        if found.path in _APPLIERS and call.args and self._is_library_effect(self.target(call.args[0]), False):
            return True
        if found.owner == LIBRARY:
            return self._is_library_effect(found, dropped)
        if self.is_project_code(found.value):  # A library's state may be handed to it to be patched.
            return any(map(self._is_library_state, [*call.args, *(keyword.value for keyword in call.keywords)]))
        if dropped and isinstance(call.func, ast.Attribute) and calls.starts_something(call.func.attr):
            return True
        if type(found.value) is MethodType and calls.stores_its_argument(found.value):
            return True
        return self._is_of_unknown_library(call.func, found.value)

    @staticmethod
    def _is_library_effect(found: Target, dropped: bool) -> bool:
        if found.owner != LIBRARY:
            return False
        return calls.may_change_state(found.path, dropped) or calls.stores_its_argument(found.value)

    def _keeps_result_in_vain(self, statement: syntax.Statement) -> bool:
        """Whether it is like `old = library.limit(3)` where nothing reads `old`, so that the call is for its effect."""
        node = statement.node
        if not isinstance(node, ast.Assign | ast.AnnAssign) or not isinstance(node.value, ast.Call):
            return False
        found = self.target(node.value.func)
        if statement.targets or not self._is_library_effect(found, dropped=True) or calls.only_computes(found.path):
            return False
        if issubclass(type(found.value), type):
            return False
        if self.function is not None:
            return statement.binds <= self.locals and all(
                statement.binds.isdisjoint(_names_read(other.node)) for other in self.body.statements
            )
        held = [(self.scope.namespace or {}).get(name, MISSING) for name in statement.binds]
        if any(type(value).__module__ != "builtins" or callable(value) for value in held):  # It made an object.
            return False
        scopes = dict.fromkeys([self.scope, *self.scopes.loaded])
        return all(statement.binds.isdisjoint(_names_read(scope.tree)) for scope in scopes)

    def _is_of_unknown_library(self, callee: ast.expr, value: object) -> bool:
        """Whether this calls an object that an unknown library has made, or one of its methods."""
        chain = syntax.dotted(callee)
        if chain and chain[0] in self._made_by_unknown_libraries:
            return True
        if type(value) is MethodType:
            return self._is_unknown_library(attribute(value.__func__, "__module__"))
        return self._is_unknown_library(type(value.__self__ if type(value) is BuiltinMethodType else value).__module__)

    def holds_unknown_object(self, name: str) -> bool:
        """Whether this module has bound a global to an object of an unknown library, which a call may have changed."""
        value = (self.scope.namespace or {}).get(name)
        return name not in self.imports and self._is_unknown_library(type(value).__module__)

    def _is_unknown_library(self, module: Any) -> bool:
        if not self.scopes.is_library(module) or module.partition(".")[0] == "ensue":
            return False
        return not pure.is_known_package(module)

    @cached_property
    def _made_by_unknown_libraries(self) -> set[str]:
        """The local variables that hold such objects. They have no value left to ask."""
        names: set[str] = set()
        for statement in self.body.statements if self.function else ():
            callees = [self.target(call.func) for call in calls_of(statement)]
            if any(one.owner == LIBRARY and not pure.is_known_package(one.path[0]) for one in callees):
                names |= statement.binds
        return names

    def _changed_by(self, statement: syntax.Statement) -> list[ast.expr]:
        """The expressions whose objects a statement plainly changes."""
        changed = [target.value for target in statement.targets if isinstance(target, ast.Attribute | ast.Subscript)]
        node = statement.node
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) and node.target.id in self.imports:
            changed.append(node.target)
        for call in calls_of(statement):
            found = self.target(call.func)
            if found.path in _ATTRIBUTE_SETTERS:
                changed += call.args[:1]
            elif call in statement.discarded and isinstance(call.func, ast.Attribute):
                is_method = found.owner not in (LIBRARY, ENSUE) and not self.is_project_code(found.value)
                if is_method and not calls.is_harmless(("", call.func.attr)):
                    changed.append(call.func.value)
        return changed

    def is_project_code(self, value: object) -> bool:
        return issubclass(type(value), type) or self.scopes.is_project_function(_unwrapped(value, self.scopes))

    def _is_library_state(self, argument: ast.expr) -> bool:
        found = self.target(argument)
        return found.owner == LIBRARY and issubclass(type(found.value), ModuleType | MutableMapping | list)

    def _declares(self, statement: syntax.Statement) -> bool:
        """Whether it handles tasks. Another module's table of them counts by value, for the code that reads it."""
        if self.function is not None or statement in self.callees:
            return True
        names = (part for part in statement.executed if isinstance(part, ast.Name | ast.Attribute))
        return any(self.target(part).owner == ENSUE for part in names)

    def _registers(self, decorator: ast.expr, statement: syntax.Statement) -> bool:
        found = self.target(decorator.func if isinstance(decorator, ast.Call) else decorator)
        if found.owner != LIBRARY or calls.only_marks(found.path):
            return False
        # A decorator that gives back what it was given can only have put it somewhere.
        result: Any = (self.scope.namespace or {}).get(next(iter(statement.binds))) if self.function is None else None
        own = decorator in getattr(statement.node, "decorator_list", ())
        same = own and self.scopes.is_project_function(result) and result.__code__.co_name in statement.binds
        return same or calls.may_change_state(found.path, dropped=False)


def methods_of(scopes: Scopes) -> Methods:
    """The project's methods and their classes, by name."""
    found: Methods = {}
    values = [value for scope in scopes.loaded for value in (scope.namespace or {}).values()]
    classes = {id(value): value for value in values if issubclass(type(value), type)}
    for cls in classes.values():
        for name, value in vars(cls).items() if not scopes.library_name(cls) else ():
            method = _unwrapped(value, scopes)
            if scopes.is_project_function(method):
                found.setdefault(name, []).append((cls, method))
    return found


@functools.lru_cache(maxsize=1024)
def _names_read(tree: ast.AST) -> frozenset[str]:
    """The variables and attributes that some code reads or imports."""
    found = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name) | ast.alias(name=name):
                found.add(name)
    return frozenset(found)


def calls_of(statement: syntax.Statement) -> list[ast.Call]:
    return [part for part in statement.executed if isinstance(part, ast.Call)]


def _decorators(statement: syntax.Statement) -> list[ast.expr]:
    return [found for part in statement.executed for found in getattr(part, "decorator_list", ())]


def _unwrapped(value: Any, scopes: Scopes) -> Any:
    """Look through methods, partials and libraries' wrappers for the function that a call runs."""
    for _ in range(_MAX_ALIASES):
        if value is MISSING or is_ours(value) or scopes.is_project_function(value):
            break
        if type(value) is MethodType:
            value = value.__func__
        else:
            value = attribute(value, "func" if type(value) is functools.partial else "__wrapped__")
    return value
