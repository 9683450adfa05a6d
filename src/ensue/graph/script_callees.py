"""Which of the user's own functions a call in a script stands for."""

from __future__ import annotations

import ast
import inspect
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ensue.fingerprint.code.scopes import MISSING, attribute
from ensue.graph.script_names import Scope
from ensue.graph.script_text import is_users

_MOST_WRAPPERS = 10
_BUILTIN_METHODS = {name for cls in (dict, list, set, str) for name in vars(cls)} - {"__init__"}


class Callee(NamedTuple):
    function: Any  # A plain function.
    is_bound: bool = False  # The call does not give its first argument.
    is_sure: bool = True


class Methods:
    """The user's methods by name, for a receiver whose class cannot be told any more."""

    def __init__(self) -> None:
        self._classes: dict[int, list[type]] = {}

    def named(self, name: str, scope: Scope) -> list[Callee]:
        namespace = (scope.outer or scope).present
        if id(namespace) not in self._classes:
            self._classes[id(namespace)] = [one for one in list(namespace.values()) if issubclass(type(one), type)]
        owners = [cls for cls in self._classes[id(namespace)] if name in vars(cls)]
        return [callee for cls in owners for callee in _method(cls, name)]


def present_value(node: ast.expr, scope: Scope) -> object:
    if isinstance(node, ast.Name):
        return scope.owner_of(node.id).present.get(node.id)
    if isinstance(node, ast.Attribute) and isinstance(base := present_value(node.value, scope), ModuleType):
        return vars(base).get(node.attr)
    return None


def called_by(call: ast.Call, scope: Scope, methods: Methods) -> list[Callee]:
    function = call.func
    value = present_value(function, scope)
    if isinstance(value, type):
        return _method(value, "__init__") + _method(value, "__post_init__")
    if value is not None:
        return _unwrapped(value, is_bound=False) or _method(type(value), "__call__")
    if not isinstance(function, ast.Attribute):
        return []
    is_made_here = isinstance(function.value, ast.Call)
    receiver = present_value(function.value.func if isinstance(function.value, ast.Call) else function.value, scope)
    if isinstance(receiver, type):
        return _method(receiver, function.attr, is_on_class=not is_made_here)
    if receiver is not None and not is_made_here:
        return _method(type(receiver), function.attr)
    if function.attr in _BUILTIN_METHODS:
        return []
    found = methods.named(function.attr, scope)
    is_sure = len(found) == 1 and isinstance(function.value, ast.Name) and function.value.id == "self"
    return [callee._replace(is_sure=is_sure) for callee in found]


def entered_by(call: ast.Call, scope: Scope) -> list[Callee]:
    """Return what `with call:` has run."""
    value = present_value(call.func, scope)
    if isinstance(value, type):
        return _method(value, "__init__") + _method(value, "__enter__")
    return _unwrapped(value, is_bound=False)


def _method(cls: type, name: str, is_on_class: bool = False) -> list[Callee]:
    member = inspect.getattr_static(cls, name, None)
    if type(member) in (staticmethod, classmethod):
        return _unwrapped(attribute(member, "__func__"), is_bound=type(member) is classmethod)
    return _unwrapped(member, is_bound=not is_on_class)


def _unwrapped(value: Any, is_bound: bool) -> list[Callee]:
    """Look through decorators. To call a task only declares it."""
    for _ in range(_MOST_WRAPPERS):
        if value is None or value is MISSING or hasattr(type(value), "__ensue_reach__"):
            break
        inner = attribute(value, "__wrapped__")
        if inner is MISSING and type(value) is FunctionType and is_users(value.__globals__):
            return [Callee(value, is_bound)]
        value = inner
    return []
