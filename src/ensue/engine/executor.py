"""Where a task's process runs."""

import os
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ensue import machine
from ensue.engine.check import Checker
from ensue.engine.events import Listener
from ensue.engine.resources import Capacity, LocalCapacity
from ensue.engine.waits import Steps
from ensue.execute.job import Job, Report
from ensue.execute.pool import Pool
from ensue.frontends.hosts import Hosts
from ensue.observe.imports import Inherited, inherited_from
from ensue.plan.task import Task
from ensue.project.context import Project
from ensue.project.workspace import Workspace


class Execution(NamedTuple):
    """What came of running a job. Its files are in the project by now."""

    report: Report
    host: str  # The name of the machine.
    inherited: Inherited | None = None  # For a function.
    was_lost: bool = False  # The machine went away, through no fault of the task's. It is to start again.


class Executor(Protocol):
    checker: Checker  # It judges observations on the machine where this executor runs tasks.

    @property
    def capacity(self) -> Capacity: ...

    def accepts(self, task: Task) -> bool: ...

    def execute(self, task: Task, job: Job) -> Steps[Execution]:
        """Run a job, for which the task holds a reservation."""

    def stop(self, at_once: bool) -> None: ...

    def close(self) -> None: ...


class ExecutorParts(NamedTuple):
    """What an executor is made from."""

    project: Project
    workspace: Workspace
    hosts: Hosts
    listener: Listener
    is_stopping: Callable[[], bool]


class LocalExecutor:
    def __init__(self, parts: ExecutorParts, checker: Checker, pool: Pool, backlog: Callable[[], int]) -> None:
        """`backlog` tells how many tasks are waiting to run."""
        self._parts, self.checker, self._pool, self._backlog = parts, checker, pool, backlog
        self.capacity = LocalCapacity(parts.project.settings.jobs)
        self._host_name = os.uname().nodename
        self._has_run_untraced = False

    def accepts(self, task: Task) -> bool:
        return True

    def execute(self, task: Task, job: Job) -> Steps[Execution]:
        if not job.traced and not self._has_run_untraced:
            self._before_first_untraced()
        if len(self._pool) + 1 + self._backlog() < machine.cores():
            job = job._replace(spin=True)
        if job.kind == "command":
            return Execution((yield self._pool.submit(job, None)), self._host_name)
        hosts = self._parts.hosts
        imported = None if job.wrap or job.terminal else hosts.imported(job.traced)
        if imported and imported.can_fork:
            return Execution((yield self._pool.submit(job, imported.host)), self._host_name, imported.inherited)
        # The function imports the build file by itself.
        report: Report = yield self._pool.submit(job._replace(source=hosts.job_source()), None)
        of_import = report.trace._replace(phases={**report.trace.phases, "task": {}})
        return Execution(report, self._host_name, inherited_from(self.checker.observer, of_import))

    def _before_first_untraced(self) -> None:
        from ensue.execute import bytecode

        self._has_run_untraced = True
        probe = self.checker.observer.probe
        for path in bytecode.all_stale(probe.machine.places):
            self._parts.workspace.remover.remove_derived(path)
        if probe.untraced_because() and not probe.is_nested():
            self._parts.listener.say(
                f"tasks are not traced ({probe.untraced_because()}), so only declared inputs, depfiles, programs and "
                "the files that Python opens count"
            )

    def stop(self, at_once: bool) -> None:
        self._pool.stop(at_once)

    def close(self) -> None:
        self._pool.close()
