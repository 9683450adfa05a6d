"""A build file, and the few things that a build needs to know of it.

Those are stored for each choice of targets, so that a later build parses nothing while the file's bytes stay the same.
"""

from __future__ import annotations

import contextlib
import marshal
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from ensue import __version__, paths
from ensue.fingerprint import signature
from ensue.fingerprint.digest import of_bytes, of_data
from ensue.formats import frames
from ensue.frontends.loader import keep_newest
from ensue.ninja import dyndep, parser, targets
from ensue.ninja.errors import NinjaError
from ensue.ninja.lexer import read_file
from ensue.ninja.manifest import CONSOLE_POOL, Edge, Manifest
from ensue.ninja.options import Options
from ensue.ninja.text import canonical

_OUTLINES = f"{paths.STATE}/outlines"


class Goals(NamedTuple):
    """What some targets need. Edges are given by name, inputs first."""

    commands: list[str]  # Those for the engine.
    chores: list[str]  # Those that run last, directly.
    sources: dict[str, str]  # Each file that no edge makes, with an edge that needs it, if any does.


class _Outline(NamedTuple):
    """What is stored."""

    digests: dict[str, str]  # By the path of each file that was parsed.
    warnings: list[str]
    pools: dict[str, int]
    builddir: str
    generators: dict[str, list[str]]
    upstream: tuple[Any, ...]  # The fields of `Goals`, as are the next.
    goals: tuple[Any, ...] = ()
    edges: dict[str, bytes] = {}


class BuildFile:
    """Making one raises NinjaError."""

    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        self.path, self.options = options.build_file, options
        self.signatures: dict[str, int] = {}  # Of each file, from just before it was read.
        self.digests: dict[str, str] = {}
        self._texts: dict[str, str] = {}  # A late parse must see the very bytes that were compared.
        self._warnings: list[str] = []
        self._edges: dict[str, Edge] = {}
        which = __version__, Edge.__slots__, self.path, options.targets, options.phony_cycle_is_error
        self._stored_at = f"{_OUTLINES}/{of_data(which)[:24]}"
        self._outline = outline = self._stored_outline() or self._new_outline()
        self.pools, self.builddir = outline.pools, outline.builddir
        self.generators = outline.generators  # The edges that make the build file, each with its declared inputs.
        self.upstream = Goals(*outline.upstream)  # What those need.
        self.goals = Goals(*outline.goals) if outline.goals else None  # Those of the targets, if they are stored.
        for warning in outline.warnings:
            warn(warning)

    def _read(self, path: str) -> str:
        if path not in self._texts:
            self.signatures[path] = signature.of_path(path)
            self._texts[path] = read_file(path)
            self.digests[path] = of_bytes(os.fsencode(self._texts[path]))
        return self._texts[path]

    def _stored_outline(self) -> _Outline | None:
        found = frames.read(self._stored_at)
        if not found:
            return None
        outline = _Outline(*found[0])
        for path, digest in outline.digests.items():  # A file comes after the one that includes it.
            if not os.path.isfile(path):
                return None
            self._read(path)
            if self.digests[path] != digest:
                return None
        return outline

    @cached_property
    def manifest(self) -> Manifest:
        return parser.load(self.path, self._warnings.append, self.options.phony_cycle_is_error, self._read)

    def _new_outline(self) -> _Outline:
        manifest, own = self.manifest, canonical(self.path)
        edges = targets.needed_edges(manifest, [own])
        generators = {
            edge.name: targets.files_behind(manifest, edge)
            for edge in edges
            if not edge.is_phony and (edge.generator or own in edge.all_outputs())
        }
        commands = [edge.name for edge in edges if not edge.is_phony and edge.name not in generators]
        upstream = tuple(Goals(commands, [], _sources(manifest, edges)))
        return _Outline(dict(self.digests), self._warnings, manifest.pools, manifest.builddir, generators, upstream)

    def has_changed(self) -> bool:
        """Tell whether any of the files has other bytes than when it was read."""
        return any(not os.path.isfile(path) or read_file(path) != text for path, text in self._texts.items())

    def edge(self, name: str) -> Edge:
        """Return the edge that makes a path. It is the same object each time."""
        if name not in self._edges:
            stored = self._outline.edges.get(name)
            self._edges[name] = _decoded(stored) if stored else self.manifest.producers[name]
        return self._edges[name]

    def goals_for(self, wanted: list[str]) -> Goals:
        """Work out what some paths need, as far as the dyndep files that are loaded tell. Raises NinjaError."""
        manifest = self.manifest
        edges = [edge for edge in targets.needed_edges(manifest, wanted) if edge.name not in self.generators]
        chores = _final_chores(manifest, edges)
        commands = [edge.name for edge in edges if not edge.is_phony and edge not in chores]
        sources = {path: "" for path in wanted if path not in manifest.producers} | _sources(manifest, edges)
        return Goals(commands, [edge.name for edge in chores], sources)

    def store(self, goals: Goals) -> None:
        """Keep the goals of the targets for later calls. They must not rest on a dyndep file."""
        names = [*self.generators, *self.upstream.commands, *goals.commands, *goals.chores]
        edges = {name: _encoded(self.edge(name)) for name in names}
        frames.replace(self._stored_at, frames.frame(tuple(self._outline._replace(goals=tuple(goals), edges=edges))))
        keep_newest(_OUTLINES)

    def load_dyndep(self, path: str) -> None:
        self._read(path)
        dyndep.load(self.manifest, path)

    def load_present_dyndeps(self) -> None:
        """Load those that can be read, for a call that builds nothing."""
        for path in list(self.manifest.pending_dyndeps):
            with contextlib.suppress(NinjaError):
                self.load_dyndep(path)


def _encoded(edge: Edge) -> bytes:
    return marshal.dumps([getattr(edge, field) for field in Edge.__slots__])


def _decoded(data: bytes) -> Edge:
    edge = Edge.__new__(Edge)
    for field, value in zip(Edge.__slots__, marshal.loads(data), strict=True):
        setattr(edge, field, value)
    return edge


def _sources(manifest: Manifest, edges: Iterable[Edge]) -> dict[str, str]:
    found: dict[str, str] = {}
    for edge in edges:
        for path in edge.all_inputs():
            if path not in manifest.producers:
                found.setdefault(path, edge.name)
    return found


def _final_chores(manifest: Manifest, edges: list[Edge]) -> list[Edge]:
    """Return those of CMake's and Meson's own console targets that no other kind of command among `edges` needs."""
    if not any(map(_is_chore, edges)):
        return []
    chores = []
    needed: set[Edge | None] = set()
    for edge in reversed(edges):
        if edge in needed or not (edge.is_phony or _is_chore(edge)):
            needed.update(manifest.producers.get(path) for path in edge.all_inputs())
        elif not edge.is_phony:
            chores.append(edge)
    return chores[::-1]


def _is_chore(edge: Edge) -> bool:
    if edge.pool != CONSOLE_POOL:
        return False
    return edge.name.endswith(".util") or edge.name.startswith("meson-internal__") or edge.rule == "REGENERATE_BUILD"
