"""The `-t` tools that only read the manifest.

Each takes the words after its name, yields the text for standard output, and raises NinjaExit. Text that it yielded
before that is to be printed all the same.
"""

from __future__ import annotations

import os

from ensue.graph.order import upstream
from ensue.ninja import compdb, dyndep
from ensue.ninja.errors import NinjaError
from ensue.ninja.flags import tool_flags
from ensue.ninja.manifest import Edge, Manifest
from ensue.ninja.targets import commands_for, inputs_of, needed_edges, resolve, roots
from ensue.ninja.text import did_you_mean, leading_integer, shell_quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

NEED_HISTORY = ("clean", "cleandead", "deps", "missingdeps", "browse")  # See `history_tools`.

_RULES_USAGE = """\
usage: ninja -t rules [options]

options:
  -d     add each rule's description
  -h     print this help
"""
_COMMANDS_USAGE = """\
usage: ninja -t commands [options] [targets]

options:
  -s     print only each target's own command, and not those of its inputs
"""
_INPUTS_USAGE = """\
usage: ninja -t inputs [options] [targets]

Prints all files that the targets need, without validations, sorted and quoted for the shell.

options:
  -h, --help              print this help
  -0, --print0            end each name with NUL and not with a line break
  -E, --no-shell-escape   do not quote
  -d, --dependency-order  put each file after those that it needs
"""
_MULTI_INPUTS_USAGE = """\
usage: ninja -t multi-inputs [options] [targets]

Prints a line for each target and each file that it needs, in dependency order.

options:
  -h, --help             print this help
  -d, --delimiter=TEXT   put this between the two, and not a tab
  -0, --print0           end each line with NUL and not with a line break
"""


def run(tool: str, manifest: Manifest, words: list[str], warn: Callable[[str], None]) -> Iterator[str] | None:
    """Return the output of a tool by its name, or None if that tool needs more than the manifest."""
    if tool == "query":
        return query(manifest, words, warn)
    if tool == "graph":
        return graph(manifest, words, warn)
    functions = {
        "targets": targets,
        "rules": rules,
        "commands": commands,
        "inputs": inputs,
        "multi-inputs": multi_inputs,
        "compdb": compdb.for_rules,
        "compdb-targets": compdb.for_targets,
    }
    return functions[tool](manifest, words) if tool in functions else None


def targets(manifest: Manifest, words: list[str]) -> Iterator[str]:
    mode = words[0] if words else "depth"
    argument = words[1] if len(words) > 1 else None
    if mode == "all":
        for edge in manifest.edges:
            for path in edge.all_outputs():
                yield f"{path}: {edge.rule}\n"
    elif mode == "rule" and argument:
        outputs = [path for path, edge in manifest.producers.items() if edge.rule == argument]
        for path in sorted(outputs, key=os.fsencode):
            yield path + "\n"
    elif mode == "rule":
        for edge in manifest.edges:
            for path in edge.all_inputs():
                if path not in manifest.producers:
                    yield path + "\n"
    elif mode == "depth":
        yield from _tree(manifest, 1 if argument is None else leading_integer(argument))
    else:
        raise NinjaError(f"unknown target tool mode '{mode}'{did_you_mean(mode, ('rule', 'depth', 'all'))}")


def _tree(manifest: Manifest, depth: int) -> Iterator[str]:
    """Yield the root targets and their inputs, to that depth. A depth below 1 is no limit."""
    tops = roots(manifest)
    if depth < 1:
        needed_edges(manifest, tops)  # This refuses a cycle, which would be printed for ever.
    stack = [(path, 0) for path in reversed(tops)]
    while stack:
        path, level = stack.pop()
        indent = "  " * level
        edge = manifest.producers.get(path)
        if edge is None:
            yield f"{indent}{path}\n"
            continue
        yield f"{indent}{path}: {edge.rule}\n"
        if depth < 1 or level + 1 < depth:
            stack.extend((below, level + 1) for below in reversed(edge.all_inputs()))


def rules(manifest: Manifest, words: list[str]) -> Iterator[str]:
    flags, _ = tool_flags("rules", words, _RULES_USAGE, "d")
    for name in sorted(manifest.rules):
        description = manifest.rules[name]
        if "d" in flags and description is not None:
            yield f"{name}: {description}\n"
        else:
            yield name + "\n"


def commands(manifest: Manifest, words: list[str]) -> Iterator[str]:
    flags, names = tool_flags("commands", words, _COMMANDS_USAGE, "s")
    paths = resolve(manifest, names)
    if "s" in flags:
        edges = list(dict.fromkeys(manifest.producers[path] for path in paths if path in manifest.producers))
    else:
        edges = commands_for(manifest, paths)
    for edge in edges:
        if not edge.is_phony:
            yield edge.command + "\n"


def inputs(manifest: Manifest, words: list[str]) -> Iterator[str]:
    long = {"help": "h", "no-shell-escape": "E", "print0": "0", "dependency-order": "d"}
    flags, names = tool_flags("inputs", words, _INPUTS_USAGE, "0Ed", long)
    files = _files_needed(manifest, resolve(manifest, names))
    if "E" not in flags:
        files = [shell_quote(path) for path in files]
    if "d" not in flags:
        files.sort(key=os.fsencode)
    end = "\0" if "0" in flags else "\n"
    for path in files:
        yield path + end


def multi_inputs(manifest: Manifest, words: list[str]) -> Iterator[str]:
    long = {"help": "h", "delimiter": "d", "print0": "0"}
    flags, names = tool_flags("multi-inputs", words, _MULTI_INPUTS_USAGE, "d:0", long)
    delimiter = flags.get("d", "\t")
    end = "\0" if "0" in flags else "\n"
    for target in resolve(manifest, names):
        for path in _files_needed(manifest, [target]):
            yield target + delimiter + path + end


def _files_needed(manifest: Manifest, paths: list[str]) -> list[str]:
    """Return all inputs below these paths, in dependency order. The outputs of phony edges are no files."""
    direct = [below for path in paths for below in inputs_of(manifest, path)]
    files = []
    for path in upstream(direct, lambda path: inputs_of(manifest, path), key=str):
        edge = manifest.producers.get(path)
        if edge is None or not edge.is_phony:
            files.append(path)
    return files


def query(manifest: Manifest, words: list[str], warn: Callable[[str], None]) -> Iterator[str]:
    if not words:
        raise NinjaError("expected a target to query")
    unreadable: set[str] = set()
    for word in words:
        path = resolve(manifest, [word])[0]
        yield f"{path}:\n"
        edge = manifest.producers.get(path)
        if edge:
            _try_dyndep(manifest, edge, unreadable, warn)
            yield f"  input: {edge.rule}\n"
            yield from _listed(edge.inputs)
            yield from _listed(edge.implicit_inputs, "| ")
            yield from _listed(edge.order_only_inputs, "|| ")
            if edge.validations:
                yield "  validations:\n"
                yield from _listed(edge.validations)
        yield "  outputs:\n"
        for consumer in manifest.consumers().get(path, []):
            yield from _listed(consumer.all_outputs())
        validated = [other for other in manifest.edges for validation in other.validations if validation == path]
        if validated:
            yield "  validation for:\n"
            for other in validated:
                yield from _listed(other.all_outputs())


def _listed(paths: list[str], mark: str = "") -> list[str]:
    return [f"    {mark}{path}\n" for path in paths]


def _try_dyndep(manifest: Manifest, edge: Edge, unreadable: set[str], warn: Callable[[str], None]) -> None:
    """Load an edge's dyndep file if that is still to do. One that cannot be loaded gets one warning."""
    if edge.dyndep in manifest.pending_dyndeps and edge.dyndep not in unreadable:
        try:
            dyndep.load(manifest, edge.dyndep)
        except NinjaError as error:
            unreadable.add(edge.dyndep)
            warn(error.message + "\n")


def graph(manifest: Manifest, words: list[str], warn: Callable[[str], None]) -> Iterator[str]:
    stack = resolve(manifest, words)[::-1]
    identifiers: dict[str | Edge, str] = {}
    drawn: set[str | Edge] = set()
    unreadable: set[str] = set()

    def identifier(item: str | Edge) -> str:
        return identifiers.setdefault(item, f'"{len(identifiers) + 1:#x}"')

    yield 'digraph ninja {\nrankdir="LR"\nnode [fontsize=10, shape=box, height=0.25]\nedge [fontsize=10]\n'
    while stack:
        path = stack.pop()
        if path in drawn:
            continue
        drawn.add(path)
        label = path.replace("\\", "/").replace('"', '\\"')
        yield f'{identifier(path)} [label="{label}"]\n'
        edge = manifest.producers.get(path)
        if edge and edge not in drawn:
            drawn.add(edge)
            _try_dyndep(manifest, edge, unreadable, warn)
            yield from _draw_edge(edge, identifier)
            stack.extend(reversed(edge.all_inputs()))
    yield "}\n"


def _draw_edge(edge: Edge, identifier: Callable[[str | Edge], str]) -> Iterator[str]:
    sources = edge.all_inputs()
    outputs = edge.all_outputs()
    if len(sources) == 1 and len(outputs) == 1:
        yield f'{identifier(sources[0])} -> {identifier(outputs[0])} [label=" {edge.rule}"]\n'
        return
    yield f'{identifier(edge)} [label="{edge.rule}", shape=ellipse]\n'
    for path in outputs:
        yield f"{identifier(edge)} -> {identifier(path)}\n"
    for path in edge.inputs + edge.implicit_inputs:
        yield f"{identifier(path)} -> {identifier(edge)} [arrowhead=none]\n"
    for path in edge.order_only_inputs:
        yield f"{identifier(path)} -> {identifier(edge)} [arrowhead=none style=dotted]\n"
