"""Sees one job through: finds it a worker, sends its files, runs it until it lacks none, and brings back what it made.

This runs on the engine's thread. Whenever it must wait it yields a future, or None to be resumed a little later.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from ensue import paths
from ensue.cluster import parcels, transfer, variables
from ensue.cluster.arrival import Arrival
from ensue.cluster.findings import split
from ensue.cluster.link import Lost
from ensue.cluster.luggage import Luggage
from ensue.cluster.seats import Seat
from ensue.cluster.terms import Answer, Cargo, lock_name
from ensue.engine.execution import Execution, appears
from ensue.engine.graph import Node
from ensue.engine.history import History
from ensue.engine.machine import shape_of
from ensue.engine.manifest import inputs_of
from ensue.errors import EnsueError
from ensue.execute import environment
from ensue.execute.job import Job, Report
from ensue.fingerprint.files import FOLDER, MISSING
from ensue.formats import frames
from ensue.records import Value

if TYPE_CHECKING:
    from ensue.cluster.session import ClusterSession

Steps = Generator[Future[Any] | None, Any, Any]

_MOST_LOSSES = 3  # as Dask's own default: a task that kills its worker must not go on to kill them all
_MOST_RESENDS = 3
_FOR_EFFECTS = 16 << 20
_OWN_TO_EACH = variables.WORKERS & environment.WHERE_OR_WHO


class Stopped(Exception):
    pass


class Errand:
    def __init__(self, session: ClusterSession, node: Node, job: Job, execution: Execution) -> None:
        self._session, self._node, self._job, self._execution = session, node, job, execution
        self._world, self._link, self._shared = session.world, session.link, session.settings.shared_disk
        self._luggage = Luggage(self._world, session.contents)
        self._logged = False

    def steps(self) -> Steps:
        """Returns the report."""
        try:
            return (yield from self._until_not_lost())
        except (Stopped, EnsueError, OSError) as error:
            ending = "stopped" if self._session.stopping else self._link.broken or str(error)
            return Report(1, 0.0, ending, logged=self._logged)

    def _until_not_lost(self) -> Steps:
        session, losses = self._session, 0
        if not self._shared:
            self._guess()
        while True:
            seat = None
            try:
                while (seat := self._sit()) is None:
                    yield None
                return (yield from self._on(seat))
            except Lost as error:
                losses += 1
                why = str(error)
            finally:
                session.seats.leave(self, seat)
            if self._shared:
                yield from self._take_over()
            if losses == _MOST_LOSSES or session.stopping or self._link.broken:
                raise EnsueError(f"{why}, on the last of {losses} tries; it may need more memory than workers have")
            session.listener.say(f"'{self._node.name}' starts again: {why}")
            if self._shared:
                self._execution.clear()
                self._job = self._execution.job(self._job.results, self._job.cpus, [])._replace(log=self._job.log)

    def _take_over(self) -> Steps:
        """Wait until a lost worker's processes have stopped writing, and learn what they have left."""
        session, name = self._session, self._node.name
        while session.locks.is_held(lock_name(name)) and not session.stopping:
            yield None
        session.history.journal(name, History().left(name))

    def _sit(self) -> Seat | None:
        session, shape = self._session, shape_of(self._node.spec.options)
        if session.stopping or self._link.broken:
            raise Stopped
        if excess := session.seats.too_large(shape):
            raise EnsueError(f"it {excess}")
        hardware = session.manifests.hardware.get(self._node.name, {}).items()
        if (
            hardware
            and self._link.workers
            and not any(hardware <= w.facts.hardware.items() for w in self._link.workers)
        ):
            raise EnsueError("the workers with the processor or device in its key have gone; run it again")
        session.mind_the_workers()
        return session.seats.sit(self, shape, lambda worker: hardware <= worker.facts.hardware.items())

    def _guess(self) -> None:
        """Pack what the task declares, and what it asked for last time."""
        node, job, luggage, world = self._node, self._job, self._luggage, self._world
        if outside := next((path for path, _ in job.outputs if path[0] == "/"), None):
            raise EnsueError(
                f"its output {outside} has an absolute path, which on a worker is another place; make it relative to "
                "the project, or set shared_disk"
            )
        luggage.add([job.cwd, *job.kept, *job.covered])
        luggage.add(one for path, _ in job.outputs for one in (path, *paths.parents(path)))
        for _, path, _ in inputs_of(node, world):
            luggage.add_tree(path)
        if entry := node.record and node.record.entry:
            luggage.recall([*entry.observed, *(key for one in entry.sets for key in world.find_set(one) or ())])
        if job.source:
            luggage.recall(world.graph.plan.observed)
        if not job.traced:  # what it asks for cannot be seen
            luggage.add_tree(".")
        elif node.spec.options.get("effect"):  # a deployment must not be tried with half its files
            luggage.add_tree(".", _FOR_EFFECTS)

    def _foreign(self) -> dict[str, str]:
        found = {}
        for _, path, _ in inputs_of(self._node, self._world):
            if path[0] == "/" and not self._shared:
                found[path] = state = self._world.content(path)
                found |= {one: self._world.content(one) for one in (self._world.tree(path) if state == FOLDER else ())}
        return found

    def _dressed(self, job: Job, seat: Seat) -> Job:
        """Give a job the variables of the worker that runs it."""
        options, theirs = self._node.spec.options if job.kind != "host" else {}, seat.worker.facts.variables
        names = _OWN_TO_EACH.difference(options["env"] if isinstance(options.get("env"), dict) else ())
        env = {"PATH": os.defpath, **variables.replaced(job.env, names, theirs)}
        if "gpus" in options:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(seat.gpus)
        return job._replace(env=env, caller=job.caller and variables.replaced(job.caller, _OWN_TO_EACH, theirs))

    def _on(self, seat: Seat) -> Steps:
        session, job = self._session, self._dressed(self._job, seat)
        cargo = Cargo(foreign=self._foreign(), depfile=self._node.spec.options.get("depfile", ""))
        for _ in range(_MOST_RESENDS):
            imported = (yield from self._host(seat)) if job.kind == "function" and not job.wrap else None
            forks = imported is not None and not imported.report.reply.get("unforkable")
            found = yield from self._complete(seat, job._replace(source={}) if forks else job, self._luggage, cargo)
            if found:
                break
            session.hosts.pop((seat.worker, seat.lane, job.traced), None)
        else:
            raise EnsueError(f"its files keep changing, or the worker {seat.worker.title} keeps losing them")
        answer, report = found
        if answer.wrote_outside or any(path[0] == "/" for path in answer.made):
            self._world.forget()
        if self._shared:
            for path in answer.made:
                appears(path)
        else:
            report = yield from self._bring_back(seat, job, answer, report)
        report = self._as_seen_here(report, job)._replace(logged=self._logged)
        if job.kind == "function":
            alone = report._replace(phases={**report.phases, "task": {}})
            self._execution.imported = imported if forks else session.learn(alone)
        session.host = seat.worker.facts.host  # for the origin, which is recorded next
        return report

    def _host(self, seat: Seat) -> Steps:
        """Have the lane import the build file, once. Returns what that import observed."""
        session, which = self._session, (seat.worker, seat.lane, self._job.traced)
        if which not in session.hosts:
            caller, ignore = session.manifests.caller, list(session.settings.ignore)
            env, source = environment.base(caller), self._job.source
            job = Job("host", "", None, env, which[2], self._job.log, caller=caller, ignore=ignore, source=source)
            luggage = Luggage(self._world, session.contents)
            with self._world.impersonal():
                luggage.recall([*self._world.graph.plan.observed, *session.imports_need] * (not self._shared))
            luggage.add([paths.BUILD_FILE])
            if not (found := (yield from self._complete(seat, self._dressed(job, seat), luggage, Cargo()))):
                return None
            report = self._as_seen_here(found[1], job)
            if report.status or report.ending or "error" in report.reply:
                why = report.reply.get("error") or report.ending or report.exit
                raise EnsueError(f"the worker {seat.worker.title} cannot import the build file: {why}")
            session.imports_need.update(key for seen in report.phases.values() for key in seen if key[0] in "rsdm")
            session.hosts[which] = session.learn(report)
        return session.hosts[which]

    def _complete(self, seat: Seat, job: Job, luggage: Luggage, more: Cargo) -> Steps:
        """Run a job until it has lacked no file. Returns None if the lane does not have what it was sent."""
        link, worker = self._link, seat.worker
        values = {os.path.basename(item): item for tag, item in job.results if tag == "file"}

        def judging() -> contextlib.AbstractContextManager[None]:
            return self._world.impersonal() if job.kind == "host" else contextlib.nullcontext()

        async def attempt(cargo: Cargo, blobs: dict[str, str]) -> Any:
            await transfer.send(link, worker, blobs)
            return await link.execute(worker, seat.lane, self._node.name, ("run", tuple(job), tuple(cargo)), self._log)

        while not self._session.stopping:
            with judging():
                cargo, blobs = (Cargo(), {}) if self._shared else luggage.pack()
            self._start_log()
            cargo = more._replace(files=cargo.files, stubs=cargo.stubs)
            answer = Answer._make((yield link.do(attempt(cargo, blobs | values))))
            if not answer.report:
                worker.has.clear()
                return None
            report = Report._make(answer.report)
            if report.ending == "stopped" and not self._session.stopping:
                raise Lost(f"the worker {worker.title} stopped it")
            with judging():
                if self._shared or luggage.sufficed(report):
                    return answer, report
        raise Stopped

    def _start_log(self) -> None:
        if self._logged:
            os.unlink(self._job.log)
            self._session.listener.started(self._node)
        self._logged = False

    def _log(self, data: bytes) -> None:
        if data:
            with contextlib.suppress(OSError), open(frames.create(self._job.log, frames.APPEND), "ab") as file:
                self._logged = True
                file.write(data)

    def _bring_back(self, seat: Seat, job: Job, answer: Answer, report: Report) -> Steps:
        session = self._session
        arrival = Arrival(session, session.contents, self._node, job, report, answer.made)
        session.private += answer.digests() if job.secrets else ()  # other workers may be sent them
        staged = yield from self._fetch(seat, answer, arrival.digests())
        reply = {name: item for name, item in report.reply.items() if name != "file"}
        if "value" in reply:
            value = yield from self._fetch(seat, answer, {answer.value} - {""})
            if (stated := Value._make(reply["value"])).data is None and stated.blob not in value:
                raise EnsueError(f"its result came back damaged from the worker {seat.worker.title}")
            reply["file"] = value.get(answer.value, "")
        return arrival.place(staged)._replace(reply=reply)

    def _fetch(self, seat: Seat, answer: Answer, digests: set[str]) -> Steps:
        """Returns a scratch file for each digest."""
        prefix = f"{self._world.root}/{paths.STATE}/tmp/{self._session.run}-"
        staged = parcels.Inbox(prefix).take([piece for piece in answer.parcel if piece[0] in digests])
        if rest := digests - staged.keys():
            staged |= yield self._link.do(transfer.fetch(self._link, seat.worker, seat.lane, rest, prefix))
        seat.worker.has.update(digests)
        return staged

    def _as_seen_here(self, report: Report, job: Job) -> Report:
        """A mirror is traced with nothing ignored, and with every file taken by its content."""
        if self._shared or not (job.ignore or self._world.files.by_mtime):
            return report
        ignored, files = paths.matcher(job.ignore), self._world.files

        def here(key: str, token: Any) -> Any:
            same = key[0] in "rs" and token != MISSING and self._session.contents.fresh(key[1:])[1] == token
            return files.fresh(key[1:])[1] if same else token

        phases = {
            phase: {
                key: here(key, token)
                for key, token in seen.items()
                if key[0] not in "rsdm" or not ignored(split(key)[1])
            }
            for phase, seen in report.phases.items()
        }
        written = {path: here("r" + path, before) for path, before in report.written.items()}
        return report._replace(phases=phases, written=written)
