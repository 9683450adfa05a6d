"""The executor whose tasks run on Dask's workers."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable

from ensue import paths, variables
from ensue.cluster import protocol, slurm_settings
from ensue.cluster.connection import Connection, Lost, Worker
from ensue.cluster.execution import Cluster, RemoteExecution, SlotMemory
from ensue.cluster.probe import ClusterProbe
from ensue.cluster.protocol import Session
from ensue.cluster.resources import ClusterCapacity, Growth, Placement
from ensue.cluster.slurm import Slurm
from ensue.engine import waits
from ensue.engine.check import Checker
from ensue.engine.executor import Execution, ExecutorParts
from ensue.engine.waits import Steps
from ensue.errors import EnsueError, Mistake
from ensue.execute.job import Job, Report
from ensue.fingerprint.files import Files
from ensue.formats import frames, labels
from ensue.observe.observer import Observer
from ensue.plan.task import Task
from ensue.records import Manifest
from ensue.settings import SLURM
from ensue.spec import Resources

_LOOK_FOR_WORKERS = 0.05  # Seconds.


class ClusterExecutor:
    def __init__(self, parts: ExecutorParts, address: str) -> None:
        """This waits for a first worker, since keys depend on what workers have."""
        project, settings = parts.project, parts.project.settings
        if not settings.trace and not settings.shared_disk:
            raise Mistake("with the setting trace off, workers cannot tell which files a task needs; set shared_disk")
        self._parts, self._project = parts, project
        if settings.shared_disk:
            frames.replace(protocol.marker_of(project.run), b"")
        limits = project.history.path, settings.grace, settings.ignore, settings.by_mtime
        session = Session(project.run, project.root, bool(settings.shared_disk), *limits, _python_path(project.root))
        self._connection = connection = Connection(session, parts.listener.say)
        self._slurm: Slurm | None = None
        self._is_waiting = False
        try:
            if address == SLURM:
                self._start_slurm()
            else:
                self.capacity = ClusterCapacity(connection, settings.jobs, None)
                connection.do(connection.connect(address)).result()
            self._facts = self._workers()[0].facts
        except BaseException:
            self.close()
            raise
        probe = ClusterProbe(project, connection, self._facts, self._workers)
        probe.machine.code_digest = parts.hosts.code_digest
        self.checker = Checker(Observer(project, probe), parts.hosts)
        contents = Files() if settings.by_mtime else project.files
        self._cluster = Cluster(parts, connection, self.checker.observer, contents)
        self._slots: dict[tuple[Worker, int], SlotMemory] = {}

    def _start_slurm(self) -> None:
        connection, settings = self._connection, self._project.settings
        chosen = slurm_settings.read(settings.slurm)
        self.capacity = ClusterCapacity(connection, settings.jobs, Growth(chosen.max_jobs, chosen.cores))
        self._slurm = Slurm(chosen, bool(settings.shared_disk), connection, self.capacity, self._parts.listener.say)
        connection.do(self._slurm.start()).result()

    def accepts(self, task: Task) -> bool:
        options = task.spec.options
        if any(one.name in variables.PRIVATE for one in task.spec.variables):  # Ensue's own credentials never travel.
            return False
        if self._slurm and options.submitter:  # It asks for a job of its own.
            return False
        # Without a trace, nothing shows which files a task needs. And tools tie their state to its path.
        return bool(self._project.settings.shared_disk) or (options.trace and not options.state)

    def execute(self, task: Task, job: Job) -> Steps[Execution]:
        placement, execution, ticket = None, None, object()
        try:
            placement = yield from self._wait_for_room(task, job, ticket)
            memory = self._slots.setdefault((placement.worker, placement.slot), SlotMemory())
            execution = RemoteExecution(self._cluster, task, job, placement, memory)
            return (yield from execution.steps())
        except (EnsueError, OSError) as error:
            was_lost = isinstance(error, Lost)
            if was_lost and placement:
                del self._slots[placement.worker, placement.slot]
            ending = "stopped" if self._parts.is_stopping() else self._connection.broken or str(error)
            report = Report(1, 0.0, ending)
            if execution:
                report = report._replace(logged=execution.logged, interventions=execution.sender.interventions())
            return Execution(report, placement.worker.facts.host if placement else "", was_lost=was_lost)
        finally:
            self.capacity.leave(ticket, placement)

    def _wait_for_room(self, task: Task, job: Job, ticket: object) -> Steps[Placement]:
        options = task.spec.options
        wanted = Resources() if options.submitter else Resources(job.cpus, options.memory, options.gpus or 0)
        suits = self._hardware_test(task)
        while True:
            if self._parts.is_stopping() or self._connection.broken:
                raise EnsueError(self._connection.broken)
            if obstacle := self.capacity.obstacle(wanted):
                raise EnsueError(obstacle)
            large_enough = self.capacity.candidates(wanted)
            workers = [worker for worker in large_enough if suits(worker)]
            if large_enough and not workers:
                raise EnsueError(
                    "its key names the first worker's processor or device, and no worker with room for it has the "
                    "same; run it on workers that are alike"
                )
            self._mind_absent_workers()
            if placement := self.capacity.place(ticket, wanted, workers):
                return placement
            yield waits.Pause()

    def _hardware_test(self, task: Task) -> Callable[[Worker], bool]:
        """A key may name the first worker's processor or device. The task must then run on one like it."""
        first = self._facts

        @functools.cache
        def manifest() -> Manifest:
            return self.checker.declaration(task).manifest

        def suits(worker: Worker) -> bool:
            if worker.facts.processor != first.processor and labels.PROCESSOR in manifest():
                return False
            return worker.facts.device == first.device or labels.DEVICE not in manifest()

        return suits

    def _workers(self) -> list[Worker]:
        """Return the workers, once there is one. There may be none if the run is being stopped."""
        while not (workers := self._connection.workers) and not self._parts.is_stopping():
            if self._connection.broken or self.capacity.shortage:
                raise EnsueError(self._connection.broken or self.capacity.shortage)
            self._mind_absent_workers()
            time.sleep(_LOOK_FOR_WORKERS)
        return workers

    def _mind_absent_workers(self) -> None:
        """Call this while waiting for a worker."""
        connection, listener = self._connection, self._parts.listener
        was_waiting, self._is_waiting = self._is_waiting, not connection.workers
        if self._is_waiting and not was_waiting and self._slurm:
            listener.say("waiting for SLURM to start a worker")
        elif self._is_waiting and not was_waiting:
            listener.say(f"waiting for a worker to join {connection.address}")
            connection.do(connection.ask_for_a_worker())
        if self._is_waiting:
            listener.printed(b"")  # This makes the display show what has been said.

    def stop(self, at_once: bool) -> None:
        self._connection.stop(at_once)

    def close(self) -> None:
        connection, slurm = self._connection, self._slurm
        if slurm:
            connection.do(slurm.close()).result()
        connection.leave()
        if slurm:
            connection.finish(slurm.stop_scheduler())
        connection.close()


def _python_path(root: str) -> list[str]:
    """Return the entries of the caller's PYTHONPATH that are the project's own."""
    entries = [paths.normal(entry, root) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return [entry for entry in entries if paths.inside(entry) and not paths.under(os.path.abspath(entry), sys.prefix)]
