"""One call of `ensue-ninja` that builds: first the build file, then any dyndep files, and then the targets."""

from __future__ import annotations

import os
from collections.abc import Callable

from ensue import settings
from ensue.certificate.check import Check
from ensue.engine.build import Build, Parts
from ensue.engine.events import Listener, Mode, Request
from ensue.ninja import direct, folder, targets
from ensue.ninja.buildlog import BuildLog
from ensue.ninja.errors import BuildStopped, NinjaError
from ensue.ninja.frontend import BuildFile
from ensue.ninja.listener import INTERRUPTED, NinjaListener
from ensue.ninja.manifest import Edge
from ensue.ninja.options import Options, default_jobs
from ensue.ninja.status import StatusPrinter
from ensue.ninja.tasks import name_of
from ensue.settings import Settings

_MOST_REGENERATIONS = 100
_UNLIMITED_JOBS = 256  # For -j0. Each job that runs has a process of its own to trace it.

MakeBuild = Callable[[Settings, Request, Listener, Parts], Build]


class Driver:
    def __init__(self, options: Options, status: StatusPrinter, make_build: MakeBuild) -> None:
        self._options, self._status, self._make_build = options, status, make_build
        self._has_worked = False
        self._may_certify = not options.dry_run

    def run(self, call: bytes, check: Check | None) -> None:
        """`call` names the certificate, and `check` is what differs from it. Raises NinjaError and BuildStopped."""
        build_file = self._current_build_file()
        if build_file is None:
            return
        manifest = build_file.manifest
        wanted = targets.resolve(manifest, self._options.targets)
        for path in wanted:
            if path not in manifest.producers and not os.path.exists(path):
                raise targets.missing_source(path, None)
        edges = self._with_dyndeps(build_file, wanted)
        chores = direct.final_chores(manifest, [edge for edge in edges if edge not in build_file.generators])
        edges = [edge for edge in edges if edge not in chores]
        if self._may_certify and not chores:
            self._build(build_file, edges, call, check)
        else:
            self._build(build_file, edges)
        self._has_worked |= direct.build(manifest, chores, self._status, self._options.dry_run)
        if not self._has_worked:
            self._status.no_work()

    def _current_build_file(self) -> BuildFile | None:
        """Parse the build file, and make it again for as long as it is out of date. None ends a dry run."""
        options = self._options
        for _ in range(_MOST_REGENERATIONS):
            build_file = BuildFile(options.build_file, self._status.warning, options.phony_cycle_is_error)
            manifest, generators = build_file.manifest, build_file.generators
            if any(not edge.is_phony and edge not in generators for edge in build_file.upstream):
                self._may_certify = False  # One certificate cannot cover several builds.
            self._build(build_file, build_file.upstream)
            times = [os.stat(path).st_mtime_ns for path in manifest.files]
            try:
                has_generated = direct.build(manifest, generators, self._status, options.dry_run)
            except BuildStopped as stopped:
                raise NinjaError(f"rebuilding '{options.build_file}': {stopped}") from None
            if has_generated:  # It may be an edge that runs every time, such as CMake's check of its globs.
                self._may_certify = False
            if has_generated and options.dry_run and direct.is_due(manifest, generators[-1]):
                return None
            if times == [os.stat(path).st_mtime_ns for path in manifest.files]:
                return build_file
        raise NinjaError(
            f"manifest '{options.build_file}' still dirty after {_MOST_REGENERATIONS} tries, "
            "perhaps system time is not set"
        )

    def _with_dyndeps(self, build_file: BuildFile, wanted: list[str]) -> list[Edge]:
        """Build and load the dyndep files that the targets need, and return the edges that they then need."""
        manifest = build_file.manifest
        while True:
            edges = targets.needed_edges(manifest, wanted)
            ready = self._ready_dyndeps(build_file, edges)
            if not ready:
                return edges
            self._may_certify = False
            self._build(build_file, targets.needed_edges(manifest, ready))
            if self._options.dry_run and not all(map(os.path.exists, ready)):
                return edges
            try:
                for path in ready:
                    build_file.load_dyndep(path)
            except NinjaError as error:
                if self._has_worked:
                    raise BuildStopped(error.message, 1) from None
                raise

    def _ready_dyndeps(self, build_file: BuildFile, edges: list[Edge]) -> list[str]:
        """Return the pending dyndep files that can be built without the help of another."""
        manifest = build_file.manifest
        if not manifest.pending_dyndeps:
            return []
        waiting: set[Edge] = set()
        ready: dict[str, None] = {}
        for edge in edges:
            is_pending = edge.dyndep in manifest.pending_dyndeps
            if is_pending and manifest.producers.get(edge.dyndep) not in waiting:
                ready[edge.dyndep] = None
            if is_pending or any(manifest.producers.get(path) in waiting for path in edge.all_inputs()):
                waiting.add(edge)
        return list(ready)

    def _build(self, build_file: BuildFile, edges: list[Edge], call: bytes = b"", check: Check | None = None) -> None:
        manifest, options = build_file.manifest, self._options
        for edge in edges:
            for path in edge.all_inputs():
                if path not in manifest.producers and not os.path.exists(path):
                    raise targets.missing_source(path, name_of(edge))
        commands = [edge for edge in edges if not edge.is_phony and edge not in build_file.generators]
        if not commands:
            return
        if folder.is_cmake_check():
            self._has_worked |= direct.build(manifest, commands, self._status, options.dry_run)
            return
        folder.mark(build_file.path)
        listener = NinjaListener(manifest, self._status)
        mode = Mode.DRY if options.dry_run else Mode.RUN
        request = Request(mode=mode, keep_going=True, most_failures=options.most_failures)
        with self._make_build(self._settings(), request, listener, build_file.parts(Parts())) as build:
            listener.stop = build.stop
            build.open(call, check)
            if not options.dry_run:
                _take_over_from_ninja(build, BuildLog(manifest.builddir), commands)
            listener.expect(edge for edge in commands if name_of(edge) not in build.certified)
            self._status.build_started()
            try:
                build.perform([name_of(edge) for edge in commands])
            finally:
                self._status.build_finished()
        self._has_worked |= listener.has_worked
        if build.is_stopping:
            raise BuildStopped("interrupted by user", INTERRUPTED)
        if listener.failures:
            raise BuildStopped(self._cause(len(listener.failures)), listener.failures[-1])

    def _cause(self, failures: int) -> str:
        allowed = self._options.most_failures
        if allowed == 0 or failures < allowed:
            return "cannot make progress due to previous errors"
        return "subcommand failed" if allowed == 1 else "subcommands failed"

    def _settings(self) -> Settings:
        found, jobs = settings.load(os.getcwd()), self._options.jobs
        if jobs is None and "--jobserver" in os.environ.get("MAKEFLAGS", ""):
            return found  # The engine joins it, unless a setting gives a number of jobs.
        if jobs is None:
            return found._replace(jobs=found.jobs or default_jobs())
        return found._replace(jobs=jobs or _UNLIMITED_JOBS)


def _take_over_from_ninja(build: Build, log: BuildLog, edges: list[Edge]) -> None:
    """Move what Ninja itself has made to the trash, since it needs no rescue, and tell Ninja that it is gone."""
    if not log.entries:
        return
    workspace, declared = build.workspace, build.project.graph.producers.files
    for edge in edges:
        for path in edge.all_outputs():
            if path in declared and log.made_by_ninja(path, edge) and not build.project.ownership.current_claim(path):
                workspace.remover.throw_away(path, "ninja")
                workspace.has_trashed = True
    workspace.remover.take_moves()
    log.disown(path for edge in edges for path in edge.all_outputs())
