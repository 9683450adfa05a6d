"""One job slot: a process that starts a task, traces it, keeps its log, and ends whatever it leaves running.

It has one thread. While a task runs, a timer's signal handler drains the pipes, watches the clock and listens to the
engine. It is in a session of its own, so Ctrl-C reaches only the engine, and it outlives a killed engine long enough to
stop its task. It holds the engine's locks until then.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import marshal
import os
import select
import sys
import time
from typing import Any, NoReturn

from ensue import ledger, paths
from ensue.errors import EnsueError
from ensue.execute import channel as channels
from ensue.execute import command, environment, launcher
from ensue.execute.channel import Channel
from ensue.execute.guard import CannotRescue, Observer
from ensue.execute.job import Job, Report, Site
from ensue.execute.output import Log, Pipe
from ensue.fingerprint import signature
from ensue.trace import audit
from ensue.trace.recorder import Recorder
from ensue.trace.scope import HOOK

TICK = 0.02
_LINGER = 0.25  # for children that outlive the task, such as the `tee` of a process substitution, to finish
_LEASHED = 0.25  # seconds; by then a compiler or an interpreter has opened most of its files
_NEVER = float("inf")
HOST = [sys.executable, "-P", "-c", "from ensue.execute.host import main; main()"]


class Worker:
    def __init__(self, site: Site, engine: Channel, host_end: int | None, seat: int) -> None:
        self._seat = seat
        self._site, self._engine, self._host_end = site, engine, host_end
        self._temporary = f"{os.path.realpath(os.environ.get('TMPDIR') or '/tmp')}/ensue-{os.urandom(5).hex()}"
        os.mkdir(self._temporary, 0o700)
        self._scratch = f"{site.root}/{paths.STATE}/tmp/{site.run}-{os.urandom(4).hex()}"
        self._observer = Observer(site, self._temporary)
        self._output, self._stdout = Pipe(), Pipe()
        self._launchers: dict[tuple[bool, bool], tuple[int, Channel]] = {}
        self._hosts: dict[bool, Channel] = {}
        self._tracer: Any = None
        self._log = Log("", [])
        self._captured: list[bytes] = []
        self._group = self._count = 0
        self._free_at = 0.0
        self._ending, self._stop_at, self._kill_at = "", _NEVER, _NEVER
        self._ticking = self._pickles = self._orphaned = False
        self._listener = select.poll()
        self._listener.register(engine, select.POLLIN)
        signal.signal(signal.SIGALRM, self._tick)

    def serve(self) -> None:
        try:
            while not self._orphaned and (message := self._engine.receive()) is not None:
                if isinstance(message, str):  # a request to stop that came too late
                    continue
                job = Job._make(message)
                if self._engine.descriptors:
                    self._hosts[job.traced] = Channel(self._engine.descriptors[0])
                report = self._run(job)
                with contextlib.suppress(ConnectionError):
                    self._engine.send(tuple(report))
                if job.kind == "host":
                    return self._keep_host(job)
        finally:
            self._signal(signal.SIGKILL)
            _empty(self._temporary)
            os.rmdir(self._temporary)

    def _keep_host(self, job: Job) -> None:
        self._log = Log("", [])
        signal.setitimer(signal.ITIMER_REAL, 0, 0)
        if job.traced:  # the host's own threads still stop for the tracer
            import fcntl

            signal.signal(signal.SIGIO, lambda *_: sys.exit())
            # Python holds a signal that comes just before a wait until the wait ends, so each must end soon.
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
            fcntl.fcntl(self._engine, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self._engine, fcntl.F_SETFL, os.O_ASYNC)
            if not self._listener.poll(0):
                with contextlib.suppress(ChildProcessError):
                    self._tracer.follow(0, None, "", lambda: None)
        self._engine.receive()

    def _run(self, job: Job) -> Report:
        started = time.monotonic()
        self._log, self._captured = Log(job.log, [*job.secrets, *environment.credentials(job.env)]), []
        self._ending, self._stop_at, self._kill_at = "", started + job.timeout if job.timeout else _NEVER, _NEVER
        self._count, self._free_at = self._count + 1, started + _LEASHED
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
            self._ending = str(error)
            self._give_up()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0, 0)
        self._drain(last=True)
        seconds = time.monotonic() - started
        if job.kind != "host":
            _empty(self._temporary)
        if self._orphaned:
            guard.abandon()
        reply = {} if job.kind == "command" else _take(reply_path)
        self._pickles |= job.traced and reply.get("pickles", False)
        recorder.finish()
        phases, written, rescued = reply.pop("audit", None) or (recorder.phases, recorder.written, guard.rescued())
        for phase, seen in reply.pop("observed", {}).items():
            phases.setdefault(phase, {}).update(seen)
        for seen in phases.values():
            if not _recheck(seen):
                self._observer.forget()
        ended = os.waitstatus_to_exitcode(status), seconds, self._ending, reply, b"".join(self._captured)
        return Report(*ended, self._log.used, phases, written, rescued, list(recorder.troubles))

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
                ledger.replace(reply + ".job", marshal.dumps((tuple(public), *request[1:])))
                spawn = command.wrapped(job, HOST, search, cwd, recorder)
            if not job.traced:
                recorder.execute(0, spawn[0])
            request = (*spawn, env, cwd, job.kind == "command" and not job.outputs)
        pid, channel = self._launcher(forked, job.traced)
        os.set_blocking(self._output.writer, True)  # an earlier task may have changed it
        if job.traced:
            self._tracer.leash.hold(pid, self._seat)
        channel.send(request)
        signal.setitimer(signal.ITIMER_REAL, TICK, TICK)
        if job.traced:
            try:
                return self._tracer.follow(pid, recorder, cwd, self._linger, job.spin) or 0
            finally:
                self._tracer.leash.drop()
        return self._wait(channel, reply if job.kind == "host" else "")

    def _wait(self, channel: Channel, ready: str) -> int:
        self._group = channel.receive() or 0
        while ready and not select.select([channel], [], [], 0.002)[0]:
            if os.path.exists(ready):
                return 0
        status = channel.receive()
        self._signal(signal.SIGKILL)
        self._group = 0
        if status is None:
            raise ChildProcessError("the process that starts tasks has died")
        return int(status)

    def _launcher(self, forked: bool, traced: bool) -> tuple[int, Channel]:
        if (forked, traced) not in self._launchers:
            if traced:
                from ensue.trace import syscalls, tracer

                self._tracer = self._tracer or tracer.Tracer()
            mine, theirs = channels.pair()
            if forked:
                self._hosts[traced].send(os.getpid(), [theirs.fileno(), self._output.writer])
            elif not os.fork():
                os.dup2(self._output.writer, 1)
                os.dup2(self._output.writer, 2)
                channels.close_all_but([theirs.fileno(), self._stdout.writer, self._host_end or 0])
                if traced:
                    syscalls.install_filter()
                theirs.send(os.getpid())
                launcher.serve(theirs, traced, launcher.spawner(self._stdout.writer))
            theirs.close()
            if (pid := mine.receive()) is None:
                raise ChildProcessError("the process that imported the build file has died")
            if traced:
                tracer.seize(pid)
            self._launchers[forked, traced] = pid, mine
        return self._launchers[forked, traced]

    def _give_up(self) -> None:
        """End the task and the launchers, after something went wrong on this side."""
        self._signal(signal.SIGKILL)
        for pid, channel in self._launchers.values():
            channel.close()
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self._launchers.clear()
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, 0x40000000 if self._tracer else 0)
                if os.WIFSTOPPED(status):
                    os.kill(pid, signal.SIGKILL)
        self._tracer, self._group = None, 0

    def _linger(self) -> None:
        if not self._ending:
            self._kill_at = time.monotonic() + _LINGER

    def _tick(self, *_: object) -> None:
        if self._ticking:
            return
        self._ticking = True
        try:
            self._drain()
            now, order = time.monotonic(), ""
            if self._tracer and now >= self._free_at:
                self._tracer.leash.let_go()
            if not self._orphaned and self._listener.poll(0):
                order = self._engine.receive()
                self._orphaned = order is None
            if not self._ending and (order or self._orphaned or now >= self._stop_at):
                self._ending = "timeout" if now >= self._stop_at else "stopped"
                self._kill_at = min(self._kill_at, now + self._site.grace)
                self._signal(signal.SIGTERM)
            if order == "kill" or now >= self._kill_at:
                self._kill_at = now
                self._signal(signal.SIGKILL)
        finally:
            self._ticking = False

    def _signal(self, number: int) -> None:
        if self._group:
            with contextlib.suppress(OSError):
                os.killpg(self._group, number)
        elif self._tracer:
            self._tracer.signal(number)

    def _drain(self, last: bool = False) -> None:
        result = self._stdout.drain()
        if result:
            self._captured.append(result)
        self._log.write(result + self._output.drain(), last)


def _recheck(seen: dict[str, Any]) -> bool:
    """Spoil the tokens of files outside the project that changed, so that the engine may trust the rest at a glance."""
    keys = [key for key, token in seen.items() if type(token) is int and key[1] == "/"]
    now = signature.of_names([key[1:] for key in keys])
    spoilt = {key: signature.UNKNOWN for key, signed in zip(keys, now, strict=True) if signed != seen[key]}
    seen.update(spoilt)
    return not spoilt


def _take(path: str) -> dict[str, Any]:
    frames = ledger.read(path)
    with contextlib.suppress(OSError):
        os.unlink(path)
    return frames[0] if frames else {}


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
