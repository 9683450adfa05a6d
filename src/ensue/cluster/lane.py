"""A process on a worker that runs one job at a time, with the same slot and hosts as a local run has.

It has one thread, so it may fork. It ends when its agent does, once it has stopped its task.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import shutil
import sys
from typing import Any

from ensue import paths
from ensue.cluster import parcels, variables
from ensue.cluster.findings import Findings, Tools
from ensue.cluster.mirror import Mirror
from ensue.cluster.terms import IN_A_MIRROR, SETTLED, Answer, Cargo, Facts, Stay, lock_name
from ensue.engine import machine
from ensue.engine.execution import appears
from ensue.engine.locks import Locks
from ensue.engine.results import Bundle
from ensue.errors import EnsueError
from ensue.execute.channel import Channel
from ensue.execute.job import Job, Report, Site
from ensue.execute.pool import Host, Slot
from ensue.fingerprint.files import FOLDER, MISSING, Files, chunks
from ensue.records import Value
from ensue.settings import Settings
from ensue.store.local import Store

_WITH_THE_ANSWER = 256 << 10
_DIGESTS = f"{paths.STATE}/digests"


class TaskLocks(Locks):
    """Only the locks of tasks: the caller's run may still find itself alone, and tidy up."""

    def __init__(self) -> None:
        super().__init__()
        self._set(fcntl.F_UNLCK, 0)


class Lane:
    def __init__(self, agent: Channel, stay: Stay, folder: str, home: str) -> None:
        self._agent, self._stay, self._log = agent, stay, f"{folder}/log"
        self._store = Store(f"{home}/cache", Settings().cache_size)
        self._memo = f"{home}/digests"  # of the worker's tools, from one run to the next
        self._in_place = stay.shared and appears(f"{stay.root}/{paths.STATE}/tmp/{stay.run}-here")
        root = stay.root if self._in_place else f"{folder}/disk{stay.root}".rstrip("/")
        os.makedirs(f"{root}/{paths.STATE}", exist_ok=True)
        os.makedirs(folder, exist_ok=True)
        os.chdir(root)
        by_mtime = tuple(one for one in stay.by_mtime if stay.shared or one[0] in "/~")
        files = Files(paths.matcher(by_mtime) if by_mtime else None)
        self._mirror = None if self._in_place else Mirror(f"{folder}/disk", files, self._store)
        if self._mirror:
            with contextlib.suppress(OSError):
                shutil.copy(self._memo, _DIGESTS)
        self._tools = Tools(stay, files, self._store)
        self._site = Site(root, stay.run, f"{home}/cache", by_mtime, stay.grace, paths.HISTORY * self._in_place)
        self._locks = TaskLocks()
        self._private: list[str] = []  # digests of what may hold a secret
        self._slot: Slot | None = None
        self._hosts: dict[bool, Host] = {}

    def serve(self) -> None:
        while (request := self._agent.receive()) is not None:
            if not isinstance(request, str):  # an order to stop that came too late
                answer = getattr(self, request[0])(*request[1:])
                with contextlib.suppress(ConnectionError):
                    self._agent.send(answer)

    def close(self) -> None:
        self._close_slot()
        for host in self._hosts.values():
            host.close()
        for digest in self._private:
            self._store.discard(digest)
        if self._mirror:
            with contextlib.suppress(OSError):
                self._tools.files.save()
                os.replace(_DIGESTS, self._memo)

    def facts(self, name: str, threads: int, memory: int) -> tuple[Any, ...]:
        from ensue.trace.tracer import refusal

        gpus, system = machine.gpus(), os.uname()
        hardware = {"the processor": machine.features(), "the device": str(machine.gpu_kinds()[:1] if gpus else [])}
        return tuple(
            Facts(
                *(name, threads, memory or machine.memory(), system.nodename, f"{sys.platform} {system.machine}"),
                *(refusal(), gpus, hardware, variables.replaced({}, variables.WORKERS, os.environ)),
                *(vars(paths.Places(self._stay.root)), self._in_place),
            )
        )

    def states(self, keys: list[str], path: str) -> list[str]:
        return self._tools.states(keys, path)

    def run(self, fields: tuple[Any, ...], load: tuple[Any, ...]) -> tuple[Any, ...]:
        try:
            return tuple(self._run(Job._make(fields), Cargo._make(load)))
        except (EnsueError, OSError) as error:
            return tuple(Answer(tuple(Report(1, 0.0, str(error)))))

    def _run(self, job: Job, cargo: Cargo) -> Answer:
        mirror, ignored = self._mirror, paths.matcher(job.ignore)
        job = self._localised(job)
        values = {item for tag, item in job.results if tag == "file"}
        forked = job.kind == "function" and not job.source
        if (mirror and not mirror.place(cargo)) or not all(map(os.path.isfile, values)):
            return Answer()
        if forked and job.traced not in self._hosts:
            return Answer()
        self._tools.forget()
        for path, state in cargo.foreign.items():
            if self._tools.content(path) != state:
                raise EnsueError(
                    f"its input {path} lies outside the project, and the worker has no such file with the same "
                    "content; copy it there, or reach it through a link in the project"
                )
        job = job._replace(epoch=f"{job.epoch} {mirror and mirror.changes_beside}")
        tops = [path + "/" * is_folder for path, is_folder in job.outputs] + [cargo.depfile] * bool(cargo.depfile)
        tops += ["./"] * (not job.traced and job.kind != "host")
        before = mirror.survey(tops) if mirror else {}
        report = self._import(job) if job.kind == "host" else self._execute(job, forked)
        found = Findings(job, report, self._tools, mirror, lambda path: path in values or ignored(path))
        report = report._replace(phases=found.phases(), written=found.written)
        answer = Answer(wrote_outside=any(map(os.path.lexists, found.scribbled)))
        if mirror is None or job.kind == "host":
            present = {path: (FOLDER, 0) for path, _ in job.outputs if os.path.lexists(path)}
            return answer._replace(report=tuple(report), made=present)
        written = {path: mirror.as_callers(was) if type(was) is str else MISSING for path, was in found.written.items()}
        written |= {path: before[path] for path in written if path in before}
        after = mirror.survey(tops)
        written |= {
            path: was for path in {*before, *after} if (was := before.get(path, MISSING)) != after.get(path, MISSING)
        }
        declared = {path for path, _ in job.outputs} | {cargo.depfile}
        wanted = {path: was for path, was in written.items() if path in declared or not ignored(path)}
        try:
            answer = self._pack(answer, report._replace(written=wanted), mirror)
            self._private += answer.digests() if job.secrets else ()
            return answer
        finally:
            changed = [path for path, was in written.items() if was != FOLDER or mirror.state(path) != FOLDER]
            for path in sorted([*changed, *found.scribbled, f"{paths.STATE}/rescued"]):
                mirror.remove(path)

    def _localised(self, job: Job) -> Job:
        results = [
            (tag, self._store.blob_path(os.path.basename(item)))
            if tag == "file" and not (self._in_place and os.path.isfile(item))
            else (tag, item)
            for tag, item in job.results
        ]
        env = dict(job.env)
        if carried := [os.path.abspath(entry) for entry in self._stay.python_path]:
            env["PYTHONPATH"] = os.pathsep.join([*carried, *filter(None, [env.get("PYTHONPATH")])])
        # In a mirror even a file that does not count must be seen being asked for, or it would never be sent.
        return job._replace(log=self._log, results=results, env=env, ignore=[] if self._mirror else job.ignore)

    def _pack(self, answer: Answer, report: Report, mirror: Mirror) -> Answer:
        """Move what the task has made into the store, from which the caller fetches it."""
        bundle = Bundle(mirror.base, [], "")
        made = {path: mirror.keep(path, bundle) for path in report.written}
        bundle.scan(report.stdout)
        if "value" in report.reply:
            value = Value._make(report.reply["value"])
            if there := next((path for path in value.paths if paths.under(path, mirror.base)), None):
                raise EnsueError(
                    f"its result names {os.path.relpath(there)} by its full path on the worker, which means nothing "
                    "elsewhere; return a path that is relative to the project"
                )
            if value.data is None:
                answer = answer._replace(value=self._store.put(bundle.scanned(chunks(report.reply["file"]))))
                os.unlink(report.reply["file"])
            bundle.scan(value.data or b"")
        if bundle.placed:
            report.phases["task"][SETTLED + IN_A_MIRROR] = IN_A_MIRROR
        answer = answer._replace(report=tuple(report._replace(rescued={})), made=made)
        files = {digest: self._store.blob_path(digest) for digest in answer.digests()}
        if sum(map(os.path.getsize, files.values())) > _WITH_THE_ANSWER:
            return answer
        return answer._replace(parcel=[piece for batch in parcels.batches(files) for piece in batch])

    def _import(self, job: Job) -> Report:
        self._close_slot()  # it knows the old host
        if old := self._hosts.pop(job.traced, None):
            old.close()
        host = self._hosts[job.traced] = Host(self._site, job)
        return self._wait(host.slot)

    def _execute(self, job: Job, forked: bool) -> Report:
        while job.name and not self._locks.take(lock_name(job.name)):
            if select.select([self._agent], [], [], 0.05)[0]:
                return Report(1, 0.0, "stopped")
        try:
            if self._slot is None or not self._slot.pid:
                self._slot = Slot(self._site, self._locks.descriptor)
            self._slot.send(job, self._hosts[job.traced] if forked else None)
            return self._wait(self._slot)
        finally:
            self._locks.release(lock_name(job.name))

    def _wait(self, slot: Slot) -> Report:
        while slot.channel not in select.select([slot.channel, self._agent], [], [])[0]:
            if (order := self._agent.receive()) is None:
                slot.close()  # it stops the task, and journals what that has left
                sys.exit()
            with contextlib.suppress(OSError):
                slot.channel.send(order)
        return slot.report()

    def _close_slot(self) -> None:
        if self._slot:
            self._slot.close()
        self._slot = None


def main() -> None:
    agent = Channel(int(sys.argv[1]))
    stay, folder, home = agent.receive()
    try:
        with contextlib.closing(Lane(agent, Stay._make(stay), folder, home)) as lane:
            lane.serve()
    finally:
        paths.remove_tree(folder)
