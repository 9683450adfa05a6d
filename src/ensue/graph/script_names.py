"""What the names in a script stood for at some earlier statement, as far as its text and its present values tell."""

from __future__ import annotations

import ast
import builtins
import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from ensue.fingerprint.code import pure
from ensue.fingerprint.code.modules import is_installed

# An expression is worked out a second time only if it calls nothing but these.
_PURE_BUILTINS = frozenset(
    """abs all any bool dict enumerate float frozenset getattr hasattr int isinstance len list max min pow range
    reversed round set sorted str sum tuple zip""".split()
)
_PURE_METHODS = ("get", "lower", "upper", "items", "keys", "values", "startswith", "endswith", "format", "split")
_PURE_MODULES = ("platform", "math", "posixpath", "os.path")
_ASKS = re.compile(r"(is|has)_\w+|get\w*|\w*cpu_count|device\w*|dtype|Path|Decimal|Fraction|timedelta|join")
_GIVES_SETTINGS = re.compile(r"(get|current)\w*(context|config|settings|options)")
_NOT_REPEATABLE = (ast.Await, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.GeneratorExp)


class Unclear(Exception):
    """What an expression gave cannot be told any more."""


class InLibrary(NamedTuple):
    """A place that is reached from a library's module, such as `.mp.dps` from `mpmath`."""

    module: str
    path: str = ""

    def __str__(self) -> str:
        return self.module + self.path

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def attribute(self, name: str) -> InLibrary:
        inner = sys.modules.get(f"{self.module}.{name}")
        if not self.path and inner is not None and inner is vars(sys.modules[self.module]).get(name):
            return InLibrary(f"{self.module}.{name}")
        return InLibrary(self.module, f"{self.path}.{name}")

    def get(self) -> Any:
        return eval("module" + self.path, {"module": importlib.import_module(self.module)})

    def set(self, value: Any) -> None:
        exec(f"module{self.path} = value", {"module": importlib.import_module(self.module), "value": value})


def library_named(name: str) -> InLibrary | None:
    """Return None for a module that is not loaded, or that is the user's own."""
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None)
    if module is None or name == "__main__" or (file and not is_installed(file)):
        return None
    return InLibrary(name)


def place_of(value: object) -> InLibrary | None:
    """Return the global in which a library keeps this very object, if that is one whose attributes can be set."""
    home = library_named(str(type(value).__module__))
    if home is None or home.package in sys.stdlib_module_names or not type(value).__dictoffset__:
        return None
    return next(
        (home.attribute(name) for name, one in list(vars(sys.modules[home.module]).items()) if one is value), None
    )


class Binding:
    """One assignment to a name. With neither argument, only the name's present value can tell what it gave."""

    def __init__(self, library: InLibrary | None = None, expression: Expression | None = None) -> None:
        self.library, self.expression = library, expression
        self.call: ast.Call | None = None  # The call whose result it got.
        self.shared: InLibrary | None = None  # Where the library itself keeps that result, as with `Config.instance()`.


class Item(Binding):
    """What a loop's variable held in one round."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = value


class Scope:
    """The names of a module or of one call. `present` are their values now; a call that has returned has none."""

    def __init__(self, present: Mapping[str, Any], outer: Scope | None = None) -> None:
        self.present, self.outer = present, outer
        self.bindings: dict[str, Binding] = {}

    def owner_of(self, name: str) -> Scope:
        is_own = name in self.bindings or name in self.present
        return self if is_own or self.outer is None else self.outer

    def bind_imports(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                top = alias.name.partition(".")[0]
                self.bindings[alias.asname or top] = Binding(library_named(alias.name if alias.asname else top))
                continue
            home = None if node.level else library_named(node.module or "")
            names = dir(sys.modules[home.module]) if home and alias.name == "*" else [alias.name]
            for name in names:
                self.bindings[alias.asname or name] = Binding(home and home.attribute(name))

    def library_of(self, node: ast.expr) -> InLibrary | None:
        """Return the place in a library that an expression names, if it does."""
        if isinstance(node, ast.Name):
            owner = self.owner_of(node.id)
            if node.id in owner.bindings:
                return owner.bindings[node.id].library or owner.bindings[node.id].shared
            value = owner.present.get(node.id)
            return library_named(value.__name__) if isinstance(value, ModuleType) else None
        if isinstance(node, ast.Attribute):
            base = self.library_of(node.value)
            return base and base.attribute(node.attr)
        if isinstance(node, ast.Subscript) and (base := self.library_of(node.value)):
            try:
                key = self.expression(node.slice).value()
            except Unclear:
                return None
            return base._replace(path=f"{base.path}[{key!r}]") if type(key) in (str, int) else None
        if isinstance(node, ast.Call) and not node.args and not node.keywords and (base := self.library_of(node.func)):
            if _GIVES_SETTINGS.fullmatch(base.path.rpartition(".")[2]):
                return base._replace(path=base.path + "()")
        return None

    def expression(self, node: ast.expr) -> Expression:
        return Expression(node, self)


class Expression:
    """An expression, with the bindings that its names had where it stands."""

    def __init__(self, node: ast.expr, scope: Scope) -> None:
        self._node = node
        self._names: dict[str, tuple[Scope, Binding | None]] = {}
        self._is_repeatable = True
        self._read(node, scope, frozenset(), is_run=True)

    def _read(self, node: ast.AST, scope: Scope, own: frozenset[str], is_run: bool) -> None:
        """`own` are the variables of the lambdas and comprehensions around it. A lambda's body is not run."""
        if isinstance(node, ast.Name) and node.id not in own:
            owner = scope.owner_of(node.id)
            self._names[node.id] = owner, owner.bindings.get(node.id)
        elif is_run and (
            isinstance(node, _NOT_REPEATABLE) or (isinstance(node, ast.Call) and not _is_pure(node, scope))
        ):
            self._is_repeatable = False
        if isinstance(node, ast.Lambda):
            self._read(node.args, scope, own, is_run)
            parameters = {one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)}
            return self._read(node.body, scope, own | parameters, is_run=False)
        for loop in getattr(node, "generators", ()):
            own |= {one.id for one in ast.walk(loop.target) if isinstance(one, ast.Name)}
        for inner in ast.iter_child_nodes(node):
            self._read(inner, scope, own, is_run)

    def value(self) -> Any:
        """Raises Unclear. Ask once all the statements that have run are read, since a later one may rebind a name."""
        if not self._is_repeatable:
            raise Unclear
        try:
            names = {name: _value_of(name, *found) for name, found in self._names.items()}
            if any(isinstance(value, Iterator) for value in names.values()):  # Reading it would use it up.
                raise Unclear
            return eval(compile(ast.Expression(self._node), "<script>", "eval"), {"__name__": "__main__", **names})
        except Exception:
            raise Unclear from None

    def is_true(self) -> bool:
        try:
            return bool(self.value())
        except Exception:
            raise Unclear from None


def _value_of(name: str, scope: Scope, binding: Binding | None) -> Any:
    if isinstance(binding, Item):
        return binding.value
    if binding is scope.bindings.get(name) and name in scope.present:
        return scope.present[name]
    if binding is None:
        return vars(builtins)[name]
    if binding.library:
        return binding.library.get()
    if binding.expression:
        return binding.expression.value()
    raise Unclear


def _is_pure(call: ast.Call, scope: Scope) -> bool:
    if isinstance(call.func, ast.Name) and call.func.id in _PURE_BUILTINS:
        return True
    if library := scope.library_of(call.func):
        name = str(library).rpartition(".")[2]
        is_known = pure.is_known_package(library.module)
        return str(library).rpartition(".")[0] in _PURE_MODULES or (is_known and bool(_ASKS.fullmatch(name)))
    return isinstance(call.func, ast.Attribute) and call.func.attr in _PURE_METHODS
