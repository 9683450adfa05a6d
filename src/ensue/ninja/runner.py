"""Takes edges through the engine, as Ninja's flags ask. One call may need several runs of the engine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from ensue import settings
from ensue.certificate.check import Check
from ensue.engine.build import Build, Parts
from ensue.engine.events import Dependencies, Listener, Mode, Request
from ensue.ninja import folder, frontend
from ensue.ninja.buildfile import BuildFile
from ensue.ninja.errors import BuildStopped
from ensue.ninja.listener import INTERRUPTED, NinjaListener
from ensue.ninja.options import Options, default_jobs
from ensue.ninja.status import StatusPrinter
from ensue.records import Outcome
from ensue.settings import Settings

_UNLIMITED_JOBS = 256  # For -j0. Each job that runs has a process of its own to trace it.

MakeBuild = Callable[[Settings, Request, Listener, Parts], Build]


class Runner:
    def __init__(self, options: Options, status: StatusPrinter, make_build: MakeBuild, parts: Parts) -> None:
        self.options, self.status, self._make_build, self._parts = options, status, make_build, parts
        self.worked: dict[str, Outcome] = {}  # The edges that this call has not found up to date.

    @contextlib.contextmanager
    def reporting(self, build_file: BuildFile) -> Iterator[NinjaListener]:
        """The runs that share a listener appear as one build, with one count of edges."""
        listener = NinjaListener(build_file, self.status)
        self.status.build_started()
        try:
            yield listener
        finally:
            self.status.build_finished()
            listener.advise()

    @contextlib.contextmanager
    def opened(
        self,
        build_file: BuildFile,
        listener: NinjaListener,
        request: Request,
        call: bytes = b"",
        check: Check | None = None,
        dependencies: Dependencies | None = None,
        is_local: bool = False,
    ) -> Iterator[Build]:
        """`call` names the certificate, and `check` is what differs from it. `is_local` leaves a cluster out."""
        options, chosen = self.options, self._settings()
        folder.mark(build_file.path)
        request = request._replace(
            mode=Mode.DRY if options.dry_run else Mode.RUN,
            keep_going=True,
            most_failures=options.most_failures,
            most_load=options.most_load,
            just_run=frozenset(self.worked).difference(build_file.generators),
        )
        parts = frontend.parts_for(build_file, self._parts._replace(dependencies=dependencies))
        with self._make_build(chosen._replace(cluster="") if is_local else chosen, request, listener, parts) as build:
            listener.stop = build.stop
            yield build.open(call, check)

    def perform(self, build: Build, listener: NinjaListener, names: list[str]) -> None:
        """Bring some edges up to date. Raises BuildStopped."""
        listener.expect(name for name in names if name not in build.certified)
        build.perform(names)
        self.worked |= listener.worked
        if build.is_stopping:
            raise BuildStopped("interrupted by user", INTERRUPTED)
        if listener.failures:
            raise BuildStopped(self._cause(len(listener.failures)), listener.failures[-1])

    def _cause(self, failures: int) -> str:
        allowed = self.options.most_failures
        if allowed == 0 or failures < allowed:
            return "cannot make progress due to previous errors"
        return "subcommand failed" if allowed == 1 else "subcommands failed"

    def _settings(self) -> Settings:
        found, jobs = settings.load(os.getcwd()), self.options.jobs
        found = found._replace(cluster=self.options.cluster or found.cluster)
        if jobs is None and "--jobserver" in os.environ.get("MAKEFLAGS", ""):
            return found  # The engine joins it, unless a setting gives a number of jobs.
        if jobs is None:
            return found._replace(jobs=found.jobs or default_jobs())
        return found._replace(jobs=jobs or _UNLIMITED_JOBS)
