"""Scopes, rules, and the expansion of `$` in paths and values."""

from __future__ import annotations

import re

from ensue.ninja.errors import NinjaError
from ensue.ninja.lexer import Lexer
from ensue.ninja.manifest import Edge
from ensue.ninja.text import canonical, shell_quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

LONGEST_VALUE = 1 << 28  # characters; a few lines that each double a value would otherwise take all memory

RULE_VARIABLES = frozenset(
    "command depfile deps description dyndep generator msvc_deps_prefix pool restat rspfile rspfile_content".split()
)
_ESCAPE = re.compile(r"\$(?:([\w-]+)|\{([\w.-]+)\}|([$ :])|\r?\n *)", re.ASCII)


class TooLong(Exception):
    """A value would be longer than LONGEST_VALUE."""


class Template:
    """A path or a value whose escapes have been applied, and whose variables are still to be filled in."""

    __slots__ = ("constant", "_parts", "_names")

    def __init__(self, text: str) -> None:
        """The text must come from the lexer, which has checked its escapes."""
        self._parts: list[str] = []  # Literal text is at the even places, and the names of variables at the odd ones.
        literal = []
        position = 0
        for match in _ESCAPE.finditer(text):
            literal.append(text[position : match.start()])
            position = match.end()
            name = match[1] or match[2]
            if name:
                self._parts += ("".join(literal), name)
                literal.clear()
            elif match[3]:
                literal.append(match[3])
        literal.append(text[position:])
        self._parts.append("".join(literal))
        self._names = self._parts[1::2]
        self.constant = None if self._names else self._parts[0]  # the whole text, if it has no variables

    def expand(self, lookup: Callable[[str], str]) -> str:
        """Fill in the variables. Raises TooLong."""
        parts = self._parts.copy()
        parts[1::2] = map(lookup, self._names)
        if sum(map(len, parts)) > LONGEST_VALUE:
            raise TooLong
        return "".join(parts)

    def __str__(self) -> str:
        return self.expand(lambda name: "${" + name + "}")


def expand(text: str, lookup: Callable[[str], str]) -> str:
    """Evaluate a path or a value from the lexer. Raises TooLong."""
    if "$" not in text:
        return text
    return Template(text).expand(lookup)


class Rule:
    """A `rule` statement. Its variables are evaluated anew for each edge."""

    def __init__(self, name: str, templates: dict[str, Template]) -> None:
        self.name = name
        self.templates = templates


PHONY = Rule("phony", {})


class Scope:
    """The variables and rules of a file, or the variables of an edge. `include` shares one; `subninja` nests one."""

    __slots__ = ("parent", "variables", "rules")

    def __init__(self, parent: Scope | None) -> None:
        self.parent = parent
        self.variables: dict[str, str] = {}
        self.rules: dict[str, Rule] = {}

    def lookup(self, name: str) -> str:
        """Return the value in the nearest scope that has one. An unknown variable is empty."""
        scope: Scope | None = self
        while scope is not None:
            if name in scope.variables:
                return scope.variables[name]
            scope = scope.parent
        return ""

    def find_rule(self, name: str) -> Rule | None:
        scope: Scope | None = self
        while scope is not None:
            if name in scope.rules:
                return scope.rules[name]
            scope = scope.parent
        return None


class EdgeVariables:
    """The variables as an edge's rule sees them: `$in` and `$out`, then the edge's, the rule's and the file's.

    An edge without bindings has no scope of its own in Ninja, so its file's variables come before its rule's.
    """

    __slots__ = ("_edge", "_templates", "_scope", "_quoted", "_expanded", "_expanding")

    def __init__(self, edge: Edge, rule: Rule, scope: Scope, quoted: bool) -> None:
        """`quoted` says whether the paths in `$in` and `$out` are quoted for the shell."""
        self._edge = edge
        self._templates = rule.templates
        self._scope = scope
        self._quoted = quoted
        self._expanded: dict[str, str] = {}
        self._expanding: list[str] = []

    def lookup(self, name: str) -> str:
        """Return a variable's value. Raises TooLong, and NinjaError for a cycle."""
        if name == "in":
            return self._join(self._edge.inputs, " ")
        if name == "out":
            return self._join(self._edge.outputs, " ")
        if name == "in_newline":
            return self._join(self._edge.inputs, "\n")
        own = self._scope.variables.get(name)
        if own is not None:
            return own
        template = self._templates.get(name)
        if template is None:
            return self._scope.lookup(name)
        if template.constant is not None:
            return template.constant
        if name not in self._expanded:
            self._expanded[name] = self._expand(name)
        return self._expanded[name]

    def _expand(self, name: str) -> str:
        # Ninja's message leaves out the variable that was asked for, until the cycle reaches it again.
        if name in self._expanding[1:]:
            cycle = self._expanding[self._expanding.index(name, 1) :]
            raise NinjaError("cycle in rule variables: " + " -> ".join([*cycle, name]), fatal=True)
        self._expanding.append(name)
        value = self._templates[name].expand(self.lookup)
        self._expanding.pop()
        return value

    def _join(self, paths: list[str], separator: str) -> str:
        return separator.join(map(shell_quote, paths) if self._quoted else paths)


def evaluate_path(text: str, scope: Scope, lexer: Lexer) -> str:
    """Return the canonical form of a path from the lexer. Raises TooLong and NinjaError."""
    path = expand(text, scope.lookup)
    if not path:
        raise lexer.error("empty path")
    return canonical(path)


def evaluate_rule(edge: Edge, rule: Rule, scope: Scope) -> None:
    """Fill in an edge's command and the rest. Call this after all files are read, since a rule sees final values."""
    quoted = EdgeVariables(edge, rule, scope, quoted=True)
    edge.command = quoted.lookup("command")
    edge.description = quoted.lookup("description")
    edge.deps = quoted.lookup("deps")
    edge.msvc_deps_prefix = quoted.lookup("msvc_deps_prefix")
    edge.rspfile_content = quoted.lookup("rspfile_content")
    edge.generator = quoted.lookup("generator") != ""
    edge.restat = quoted.lookup("restat") != ""
    unquoted = EdgeVariables(edge, rule, scope, quoted=False)
    edge.depfile = unquoted.lookup("depfile")
    edge.rspfile = unquoted.lookup("rspfile")
