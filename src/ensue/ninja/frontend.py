"""A Ninja build file as the source of the engine's plan."""

from __future__ import annotations

from ensue import observations
from ensue.engine.build import Parts
from ensue.errors import Mistake
from ensue.frontends.hosts import Hosts
from ensue.frontends.loader import Planning
from ensue.ninja import folder, targets, turns
from ensue.ninja.buildfile import BuildFile
from ensue.ninja.errors import NinjaError
from ensue.ninja.manifest import Edge
from ensue.ninja.options import Options
from ensue.ninja.tasks import Style, Translator
from ensue.plan.stored import Plan, write_plan


def parts_for(build_file: BuildFile, parts: Parts) -> Parts:
    """Return the parts of a run whose tasks come from a build file."""
    return parts._replace(frontend=lambda hosts: NinjaFrontend(build_file, hosts), pools=build_file.pools)


class NinjaFrontend:
    def __init__(self, build_file: BuildFile, hosts: Hosts) -> None:
        self._file, self._folders = build_file, folder.Folders()
        options, is_traced = build_file.options, not hosts.observer.probe.untraced_because()
        self._style = Style(is_traced, options.keep_depfiles, options.keep_rspfiles)
        self._writers = sorted(turns.learned().writers.values())

    def identity(self) -> object:
        folders = self._folders.root, self._folders.source
        return "ninja", sorted(self._file.digests.items()), tuple(self._style), self._writers, folders

    def make_plan(self, path: str) -> Planning:
        translator = Translator(self._file.manifest, self._file.generators, self._style)
        write_plan(path, translator.specs(self._default_edges(), self._writers), {}, {})
        signatures = self._file.signatures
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
    options = Options()
    options.build_file = folder.marked_build_file()
    try:
        build_file = BuildFile(options, warn=lambda _: None)
        build_file.load_present_dyndeps()
    except NinjaError as error:
        raise Mistake(error.message) from None
    return parts_for(build_file, parts)
