"""Which statements of a module count only for code that uses the name that they bind.

A module that a task imports late is read, never run: running it could be slow, could need files that other tasks have
yet to make, and could change what the next function's fingerprint sees.
"""

import ast

from ensue.fingerprint.code import syntax
from ensue.fingerprint.code.scopes import Scope

_PLAIN_DECORATORS = {
    *("staticmethod", "classmethod", "property", "setter", "getter", "deleter", "abstractmethod"),
    *("cache", "lru_cache", "cached_property", "contextmanager", "dataclass", "total_ordering"),
}
_PLAIN_BASES = {
    "object",
    "Exception",
    "ValueError",
    "RuntimeError",
    "NamedTuple",
    "Enum",
    "IntEnum",
    "ABC",
    "TypedDict",
}


def is_inert(statement: syntax.Statement, scope: Scope) -> bool:
    """Whether it binds a name once and for all, and does nothing else."""
    node = statement.node
    if statement.parent or not isinstance(node, syntax.Definition | ast.Assign | ast.AnnAssign):
        return False
    if statement.targets or any(len(scope.body.touching[name]) > 1 for name in statement.binds):
        return False
    if "__all__" in statement.binds:
        return False
    if not isinstance(node, syntax.Definition):
        return not any(isinstance(part, ast.Name | ast.Lambda) for part in ast.walk(node.value or ast.Pass()))
    allowed: list[ast.AST] = []
    for part in statement.executed:
        if isinstance(part, syntax.Definition):
            if not all(_is_among(decorator, _PLAIN_DECORATORS, scope) for decorator in part.decorator_list):
                return False
            allowed += part.decorator_list
        if isinstance(part, ast.ClassDef):
            if part.keywords or not all(_is_among(base, _PLAIN_BASES, scope) for base in part.bases):
                return False
        if isinstance(part, ast.Call) and part not in allowed:
            return False
    return True


def _is_among(node: ast.expr, names: set[str], scope: Scope) -> bool:
    """Whether it is one of these names of the standard library, and no namesake."""
    chain = syntax.dotted(node)
    if not chain or chain[-1] not in names:
        return False
    standard = {"functools", "contextlib", "dataclasses", "abc", "enum", "typing"}
    if chain[0] in scope.imports:
        return all(entry.base in standard and not entry.level for entry in scope.imports[chain[0]])
    return chain[0] not in scope.body.touching and "*" not in scope.imports
