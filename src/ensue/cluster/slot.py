"""A process on a worker that runs one job at a time, with the same worker process and hosts as a local run has.

It has one thread, so it may fork. It ends when its agent does, once it has stopped its task.
"""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import socket
import sys

from ensue import paths
from ensue.cluster import protocol
from ensue.cluster.mirror import Mirror
from ensue.cluster.packing import Packer
from ensue.cluster.protocol import (
    DescribeWorker,
    FindNames,
    FindStates,
    Inputs,
    JobResult,
    Need,
    Order,
    Refusal,
    Resend,
    RunJob,
    Session,
    SlotLost,
)
from ensue.cluster.supply import Supply
from ensue.cluster.tools import Tools
from ensue.cluster.translate import Translation
from ensue.engine.collect import appears
from ensue.errors import EnsueError
from ensue.execute import pool
from ensue.execute.channel import Channel
from ensue.execute.job import Job, Report, Site
from ensue.execute.supply import SOCKET
from ensue.fingerprint import memo
from ensue.fingerprint.files import Files
from ensue.project.locks import Locks, worker_lock
from ensue.settings import Settings
from ensue.store.local import Store
from ensue.trace.calltable import Action

_LOOK_FOR_LOCK = 0.05  # Seconds.


class Slot:
    def __init__(self, agent: Channel, session: Session, folder: str, home: str) -> None:
        """`folder` is this slot's own, and `home` is what all the slots of the worker share from run to run."""
        self._agent, self._session, self._log = agent, session, f"{folder}/log"
        self._store = Store(f"{home}/cache", Settings().cache_size)
        self._kept_memo = f"{home}/signatures"  # The digests of the worker's tools.
        is_in_place = session.is_shared and appears(f"{session.root}/{protocol.marker_of(session.run)}")
        self._mirror = None if is_in_place else Mirror(f"{folder}/disk", session.root, self._store)
        root = self._mirror.real(session.root).rstrip("/") if self._mirror else session.root
        os.makedirs(folder, exist_ok=True)
        os.makedirs(f"{root}/{paths.STATE}", exist_ok=True)
        os.chdir(root)
        by_mtime = session.by_mtime
        self._site = Site(root, session.run, f"{home}/cache", by_mtime, session.grace, session.journal)
        if self._mirror:  # There, the project's files go by content.
            by_mtime = tuple(os.path.expanduser(one) for one in by_mtime if one.startswith(("/", "~")))
            self._site = self._site._replace(by_mtime=by_mtime, journal="", supplied=self._mirror.base)
            with contextlib.suppress(OSError):
                shutil.copy(self._kept_memo, memo.PATH)
        self._tools = Tools(session, Files(paths.matcher(by_mtime) if by_mtime else None), self._store)
        self._packer = Packer(self._store)
        self._locks = Locks(counts_as_a_run=False)  # The caller's run may still find itself alone, and tidy up.
        self._listeners = [socket.create_server(SOCKET, family=socket.AF_UNIX)] if self._mirror else []
        self._worker: pool.Slot | None = None
        self._hosts: dict[bool, pool.Host] = {}  # By whether they are traced.
        self._running: pool.Slot | None = None
        self._refusal = ""  # Why the running job gets no more files.
        self._epoch = 0

    def serve(self) -> None:
        while (request := protocol.receive(self._agent)) is not None:
            answer: object
            match request:
                case DescribeWorker():
                    answer = self._tools.facts(request, sees_project=self._mirror is None)
                case FindStates():
                    answer = self._tools.states(request)
                case FindNames():
                    answer = self._tools.names(request)
                case RunJob():
                    answer = self._run(request)
                case _:  # It was meant for a job that has ended.
                    continue
            with contextlib.suppress(ConnectionError):
                protocol.send(self._agent, answer)

    def close(self) -> None:
        if self._running:
            self._running.close()  # It stops the task, and on a shared disk journals what that has left.
        self._close_worker()
        for host in self._hosts.values():
            host.close()
        self._packer.discard_secrets()
        if self._mirror:
            with contextlib.suppress(OSError):
                self._tools.files.save()
                os.replace(memo.PATH, self._kept_memo)

    def _run(self, request: RunJob) -> JobResult | SlotLost:
        job = request.job
        if job.kind == "function" and not job.source and job.traced not in self._hosts:
            return SlotLost()  # An earlier process of this slot had imported the build file.
        self._refusal = ""
        try:
            self._check_absolute_inputs(request)
            return self._run_in_mirror(request, self._mirror) if self._mirror else self._run_in_place(request)
        except (EnsueError, OSError) as error:
            return JobResult(Report(1, 0.0, str(error)))

    def _check_absolute_inputs(self, request: RunJob) -> None:
        view = self._tools.view()
        for path, state in request.absolute_inputs.items():
            if view.content(path) != state:
                raise EnsueError(
                    f"its input {path} lies outside the project, and the worker has no such file with the same "
                    "content; copy it there, or reach it through a link in the project"
                )

    def _run_in_place(self, request: RunJob) -> JobResult:
        job, lock = self._localised(request.job), worker_lock(request.job.name)
        while job.name and not self._locks.take(lock):
            if select.select([self._agent], [], [], _LOOK_FOR_LOCK)[0]:
                return JobResult(Report(1, 0.0, "stopped"))
        try:
            report = self._execute(job, None)
        finally:
            self._locks.release(lock)
        translation = self._translation(request.job, job, report)
        return JobResult(report._replace(trace=translation.trace()), wrote_outside=translation.wrote_outside)

    def _run_in_mirror(self, request: RunJob, mirror: Mirror) -> JobResult:
        leftovers = [os.path.normpath(f"{mirror.root}/{path}") for path in request.job.leftovers]
        supply = Supply(mirror, leftovers, self._ask)
        if not supply.take(request.inputs):
            raise EnsueError(self._refusal)
        # The caller removes the old by-products. Ignored files are traced too, or they would never come back.
        job = self._localised(request.job)._replace(leftovers={}, ignore=[])
        report = self._execute(job, supply)
        if supply.left_the_project:  # The tracer takes what it saw outside the project for unchanged within an epoch.
            self._epoch += 1
        if self._refusal:
            report = report._replace(ending=self._refusal)
        translation = self._translation(request.job, job, report)
        return self._packer.pack(request, report, translation, mirror, supply)

    def _translation(self, sent: Job, job: Job, report: Report) -> Translation:
        is_ignored = paths.matcher(sent.ignore)
        values = {item for tag, item in job.results if tag == "file"}
        return Translation(
            job, report.trace, self._tools, self._mirror, lambda path: path in values or is_ignored(path)
        )

    def _localised(self, job: Job) -> Job:
        """Put this machine's paths into a job."""
        results = []
        for tag, item in job.results:
            if tag == "file" and (self._mirror or not os.path.isfile(item)):
                item = self._store.blob_path(os.path.basename(item))
            results.append((tag, item))
        env = dict(job.env)
        if carried := [os.path.abspath(entry) for entry in self._session.python_path]:
            env["PYTHONPATH"] = os.pathsep.join([*carried, *filter(None, [env.get("PYTHONPATH")])])
        if env.get("GOCACHE", "").startswith(f"{self._session.root}/{paths.TOOL_CACHES}/"):
            env["GOCACHE"] = os.path.abspath(os.path.relpath(env["GOCACHE"], self._session.root))
        return job._replace(log=self._log, results=results, env=env, epoch=f"{job.epoch} {self._epoch}", capture=False)

    def _execute(self, job: Job, supply: Supply | None) -> Report:
        if job.kind == "host":
            self._close_worker()  # It knows the old host.
            if old := self._hosts.pop(job.traced, None):
                old.close()
            self._hosts[job.traced] = pool.Host.start(self._site, job)
            running = self._hosts[job.traced].slot
            assert running
        else:
            if self._worker is None or not self._worker.pid:
                self._worker = pool.Slot(self._site, self._locks.descriptor)
            running = self._worker
            is_forked = job.kind == "function" and not job.source
            running.send(job, self._hosts[job.traced] if is_forked else None)
        self._running = running
        self._serve_job(running, supply)
        self._running = None
        return running.report()

    def _serve_job(self, running: pool.Slot, supply: Supply | None) -> None:
        """Pass on orders and fetch files, until the job's report is there."""
        clients: list[Channel] = []
        try:
            while True:
                sources: list[Channel | socket.socket] = [running.channel, self._agent, *self._listeners, *clients]
                ready = select.select(sources, [], [])[0][0]
                if ready is running.channel:
                    return
                if ready is self._agent:
                    self._receive()
                elif isinstance(ready, socket.socket):
                    clients.append(Channel(ready.accept()[0].detach()))
                elif supply and (question := ready.receive()):
                    with contextlib.suppress(ConnectionError):
                        ready.send(self._fetch(supply, question))
                else:
                    clients.remove(ready)
                    ready.close()
        finally:
            for client in clients:
                client.close()

    def _fetch(self, supply: Supply, question: tuple[str, Action, bool]) -> bool:
        try:
            return not self._refusal and supply.fetch(*question)
        except OSError as error:
            self._give_up(f"the worker could not take its files: {error.strerror}")
        except EnsueError as error:
            self._give_up(str(error))
        return False

    def _ask(self, question: Need | Resend) -> Inputs | None:
        """Ask the caller for files, and wait for them."""
        if not self._refusal:
            protocol.send(self._agent, question)
        while not self._refusal:
            if inputs := self._receive():
                return inputs
        return None

    def _receive(self) -> Inputs | None:
        """Take the agent's next message while a job is under way."""
        message = protocol.receive(self._agent)
        if message is None:
            sys.exit()
        if isinstance(message, Inputs):
            return message
        if isinstance(message, Refusal):
            self._give_up(message.why)
        elif message is Order.KILL or not self._running:
            self._give_up("stopped")
        else:
            self._tell(message)
        return None

    def _give_up(self, why: str) -> None:
        self._refusal = self._refusal or why
        self._tell(Order.KILL)

    def _tell(self, order: Order) -> None:
        if self._running:
            with contextlib.suppress(OSError):
                self._running.channel.send(order.value)

    def _close_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


def main() -> None:
    agent = Channel(int(sys.argv[1]))
    session, folder, home = protocol.receive(agent)
    try:
        with contextlib.closing(Slot(agent, session, folder, home)) as slot:
            slot.serve()
    finally:
        paths.remove_tree(folder)
