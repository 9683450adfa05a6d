"""One call of `ensue-ninja` that builds: first the build file, then any dyndep files, and then the targets."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection

from ensue.certificate.check import Check, read_head
from ensue.engine.build import Build
from ensue.engine.events import Request
from ensue.ninja import advice, direct, generators, targets, turns
from ensue.ninja.buildfile import BuildFile, Goals
from ensue.ninja.buildlog import BuildLog
from ensue.ninja.errors import BuildStopped, NinjaError
from ensue.ninja.listener import NinjaListener
from ensue.ninja.runner import Runner
from ensue.records import Outcome

_MOST_REGENERATIONS = 100


class Driver:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._options, self._status = runner, runner.options, runner.status

    def run(self, call: bytes, check: Check | None) -> None:
        """`call` names the certificate, and `check` is what differs from it. Raises NinjaError and BuildStopped."""
        build_file = self._current_build_file()
        if build_file is None:
            return
        with self._runner.reporting(build_file) as listener:
            goals = build_file.goals or self._find_goals(build_file, listener)
            if goals.chores:  # A call that finds its usual certificate idle would end before it came to these.
                call += b" before chores"
            if goals.chores or self._runner.worked:
                head = read_head(call)
                check = Check(head) if head else None
            # The certificate answers for the whole call, so it must also cover what leads to the build file.
            commands = list(dict.fromkeys(build_file.upstream.commands + goals.commands))
            self._build(build_file, listener, goals._replace(commands=commands), call, check)
        direct.build([build_file.edge(name) for name in goals.chores], self._options, self._status)
        if not listener.worked and not goals.chores:
            self._status.no_work()
        outcomes = Counter(self._runner.worked.values())
        self._status.statistics(outcomes[Outcome.EXECUTED] + len(goals.chores), outcomes[Outcome.FROM_CACHE])

    def _current_build_file(self) -> BuildFile | None:
        """Read the build file, and make it again for as long as that changes it. None ends a dry run."""
        options = self._options
        for _ in range(_MOST_REGENERATIONS):
            build_file = BuildFile(options, self._status.warning)
            try:
                with self._runner.reporting(build_file) as listener:
                    self._build(build_file, listener, build_file.upstream)
                has_generated = generators.update(build_file, self._runner)
            except BuildStopped as stopped:
                raise NinjaError(f"rebuilding '{options.build_file}': {stopped}") from None
            if has_generated and options.dry_run:
                return None
            if not has_generated or not build_file.has_changed():
                return build_file
        raise NinjaError(
            f"manifest '{options.build_file}' still dirty after {_MOST_REGENERATIONS} tries, "
            "perhaps system time is not set"
        )

    def _find_goals(self, build_file: BuildFile, listener: NinjaListener) -> Goals:
        """Build and load the dyndep files that the targets need, and return what the targets then need."""
        manifest, is_dry_run = build_file.manifest, self._options.dry_run
        wanted = targets.resolve(manifest, self._options.targets)
        goals, has_dyndeps = build_file.goals_for(wanted), False
        while manifest.pending_dyndeps:
            ready = targets.ready_dyndeps(manifest, targets.needed_edges(manifest, wanted))
            if not ready:
                break
            has_dyndeps = True
            listener.expect(goals.commands)
            self._build(build_file, listener, build_file.goals_for(ready))
            if is_dry_run and not all(map(os.path.exists, ready)):
                break
            try:
                for path in ready:
                    build_file.load_dyndep(path)
            except NinjaError as error:
                if listener.worked:
                    raise BuildStopped(error.message, 1) from None
                raise
            goals = build_file.goals_for(wanted)
        if not has_dyndeps and not is_dry_run:
            build_file.store(goals)
        return goals

    def _build(
        self,
        build_file: BuildFile,
        listener: NinjaListener,
        goals: Goals,
        call: bytes = b"",
        check: Check | None = None,
    ) -> None:
        if not goals.commands:
            return _check_sources(goals, ())
        is_dry_run = self._options.dry_run
        if self._redo_suspects(build_file, listener, goals):
            check = None
        with self._runner.opened(build_file, listener, Request(), b"" if is_dry_run else call, check) as build:
            _check_sources(goals, build.certified)
            listener.withdraw(build.certified)
            if not is_dry_run:
                _take_over_from_ninja(build, build_file, goals.commands)
            try:
                self._runner.perform(build, listener, goals.commands)
            finally:  # A clash may be why an edge has failed.
                for path, writers in turns.learn(build.project, listener.writers):
                    first, second = map(build_file.edge, writers[:2])
                    self._status.warning(advice.on_clash(path, first, second))
                listener.writers.clear()
        if self._redo_suspects(build_file, listener, goals):
            self._build(build_file, listener, goals, call)

    def _redo_suspects(self, build_file: BuildFile, listener: NinjaListener, goals: Goals) -> bool:
        """Run again, in turn, those goals that wrote one file at the same time. Their cached results are replaced."""
        suspects = set(turns.learned().suspects)
        names = [name for name in goals.commands if name in suspects] if suspects else []
        if not names or self._options.dry_run:
            return False
        with self._runner.opened(build_file, listener, Request(force=True)) as build:
            self._runner.perform(build, listener, names)
        turns.clear_suspects(names)
        return True


def _check_sources(goals: Goals, certified: Collection[str]) -> None:
    for path, needed_by in goals.sources.items():
        if needed_by not in certified and not os.path.exists(path):
            raise targets.missing_source(path, needed_by or None)


def _take_over_from_ninja(build: Build, build_file: BuildFile, names: list[str]) -> None:
    """Move what Ninja itself has made to the trash, since it needs no rescue, and tell Ninja that it is gone."""
    log = BuildLog(build_file.builddir)
    if not log.entries:
        return
    workspace, declared = build.workspace, build.project.graph.producers.files
    edges = [build_file.edge(name) for name in names if name not in build.certified]
    for edge in edges:
        for path in edge.all_outputs():
            if path in declared and log.made_by_ninja(path, edge) and not build.project.ownership.current_claim(path):
                workspace.remover.throw_away(path, "ninja")
                workspace.has_trashed = True
    workspace.remover.take_moves()
    log.disown(path for edge in edges for path in edge.all_outputs())
