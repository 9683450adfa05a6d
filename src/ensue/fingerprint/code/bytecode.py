"""What a code object does and which names it uses, without positions or docstrings."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from ensue.fingerprint.code import opcodes
from ensue.fingerprint.digest import of_data

Chain = tuple[str, ...]  # `helpers.Rounder.apply` is ("helpers", "Rounder", "apply").
Step = tuple[str, Any]  # The name of an instruction, and its argument.

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_LOCAL_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}
_NAMING = _GLOBAL_LOADS | _ATTRIBUTES | {"IMPORT_FROM", "LOAD_SUPER_ATTR"}
# These only mark a line or a branch, or extend the next instruction's argument.
_IDLE = {"NOP", "NOT_TAKEN", "EXTENDED_ARG"}
# From Python 3.13, these pairs are fused only where both are on one line.
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_QUICKER_FORMS = {"LOAD_FAST_BORROW": "LOAD_FAST", "LOAD_SMALL_INT": "LOAD_CONST"}
_CLASS_NOTES = {("STORE_NAME", "__doc__"), ("STORE_NAME", "__firstlineno__")}
_HAS_DOCSTRING = 0x4000000  # A flag of code objects from Python 3.14.


class Import(NamedTuple):
    """An import of `module`, which binds `alias` to the attribute chain `attributes` of the module `base`."""

    level: int
    module: str
    base: str
    attributes: Chain
    alias: str  # "*" for a star import.
    kind: str  # "local" to a function, at the "top" of the code, or stored where its uses are "unseen".


class Summary(NamedTuple):
    """Some code, together with the functions, classes and comprehensions written inside it."""

    digest: str
    globals: tuple[Chain, ...]
    locals: tuple[Chain, ...]
    imports: tuple[Import, ...]
    names: frozenset[str]  # Every global and attribute name, and each string that could be one.
    strings: tuple[str, ...]
    texts: tuple[str, ...]  # Strings that may be docstrings of nested definitions.
    understood: bool = True  # If not, it has an unknown instruction, and may use any name in any way.


class _Uses:
    """Collects the names that instructions use."""

    def __init__(self) -> None:
        self.globals: set[Chain] = set()
        self.locals: set[Chain] = set()
        self.imports: list[Import] = []
        self.names: set[str] = set()
        self.strings: list[str] = []

    def add(self, code: CodeType, steps: list[Step], top: bool) -> None:
        cells = code.co_cellvars + code.co_freevars
        for at, (op, argument) in enumerate(steps):
            if op in _NAMING:
                self.names.add(argument)
            if op in _GLOBAL_LOADS:
                self.globals.add(_chain(steps, at))
            elif op in _LOCAL_LOADS:
                # From Python 3.13, LOAD_FAST is also how a cell is handed to an inner function.
                if op != "LOAD_FAST" or argument not in cells:
                    self.locals.add(_chain(steps, at))
            elif op == "IMPORT_NAME":
                self.imports.extend(_imports(steps, at, top))
            elif op == "LOAD_CONST" and isinstance(argument, str):
                self.strings.append(argument)

    def add_blindly(self, code: CodeType) -> None:
        self.names.update(code.co_names)
        self.globals.update((name,) for name in code.co_names)
        self.locals.update((name,) for name in code.co_freevars)


def summarise(code: CodeType) -> Summary:
    codes = [code]
    bodies: list[object] = []
    texts: list[str] = []
    uses = _Uses()
    understood = True
    for current in codes:  # It grows as nested code is met.
        arguments = (current.co_argcount, current.co_posonlyargcount, current.co_kwonlyargcount)
        shape = (*arguments, current.co_flags & ~_HAS_DOCSTRING)
        head = (current.co_name, shape, current.co_varnames, current.co_freevars)
        if all(instruction.opname in opcodes.KNOWN for instruction in dis.get_instructions(current)):
            steps, handlers = _steps(current)
            uses.add(current, steps, top=current is code)
            bodies.append((*head, [(op, _constant(argument, codes)) for op, argument in steps], handlers))
        else:
            understood = False
            uses.add_blindly(current)
            tables = (current.co_names, _constant(current.co_consts, codes), current.co_exceptiontable)
            bodies.append((*head, current.co_code, tables))
        if current is not code:
            texts.extend(text for text in current.co_consts if isinstance(text, str))
    return Summary(
        digest=of_data(bodies),
        globals=tuple(sorted(uses.globals)),
        locals=tuple(sorted(uses.locals)),
        imports=tuple(uses.imports),
        names=frozenset(uses.names).union(filter(str.isidentifier, uses.strings)),
        strings=tuple(uses.strings),
        texts=tuple(texts),
        understood=understood,
    )


def _steps(code: CodeType) -> tuple[list[Step], list[object]]:
    """Return instructions by meaning, not by table index or offset, and the exception handlers."""
    bytecode = dis.Bytecode(code)
    steps: list[Step] = []
    index: dict[int, int] = {}  # The number of the step at each offset.
    jumps = []
    for instruction in bytecode:
        index[instruction.offset] = len(steps)
        if instruction.opcode in _JUMPS:
            jumps.append(len(steps))
        new = _meaning(instruction, code)
        if new and new[0][0] == "STORE_NAME" and new[0] in _CLASS_NOTES and steps[-1][0] == "LOAD_CONST":
            del steps[-1]
        else:
            steps += new
    for at in jumps:
        steps[at] = (steps[at][0], index[steps[at][1]])
    handlers: list[object] = []
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        start, end = index[entry.start], index.get(entry.end, len(steps))
        handlers.extend((at, index[entry.target], entry.depth, entry.lasti) for at in range(start, end))
    return steps, handlers


def _meaning(instruction: dis.Instruction, code: CodeType) -> list[Step]:
    """Return the plain steps that an instruction stands for."""
    op, argument = instruction.opname, instruction.argval
    if op in _IDLE:
        return []
    if op in _FUSED:
        return list(zip(_FUSED[op], argument, strict=True))
    if op in _QUICKER_FORMS:
        return [(_QUICKER_FORMS[op], argument)]
    if op == "RETURN_CONST":
        return [("LOAD_CONST", argument), ("RETURN_VALUE", None)]
    if op == "LOAD_COMMON_CONSTANT" and (argument is None or type(argument) in (bool, str)):
        return [("LOAD_CONST", argument)]
    if op == "KW_NAMES":
        return [(op, code.co_consts[instruction.arg or 0])]
    if instruction.opcode in _JUMPS or instruction.opcode in dis.hasconst or isinstance(argument, str):
        return [(op, argument)]
    return [(op, instruction.arg)]


def _constant(value: object, codes: list[CodeType]) -> object:
    """Return a constant as data that can be digested. Nested code is added to `codes`."""
    if isinstance(value, CodeType):
        codes.append(value)
        return ["code", len(codes)]
    if isinstance(value, frozenset):
        return ["set", sorted(of_data(_constant(item, codes)) for item in value)]
    if isinstance(value, slice):
        return ["slice", _constant((value.start, value.stop, value.step), codes)]
    if isinstance(value, tuple):
        return tuple(_constant(item, codes) for item in value)
    return value


def _chain(steps: list[Step], at: int) -> Chain:
    """Return the name that a step loads, with the attributes that the next steps take of it."""
    chain = [steps[at][1]]
    while steps[at + 1][0] in _ATTRIBUTES:
        at += 1
        chain.append(steps[at][1])
        if not steps[at][0].startswith("LOAD"):
            break
    return tuple(chain)


def _imports(steps: list[Step], at: int, top: bool) -> Iterator[Import]:
    """Yield what the IMPORT_NAME at this step binds. The two steps before it give the level and the listed names."""
    level, listed, module = steps[at - 2][1], steps[at - 1][1], steps[at][1]
    if listed == ("*",):
        yield Import(level, module, module, (), "*", "top")
        return
    base = module if listed else module.partition(".")[0]
    attributes: Chain = ()
    left = len(listed or [module])
    while left:
        at += 1
        op, name = steps[at]
        if op == "IMPORT_FROM":
            attributes += (name,)
        elif op.startswith("STORE_"):
            yield Import(level, module, base, attributes, name, _kind_of_binding(op, top))
            attributes, left = (), left - 1


def _kind_of_binding(op: str, top: bool) -> str:
    if op in ("STORE_FAST", "STORE_DEREF"):
        return "local"
    return "top" if top and op == "STORE_NAME" else "unseen"
