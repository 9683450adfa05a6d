"""Compiles source as if each statement stood on one line of its own.

Before Python 3.13, the compiler merges jumps only within a line, so wrapping a condition can change the bytecode.
"""

from __future__ import annotations

import ast
import inspect
import sys
from functools import lru_cache
from types import CodeType

from ensue.fingerprint.code import syntax

_LINE_STARTERS = (ast.stmt, ast.ExceptHandler, ast.match_case)


@lru_cache(maxsize=16)  # A script sends its functions with each call.
def twins(source: bytes | str, by_statement: bool = False) -> dict[CodeType, CodeType]:
    """Map each function that this source compiles to, to its twin without wrapped lines.

    Code objects are equal whatever their file, so a live function's code is a key. IPython compiles `by_statement`.
    """
    if sys.version_info >= (3, 13):
        return {}
    try:
        with syntax.tolerantly():
            tree = ast.parse(source)
            as_written = _compile(tree, by_statement)
            _renumber(tree)
            unwrapped = _compile(tree, by_statement)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    found: dict[CodeType, CodeType] = {}
    for name, codes in as_written.items():
        if len(codes) == len(unwrapped.get(name, ())):  # The compiler may have merged equal lambdas.
            found.update(zip(codes, unwrapped[name], strict=True))
    return {code: twin for code, twin in found.items() if code.co_flags & inspect.CO_NEWLOCALS}


def _compile(tree: ast.Module, by_statement: bool) -> dict[str, list[CodeType]]:
    """Return all the code in a tree, by qualified name."""
    parts = [ast.Module([statement], []) for statement in tree.body] if by_statement else [tree]
    codes = [compile(part, "<unwrapped>", "exec", dont_inherit=True) for part in parts]
    found: dict[str, list[CodeType]] = {}
    for code in codes:  # It grows.
        found.setdefault(code.co_qualname, []).append(code)
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


def _renumber(tree: ast.Module) -> None:
    lines = columns = 0
    stack: list[tuple[ast.AST, int]] = [(tree, 0)]
    while stack:
        node, line = stack.pop()
        if isinstance(node, _LINE_STARTERS):
            lines += 1
            line = lines
        if "lineno" in node._attributes:
            columns += 1  # Distinct columns keep equal lambdas apart.
            vars(node).update(lineno=line, end_lineno=line, col_offset=columns, end_col_offset=columns)
        stack += [(child, line) for child in reversed(list(ast.iter_child_nodes(node)))]
