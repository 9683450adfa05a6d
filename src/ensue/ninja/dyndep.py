"""Dyndep files, in which a build step tells what other edges read and write, such as Fortran or C++ modules."""

from __future__ import annotations

from ensue.ninja import lexer as tokens
from ensue.ninja.errors import NinjaError
from ensue.ninja.lexer import Lexer, read_file
from ensue.ninja.manifest import Edge, Manifest
from ensue.ninja.text import version_numbers
from ensue.ninja.variables import Scope, evaluate_path, expand

_NO_VERSION = "expected 'ninja_dyndep_version = ...'"
_NO_RULE = "expected build command name 'dyndep'"


class Additions:
    """What a dyndep file adds to one edge."""

    def __init__(self, implicit_outputs: list[str], implicit_inputs: list[str], restat: bool) -> None:
        self.implicit_outputs = implicit_outputs
        self.implicit_inputs = implicit_inputs
        self.restat = restat


def load(manifest: Manifest, path: str) -> dict[Edge, Additions]:
    """Read one of `manifest.pending_dyndeps`, add what it says to its edges, and return that.

    If this raises NinjaError, the manifest is unchanged. The additions may close a cycle: see `targets.needed_edges`.
    """
    additions = parse(manifest, path, read_file(path))
    _check(manifest, path, additions)
    del manifest.pending_dyndeps[path]
    for edge, added in additions.items():
        edge.implicit_outputs += added.implicit_outputs
        edge.implicit_inputs += added.implicit_inputs
        edge.restat = edge.restat or added.restat
        manifest.producers.update(dict.fromkeys(added.implicit_outputs, edge))
        manifest.paths.update(dict.fromkeys(added.implicit_inputs + added.implicit_outputs))
    return additions


def parse(manifest: Manifest, path: str, text: str) -> dict[Edge, Additions]:
    """Parse a dyndep file, and change nothing. Raises NinjaError."""
    lexer = Lexer(path, text)
    scope = Scope(None)  # A dyndep file has no variables, so all expand to nothing.
    additions: dict[Edge, Additions] = {}
    has_version = False
    while True:
        token = lexer.read_token()
        if token in (tokens.BUILD, tokens.END) and not has_version:
            raise lexer.error(_NO_VERSION)
        if token == tokens.END:
            return additions
        if token == tokens.BUILD:
            output = _parse_output(lexer, scope)
            edge = manifest.producers.get(output)
            if edge is None:
                raise lexer.error(f"no build statement exists for '{output}'")
            if edge in additions:
                raise lexer.error(f"multiple statements for '{output}'")
            additions[edge] = _parse_additions(lexer, scope)
        elif token == tokens.IDENTIFIER and not has_version:
            lexer.unread_token()
            _parse_version(lexer, scope)
            has_version = True
        elif token != tokens.NEWLINE:
            raise lexer.unexpected(token)


def _parse_version(lexer: Lexer, scope: Scope) -> None:
    name, text = lexer.read_binding()
    if name != "ninja_dyndep_version":
        raise lexer.error(_NO_VERSION)
    version = expand(text, scope.lookup)
    if version_numbers(version) != (1, 0):
        raise lexer.error(f"unsupported 'ninja_dyndep_version = {version}'")


def _parse_output(lexer: Lexer, scope: Scope) -> str:
    text = lexer.read_path()
    if not text:
        raise lexer.error("expected path")
    return evaluate_path(text, scope, lexer)


def _parse_additions(lexer: Lexer, scope: Scope) -> Additions:
    """Parse what follows the output by which a statement names its edge."""
    if lexer.read_path():
        raise lexer.error("explicit outputs not supported")
    outputs, token = lexer.read_paths_after(lexer.read_token(), tokens.PIPE)
    lexer.check(token, tokens.COLON)
    if lexer.read_identifier(_NO_RULE) != "dyndep":
        raise lexer.error(_NO_RULE)
    if lexer.read_path():
        raise lexer.error("explicit inputs not supported")
    inputs, token = lexer.read_paths_after(lexer.read_token(), tokens.PIPE)
    if token == tokens.DOUBLE_PIPE:
        raise lexer.error("order-only inputs not supported")
    lexer.check(token, tokens.NEWLINE)
    restat = False
    binding = lexer.read_indented_binding()
    if binding:
        name, text = binding
        if name != "restat":
            raise lexer.error("binding is not 'restat'")
        restat = expand(text, scope.lookup) != ""
    return Additions(
        [evaluate_path(text, scope, lexer) for text in outputs],
        [evaluate_path(text, scope, lexer) for text in inputs],
        restat,
    )


def _check(manifest: Manifest, path: str, additions: dict[Edge, Additions]) -> None:
    """Check that the file speaks of exactly the edges that name it, and gives no output a second producer."""
    new_outputs = set()
    for edge in manifest.pending_dyndeps[path]:
        if edge not in additions:
            raise NinjaError(f"'{edge.all_outputs()[0]}' not mentioned in its dyndep file '{path}'")
        for output in additions[edge].implicit_outputs:
            if output in manifest.producers or output in new_outputs:
                raise NinjaError(f"multiple rules generate {output}")
            new_outputs.add(output)
    for edge in additions:
        if edge.dyndep != path:
            raise NinjaError(
                f"dyndep file '{path}' mentions output '{edge.all_outputs()[0]}' "
                "whose build statement does not have a dyndep binding for the file"
            )
