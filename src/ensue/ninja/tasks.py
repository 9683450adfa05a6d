"""Turns the edges of a manifest into tasks. Phony edges become none: their users depend on what lies behind them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ensue import paths
from ensue.fingerprint.digest import of_data
from ensue.formats import labels
from ensue.ninja import targets
from ensue.ninja.folder import Folders
from ensue.ninja.manifest import Edge, Manifest
from ensue.observe import place
from ensue.spec import Command, Options, Output, TaskSpec, Traits

_PLACE = "the build folder"


def name_of(edge: Edge) -> str:
    return edge.all_outputs()[0]


class _Behind(NamedTuple):
    """What some inputs stand for, once phony edges are looked through. Both are ordered sets."""

    files: dict[str, None]  # Those whose contents count.
    tasks: dict[str, None]  # Those that must finish first.


class Translator:
    def __init__(self, manifest: Manifest, left_out: Collection[Edge], is_traced: bool) -> None:
        """The outputs of the edges in `left_out` are taken for sources."""
        self._manifest, self._left_out, self._is_traced = manifest, left_out, is_traced
        self._folders = Folders()
        self._phony: dict[Edge, _Behind] = {}
        made = [self._folders.local(path) for path, edge in manifest.producers.items() if not edge.is_phony]
        self._above_outputs = {folder for path in made for folder in paths.parents(path)}
        self._declared: set[str] = set()

    def specs(self, defaults: Collection[Edge]) -> list[TaskSpec]:
        specs = []
        for edge in self._edges_in_order():
            if edge.is_phony:
                self._phony[edge] = self._behind_phony(edge)
            elif edge not in self._left_out:
                specs.append(self._spec(edge, edge in defaults))
        return specs

    def _edges_in_order(self) -> list[Edge]:
        """Return the edges, inputs first. Those behind a cycle are left out: it is an error only to ask for one."""
        manifest = self._manifest
        finished: dict[Edge, None] = {}
        for edge in manifest.edges:
            targets.add_unless_cyclic(manifest, name_of(edge), finished)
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
            if producer and producer not in self._left_out:
                found.tasks[name_of(producer)] = None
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
        text, arguments = self._script(edge)
        portable = [self._folders.portable(argument) for argument in arguments.values()]
        fixed = {labels.COMMAND: of_data((text, portable))[:32]}
        fixed.update({labels.of_output(f"out.{index}", path): "file" for index, path in enumerate(outputs)})
        if place.text_asks(edge.command):
            fixed[_PLACE] = of_data(self._folders.root)[:32]
        options = Options(
            default=is_default,
            after=tuple(behind.tasks),
            lenient=True,
            merged=True,
            resources={edge.pool: 1} if self._manifest.pools.get(edge.pool) else {},
            depfile="" if self._is_traced else edge.depfile,
        )
        return TaskSpec(
            name=name_of(edge),
            ident=name_of(edge),
            action=Command(text),
            tree=dict(arguments),
            fixed=fixed,
            inputs=[(f"in.{index}", path) for index, path in enumerate(inputs)],
            outputs=[Output(f"out.{index}", path, is_folder=False) for index, path in enumerate(outputs)],
            options=options,
            traits=Traits(details=edge.command, cpu_features="=native" in edge.command),
            where=f"{edge.file}:{edge.line}",
        )

    def _script(self, edge: Edge) -> tuple[str, dict[str, str]]:
        """Return the task's command and its arguments: the edge's command, and what Ninja does around it."""
        before, after, arguments = [], [], {"command": edge.command}
        output_folders = {"", *map(os.path.dirname, edge.all_outputs())}
        for kind, path in (("depfile", edge.depfile), ("rspfile", edge.rspfile)):
            if os.path.dirname(path) not in output_folders:
                arguments[f"{kind}_folder"] = os.path.dirname(path)
                before.append(f"mkdir -p -- {{{kind}_folder}}")
        if edge.rspfile:
            arguments.update(rspfile=edge.rspfile, content=edge.rspfile_content)
            before.append("printf %s {content} > {rspfile}")
            after.append("rm -f -- {rspfile}")
        if edge.depfile and not self._is_traced:  # The engine reads it, and Ninja takes a missing one for empty.
            arguments["depfile"] = edge.depfile
            after.append("touch -- {depfile}")
        elif edge.depfile and edge.deps and edge.depfile not in edge.all_outputs():
            # Ninja removes it too. It would tie the result to the source folder, whose path it holds.
            arguments["depfile"] = edge.depfile
            after.append("rm -f -- {depfile}")
        return "\n".join([*before, "/bin/sh -c {command}", *after]), arguments


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
