"""The tools `compdb` and `compdb-targets`, which print the JSON compilation database that editors read."""

from __future__ import annotations

import os

from ensue.ninja.errors import NinjaError, NinjaExit, diagnostic
from ensue.ninja.flags import tool_flags
from ensue.ninja.manifest import Edge, Manifest
from ensue.ninja.targets import commands_for, resolve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_RULES_USAGE = """\
usage: ninja -t compdb [options] [rules]

options:
  -x     put the content of each response file in its place
"""
_TARGETS_USAGE = """\
usage: ninja -t compdb [-hx] target [targets]

options:
  -h     display this help message
  -x     expand @rspfile style response file invocations
"""
_RSPFILE_PREFIXES = ("@", "-f ", "--option-file=")


def for_rules(manifest: Manifest, words: list[str]) -> Iterator[str]:
    """Yield the database of the edges with the named rules, or of all edges."""
    flags, rules = tool_flags("compdb", words, _RULES_USAGE, "x")
    wanted = set(rules)
    edges = [edge for edge in manifest.edges if not wanted or edge.rule in wanted]
    yield from _database(edges, expand_rspfiles="x" in flags)


def for_targets(manifest: Manifest, words: list[str]) -> Iterator[str]:
    """Yield the database of the edges that the named targets need."""
    flags, names = tool_flags("compdb-targets", words, _TARGETS_USAGE, "x")
    if not names:
        complaint = diagnostic("error", "compdb-targets expects the name of at least one target")
        raise NinjaExit(1, stdout=_TARGETS_USAGE, stderr=complaint)
    paths = []
    for name in names:
        try:
            path = resolve(manifest, [name])[0]
        except NinjaError as error:
            raise NinjaError(error.message, fatal=True) from None
        if path not in manifest.producers:
            message = f"'{path}' is not a target (i.e. it is not an output of any `build` statement)"
            raise NinjaError(message, fatal=True)
        paths.append(path)
    yield from _database(commands_for(manifest, paths), expand_rspfiles="x" in flags)


def _database(edges: list[Edge], expand_rspfiles: bool) -> Iterator[str]:
    from json import JSONEncoder

    quote = JSONEncoder(ensure_ascii=False).encode
    directory = quote(os.getcwd())
    separator = ""
    yield "["
    for edge in edges:
        inputs = edge.all_inputs()
        if not inputs:
            continue
        command = _with_rspfile_content(edge) if expand_rspfiles else edge.command
        yield (
            f"{separator}\n  {{\n"
            f'    "directory": {directory},\n'
            f'    "command": {quote(command)},\n'
            f'    "file": {quote(inputs[0])},\n'
            f'    "output": {quote(edge.all_outputs()[0])}\n'
            "  }"
        )
        separator = ","
    yield "\n]\n"


def _with_rspfile_content(edge: Edge) -> str:
    """Return the command, with the content of its response file in place of the argument that first names that file."""
    if not edge.rspfile:
        return edge.command
    before, found, after = edge.command.partition(edge.rspfile)
    for prefix in _RSPFILE_PREFIXES:
        if found and before.endswith(prefix):
            return before.removesuffix(prefix) + edge.rspfile_content.replace("\n", " ") + after
    return edge.command
