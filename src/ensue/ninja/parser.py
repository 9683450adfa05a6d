"""Reads a build file, and those that it includes, into a `Manifest`."""

from __future__ import annotations

import gc

from ensue.ninja import VERSION
from ensue.ninja import lexer as tokens
from ensue.ninja.errors import NinjaError
from ensue.ninja.lexer import Lexer, read_file
from ensue.ninja.manifest import Edge, Manifest
from ensue.ninja.text import canonical, leading_integer, version_numbers
from ensue.ninja.variables import (
    LONGEST_VALUE,
    PHONY,
    RULE_VARIABLES,
    EdgeVariables,
    Rule,
    Scope,
    Template,
    TooLong,
    evaluate_path,
    evaluate_rule,
    expand,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

DEEPEST_INCLUDE = 100  # Generators nest two or three files deep.

_TOO_LONG = f"a value expands to more than {LONGEST_VALUE:,} characters"


def load(
    path: str,
    warn: Callable[[str], None],
    phony_cycle_is_error: bool = False,
    read: Callable[[str], str] = read_file,
) -> Manifest:
    """Parse a build file. Raises NinjaError.

    `read` gives the text of each file, and raises NinjaError. A caller that caches the result can pass its own, to note
    each file's state as it is read.
    """
    # Parsing makes many objects and no cycles, so the collector would only add a quarter to the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _Parser(warn, phony_cycle_is_error, read).parse(path)
    finally:
        if was_collecting:
            gc.enable()


class _Parser:
    """The state that the files of one manifest share. Each statement's method is called after its keyword."""

    def __init__(self, warn: Callable[[str], None], phony_cycle_is_error: bool, read: Callable[[str], str]) -> None:
        self._warn = warn
        self._phony_cycle_is_error = phony_cycle_is_error
        self._read = read
        self._manifest = Manifest()
        self._unevaluated: list[tuple[Edge, Rule, Scope]] = []
        self._open_files: list[str] = []

    def parse(self, path: str) -> Manifest:
        top = Scope(None)
        top.rules[PHONY.name] = PHONY
        self._parse_file(Lexer(path, self._read(path)), top)
        for edge, rule, scope in self._unevaluated:
            try:
                evaluate_rule(edge, rule, scope)
            except TooLong:
                raise NinjaError(f"{edge.file}:{edge.line}: {_TOO_LONG}") from None
        manifest = self._manifest
        for name, rule in top.rules.items():
            description = rule.templates.get("description")
            manifest.rules[name] = None if description is None else str(description)
        manifest.builddir = top.lookup("builddir")
        manifest.required_version = top.lookup("ninja_required_version")
        manifest.files = list(dict.fromkeys(manifest.files))
        return manifest

    def _parse_file(self, lexer: Lexer, scope: Scope) -> None:
        self._manifest.files.append(lexer.file)
        self._open_files.append(lexer.file)
        try:
            while (token := lexer.read_token()) != tokens.END:
                if token != tokens.NEWLINE:
                    self._parse_statement(token, lexer, scope)
        except TooLong:
            raise lexer.error(_TOO_LONG) from None
        self._open_files.pop()

    def _parse_statement(self, token: str, lexer: Lexer, scope: Scope) -> None:
        if token == tokens.BUILD:
            self._parse_edge(lexer, scope)
        elif token == tokens.IDENTIFIER:
            lexer.unread_token()
            self._parse_variable(lexer, scope)
        elif token == tokens.RULE:
            self._parse_rule(lexer, scope)
        elif token == tokens.POOL:
            self._parse_pool(lexer, scope)
        elif token == tokens.DEFAULT:
            self._parse_default(lexer, scope)
        elif token == tokens.INCLUDE:
            self._parse_include(lexer, scope)
        elif token == tokens.SUBNINJA:
            self._parse_include(lexer, Scope(scope))
        else:
            raise lexer.unexpected(token)

    def _parse_variable(self, lexer: Lexer, scope: Scope) -> None:
        name, text = lexer.read_binding()
        value = expand(text, scope.lookup)
        if name == "ninja_required_version":
            self._check_version(value)  # This comes at once, since newer syntax may follow.
        scope.variables[name] = value

    def _check_version(self, required: str) -> None:
        ours = version_numbers(VERSION)
        theirs = version_numbers(required)
        if theirs > ours:
            message = f"ninja version ({VERSION}) incompatible with build file ninja_required_version version"
            raise NinjaError(f"{message} ({required}).", fatal=True)
        if theirs[0] < ours[0]:
            message = f"ninja executable version ({VERSION}) greater than build file ninja_required_version"
            self._warn(f"{message} ({required}); versions may be incompatible.")

    def _parse_rule(self, lexer: Lexer, scope: Scope) -> None:
        name = lexer.read_identifier("expected rule name")
        lexer.expect(tokens.NEWLINE)
        if name in scope.rules:
            raise lexer.error(f"duplicate rule '{name}'")
        # A rule always has these three, so the file's variables of the same names never stand in for them.
        texts = {"command": "", "rspfile": "", "rspfile_content": ""}
        while binding := lexer.read_indented_binding():
            variable, text = binding
            if variable not in RULE_VARIABLES:
                raise lexer.error(f"unexpected variable '{variable}'")
            texts[variable] = text
        if bool(texts["rspfile"]) != bool(texts["rspfile_content"]):
            raise lexer.error("rspfile and rspfile_content need to be both specified")
        if not texts["command"]:
            raise lexer.error("expected 'command =' line")
        scope.rules[name] = Rule(name, {variable: Template(text) for variable, text in texts.items()})

    def _parse_pool(self, lexer: Lexer, scope: Scope) -> None:
        name = lexer.read_identifier("expected pool name")
        lexer.expect(tokens.NEWLINE)
        if name in self._manifest.pools:
            raise lexer.error(f"duplicate pool '{name}'")
        depth = None
        while binding := lexer.read_indented_binding():
            variable, text = binding
            if variable != "depth":
                raise lexer.error(f"unexpected variable '{variable}'")
            depth = leading_integer(expand(text, scope.lookup))
            if depth < 0:
                raise lexer.error("invalid pool depth")
        if depth is None:
            raise lexer.error("expected 'depth =' line")
        self._manifest.pools[name] = depth

    def _parse_default(self, lexer: Lexer, scope: Scope) -> None:
        text = lexer.read_path()
        if not text:
            raise lexer.error("expected target name")
        while text:
            path = evaluate_path(text, scope, lexer)
            if path not in self._manifest.paths:
                raise lexer.error(f"unknown target '{path}'")
            self._manifest.defaults.append(path)
            text = lexer.read_path()
        lexer.expect(tokens.NEWLINE)

    def _parse_include(self, lexer: Lexer, scope: Scope) -> None:
        path = expand(lexer.read_path(), scope.lookup)
        # A file may include itself under a name from a variable, and still end. So only the depth proves a cycle.
        if len(self._open_files) > DEEPEST_INCLUDE:
            if path not in self._open_files:
                raise lexer.error(f"files are included more than {DEEPEST_INCLUDE} deep")
            innermost_first = self._open_files[::-1]
            cycle = self._open_files[-innermost_first.index(path) - 1 :]
            raise lexer.error("include cycle: " + " -> ".join([*cycle, path]))
        try:
            text = self._read(path)
        except NinjaError as error:
            raise lexer.error(error.message) from None
        self._parse_file(Lexer(path, text), scope)
        lexer.expect(tokens.NEWLINE)

    def _parse_edge(self, lexer: Lexer, file_scope: Scope) -> None:
        line = lexer.line()
        outputs = lexer.read_paths()
        implicit_outputs, token = lexer.read_paths_after(lexer.read_token(), tokens.PIPE)
        if not outputs and not implicit_outputs:
            raise lexer.error("expected path")
        lexer.check(token, tokens.COLON)
        rule_name = lexer.read_identifier("expected build command name")
        rule = file_scope.find_rule(rule_name)
        if rule is None:
            raise lexer.error(f"unknown build rule '{rule_name}'")
        inputs = lexer.read_paths()
        implicit_inputs, token = lexer.read_paths_after(lexer.read_token(), tokens.PIPE)
        order_only_inputs, token = lexer.read_paths_after(token, tokens.DOUBLE_PIPE)
        validations, token = lexer.read_paths_after(token, tokens.PIPE_AT)
        lexer.check(token, tokens.NEWLINE)
        scope = _parse_edge_scope(lexer, file_scope)

        # Unlike the rule's other variables, `pool` and `dyndep` are evaluated here, with the values that hold now.
        edge = Edge(rule.name, rule is PHONY, lexer.file, line)
        edge.pool = EdgeVariables(edge, rule, scope, quoted=True).lookup("pool")
        if edge.pool and edge.pool not in self._manifest.pools:
            raise lexer.error(f"unknown pool name '{edge.pool}'")
        self._add_outputs(edge, edge.outputs, outputs, scope, lexer)
        self._add_outputs(edge, edge.implicit_outputs, implicit_outputs, scope, lexer)
        self._add_paths(edge.inputs, inputs, scope, lexer)
        self._add_paths(edge.implicit_inputs, implicit_inputs, scope, lexer)
        self._add_paths(edge.order_only_inputs, order_only_inputs, scope, lexer)
        self._add_paths(edge.validations, validations, scope, lexer)
        if edge.is_phony and not self._phony_cycle_is_error:
            self._drop_phony_cycle(edge)
        dyndep = EdgeVariables(edge, rule, scope, quoted=False).lookup("dyndep")
        if dyndep:
            edge.dyndep = canonical(dyndep)
            if edge.dyndep not in edge.all_inputs():
                raise lexer.error(f"dyndep '{edge.dyndep}' is not an input")
            self._manifest.pending_dyndeps.setdefault(edge.dyndep, []).append(edge)
        self._manifest.edges.append(edge)
        self._unevaluated.append((edge, rule, scope))

    def _add_paths(self, paths: list[str], texts: list[str], scope: Scope, lexer: Lexer) -> None:
        for text in texts:
            path = evaluate_path(text, scope, lexer)
            self._manifest.paths[path] = None
            paths.append(path)

    def _add_outputs(self, edge: Edge, paths: list[str], texts: list[str], scope: Scope, lexer: Lexer) -> None:
        producers = self._manifest.producers
        for text in texts:
            path = evaluate_path(text, scope, lexer)
            if path in producers:
                if producers[path] is edge:
                    raise lexer.error(f"{path} is defined as an output multiple times")
                raise lexer.error(f"multiple rules generate {path}")
            producers[path] = edge
            self._manifest.paths[path] = None
            paths.append(path)

    def _drop_phony_cycle(self, edge: Edge) -> None:
        """Accept `build a: phony a`, which old versions of CMake wrote."""
        if not edge.may_be_phony_cycle():
            return
        target = edge.outputs[0]
        if target in edge.inputs or target in edge.order_only_inputs:
            edge.inputs = [path for path in edge.inputs if path != target]
            edge.order_only_inputs = [path for path in edge.order_only_inputs if path != target]
            self._warn(f"phony target '{target}' names itself as an input; ignoring [-w phonycycle=warn]")


def _parse_edge_scope(lexer: Lexer, file_scope: Scope) -> Scope:
    """Read an edge's bindings. They see the file's variables, but not each other."""
    scope = Scope(file_scope)
    while binding := lexer.read_indented_binding():
        name, text = binding
        scope.variables[name] = expand(text, file_scope.lookup)
    return scope if scope.variables else file_scope
