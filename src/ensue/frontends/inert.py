"""Tells which statements of a module are inert: it does not matter whether a library is imported before or after them.

They define functions, plain classes and constants. They run none of the project's code, and use no value of a library.
"""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Iterable, Mapping

# These only build a value from their arguments.
_CONSTRUCTORS = frozenset(
    """ensue.task ensue.param ensue.env ensue.out ensue.out_dir pathlib.Path pathlib.PurePath os.path.join
    os.path.dirname dataclasses.dataclass dataclasses.field functools.cache functools.lru_cache functools.partial
    functools.cached_property contextlib.contextmanager abc.abstractmethod enum.auto typing.TypeVar typing.overload
    collections.namedtuple re.compile logging.getLogger builtins.property builtins.staticmethod builtins.classmethod
    builtins.str builtins.int builtins.float builtins.range builtins.list builtins.tuple builtins.dict builtins.set
    builtins.frozenset""".split()
)
_CALLED_BY_A_CLASS_STATEMENT = ("__init_subclass__", "__set_name__", "__class_getitem__")
_OPERATIONS = (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.BinOp, ast.UnaryOp, ast.JoinedStr, ast.FormattedValue)


class Names:
    """What the globals of one project module stand for, as far as it has been read."""

    def __init__(self, modules: Mapping[str, Names]) -> None:
        """`modules` holds the names of all the project's modules."""
        self._modules = modules
        self._origins: dict[str, str] = {}  # The full name of what was imported; nothing for the module's own values.

    def __contains__(self, name: str) -> bool:
        return name in self._origins

    def bind(self, name: str, origin: str = "") -> None:
        module, _, attribute = origin.rpartition(".")
        self._origins[name] = self._attribute_of(module, attribute) if module else origin

    def _attribute_of(self, owner: str, name: str) -> str:
        if owner in self._modules and name in self._modules[owner]:
            return self._modules[owner]._origins[name]
        return f"{owner}.{name}"

    def _origin(self, node: ast.expr) -> str:
        if isinstance(node, ast.Name):
            is_builtin = hasattr(builtins, node.id) and not node.id.startswith("__")
            return self._origins.get(node.id, f"builtins.{node.id}" if is_builtin else "")
        if isinstance(node, ast.Attribute) and (owner := self._origin(node.value)):
            return self._attribute_of(owner, node.attr)
        return ""

    def library_name(self, node: ast.expr) -> str:
        """Return the full name of the library's object that an expression names, or nothing."""
        origin = self._origin(node)
        return "" if origin.partition(".")[0] in self._modules else origin

    def is_constant(self, node: ast.expr) -> bool:
        """Tell whether an expression is a literal, or a builtin such as `UserWarning`."""
        if isinstance(node, ast.Name):
            return node.id not in self and self.library_name(node).startswith("builtins.")
        try:
            ast.literal_eval(node)
        except (ValueError, TypeError):
            return False
        return True

    def is_inert(self, statement: ast.stmt, in_class: bool = False) -> bool:
        """Tell whether the module's next statement is inert, and note the names that it binds."""
        bound: list[str] = []
        match statement:
            case ast.Pass() | ast.Expr(ast.Constant()):
                is_inert = True
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                is_inert, bound = self._is_inert_function(statement), [statement.name]
            case ast.ClassDef():
                is_inert, bound = self._is_inert_class(statement), [statement.name]
            case ast.Assign(targets=[ast.Name(name)], value=value):
                is_inert, bound = self._is_plain(value), [name]
            case ast.AnnAssign(target=ast.Name(name), annotation=annotation, value=value):
                is_inert, bound = _has_no_calls([annotation]) and self._are_plain([value]), [name]
            case ast.If(test=test, orelse=[]):
                is_inert = self._is_never_true(test)
            case _:
                is_inert = False
        for name in bound:
            if name in _CALLED_BY_A_CLASS_STATEMENT or (in_class and self._origins.get(name)):
                return False
            if not in_class:
                self.bind(name)
        return is_inert

    def _is_never_true(self, test: ast.expr) -> bool:
        return self.library_name(test) == "typing.TYPE_CHECKING" or ast.unparse(test) == "__name__ == '__main__'"

    def _is_inert_function(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
        arguments = function.args
        annotations = [node.annotation for node in ast.walk(arguments) if isinstance(node, ast.arg)]
        return (
            self._are_constructors(function.decorator_list)
            and self._are_plain([*arguments.defaults, *arguments.kw_defaults])
            and _has_no_calls([*annotations, function.returns])
        )

    def _is_inert_class(self, definition: ast.ClassDef) -> bool:
        """A library may keep a list of the subclasses of its classes, so a base must be Python's or the project's."""
        homes = {self.library_name(base).partition(".")[0] for base in definition.bases}
        return (
            all(isinstance(base, ast.Name | ast.Attribute) for base in definition.bases)
            and homes <= {"", *sys.stdlib_module_names}
            and not definition.keywords
            and self._are_constructors(definition.decorator_list)
            and all(self.is_inert(statement, in_class=True) for statement in definition.body)
        )

    def _are_constructors(self, decorators: list[ast.expr]) -> bool:
        return all(
            self._is_plain(one) if isinstance(one, ast.Call) else self.library_name(one) in _CONSTRUCTORS
            for one in decorators
        )

    def _are_plain(self, nodes: Iterable[ast.expr | None]) -> bool:
        return all(node is None or self._is_plain(node) for node in nodes)

    def _is_plain(self, node: ast.expr) -> bool:
        """Tell whether an expression is made only of constants and of the project's own values."""
        if isinstance(node, ast.Name | ast.Attribute) and (name := self.library_name(node)):
            return name.startswith("builtins.")
        if isinstance(node, ast.Call):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            return self.library_name(node.func) in _CONSTRUCTORS and self._are_plain(arguments)
        if isinstance(node, (ast.Attribute, *_OPERATIONS)):
            return self._are_plain(child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        return isinstance(node, ast.Constant | ast.Name)


def _has_no_calls(annotations: Iterable[ast.expr | None]) -> bool:
    nodes = (node for annotation in annotations if annotation for node in ast.walk(annotation))
    return not any(isinstance(node, ast.Call | ast.NamedExpr) for node in nodes)
