"""Tells from a script's text whether it goes through all variables, and so can read a secret without naming it.

Handing them on to another program is no such thing. That program would inherit them anyway, and is judged by itself.
"""

from __future__ import annotations

import ast
import re

from ensue.fingerprint.code import syntax

# `env PROGRAM` and `set -e` list nothing.
_IN_A_SHELL = (
    r"(?m)(?:^|[;&|(`{@'\"]|\b(?:then|do)\b)\s*(?:/usr/bin/)?(?:env|printenv|set|export|declare)(?: -[0px]+)?"
    r"(?<!set -x)[ \t]*(?:$|[|>;)&`])|/proc/\S+/environ"
)
_IN_A_PROGRAM = (
    r"""(?<!['"] in )(?<!['"] not in )\bos\.environb?\b(?!\[|\.(?:get|setdefault|pop|update)\b)"""
    r"|\bprocess\.env\b(?![.\[])|%ENV\b|\bSys\.getenv\(\)"
)
_MAY_RUN_ENV = r"""['"][^'"\n]*\b(?:print)?env\b"""
_COMMENT_LINE = r"(?m)^[ \t]*#.*"
_MAKES_EXPORT = r"(?m)^export[ \t]*$"  # In a Makefile, this hands all of Make's variables on.
_START_A_PROGRAM = frozenset(
    "run call check_call check_output Popen create_subprocess_exec create_subprocess_shell system popen".split()
)
_BY_NAME = ("get", "setdefault", "pop", "update")


def in_shell(text: str, is_makefile: bool = False) -> bool:
    if is_makefile:
        text = re.sub(_MAKES_EXPORT, "", text)
    return re.search(_IN_A_SHELL, re.sub(_COMMENT_LINE, "", text)) is not None


def in_program(text: str) -> bool:
    has_sign = re.search(_IN_A_PROGRAM, text) is not None
    if not has_sign and not re.search(_MAY_RUN_ENV, text):
        return False
    try:
        tree = syntax.parse(text.encode(errors="replace"))
    except (SyntaxError, ValueError, RecursionError):  # It is not Python.
        return has_sign
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    in_strings = any(re.search(_IN_A_PROGRAM, one) for one in _strings_in(tree))
    starts = [node for node in parents if isinstance(node, ast.Call) and _starts_a_program(node)]
    commands = [" ".join(_strings_in(call.args[0])) for call in starts if call.args]
    uses = [node for node in parents if isinstance(node, ast.Attribute) and node.attr in ("environ", "environb")]
    if in_strings or any(map(in_shell, commands)):
        return True
    return has_sign and not (uses and all(_lists_nothing(use, parents, frozenset()) for use in uses))


def _strings_in(tree: ast.AST) -> list[str]:
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _starts_a_program(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and (syntax.dotted(node.func) or ("",))[-1] in _START_A_PROGRAM


def _lists_nothing(use: ast.AST, parents: dict[ast.AST, ast.AST], followed: frozenset[str]) -> bool:
    """Tell whether `os.environ`, or a copy of it, is here only asked by name, copied or given to a program."""
    parent = parents[use]
    match parent:
        case ast.Subscript() | ast.Compare():
            return True
        case ast.Attribute(attr="copy"):
            return _lists_nothing(parents[parent], parents, followed)
        case ast.Attribute(attr=method):
            return method in _BY_NAME
        case ast.Call(func=ast.Name(id="dict")) | ast.Dict() | ast.BinOp(op=ast.BitOr()):
            return _lists_nothing(parent, parents, followed)
        case ast.keyword(arg="env"):
            return _starts_a_program(parents[parent])
        case ast.Assign(targets=[ast.Name(id=name)]):
            scope = _function_around(parent, parents)
            reads = [one for one in ast.walk(scope) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Load)]
            reads = [one for one in reads if one.id == name]
            return name in followed or (
                bool(reads) and all(_lists_nothing(one, parents, followed | {name}) for one in reads)
            )
    return False


def _function_around(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> ast.AST:
    """Outside all functions, return the module."""
    while node in parents and not isinstance(node, syntax.Function):
        node = parents[node]
    return node
