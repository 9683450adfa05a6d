"""Finds the code that a script or notebook is running, and its statements."""

from __future__ import annotations

import ast
import itertools
import linecache
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from ensue.fingerprint.code.modules import is_installed
from ensue.graph import script_bytecode
from ensue.graph.script_prompt import is_typed

_SKIPPING = (ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def frames_of_user() -> list[FrameType]:
    """Return the running frames of the main thread and of this one, the outermost first."""
    found: list[FrameType] = []
    running = sys._current_frames()
    for thread in dict.fromkeys([threading.get_ident(), threading.main_thread().ident or 0]):
        frame: FrameType | None = running.get(thread)
        while frame is not None:
            if is_users(frame.f_globals):
                found.append(frame)
            frame = frame.f_back
    return found[::-1]


def is_users(namespace: dict[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name.partition(".")[0] == "ensue":
        return False
    return not is_installed(file) if file else name in ("__main__", "__console__")


@lru_cache(maxsize=4096)
def parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def tree_of(filename: str) -> ast.Module:
    return parsed(_command_text() if filename == "<string>" else "".join(linecache.getlines(filename)))


def _command_text() -> str:
    """Return the program that `python -c` was given."""
    if sys.argv[:1] != ["-c"]:
        return ""
    pairs = itertools.pairwise(sys.orig_argv)
    return next((text for flag, text in pairs if flag.startswith("-") and flag.endswith("c")), "")


@lru_cache(maxsize=1024)
def definition_of(code: CodeType, filename: str) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    if is_typed(filename):
        return script_bytecode.definition_of(code)
    for node in ast.walk(tree_of(filename)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            if min(one.lineno for one in (node, *node.decorator_list)) == code.co_firstlineno:
                return node
    return None


def blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    parts = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    blocks = [getattr(node, "body", []), *(part.body for part in parts)]
    return [*blocks, getattr(node, "orelse", []), getattr(node, "finalbody", [])]


def holds(block: Sequence[ast.stmt], line: int) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)


def targets_in(node: ast.AST) -> Iterator[ast.expr]:
    """Yield what a statement itself assigns to, apart from its blocks."""
    targets = [*getattr(node, "targets", ()), getattr(node, "target", None)]
    targets += [item.optional_vars for item in getattr(node, "items", ())]
    for target in targets:  # It grows as it goes.
        if isinstance(target, ast.Tuple | ast.List):
            targets += target.elts
        elif target is not None:
            yield target.value if isinstance(target, ast.Starred) else target


def is_main_guard(node: ast.If) -> bool:
    return any(isinstance(one, ast.Constant) and one.value == "__main__" for one in ast.walk(node.test))


@lru_cache(maxsize=16384)
def calls_in(node: ast.AST) -> list[tuple[ast.Call, bool]]:
    """Return the calls that a statement makes apart from its blocks, inner ones first, and whether each is sure to run.

    What a `with` enters is left out, since its setting ends with the block.
    """
    entered = [item.context_expr for item in getattr(node, "items", ())]
    found = []
    todo = [(one, True) for one in ast.iter_child_nodes(node)]
    while todo:
        part, is_sure = todo.pop()
        if isinstance(part, ast.stmt | ast.Lambda | ast.ExceptHandler | ast.match_case):
            continue
        if isinstance(part, ast.Call) and part not in entered:
            found.append((part, is_sure))
        todo += [(one, is_sure and not isinstance(part, _SKIPPING)) for one in ast.iter_child_nodes(part)]
    return found[::-1]
