"""Rebuilds the plain statements of a script that has no text, as on standard input or at Python's prompt.

Each instruction knows the columns of its expression, and its operands are the expressions within those columns. Only
names, constants, attributes, items and calls are rebuilt. Anything else becomes an expression that cannot be repeated.
"""

from __future__ import annotations

import ast
import dis
import itertools
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_NAMES = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF")
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")
_WITHOUT_OPERANDS = ("RESUME", "NOP", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "KW_NAMES", "COPY", "SWAP")
_ON_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_GATHERING = ("BUILD_", "LIST_", "DICT_", "CALL_INTRINSIC")
_UNKNOWN = ast.Name("…", ast.Load())  # No scope has this name.


_Position = tuple[int, int]  # A line and a column.


class _Operand(NamedTuple):
    start: _Position
    end: _Position
    node: ast.expr


@lru_cache(maxsize=1024)
def _rebuilt(code: CodeType, identity: int) -> list[tuple[int, ast.stmt]]:
    """Return each statement with its offset. Code objects that are equal may differ in their columns."""
    found = []
    for instruction, statement in _statements(code, list(dis.get_instructions(code))):
        statement.lineno = statement.end_lineno = (instruction.positions and instruction.positions.end_lineno) or 0
        found.append((instruction.offset, ast.fix_missing_locations(statement)))
    return found


def statements_of(code: CodeType, now: int | None = None) -> list[ast.stmt]:
    """Return those that may have run by the time of the instruction at the offset `now`, or else all.

    One that a branch or a loop may have skipped is put under a `while`, which says that this is unclear. A `with` is
    given, without a body, only if its block is open.
    """
    jumps, handlers = _jumps(code)
    end = len(code.co_code) if now is None else now
    line = next((line or 0 for start, stop, line in code.co_lines() if start <= end < stop), sys.maxsize)
    # An earlier round of a loop that is running may have gone further.
    reached = max((source for source, target in jumps if target <= end <= source), default=0)
    found: list[ast.stmt] = []
    for offset, statement in sorted(_rebuilt(code, id(code)), key=lambda pair: pair[1].lineno):
        if isinstance(statement, ast.With):
            if now is not None and _is_open(code, offset, now):
                found.append(statement)
        elif offset < reached or (statement.lineno, offset) < (line, end):
            if offset >= handlers or any(min(jump) <= offset < max(jump) for jump in jumps):
                statement = ast.copy_location(ast.While(_UNKNOWN, [statement], []), statement)
            found.append(statement)
    return found


def statements_before_yield(code: CodeType) -> list[ast.stmt]:
    offsets = (one.offset for one in dis.get_instructions(code) if one.opname == "YIELD_VALUE")
    return statements_of(code, next(offsets, 0))


@lru_cache(maxsize=1024)
def _jumps(code: CodeType) -> tuple[list[tuple[int, int]], int]:
    """Return where each jump is and where it leads, and the offset from which there are only handlers of exceptions.

    From Python 3.12 those lie at the end, and jump back to after their blocks. That is no loop.
    """
    instructions = list(dis.get_instructions(code))
    handlers = len(code.co_code)
    if sys.version_info >= (3, 12):
        handlers = next((one.offset for one in instructions if one.opname == "PUSH_EXC_INFO"), handlers)
    jumps = [(one.offset, one.argval) for one in instructions if one.opcode in dis.hasjrel and one.offset < handlers]
    return jumps, handlers


def _is_open(code: CodeType, start: int, now: int) -> bool:
    """A block is open if an exception now would reach the handler that was set up as the block began."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handler = next((entry.target for entry in entries if entry.start > start), None)
    for _ in entries:
        now = next((entry.target for entry in entries if entry.start <= now < entry.end), -1)
        if now == handler:
            return True
    return False


def definition_of(code: CodeType) -> ast.FunctionDef:
    definition = ast.parse("def function(): pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args.args = [ast.arg(name) for name in code.co_varnames[: code.co_argcount]]
    definition.body = statements_of(code)
    return definition


def _statements(code: CodeType, instructions: list[dis.Instruction]) -> Iterator[tuple[dis.Instruction, ast.stmt]]:
    stack: list[_Operand] = []
    keywords: tuple[str, ...] = ()
    module = ""
    loaded: dict[object, ast.expr] = {}  # By span. After `a.b += 1`, the operands of the store are gone.
    for previous, (one, following) in zip(instructions, itertools.pairwise(instructions[1:]), strict=False):
        if one.opname == "KW_NAMES" or following.opname == "CALL_KW":
            keywords = code.co_consts[one.arg or 0]
        elif one.opname == "IMPORT_NAME":
            module = one.argval if isinstance(previous.argval, tuple) else ""  # The tuple has the names after `from`.
        elif one.opname in _STORES and previous.opname == "IMPORT_FROM":
            if module:
                yield one, ast.ImportFrom(module, [ast.alias(previous.argval, one.argval)], 0)
        elif one.opname in _STORES and previous.opname == "IMPORT_NAME":
            yield one, ast.Import([ast.alias(previous.argval.partition(".")[0], one.argval)])
        elif one.opname == "BEFORE_WITH" or (one.opname == "LOAD_SPECIAL" and "__exit__" in one.argrepr):
            yield one, ast.With([ast.withitem(_top(stack))], [])
            stack.clear()
        elif one.opname in _STORES:
            value = _UNKNOWN if previous.opname in ("FOR_ITER", "UNPACK_SEQUENCE", *_STORES) else _top(stack)
            yield one, ast.Assign([ast.Name(one.argval, ast.Store())], value)
        elif one.opname not in _WITHOUT_OPERANDS and (span := _span_of(one)):
            node = _expression(one, _take_operands(stack, one.opname, *span), keywords)
            stack.append(_Operand(*span, node))
            if one.opname in ("STORE_ATTR", "STORE_SUBSCR"):
                yield one, ast.Assign([loaded.get(span, node)], _UNKNOWN)
            elif isinstance(node, ast.Attribute | ast.Subscript):
                loaded[span] = node
            elif isinstance(node, ast.Call):
                keywords = ()
                if following.opname in ("POP_TOP", "PRINT_EXPR") or following.argrepr == "INTRINSIC_PRINT":
                    yield one, ast.Expr(node)


def _take_operands(stack: list[_Operand], operation: str, start: _Position, end: _Position) -> list[ast.expr]:
    if operation in _ON_ATTRIBUTES and stack and stack[-1].end < start:  # Its columns start at a dot on a later line.
        return [stack.pop().node]
    operands: list[ast.expr] = []
    while stack and start <= stack[-1].start and stack[-1].end <= end:
        if operation.startswith(_GATHERING) and stack[-1].start == start and stack[-1].node is not _UNKNOWN:
            break  # In `f(*args)`, the arguments are gathered under the columns of the whole call.
        operands.insert(0, stack.pop().node)
    return operands


def _top(stack: list[_Operand]) -> ast.expr:
    return stack[-1].node if stack else _UNKNOWN


def _span_of(instruction: dis.Instruction) -> tuple[_Position, _Position] | None:
    line, end_line, column, end_column = instruction.positions or (None,) * 4
    if line is None or end_line is None or column is None or end_column is None:
        return None
    return (line, column), (end_line, end_column)


def _expression(instruction: dis.Instruction, operands: list[ast.expr], keywords: tuple[str, ...]) -> ast.expr:
    operation, argument = instruction.opname, instruction.argval
    if operation in _NAMES and not operands:
        return ast.Name(argument, ast.Load())
    if operation in ("LOAD_CONST", "LOAD_SMALL_INT") and not operands and not isinstance(argument, CodeType):
        return ast.Constant(argument)
    if operation in _ON_ATTRIBUTES and len(operands) == 1:
        return ast.Attribute(operands[0], argument, ast.Load())
    if (operation in ("BINARY_SUBSCR", "STORE_SUBSCR") or instruction.argrepr == "[]") and len(operands) == 2:
        return ast.Subscript(operands[0], operands[1], ast.Load())
    if operation in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") and operands:
        function, *given = operands
        if operation == "CALL_FUNCTION_EX" or len(given) != argument:
            return ast.Call(function, [_UNKNOWN], [])
        positional = len(given) - len(keywords)
        named = [ast.keyword(name, value) for name, value in zip(keywords, given[positional:], strict=True)]
        return ast.Call(function, given[:positional], named)
    return _UNKNOWN
