"""The executor for this machine, with the tasks that the user attends to: interactive ones, debugging and services."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import Protocol

from ensue.engine import waits
from ensue.engine.check import Checker
from ensue.engine.events import Request, ServiceChange
from ensue.engine.executor import Execution, ExecutorParts, LocalExecutor
from ensue.engine.schedule import value_of_none
from ensue.engine.shared_cores import JobserverCapacity, local_capacity
from ensue.engine.waits import Steps
from ensue.execute import terminal
from ensue.execute.job import Job, Report, Site
from ensue.execute.pool import Pool
from ensue.plan.task import Task, TaskState


class Services(Protocol):
    """Keeps services alive from one run to the next, as `--watch` does."""

    def keep_running(self, name: str, basis: object, site: Site, job: Job) -> Steps[ServiceChange]:
        """Start a service, unless it is running on an equal basis."""


class ForegroundExecutor(LocalExecutor):
    def __init__(
        self,
        parts: ExecutorParts,
        checker: Checker,
        pool: Pool,
        backlog: Callable[[], int],
        request: Request,
        services: Services | None,
        may_serve_jobs: bool,
    ) -> None:
        super().__init__(parts, checker, pool, backlog)
        self._request, self._services = request, services
        self.capacity = local_capacity(parts.project.settings.jobs, may_serve_jobs)
        if isinstance(self.capacity, JobserverCapacity):
            pool.site = pool.site._replace(jobserver=self.capacity.server.descriptors)
        self.capacity.most_load = request.most_load

    def close(self) -> None:
        super().close()
        if isinstance(self.capacity, JobserverCapacity):
            self.capacity.close()

    @cached_property
    def _device(self) -> str:
        return terminal.device()

    def execute(self, task: Task, job: Job) -> Steps[Execution]:
        options = task.spec.options
        # An edge of Ninja's console pool does without a terminal where there is none, or its output is redirected.
        if options.interactive and (not options.lenient or (self._device and os.isatty(1))):
            return self._on_the_terminal(task, job)
        if options.service:
            if self._services:
                return self._as_a_service(task, job, self._services)
            self._parts.workspace.remove_logs(task.name)
            self._name_who_waits_for(task)
        if job.kind == "function":
            return super().execute(task, job._replace(prompt=self._device))
        if isinstance(self.capacity, JobserverCapacity):
            job = job._replace(env=self.capacity.offer(job.env, options))
        if self._parts.listener.shows_colour and _gets_colour(task, job):
            job = job._replace(colour=True)
        return super().execute(task, job)

    def _name_who_waits_for(self, service: Task) -> None:
        for task in self._parts.project.graph.loaded.values():
            if task.state is TaskState.BLOCKED and service.name in task.needs:
                self._parts.listener.say(
                    f"'{task.name}' waits until the service '{service.name}' has ended; with --watch it would run "
                    "once that has started"
                )

    def _on_the_terminal(self, task: Task, job: Job) -> Steps[Execution]:
        from ensue.execute.relay import Relay

        debug = self._request.debug
        if not self._device and not debug:
            return self._unstarted("it is interactive, but Ensue is not in the foreground of a terminal; run it there")
        if debug:
            job = job._replace(post_mortem=debug.post_mortem, profile=debug.profile)
        turn = terminal.Turn(self._device)
        try:
            while not turn.take():
                yield waits.Pause()
                if self._parts.is_stopping():
                    return self._unstarted("stopped")
            self._parts.listener.step_aside()
            with Relay() as relay:
                # What was typed and shown there is in no key and no log, so the result is not stored.
                job = job._replace(terminal=relay.path, refusal=job.refusal or "it ran on a terminal")
                return (yield from super().execute(task, job))
        finally:
            turn.close()

    def _unstarted(self, why: str) -> Execution:
        return Execution(Report(1, 0.0, why), self._host_name)

    def _as_a_service(self, task: Task, job: Job, services: Services) -> Steps[Execution]:
        """The task succeeds once the service is started. The key does not cover what it only runs after."""
        graph = self._parts.project.graph
        earlier = [graph[graph.names[ident]].final_result.origin for ident in task.spec.options.after]
        basis = self.checker.declaration(task).key, earlier
        reply = {}
        if job.kind == "function":
            job = job._replace(source=self._parts.hosts.job_source())
            reply = {"done": True, "value": tuple(value_of_none()), "file": ""}
        change = yield from services.keep_running(task.name, basis, self._pool.site, job)
        self._parts.listener.service_changed(task, change)
        return Execution(Report(0, 0.0, "", reply), self._host_name)


def _gets_colour(task: Task, job: Job) -> bool:
    from ensue.execute.colour import names_a_compiler

    # An escape sequence in the middle of a secret would keep it from being masked.
    has_secret = any(variable.secret for variable in task.spec.variables)
    return not job.merged and not has_secret and names_a_compiler(job)
