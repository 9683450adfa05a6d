"""Turns the edges of a manifest into tasks. Phony edges become none: their users depend on what lies behind them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from ensue import paths
from ensue.fingerprint.digest import of_data
from ensue.formats import labels
from ensue.ninja import targets
from ensue.ninja.folder import Folders
from ensue.ninja.manifest import CONSOLE_POOL, Edge, Manifest
from ensue.observe import place
from ensue.spec import Command, Options, Output, TaskSpec, Traits

_PLACE = "the build folder"
_SOURCES = "the way to the source folder"
_BY_SHELL = "/bin/sh -c {command}"
# A compiler or ccache, and then words in which the shell finds nothing but quotes and escapes.
_PLAIN_COMMAND = re.compile(
    r"""(?:[\w./-]*[/-])?(?:cc|c\+\+|gcc|g\+\+|clang|clang\+\+|ccache)[\d.-]* """
    r"""(?:[\w @%+=:,./-]++|'[^']*+'|"[^"$`\\]*+"|\\.)*+"""
)


class Style(NamedTuple):
    """What, besides the build file, decides how commands are run."""

    is_traced: bool
    keeps_depfiles: bool
    keeps_rspfiles: bool


class _Behind(NamedTuple):
    """What some inputs stand for, once phony edges are looked through. Both are ordered sets."""

    files: dict[str, None]  # Those whose contents count.
    tasks: dict[str, None]  # Those that must finish first.


class Translator:
    def __init__(self, manifest: Manifest, generators: Collection[str], style: Style) -> None:
        """To the other edges, the outputs of the `generators` are sources."""
        self._manifest, self._generators, self._style = manifest, generators, style
        self._folders = Folders()
        self._sources = self._folders.local(self._folders.source) if self._folders.source else ""
        self._phony: dict[Edge, _Behind] = {}
        made = [self._folders.local(path) for path, edge in manifest.producers.items() if not edge.is_phony]
        self._above_outputs = {folder for path in made for folder in paths.parents(path)}
        self._declared: set[str] = set()

    def specs(self, defaults: Collection[Edge], taking_turns: list[list[str]]) -> list[TaskSpec]:
        """Each of the lists in `taking_turns` names edges that must run one after the other."""
        specs = []
        for edge in self._edges_in_order():
            if edge.is_phony:
                self._phony[edge] = self._behind_phony(edge)
            elif edge.name in self._generators:
                specs.append(self._generator_spec(edge))
            else:
                specs.append(self._spec(edge, edge in defaults))
        if taking_turns:
            _chain(specs, taking_turns)
        return specs

    def _edges_in_order(self) -> list[Edge]:
        """Return the edges, inputs first. Those behind a cycle are left out: it is an error only to ask for one."""
        manifest = self._manifest
        finished: dict[Edge, None] = {}
        for edge in manifest.edges:
            targets.add_unless_cyclic(manifest, edge.name, finished)
        return list(finished)

    def _behind(self, inputs: Iterable[str]) -> _Behind:
        found = _Behind({}, {})
        for path in inputs:
            producer = self._manifest.producers.get(path)
            if producer and producer.is_phony:
                found.files.update(self._phony[producer].files)
                found.tasks.update(self._phony[producer].tasks)
                continue
            found.files[path] = None
            if producer and producer.name not in self._generators:
                found.tasks[producer.name] = None
        return found

    def _behind_edge(self, edge: Edge) -> _Behind:
        found = self._behind(edge.inputs + edge.implicit_inputs)
        found.tasks.update(self._behind(edge.order_only_inputs).tasks)
        return found

    def _behind_phony(self, edge: Edge) -> _Behind:
        if edge.all_inputs():
            return self._behind_edge(edge)
        # This names a file that may be missing, and then its users run every time.
        return _Behind(dict.fromkeys(edge.all_outputs()), {})

    def _outputs(self, edge: Edge) -> list[str]:
        """Return the files to declare. What a command puts in a folder that it names as an output is traced."""
        found = []
        for path in map(self._folders.local, edge.all_outputs()):
            if path not in self._declared and path not in self._above_outputs and not _is_folder(path):
                self._declared.add(path)
                found.append(path)
        return found

    def _spec(self, edge: Edge, is_default: bool) -> TaskSpec:
        behind, outputs = self._behind_edge(edge), self._outputs(edge)
        own = set(map(self._folders.local, edge.all_outputs()))
        files = dict.fromkeys(map(self._folders.local, behind.files))
        inputs = [path for path in files if path not in own and not os.path.isdir(path)]
        spec = self._command_spec(edge, behind, is_default, self._style)
        spec.fixed.update({labels.of_output(f"out.{index}", path): "file" for index, path in enumerate(outputs)})
        return spec._replace(
            inputs=[(f"in.{index}", path) for index, path in enumerate(inputs)],
            outputs=[Output(f"out.{index}", path, is_folder=False) for index, path in enumerate(outputs)],
        )

    def _generator_spec(self, edge: Edge) -> TaskSpec:
        """See `generators`. Variables must not configure a project anew, and neither must what its build makes."""
        spec = self._command_spec(edge, self._behind_edge(edge), False, self._style._replace(keeps_depfiles=True))
        ignore = ["$*", "./*"] if self._folders.source else ["$*"]
        return spec._replace(options=spec.options._replace(effect=True, cache=False, ignore=ignore, depfile=""))

    def _command_spec(self, edge: Edge, behind: _Behind, is_default: bool, style: Style) -> TaskSpec:
        """Return an edge's task, without its inputs and outputs."""
        text, arguments = _script(edge, style)
        transient = []
        if edge.deps and edge.depfile and edge.depfile not in edge.all_outputs():
            if style.is_traced and not style.keeps_depfiles:
                # Ninja removes it too. It would tie the result to the source folder, whose path it holds.
                transient.append(self._folders.local(edge.depfile))
        portable = [self._folders.portable(argument) for argument in arguments.values()]
        fixed = {labels.COMMAND: of_data((text, portable, transient))[:32]}
        if self._sources:
            fixed[_SOURCES] = self._sources
        if place.text_asks(edge.command):
            fixed[_PLACE] = of_data(self._folders.root)[:32]
        tree: dict[str, Any] = dict(arguments)
        if text == _BY_SHELL and (words := _plain_compile(edge.command)):
            text, tree = "{words}", {"words": ("list", words)}
        options = Options(
            default=is_default,
            after=tuple(behind.tasks),
            lenient=True,
            merged=True,
            interactive=edge.pool == CONSOLE_POOL,
            resources={edge.pool: 1} if self._manifest.pools.get(edge.pool) else {},
            depfile="" if style.is_traced else edge.depfile,
            transient=transient,
        )
        return TaskSpec(
            name=edge.name,
            ident=edge.name,
            action=Command(text),
            tree=tree,
            fixed=fixed,
            options=options,
            traits=Traits(details=edge.command, cpu_features="=native" in edge.command),
            where=f"{edge.file}:{edge.line}",
        )


def _chain(specs: list[TaskSpec], groups: list[list[str]]) -> None:
    """Order each group as the specs are. Those come inputs first, so this closes no cycle."""
    positions = {spec.name: position for position, spec in enumerate(specs)}
    for names in groups:
        for first, second in pairwise(sorted(positions[name] for name in names if name in positions)):
            options = specs[second].options
            after = tuple(dict.fromkeys([*options.after, specs[first].ident]))
            specs[second] = specs[second]._replace(options=options._replace(after=after))


def _script(edge: Edge, style: Style) -> tuple[str, dict[str, str]]:
    """Return a task's command and its arguments: the edge's command, and what Ninja does around it."""
    before, after, arguments = [], [], {"command": edge.command}
    output_folders = {"", *map(os.path.dirname, edge.all_outputs())}
    for kind, path in (("depfile", edge.depfile), ("rspfile", edge.rspfile)):
        if os.path.dirname(path) not in output_folders:
            arguments[f"{kind}_folder"] = os.path.dirname(path)
            before.append(f"mkdir -p -- {{{kind}_folder}}")
    if edge.rspfile:
        arguments.update(rspfile=edge.rspfile, content=edge.rspfile_content)
        before.append("printf %s {content} > {rspfile}")
        if not style.keeps_rspfiles:
            after.append("rm -f -- {rspfile}")
    if edge.depfile and not style.is_traced:  # The engine reads it, and Ninja takes a missing one for empty.
        arguments["depfile"] = edge.depfile
        after.append("touch -- {depfile}")
    return "\n".join([*before, _BY_SHELL, *after]), arguments


def _plain_compile(command: str) -> list[str]:
    """Return the words of a compile that needs no shell, or none. A compiler that is started directly traces faster."""
    if " -c " not in command or not _PLAIN_COMMAND.fullmatch(command):
        return []
    return shlex.split(command) if any(mark in command for mark in "'\"\\") else command.split()


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
