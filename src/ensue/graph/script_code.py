"""Reads the code that a script or notebook ran before it first used Ensue, for what it may have changed.

This errs towards finding a change. A value that is wrongly taken for changed reaches the task as the script has it.
"""

from __future__ import annotations

import dis
import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ensue.graph.script_prompt import prompt

_IMMUTABLE = (type(None), bool, int, float, str, bytes, frozenset)
_REFLECTION = {"setattr", "vars", "__dict__", "patch"}
# Libraries offer functions of these names to seed all generators at once.
_SEEDING_HELPERS = {"set_seed", "seed_everything", "set_random_seed"}


class Mentions:
    """The names that some code uses, with those of the user's functions that it names."""

    def __init__(self, modules: list[ModuleType]) -> None:
        self._namespaces = [vars(module) for module in (sys.modules["__main__"], *modules)]
        self._loaded: set[str] = set()
        self._stored: set[str] = set()
        self._attributes: set[tuple[str, str]] = set()  # Each variable with an attribute that is taken of it.
        self._seeds_numpy = False
        self._values: dict[int, Any] = {}  # What the loaded names stand for.

    @classmethod
    def of_code_that_ran(cls, modules: list[ModuleType]) -> Mentions:
        mentions = cls(modules)
        for code, end in _code_that_ran():
            mentions._read(one for one in dis.get_instructions(code) if one.offset <= end)
        mentions._follow_functions()
        return mentions

    @classmethod
    def of_main_block(cls, modules: list[ModuleType]) -> Mentions:
        """Read what stands under and after the script's `if __name__ == "__main__":`."""
        mentions = cls(modules)
        for code, _ in _code_that_ran():
            mentions._read(itertools.dropwhile(lambda one: one.argval != "__main__", dis.get_instructions(code)))
        mentions._follow_functions()
        return mentions

    def may_replace(self, owner: object, name: str) -> bool:
        return name in self._stored or (id(owner) in self._values and not _REFLECTION.isdisjoint(self._loaded))

    def may_change(self, owner: object, name: str, value: object) -> bool:
        return self.may_replace(owner, name) or (type(value) not in _IMMUTABLE and id(value) in self._values)

    def may_seed(self) -> bool:
        """Tell whether the code seeds any global generator."""
        return self._seeds_numpy or "manual_seed" in self._loaded or ("random" in sys.modules and self.seeds_random())

    def seeds_random(self) -> bool:
        if prompt.may_have_seeded:
            return True
        random = sys.modules["random"]
        for variable, attribute in self._attributes:
            is_random = variable == "random" or any(names.get(variable) is random for names in self._namespaces)
            if is_random and attribute in ("seed", "setstate"):
                return True
        methods = [value for value in self._values.values() if type(value) is type(random.seed)]
        if any(method.__self__ is random._inst and method.__name__ == "seed" for method in methods):
            return True
        own = {function.__name__ for function in self._functions()}
        return not (_SEEDING_HELPERS - own).isdisjoint(self._loaded)

    def _read(self, instructions: Iterable[dis.Instruction]) -> None:
        variable = previous = ""
        for instruction in instructions:
            operation, argument = instruction.opname, instruction.argval
            is_attribute = operation in ("LOAD_ATTR", "LOAD_METHOD")
            if isinstance(argument, CodeType) and argument.co_name.endswith(("comp>", "<genexpr>")):
                self._read(dis.get_instructions(argument))
            elif operation in ("STORE_ATTR", "STORE_GLOBAL"):
                self._stored.add(argument)
            elif operation.startswith("LOAD_") and isinstance(argument, str):
                self._loaded.add(argument)
                if is_attribute and variable:
                    self._attributes.add((variable, argument))
                self._seeds_numpy |= is_attribute and previous == "random" and argument in ("seed", "set_state")
            previous = argument if isinstance(argument, str) else ""
            variable = "" if is_attribute else previous

    def _follow_functions(self) -> None:
        done: set[FunctionType] = set()
        while True:
            for names in self._namespaces:
                self._values.update({id(names[name]): names[name] for name in self._loaded if name in names})
            for cls in [value for value in self._values.values() if issubclass(type(value), type)]:
                members = {name: value for name, value in vars(cls).items() if name in self._loaded}
                self._values.update({id(value): value for value in members.values()})
            new = set(self._functions()) - done
            if not new:
                return
            done |= new
            for function in new:
                self._read(dis.get_instructions(function.__code__))

    def _functions(self) -> Iterator[FunctionType]:
        for value in self._values.values():
            function = value.__func__ if type(value) in (classmethod, staticmethod) else value
            if type(function) is FunctionType and any(function.__globals__ is names for names in self._namespaces):
                yield function


def is_set_by_own_module(module: ModuleType, owner: object, name: str) -> bool:
    """Tell whether a module's functions, or the methods of the class `owner`, assign to this name."""
    members = [
        getattr(one, "__func__", one) for one in vars(owner).values() if type(one) in (classmethod, FunctionType)
    ]
    codes = [one.__code__ for one in members if getattr(one, "__globals__", None) is vars(module)]
    instructions = (one for code in codes for one in dis.get_instructions(code))
    return any(one.opname in ("STORE_GLOBAL", "STORE_ATTR") and one.argval == name for one in instructions)


def _code_that_ran() -> Iterator[tuple[CodeType, int]]:
    """Yield pieces of the main program, each with the offset up to which it has run."""
    main = vars(sys.modules["__main__"])
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is main:
            yield frame.f_code, frame.f_lasti
        frame = frame.f_back
    for code in prompt.statements:
        yield code, sys.maxsize
    for cell in main.get("_ih", ()):  # IPython keeps the text of its cells here.
        try:
            with warnings.catch_warnings(action="ignore"):
                code = compile(cell, "<cell>", "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            continue
        yield code, sys.maxsize
