"""A run whose tasks execute on Dask."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ensue import paths
from ensue.cluster.address import checked
from ensue.cluster.errand import Errand, Steps
from ensue.cluster.link import Link, Worker
from ensue.cluster.seats import Seats
from ensue.cluster.terms import Stay, lock_name
from ensue.cluster.world import ClusterManifests, ClusterReader, ClusterWorld
from ensue.engine.execution import Execution
from ensue.engine.graph import Node
from ensue.engine.harvest import Reader
from ensue.engine.locks import Locks
from ensue.engine.planner import Imported, Planner
from ensue.engine.session import Session
from ensue.errors import EnsueError
from ensue.execute.job import Job, Report, Site
from ensue.execute.pool import Pool
from ensue.fingerprint.certificate import Check
from ensue.fingerprint.files import Files
from ensue.formats import frames
from ensue.trace.tracer import refusal

Running = tuple[Node, Steps, Callable[[Report], None]]


class SharedLocks(Locks):
    """A task of a run that was killed may still be writing, from a worker."""

    def take(self, task: str) -> bool:
        if task[0] != "\0" and self.is_held(lock_name(task)):
            return False
        return super().take(task)


class HomePlanner(Planner):
    _source: tuple[object, dict[str, Any]] | None = None

    def source(self) -> dict[str, Any]:
        """Every function's job has this, in case its lane needs it. As for a local host, it is worked out once."""
        graph = getattr(self._world, "graph", None)
        if self._source is None or self._source[0] is not graph:
            self._source = graph, super().source()
        return self._source[1]


class Errands(Pool):
    """Runs the planner's jobs here, as any pool does, and resumes errands."""

    def __init__(self, site: Site, session: ClusterSession) -> None:
        super().__init__(site, session.locks.descriptor)
        self._session = session
        self._answered: deque[tuple[Running, Future[Any]]] = deque()  # the link's thread adds to it
        self._paused: list[Running] = []

    def later(self, running: Running) -> None:
        self._paused.append(running)
        self.wake()

    def _resume(self, running: Running, future: Future[Any] | None = None) -> None:
        def answered(done: Future[Any]) -> None:
            self._answered.append((running, done))
            self.wake()

        (node, steps, then), world = running, self._session.world
        world.viewer, world.deps = node, node.deps
        try:
            error = future and future.exception()
            wait = steps.throw(error) if error else steps.send(future and future.result())
        except StopIteration as end:
            return then(end.value)
        if wait is None:
            self._paused.append(running)
        else:
            wait.add_done_callback(answered)

    def wait(self, seconds: float) -> None:
        super().wait(seconds)
        self._session.seats.recount()
        while self._answered:
            self._resume(*self._answered.popleft())
        paused, self._paused = self._paused, []
        for running in paused:
            self._resume(running)

    def stop(self, at_once: bool) -> None:
        self._session.link.stop(at_once)


class ClusterSession(Session):
    world: ClusterWorld
    manifests: ClusterManifests
    pool: Errands

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        settings, request, listener = self.settings, self.request, self.listener
        if settings.shared_disk:
            self.locks.close()
            self.locks = SharedLocks()
        self.pool.close()
        self.pool = Errands(self.pool.site, self)
        # The build file is imported here for the plan, so the plan rests on this machine's files.
        self.world.home = home = super().new_world()
        home.code = self.world.code
        self.planner = HomePlanner(home, Reader(home), self.pool, settings, request, listener)
        self.reader = ClusterReader(self.world)
        self._importer = Planner(self.world, self.reader, self.pool, settings, request, listener)
        self.contents = Files() if settings.by_mtime else self.files
        self.hosts: dict[tuple[Worker, int, bool], Imported] = {}  # by lane, and whether it is traced
        self.imports_need: set[str] = set()
        self.private: list[str] = []  # digests of what tasks with secrets have made
        self._waiting = False
        options = settings.shared_disk, settings.grace, settings.ignore, settings.by_mtime
        self.link = Link(
            checked(settings.cluster), Stay(self.run, self.root, *options, self._python_path()), listener.say
        )
        self.world.link, self.world.workers = self.link, self._workers

    def _python_path(self) -> list[str]:
        entries = [
            paths.normal(entry, self.root) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        return [
            entry for entry in entries if paths.inside(entry) and not paths.under(os.path.abspath(entry), sys.prefix)
        ]

    def new_world(self) -> ClusterWorld:
        return ClusterWorld(self.root, self.files, self.history, self.store, self.settings.ignore)

    def __exit__(self, *details: object) -> None:
        self.link.close(self.private)
        super().__exit__(*details)

    def open(self, call: bytes = b"", check: Check | None = None) -> Session:
        """No certificate is read or written: one lists this machine's files, and cannot see a worker's."""
        self.planner.traced = self.settings.trace and not refusal()
        self.planner.load()
        self.planner.check_params()
        return self

    def perform(self, instead_of_defaults: list[str] | None = None) -> None:
        if not hasattr(self, "seats"):
            self._connect()
        super().perform(instead_of_defaults)

    def _connect(self) -> None:
        """Commands that decide nothing, such as `list` and `clean`, work without the cluster."""
        if self.settings.shared_disk:
            frames.replace(f"{paths.STATE}/tmp/{self.run}-here", b"")
        self.link.do(self.link.connect()).result()
        if not (workers := self._workers()):
            raise EnsueError(self.link.broken)
        self.world.facts = workers[0].facts
        vars(self.world.places).update(workers[0].facts.places)
        self.manifests = ClusterManifests(self.world, lambda action: self.planner.code(action)[0], self.is_traced)
        self.capacity = self.seats = Seats(self.link, self.settings.jobs)

    def _workers(self) -> list[Worker]:
        while not (workers := self.link.workers) and not self.stopping and not self.link.broken:
            self.mind_the_workers()
            time.sleep(0.05)
        return workers

    def mind_the_workers(self) -> None:
        """Call while waiting for one."""
        if not self.link.workers and not self._waiting:
            self.listener.say(f"waiting for a worker to join {self.link.address}")
            self.link.do(self.link.ask_for_a_worker())
        self._waiting = not self.link.workers
        if self._waiting:
            self.listener.printed(b"")

    @property
    def untraced_because(self) -> str:
        return self.world.facts.untraced_because if self.settings.trace else "the setting trace is off"

    def is_traced(self, node: Node) -> bool:
        return not self.untraced_because and node.spec.options.get("trace", True)

    def has_idle_core(self) -> bool:
        return False  # for all that is known here

    def host_for(self, traced: bool) -> None:
        return None

    def learn(self, report: Report) -> Imported:
        """Work out what functions inherit from a worker's import of the build file."""
        self._importer.learn(imported := Imported(None, report))
        return imported

    def start(self, node: Node, job: Job, execution: Execution, then: Callable[[Report], None]) -> None:
        self.pool.later((node, Errand(self, node, job, execution).steps(), then))
