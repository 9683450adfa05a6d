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
from ensue.execute.guard import CannotRescue, Recorders
from ensue.execute.inbox import Inbox
from ensue.execute.job import WORKER_FAILED, Interventions, Job, Report, Site, Trace, fork_request
from ensue.execute.output import Log
from ensue.execute.prefetch import Announcer
from ensue.execute.supervisor import Supervisor
from ensue.fingerprint import signature
from ensue.fingerprint.states import MISSING
from ensue.formats import frames
from ensue.project.locks import stderr_path
from ensue.records import Value
from ensue.store.capture import Capture, Captured
from ensue.store.scanner import Scanner
from ensue.trace import audit
from ensue.trace.recorder import Recorder
from ensue.trace.scope import HOOK

HOST = [sys.executable, "-P", "-c", "from ensue.execute.host_start import main; main()"]


class Worker:
    def __init__(self, site: Site, engine: Channel, host_end: int | None, seat: int) -> None:
        self._site, self._inbox, self._host_end = site, Inbox(engine), host_end
        self._temporary = f"{os.path.realpath(os.environ.get('TMPDIR') or '/tmp')}/ensue-{os.urandom(5).hex()}"
        os.mkdir(self._temporary, 0o700)
        self._scratch = site.scratch or f"{site.root}/{paths.STATE}/tmp/{site.run}-{os.urandom(4).hex()}"
        self._recorders = Recorders(site, self._temporary)
        self._supervisor = Supervisor(self._inbox, site, host_end, seat)
        self._count = 0
        self._pickles = False

    def serve(self, early: bool) -> None:
        try:
            if early:
                self._supervisor.expect_a_command()
            while job := self._inbox.next_job():
                if job.kind == "ahead":
                    self._supervisor.expect_a_fork()
                    continue
                report = self._run(job)
                if job.kind == "host" and report.reply.get("will_be_forked"):
                    if not self._supervisor.release_host(report.reply["has_fork_handlers"]):
                        report.reply["needs_ptrace"] = True
                self._inbox.answer(report)
                if report.status or report.ending or "error" in report.reply:  # The run may be about to halt.
                    self._inbox.hand_back()
                if job.kind == "host":
                    return self._supervisor.keep_host(job.traced)
        finally:
            self._supervisor.close()
            _empty(self._temporary)
            os.rmdir(self._temporary)

    def _run(self, job: Job) -> Report:
        started, supervisor = time.monotonic(), self._supervisor
        self._count += 1
        log = Log(job.log, job.secrets + job.short_secrets)
        supervisor.begin(job, log, f"{self._scratch}/{self._count}.value")
        cwd = self._site.root if job.cwd == "." else os.path.realpath(job.cwd)
        env = {**job.env, "TMPDIR": self._temporary, "PWD": cwd}
        env["PYTHONPATH"] = f"{HOOK}{os.pathsep}{env['PYTHONPATH']}" if env.get("PYTHONPATH") else HOOK
        search = environment.search_path(env["PATH"], cwd)
        recorder, guard = self._recorders.start(job, search)
        if job.announces and self._host_end:
            recorder.observations.on_outside = Announcer(self._host_end).add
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
        if self._inbox.is_orphaned:
            guard.abandon()
        reply = printed_value if job.kind == "command" else _take(reply_path)
        self._pickles |= job.traced and reply.get("pickles", False)
        for path in job.transient:
            if not status and path in recorder.written:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
        recorder.finish()
        audited = reply.pop("audit", None) or guard.findings(recorder)
        trace, interventions = Trace(*audited[0]), Interventions(*audited[1])
        for phase, seen in reply.pop("observed", {}).items():
            trace.phases.setdefault(phase, {}).update(seen)
        for seen in trace.phases.values():
            if not _recheck(seen):
                self._recorders.forget()
        status = os.waitstatus_to_exitcode(status)
        ending, logged = supervisor.ending, log.used
        report = Report(status, seconds, ending, reply, stdout, logged, trace, interventions, (), job.number, started)
        if status and log.failure:  # The cause of its failure may have been in the part that is lost.
            reply.setdefault("error", f"{report.exit}, and its output could not be kept: {log.failure}")
        if job.capture and not status and not report.ending and not self._inbox.is_orphaned:
            with contextlib.suppress(OSError):  # The engine tries again, and says what is wrong.
                report = report._replace(captured=tuple(self._capture(job, report)))
        return report

    def _capture(self, job: Job, report: Report) -> Captured:
        """Hash and store what is surely the task's result, so that the engine need not."""
        store, scanner = self._recorders.store, Scanner(self._site.root, job.secrets, job.names_a_secret)
        capture = Capture(store, self._recorders.files, scanner, Captured(refusal=job.refusal))
        folders = [path for path, is_folder in job.outputs if is_folder and path != "."]
        created = [path for path, before in report.trace.written.items() if before == MISSING] if folders else []
        for path, _ in job.outputs:
            capture.add_output(path, keep=path not in job.temporary)
        for path in created:
            if any(paths.under(path, one) for one in folders) and not any(paths.under(path, one) for one in job.state):
                capture.add_output(path)
        if "value" in report.reply:
            capture.add_value(Value(*report.reply["value"]), report.reply["file"])
        if report.logged:
            capture.add_logs(job.log, stderr_path(job.log))
        added, store.added = store.added, 0
        return capture.so_far()._replace(added=added)

    def _start(self, job: Job, env: dict[str, str], search: list[str], cwd: str, recorder: Recorder, reply: str) -> int:
        forked = job.kind in ("function", "code", "show") and not job.source
        forked |= job.kind == "host" and job.traced in self._inbox.hosts  # It has been given a library host.
        request: Any
        if job.kind != "command":
            request = fork_request(job, env, self._site, reply, self._pickles)
            if not os.path.isdir(self._scratch):
                os.makedirs(self._scratch, exist_ok=True)
        if not forked:
            if job.kind == "command":
                spawn = command.prepare(job, env, search, cwd, recorder)
            else:
                # Variables may be secret, so they go in the environment and not in the file.
                private = job.caller, job.variables, job.secrets
                env["ENSUE_HOST"] = marshal.dumps((reply + ".job", self._host_end, private)).hex()
                public = job._replace(
                    caller={}, variables=[], secrets=[], env={"PATH": env["PATH"]} if job.wrap else {}
                )
                frames.replace(reply + ".job", marshal.dumps((tuple(public), tuple(self._site), reply)))
                spawn = command.wrapped(job, HOST, search, cwd, recorder)
                recorder.will_start(HOST[0])
            if not job.traced:
                recorder.execute(0, spawn[0])
            if job.terminal:
                spawn = spawn[0], spawn[1], dict.fromkeys((0, 1, 2), job.terminal)
            request = (*spawn, env, cwd)
        ready = reply if job.kind == "host" else ""
        return self._supervisor.run(request, forked, job.traced, recorder, cwd, job.spin, ready)


def _recheck(seen: dict[str, Any]) -> bool:
    """Spoil the tokens of files outside the project that changed, so that the engine may trust the rest at a glance."""
    is_unchanged = True
    for key, token in seen.items():
        if type(token) is int and key[1] == "/" and not signature.holds(key[1:], token):
            seen[key], is_unchanged = signature.UNKNOWN, False
    return is_unchanged


def _take(path: str) -> dict[str, Any]:
    found = frames.read(path)
    with contextlib.suppress(OSError):
        os.unlink(path)
    return found[0] if found else {}


def _empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        if not os.listdir(folder):
            return
    paths.remove_tree(folder)
    os.makedirs(folder, 0o700, exist_ok=True)


def become(site: Site, engine: Channel, host_end: int | None, locks: int, seat: int, early: bool) -> NoReturn:
    """Turn a fresh fork of the engine into a worker."""
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in (0, 1, 2):
            os.dup2(nothing, number)
        channels.close_all_but([engine.fileno(), locks, host_end or 0, *site.jobserver])
        Worker(site, engine, host_end, seat).serve(early)
    except Exception:
        import traceback

        engine.send(Report(1, 0.0, f"{WORKER_FAILED}:\n{traceback.format_exc()}").flat())
    finally:
        os._exit(0)
