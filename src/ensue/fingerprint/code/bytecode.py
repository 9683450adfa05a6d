"""What a code object does and which names it uses, without positions or docstrings."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from ensue.fingerprint.digest import of_data

Chain = tuple[str, ...]  # `helpers.Rounder.apply` is ("helpers", "Rounder", "apply").
Step = tuple[str, Any]

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_LOCAL_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}
# Python 3.13 fuses these pairs only where both are on one line.
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_CLASS_NOTES = {("STORE_NAME", "__doc__"), ("STORE_NAME", "__firstlineno__")}


class Import(NamedTuple):
    """An import of `module`, which binds `alias` to the attribute chain `attributes` of the module `base`."""

    level: int
    module: str
    base: str
    attributes: Chain
    alias: str  # "*" for a star import.
    kind: str  # "local" to a function, at the "top" of the code, or stored where its uses are "unseen".


class Summary(NamedTuple):
    digest: str
    globals: tuple[Chain, ...]
    locals: tuple[Chain, ...]
    imports: tuple[Import, ...]
    names: frozenset[str]  # Every global and attribute name, and each string that could be one.
    strings: tuple[str, ...]
    texts: tuple[str, ...]  # Strings that may be docstrings of nested definitions.


def summarise(code: CodeType) -> Summary:
    """Describe `code` together with the functions, classes and comprehensions written inside it."""
    codes = [code]
    bodies = []
    loads: dict[bool, set[Chain]] = {True: set(), False: set()}
    imports: list[Import] = []
    names: set[str] = set()
    strings: list[str] = []
    texts: list[str] = []
    for current in codes:  # Grows as nested code is met.
        steps, handlers = _steps(current)
        for at, (op, argument) in enumerate(steps):
            if op in _GLOBAL_LOADS or op in _ATTRIBUTES or op == "IMPORT_FROM":
                names.add(argument)
            if op == "LOAD_FAST" and argument in current.co_cellvars + current.co_freevars:
                continue  # From Python 3.13, this is how a cell is handed to an inner function.
            if op in _GLOBAL_LOADS or op in _LOCAL_LOADS:
                loads[op in _GLOBAL_LOADS].add(_chain(steps, at))
            elif op == "IMPORT_NAME":
                imports.extend(_imports(steps, at, top=current is code))
            elif op == "LOAD_CONST" and isinstance(argument, str):
                strings.append(argument)
        if current is not code:
            texts.extend(text for text in current.co_consts if isinstance(text, str))
        shape = (current.co_argcount, current.co_posonlyargcount, current.co_kwonlyargcount, current.co_flags)
        body = [(op, _constant(argument, codes)) for op, argument in steps]
        bodies.append((current.co_name, shape, current.co_varnames, current.co_freevars, body, handlers))
    names.update(filter(str.isidentifier, strings))
    chains = tuple(sorted(loads[True])), tuple(sorted(loads[False]))
    return Summary(of_data(bodies), *chains, tuple(imports), frozenset(names), tuple(strings), tuple(texts))


def _steps(code: CodeType) -> tuple[list[Step], list[object]]:
    """Return instructions by meaning, not by table index or offset, and the exception handlers."""
    bytecode = dis.Bytecode(code)
    steps: list[Step] = []
    index: dict[int, int] = {}
    jumps = []
    for instruction in bytecode:
        op, argument = instruction.opname, instruction.argval
        index[instruction.offset] = len(steps)
        if op in ("NOP", "EXTENDED_ARG"):  # A NOP only marks a line.
            continue
        if op in _FUSED:
            steps.extend(zip(_FUSED[op], argument, strict=True))
        elif op == "RETURN_CONST":
            steps += [("LOAD_CONST", argument), ("RETURN_VALUE", None)]
        elif op == "KW_NAMES":
            steps.append((op, code.co_consts[instruction.arg or 0]))
        elif instruction.opcode in _JUMPS:
            jumps.append(len(steps))
            steps.append((op, argument))
        elif instruction.opcode in dis.hasconst or isinstance(argument, str):
            steps.append((op, argument))
            if steps[-1] in _CLASS_NOTES and steps[-2][0] == "LOAD_CONST":
                del steps[-2:]
        else:
            steps.append((op, instruction.arg))
    for at in jumps:
        steps[at] = (steps[at][0], index[steps[at][1]])
    handlers: list[object] = []
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        start, end = index[entry.start], index.get(entry.end, len(steps))
        handlers.extend((at, index[entry.target], entry.depth, entry.lasti) for at in range(start, end))
    return steps, handlers


def _constant(value: object, codes: list[CodeType]) -> object:
    if isinstance(value, CodeType):
        codes.append(value)
        return ["code", len(codes)]
    if isinstance(value, frozenset):
        return ["set", sorted(of_data(_constant(item, codes)) for item in value)]
    return value


def _chain(steps: list[Step], at: int) -> Chain:
    chain = [steps[at][1]]
    while steps[at + 1][0] in _ATTRIBUTES:
        at += 1
        chain.append(steps[at][1])
        if not steps[at][0].startswith("LOAD"):
            break
    return tuple(chain)


def _imports(steps: list[Step], at: int, top: bool) -> Iterator[Import]:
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
            kind = "local" if op in ("STORE_FAST", "STORE_DEREF") else "top" if top and op == "STORE_NAME" else "unseen"
            yield Import(level, module, base, attributes, name, kind)
            attributes, left = (), left - 1
