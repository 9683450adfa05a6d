"""A Ninja build file as the source of the engine's plan."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from ensue import observations
from ensue.engine.build import Parts
from ensue.errors import Mistake
from ensue.fingerprint import signature
from ensue.fingerprint.digest import of_data
from ensue.frontends.hosts import Hosts
from ensue.frontends.loader import Planning
from ensue.ninja import dyndep, folder, parser, targets
from ensue.ninja.errors import NinjaError
from ensue.ninja.lexer import read_file
from ensue.ninja.manifest import Edge
from ensue.ninja.tasks import Translator
from ensue.ninja.text import canonical
from ensue.plan.stored import Plan, write_plan


class BuildFile:
    """A parsed build file, and the files on which it rests. Making one raises NinjaError."""

    def __init__(self, path: str, warn: Callable[[str], None], phony_cycle_is_error: bool = False) -> None:
        self.path = path
        self.signatures: dict[str, int] = {}  # Of each file, from just before it was read.
        self.digests: list[str] = []
        self.manifest = parser.load(path, warn, phony_cycle_is_error, self._read)
        own = canonical(path)
        # The edges that lead to the build file itself, inputs first.
        self.upstream = targets.needed_edges(self.manifest, [own])
        # These run by file times, outside the engine, since their outputs must never be cleared or restored.
        self.generators = [
            edge for edge in self.upstream if not edge.is_phony and (edge.generator or own in edge.all_outputs())
        ]

    def _read(self, path: str) -> str:
        self.signatures[path] = signature.of_path(path)
        text = read_file(path)
        self.digests.append(of_data(os.fsencode(text)))
        return text

    def load_dyndep(self, path: str) -> None:
        self._read(path)
        dyndep.load(self.manifest, path)

    def load_present_dyndeps(self) -> None:
        """Load those that can be read, for a call that builds nothing."""
        for path in list(self.manifest.pending_dyndeps):
            with contextlib.suppress(NinjaError):
                self.load_dyndep(path)

    def parts(self, parts: Parts) -> Parts:
        """Return the parts of a run whose tasks come from this file."""
        return parts._replace(frontend=lambda hosts: NinjaFrontend(self, hosts), pools=self.manifest.pools)


class NinjaFrontend:
    def __init__(self, build_file: BuildFile, hosts: Hosts) -> None:
        self._file, self._folders = build_file, folder.Folders()
        self._is_traced = not hosts.observer.probe.untraced_because()

    def identity(self) -> object:
        return "ninja", self._file.digests, self._is_traced, self._folders.root, self._folders.source

    def make_plan(self, path: str) -> Planning:
        translator = Translator(self._file.manifest, self._file.generators, self._is_traced)
        write_plan(path, translator.specs(self._default_edges()), {}, {})
        # With the generators' inputs among these, no certificate answers for a build file that is out of date.
        inputs = [one for edge in self._file.upstream for one in edge.all_inputs() if not os.path.isdir(one)]
        signatures = {one: signature.of_path(one) for one in inputs} | self._file.signatures
        return Planning({observations.READ + self._folders.local(one): signed for one, signed in signatures.items()})

    def _default_edges(self) -> set[Edge]:
        manifest = self._file.manifest
        try:
            return set(targets.needed_edges(manifest, targets.resolve(manifest, [])))
        except NinjaError:  # A call that asks for the defaults has been told of this already.
            return set()

    def check_request(self, plan: Plan) -> None:
        """A Ninja build has no parameters."""


def with_last_build_file(parts: Parts) -> Parts:
    """Return the parts with which the `ensue` command works in a folder that `ensue-ninja` has built."""
    try:
        build_file = BuildFile(folder.marked_build_file(), warn=lambda _: None)
    except NinjaError as error:
        raise Mistake(error.message) from None
    build_file.load_present_dyndeps()
    return build_file.parts(parts)
