"""One job slot: a process that takes jobs from the engine, runs each, and reports what it touched.

It is in a session of its own, so Ctrl-C reaches only the engine, and it outlives a killed engine long enough to stop
its task. It holds the engine's locks until then.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import marshal
import os
import sys
import time
from typing import Any, NoReturn

from ensue import paths
from ensue.errors import EnsueError
from ensue.execute import channel as channels
from ensue.execute import command, environment
from ensue.execute.channel import Channel
from ensue.execute.guard import CannotRescue, Observer
from ensue.execute.job import Job, Report, Site
from ensue.execute.output import Log
from ensue.execute.supervisor import Supervisor
from ensue.fingerprint import signature
from ensue.formats import frames
from ensue.trace import audit
from ensue.trace.recorder import Recorder
from ensue.trace.scope import HOOK

HOST = [sys.executable, "-P", "-c", "from ensue.execute.forkserver import main; main()"]


class Worker:
    def __init__(self, site: Site, engine: Channel, host_end: int | None, seat: int) -> None:
        self._site, self._engine, self._host_end = site, engine, host_end
        self._temporary = f"{os.path.realpath(os.environ.get('TMPDIR') or '/tmp')}/ensue-{os.urandom(5).hex()}"
        os.mkdir(self._temporary, 0o700)
        self._scratch = f"{site.root}/{paths.STATE}/tmp/{site.run}-{os.urandom(4).hex()}"
        self._observer = Observer(site, self._temporary)
        self._supervisor = Supervisor(engine, site.grace, host_end, seat)
        self._count = 0
        self._pickles = False

    def serve(self) -> None:
        try:
            while not self._supervisor.orphaned and (message := self._engine.receive()) is not None:
                if isinstance(message, str):  # a request to stop that came too late
                    continue
                job = Job._make(message)
                if self._engine.descriptors:
                    self._supervisor.hosts[job.traced] = Channel(self._engine.descriptors[0])
                report = self._run(job)
                with contextlib.suppress(ConnectionError):
                    self._engine.send(tuple(report))
                if job.kind == "host":
                    return self._supervisor.keep_host(job.traced)
        finally:
            self._supervisor.close()
            _empty(self._temporary)
            os.rmdir(self._temporary)

    def _run(self, job: Job) -> Report:
        started, supervisor = time.monotonic(), self._supervisor
        self._count += 1
        log = Log(job.log, [*job.secrets, *environment.credentials(job.env)])
        supervisor.begin(job, log, f"{self._scratch}/{self._count}.value")
        cwd = self._site.root if job.cwd == "." else os.path.realpath(job.cwd)
        env = {**job.env, "TMPDIR": self._temporary, "PWD": cwd}
        env["PYTHONPATH"] = f"{HOOK}{os.pathsep}{env['PYTHONPATH']}" if env.get("PYTHONPATH") else HOOK
        search = environment.search_path(env["PATH"], cwd)
        recorder, guard = self._observer.start(job, search)
        reply_path = f"{self._scratch}/{self._count}"
        status = 127 << 8
        try:
            if job.cwd != "." and not os.path.isdir(cwd):
                raise EnsueError(f"its cwd, {job.cwd}, is not a folder")
            if blind := not job.traced and job.kind == "command":
                guard.rescue_all()
                command.guess_programs(job.action, search, cwd, recorder)
                env["ENSUE_READS"] = f"{self._temporary}/reads"
            status = self._start(job, env, search, cwd, recorder, reply_path)
            if blind:
                audit.replay(recorder, env["ENSUE_READS"])
        except (EnsueError, CannotRescue, OSError, ValueError) as error:  # the last: a value that has no text
            supervisor.give_up(str(error))
        stdout, printed_value = supervisor.end()
        seconds = time.monotonic() - started
        if job.kind != "host":
            _empty(self._temporary)
        if self._supervisor.orphaned:
            guard.abandon()
        reply = printed_value if job.kind == "command" else _take(reply_path)
        self._pickles |= job.traced and reply.get("pickles", False)
        recorder.finish()
        audited = reply.pop("audit", None)
        phases, written, rescued, usage = audited or (
            recorder.phases,
            recorder.written,
            guard.rescued(),
            recorder.usage(),
        )
        for phase, seen in reply.pop("observed", {}).items():
            phases.setdefault(phase, {}).update(seen)
        for seen in phases.values():
            if not _recheck(seen):
                self._observer.forget()
        ended = os.waitstatus_to_exitcode(status), seconds, supervisor.ending, reply, stdout
        return Report(*ended, log.used, phases, written, rescued, list(recorder.troubles), **usage)

    def _start(self, job: Job, env: dict[str, str], search: list[str], cwd: str, recorder: Recorder, reply: str) -> int:
        forked = job.kind in ("function", "code", "show") and not job.source
        request: Any
        if job.kind != "command":
            request = (tuple(job._replace(env=env)), tuple(self._site), reply, self._pickles)
            if not os.path.isdir(self._scratch):
                os.makedirs(self._scratch, exist_ok=True)
        if not forked:
            if job.kind == "command":
                spawn = command.prepare(job, env, search, cwd, recorder)
            else:
                # Variables may be secret, so they go in the environment and not in the file.
                private = job.caller, job.variables, job.secrets
                env["ENSUE_HOST"] = marshal.dumps((reply + ".job", self._host_end, private)).hex()
                public = job._replace(caller={}, variables=[], secrets=[], env={})
                frames.replace(reply + ".job", marshal.dumps((tuple(public), *request[1:])))
                spawn = command.wrapped(job, HOST, search, cwd, recorder)
            if not job.traced:
                recorder.execute(0, spawn[0])
            request = (*spawn, env, cwd)
        ready = reply if job.kind == "host" else ""
        return self._supervisor.run(request, forked, job.traced, recorder, cwd, job.spin, ready)


def _recheck(seen: dict[str, Any]) -> bool:
    """Spoil the tokens of files outside the project that changed, so that the engine may trust the rest at a glance."""
    keys = [key for key, token in seen.items() if type(token) is int and key[1] == "/"]
    now = signature.of_names([key[1:] for key in keys])
    spoilt = {key: signature.UNKNOWN for key, signed in zip(keys, now, strict=True) if signed != seen[key]}
    seen.update(spoilt)
    return not spoilt


def _take(path: str) -> dict[str, Any]:
    found_frames = frames.read(path)
    with contextlib.suppress(OSError):
        os.unlink(path)
    return found_frames[0] if found_frames else {}


def _empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        if not os.listdir(folder):
            return
    paths.remove_tree(folder)
    os.makedirs(folder, 0o700, exist_ok=True)


def become(site: Site, engine: Channel, host_end: int | None, locks: int, seat: int) -> NoReturn:
    """Turn a fresh fork of the engine into a worker."""
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in (0, 1, 2):
            os.dup2(nothing, number)
        channels.close_all_but([engine.fileno(), locks, host_end or 0])
        Worker(site, engine, host_end, seat).serve()
    except Exception:
        import traceback

        engine.send(tuple(Report(1, 0.0, f"Ensue's worker failed:\n{traceback.format_exc()}")))
    finally:
        os._exit(0)
