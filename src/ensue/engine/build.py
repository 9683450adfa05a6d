"""One run, from a request to its account. This wires the parts together, and they never call back into it."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ensue import paths, variables
from ensue.certificate.check import Check
from ensue.certificate.write import Certifier
from ensue.engine import adjust, housekeeping, targets, temporary
from ensue.engine.cache import Cache
from ensue.engine.check import Checker
from ensue.engine.context import Context
from ensue.engine.events import Dependencies, Listener, Mode, Request
from ensue.engine.executor import Executor, ExecutorParts
from ensue.engine.exposure import Exposure
from ensue.engine.foreground import ForegroundExecutor, Services
from ensue.engine.resources import Pools
from ensue.engine.schedule import Schedule
from ensue.engine.secrets import Secrets, masked
from ensue.engine.summary import LastRun, Summary, write_last_run
from ensue.engine.update import Pass, Updater
from ensue.engine.work import BuildWork
from ensue.errors import Mistake
from ensue.execute import environment
from ensue.execute.job import Result, Site
from ensue.execute.pool import Pool
from ensue.frontends.hosts import Hosts
from ensue.frontends.loader import Frontend, PlanLoader
from ensue.frontends.preloaded import NothingPreloaded, Preloaded
from ensue.frontends.python import PythonFrontend
from ensue.observe.bundles import BundleProbe
from ensue.observe.observer import Observer
from ensue.observe.view import Machine
from ensue.plan.task import TaskState
from ensue.project.context import Project
from ensue.project.workspace import Workspace
from ensue.reasons import Reason, Why
from ensue.settings import Settings

_MOST_PLANS = 5  # How often one run may plan anew because its own tasks have changed what the plan rests on.


class Parts(NamedTuple):
    """What varies from one kind of run to another."""

    frontend: Callable[[Hosts], Frontend] = PythonFrontend
    remote: Callable[[ExecutorParts], Executor] | None = None  # It is made only when a task is to be decided.
    preloaded: Preloaded = NothingPreloaded()
    dependencies: Dependencies | None = None
    pools: dict[str, int] = {}  # The sizes of the pools that the frontend's tasks name.
    services: Services | None = None  # Without this, a run waits for its services to end.


class _Loop:
    """Sleeps for the scheduler, and counts the user's requests to stop."""

    def __init__(self, pool: Pool, executors: list[Executor]) -> None:
        self.wait, self.wake, self.recall, self._executors = pool.wait, pool.wake, pool.recall, executors
        self.stops_asked = 0

    def ask_to_stop(self, *_: object) -> None:
        self.stops_asked += 1
        self.wake()

    def stop_tasks(self, at_once: bool) -> None:
        for executor in self._executors:
            executor.stop(at_once)

    @contextlib.contextmanager
    def taking_signals(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        before = {
            one: signal.signal(one, self.ask_to_stop) for one in numbers if signal.getsignal(one) != signal.SIG_IGN
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class Build:
    """Use it as a context manager: `open`, then `perform` or look around. The current folder must be the root."""

    def __init__(self, settings: Settings, request: Request, listener: Listener, parts: Parts | None = None) -> None:
        self.request, self.listener, self._parts = request, listener, parts or Parts()
        self._began, preloaded = time.monotonic(), self._parts.preloaded
        self.project = project = Project(settings, preloaded.history())
        self.workspace = Workspace(project, listener.say)
        self.cache = Cache(project, listener.say)
        here = Machine(project.root, project.files, variables.for_tasks(os.environ), settings.ignore)
        probe = BundleProbe(here, project, preloaded.untraced_because(), preloaded.bundles().values())
        observer = Observer(project, probe)
        limits = settings.by_mtime, settings.grace, project.history.path, settings.cache_size
        site = Site(project.root, project.run, settings.cache_dir, *limits)
        self._pool = pool = Pool(site, project.locks.descriptor, preloaded.spare())
        self.hosts = Hosts(observer, probe, pool, request.source, preloaded, listener.printed)
        here.code_digest = self.hosts.code_digest
        self.checker = Checker(observer, self.hosts)
        self.loader = PlanLoader(self._parts.frontend(self.hosts), self.checker.variables, preloaded)
        self._executor_parts = ExecutorParts(project, self.workspace, self.hosts, listener, lambda: self.is_stopping)
        # By hand, a plain `make` under Ninja or by itself runs one job at a time. So it does under their stand-ins.
        services, may_serve_jobs = self._parts.services, self._parts.frontend is PythonFrontend
        self._executors: list[Executor] = [
            ForegroundExecutor(
                self._executor_parts, self.checker, pool, self._backlog, request, services, may_serve_jobs
            )
        ]
        self._loop = _Loop(pool, self._executors)
        self._schedule: Schedule | None = None
        self._certifier = Certifier(b"", None)
        self.summary = Summary()
        self._planning = self._recording = 0.0
        self.chosen: dict[str, None] = {}  # The tasks that the targets name.
        self.answers: dict[str, Result] = {}  # Their results, if those are wanted.
        self.verdicts: dict[str, list[str]] = {}  # How each verified task differed.

    def __enter__(self) -> Build:
        return self

    def __exit__(self, raised: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        if self.request.mode is Mode.RUN and not self.summary.has_worked:
            trouble = masked(str(error) or "it was interrupted", self.context.secrets.common()) if error else ""
            paths.note_no_work(trouble)
        for executor in self._executors:
            executor.close()
        self.hosts.close()
        self.cache.close(wait=not self.is_stopping and raised is not KeyboardInterrupt)
        self.project.close()
        housekeeping.trim_cache(self.project)

    def clock(self) -> float:
        return time.monotonic() - self._began

    def _backlog(self) -> int:
        return self._schedule.backlog if self._schedule else 0

    @property
    def is_stopping(self) -> bool:
        return self._loop.stops_asked > 0

    @property
    def has_begun(self) -> bool:
        """Whether the targets have been found, and tasks were about to be decided."""
        return self._schedule is not None

    @property
    def certified(self) -> Collection[str]:
        """The tasks that a certificate has shown to be up to date. The listener hears nothing of them."""
        return self._certifier.covered

    def stop(self) -> None:
        """Stop as a first Ctrl-C would."""
        if not self.is_stopping:
            self._loop.ask_to_stop()

    @property
    def ok(self) -> bool:
        return not self.is_stopping and not self.summary.has_failures

    @property
    def context(self) -> Context:
        """What the stages get, for the plan in use."""
        base = environment.base(self.checker.observer.probe.machine.environment)
        secrets = Secrets(self.project.graph)
        exposure = Exposure(self.project, secrets, self.checker.observer.probe.machine)
        return Context(
            self.project, self.workspace, self.cache, self.hosts, secrets, exposure, self.request, self.listener, base
        )

    def open(self, call: bytes = b"", check: Check | None = None) -> Build:
        """Load or make the plan. With `call`, a certificate is kept; `check` is how things differ from the last."""
        # A certificate lists this machine's files, and cannot see a worker's.
        if not self._parts.remote and not self.checker.observer.probe.is_nested():
            self._certifier = Certifier(call, check)
        self.checker.variables.varying = self._certifier.varying
        self.loader.load(self._certifier.vouched_plan)
        is_traced_here = self.request.mode is Mode.RUN and self.project.settings.trace and not self._parts.remote
        if check and is_traced_here and not self.project.graph.plan.has_functions:
            self._pool.expect_work()
        if not self._certifier.narrow(self.checker.observer, pushes=self.cache.pushes):
            if self.loader.consulted is None and not self.loader.is_current():
                self.loader.load()
        self._planning = self.clock()
        return self

    def perform(self, instead_of_defaults: list[str] | None = None) -> None:
        """Bring the targets up to date."""
        if self._parts.remote and len(self._executors) == 1:
            self._executors.insert(0, self._parts.remote(self._executor_parts))
        is_verifying = self.request.mode is Mode.VERIFY  # That begins with a pass that makes what is missing.
        this_pass = Pass(Mode.RUN if is_verifying else self.request.mode, keeps_edits=is_verifying)
        with self._loop.taking_signals(), self._on_record(instead_of_defaults):
            self._until_settled(this_pass, instead_of_defaults)
            if is_verifying and self.ok:
                self._run_pass(self._start_over(this_pass)._replace(mode=Mode.VERIFY), instead_of_defaults)
            self._pool.dismiss()
        if self.request.mode is not Mode.DRY:
            with contextlib.suppress(OSError):
                self._write_up()
        elif self.is_stopping:  # Half an answer must not be acted on, and the request to stop must not be lost.
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def _on_record(self, instead_of_defaults: list[str] | None) -> Iterator[None]:
        if self.request.mode is Mode.DRY or not self.project.settings.history_runs:
            yield
            return
        began = self.clock()
        from ensue.engine.archive import Archiver

        archiver, status = Archiver(self.context, instead_of_defaults), "failed"
        self._recording = self.clock() - began
        try:
            yield
            if self.ok:
                status = "ok"
        finally:
            self.summary.rows()  # The summary line needs these too.
            ended = self.clock()
            archiver.finish(self.context, self.summary, "interrupted" if self.is_stopping else status, ended)
            self._recording += self.clock() - ended

    def _until_settled(self, this_pass: Pass, goals: list[str] | None) -> None:
        """Go over the graph again for as long as one pass has changed what another had relied on."""
        plans = 1
        while True:
            is_unsettled = self._run_pass(this_pass, goals)
            if this_pass.mode is not Mode.RUN or not self.ok:
                return
            if self.summary.has_worked and self._has_outdated_plan():
                plans += 1
                if plans > _MOST_PLANS:
                    raise Mistake(
                        "each run of the tasks changes files that the build file lists or tests for, so the plan "
                        "never settles; use glob(), which leaves out what tasks make"
                    )
            elif not is_unsettled:
                return
            this_pass = self._start_over(this_pass)

    def _has_outdated_plan(self) -> bool:
        """The build file may have listed or tested for what tasks make, or `glob` taken unknown outputs for sources."""
        consulted = self.loader.consulted
        if consulted is None:  # A certificate has vouched for the plan, and it knows on which paths that rests.
            is_in_doubt = self._certifier.has_plan_changed()
        else:
            is_in_doubt = self.checker.observer.has_changed(consulted) or self.loader.is_new
        return is_in_doubt and self.loader.is_outdated_by_tasks()

    def _start_over(self, this_pass: Pass) -> Pass:
        """Get ready to decide every task again, keeping the account of the work that is done."""
        self.summary.end_pass()
        self._certifier.forget()
        self.loader.load()
        return this_pass._replace(settled={*this_pass.settled, *(task.name for task in self.summary.decided)})

    def _goals(self, instead_of_defaults: list[str] | None) -> list[str]:
        project, request, plan = self.project, self.request, self.project.graph.plan
        if plan.goal:
            self.chosen = {project.graph.names[plan.goal]: None}
        else:
            names = [name for target in request.targets for name in targets.named(target, request.here, project)]
            self.chosen = dict.fromkeys(names)
        if request.debug:
            adjust.for_debugging(adjust.only_task(project.graph, list(self.chosen), "debug"), request.debug)
        if request.words:
            adjust.add_words(adjust.only_task(project.graph, list(self.chosen), "`-- WORD…`"), request.words)
        return (
            [project.ownership.planned_ancestor(name) for name in self.chosen]
            or instead_of_defaults
            or targets.defaults(request.here, project)
        )

    def _run_pass(self, this_pass: Pass, instead_of_defaults: list[str] | None) -> bool:
        """Decide every task that is wanted. Returns whether another pass is needed."""
        goals, context, certified = self._goals(instead_of_defaults), self.context, self._certifier.covered
        hears = [one for one in (self._certifier, self._parts.dependencies) if one]
        forced = set(self.chosen or goals).difference(this_pass.settled) if self.request.force else set()
        this_pass = this_pass._replace(chosen=self.chosen, vouches_for_all_but=self._certifier.vouches_for_all_but)
        updater = Updater(context, self._executors, this_pass, hears)
        sweeper = temporary.Sweeper(context, self.chosen, certified)
        work = BuildWork(context, updater, certified, forced, hears, self._executors[0].capacity.jobs, sweeper)
        self._schedule = schedule = Schedule(
            self.project.graph,
            work,
            self._loop,
            Pools(self.project.settings.resources | self._parts.pools),
            self.request.keep_going,
            self.clock,
            self.request.most_failures,
        )
        try:
            schedule.want(goals if self.request.values else certified.others_among(goals))
            schedule.run()
            if self.request.values and not self.is_stopping:
                self._gather_answers(schedule)
            sweeper.sweep(is_last=True)
        finally:
            self.summary.take(list(schedule.wanted.values()), self._certifier.untouched)
        self.verdicts = updater.verdicts
        if work.has_met_missing_dependency and not this_pass.settled:
            return True
        return work.has_redone_differently or bool(updater.runner.misled) or updater.runner.has_revealed_files

    def _gather_answers(self, schedule: Schedule) -> None:
        for name in self.chosen:
            task = self.project.graph.loaded.get(name)
            if not task or task.state is not TaskState.DONE or not task.final_result.is_usable:
                continue
            if task.parent and not task.shown_as(False) and len(self.chosen) > 1:
                continue
            if self.cache.result_of(task.final_result) is None:
                schedule.redo(task.source, Reason(Why.VALUE_LOST))
                schedule.run()
            if task.final_result.is_usable and (found := self.cache.result_of(task.final_result)):
                self.answers[name] = found

    def _write_up(self) -> None:
        project, summary = self.project, self.summary
        if summary.has_worked:
            params, chosen = self.request.source.params, list(self.chosen)
            loading = [(0.0, self._planning)]
            for began, seconds in self.hosts.late_imports:
                if began - self._began > self._planning:
                    loading.append((began - self._began, seconds))
            write_last_run(LastRun(project.run, self.clock(), summary.rows(), params, chosen, loading, self._recording))
        housekeeping.tidy_project(project, self.workspace, summary)
        if self._certifier.is_kept and self.ok and not project.history.is_shared and self.request.mode is Mode.RUN:
            consulted = self.loader.consulted
            if consulted is not None and self.checker.observer.has_changed(consulted) and not self.loader.is_current():
                return
            snapshot, plan = self.checker.variables.snapshot, self.loader.consulted
            self._certifier.write(
                self.checker.observer, summary.decided, plan, snapshot, self.answers, self.cache.pushes
            )
