"""Rebuilds the plain statements of a script that has no text, as when Python reads it from standard input.

Each instruction knows the columns of its expression, and its operands are the expressions within those columns. Only
names, constants, attributes, items and calls are rebuilt. Anything else becomes an expression that cannot be repeated.
"""

from __future__ import annotations

import ast
import dis
import itertools
from collections.abc import Iterator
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


def statements_of(code: CodeType) -> list[ast.stmt]:
    """One that a branch or a loop may have skipped is put under a `while`, which says that this is unclear."""
    instructions = list(dis.get_instructions(code))
    jumps = [sorted((one.offset, one.argval)) for one in instructions if one.opcode in dis.hasjrel]
    found = []
    for instruction, statement in _statements(code, instructions):
        if any(start <= instruction.offset < end for start, end in jumps):
            statement = ast.While(_UNKNOWN, [statement], [])
        line = (instruction.positions and instruction.positions.end_lineno) or 0
        statement.lineno = statement.end_lineno = line
        found.append(ast.fix_missing_locations(statement))
    return found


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
        elif one.opname in _STORES and previous.opname != "IMPORT_NAME":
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
                if following.opname == "POP_TOP":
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
