"""The processes that have imported the project's Python code, and the fingerprints of that code.

The engine never imports the build file itself, so a run that needs no function pays nothing for its libraries.
"""

import contextlib
import os
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

from ensue import machine, paths
from ensue.errors import Mistake
from ensue.execute import environment, prefetch
from ensue.execute.job import Job, Report, Site, Trace
from ensue.execute.pool import Host, Pool
from ensue.fingerprint.digest import of_bytes, of_data
from ensue.formats import frames
from ensue.frontends.libraries import LibraryHost, LibraryHosts
from ensue.frontends.preloaded import Preloaded
from ensue.observe.bundles import Bundle, BundleProbe
from ensue.observe.imports import Inherited, inherited_from, tokens_of
from ensue.observe.observer import Observer
from ensue.plan.stored import Code, Plan
from ensue.project.locks import stderr_path
from ensue.records import Observed

_NEEDS_PTRACE = f"{paths.STATE}/needs-ptrace"  # This file is there if the project's hosts do: see `Hosts._site`.


class Source(NamedTuple):
    """What a host is to import."""

    params: dict[str, Any] = {}  # From the command line or `ensue.run`. They override the setting.
    payload: bytes = b""  # The handles and the feed from `ensue.run`.
    named: bool = True  # The build file takes part.
    quoted: tuple[str, ...] = ()  # The parameters that came from a file, whose text is known to be text.


class Import:
    """A host, and what its import observed."""

    def __init__(self, host: Host, report: Report, is_kept: bool = False) -> None:
        self.host, self.report, self.is_kept = host, report, is_kept
        self.inherited: Inherited | None = None

    @property
    def can_fork(self) -> bool:
        return not self.report.reply.get("unforkable")


class Hosts:
    def __init__(
        self,
        observer: Observer,
        probe: BundleProbe,
        pool: Pool,
        source: Source,
        preloaded: Preloaded,
        printed: Callable[[bytes], None],
    ) -> None:
        """`probe` is the observer's. `printed` hears what the build file prints."""
        self._probe = probe
        self.observer, self.source = observer, source
        self._project, self._pool, self._preloaded, self._printed = observer.project, pool, preloaded, printed
        self._imports: dict[bool, Import] = {}  # By whether they are traced.
        self.late_imports: list[tuple[float, float]] = []  # The start and length of each that made no plan.
        self._libraries: LibraryHosts | None = None
        self._plan: Plan | None = None  # The plan to which the next two belong.
        self._codes: dict[str | bytes, tuple[Code, Observed]] = {}
        self._code_sets: dict[str | bytes, str] = {}
        self._job_source: tuple[Plan, dict[str, Any]] | None = None

    @property
    def _traced(self) -> bool:
        return not self.observer.probe.untraced_because()

    @property
    def sees_all(self) -> bool:
        """Inside a traced task nothing can be traced, and what was observed must not pass for all."""
        return self._traced or not self.observer.probe.is_nested()

    def identity(self) -> object:
        params = repr(sorted({**self._project.settings.params, **self.source.params}.items()))
        if self.source.quoted:
            params += repr(self.source.quoted)
        return self._traced or not self.sees_all, self.source.named, params, of_bytes(self.source.payload)

    def job_source(self) -> dict[str, Any]:
        """Return what a process needs to import the build file by itself: see `execute.forkserver`."""
        project = self._project
        if self._job_source is None or self._job_source[0] is not project.graph.plan:
            producers = project.graph.producers
            made = list(project.history.owners)
            if project.graph.plan.table:
                made = [*producers.files, *filter(self.observer.view(None).is_made, made)]
            params = {
                name: value if isinstance(value, bool | int | float | list | dict | None) else str(value)
                for name, value in {**project.settings.params, **self.source.params}.items()
            }
            quoted = [name for name in params if type(params[name]) is str and name not in self.source.params]
            quoted += self.source.quoted
            source = {"params": params, "quoted": quoted, "made": made, "state": list(producers.state), "plan": ""}
            self._job_source = project.graph.plan, source | {"payload": self.source.payload, "named": self.source.named}
        return self._job_source[1]

    def import_anew(self, plan_path: str) -> tuple[Report, str]:
        """Import the build file to write a plan. Returns the report, and the error if it failed."""
        self._close_imports()
        self._job_source = None
        return self._import(self._traced, plan_path)

    def _import(self, traced: bool, plan_path: str) -> tuple[Report, str]:
        source, forked = {**self.job_source(), "plan": plan_path}, None
        if self._preloaded.keeps_hosts and traced:  # Only a trace shows all that the libraries rest on.
            self._libraries = self._libraries or LibraryHosts(
                self.observer, self._bundle, self._preloaded, self._surroundings(), partial(self._start, traced)
            )
            forked = self._libraries.fork(source)
        host, report, printed = forked or self._start(traced, source, None)
        if "needs_ptrace" in report.reply:
            host.close()
            self._give_up_notifications()
            return self._import(traced, plan_path)
        self._preloaded.note_import(report.seconds)
        failed = report.status or report.ending or "error" in report.reply
        if printed and (plan_path or failed):
            self._printed(printed)
        if failed:
            host.close()
            why = report.ending or report.exit
            return report, report.reply.get("error") or f"importing the build file failed: {why}"
        self._imports[traced] = Import(host, report)
        if report.reply.get("has_functions"):
            self._fork_ahead(self._imports[traced], traced)
        if plan_path and not forked:
            self._bundle(report.trace)
        return report, ""

    @cached_property
    def _site(self) -> Site:
        """Notifications cost half of what ptrace stops do, but a host that used them can name no file once it is ready.

        That does for nearly all build files. One that turns out to need more is imported again, and from then on once.
        """
        return self._pool.site._replace(hosts_notify=not os.path.exists(_NEEDS_PTRACE))

    def _give_up_notifications(self) -> None:
        frames.replace(_NEEDS_PTRACE, b"")
        self._site = self._site._replace(hosts_notify=False)
        if self._libraries:
            self._libraries.close()
            self._libraries = None

    def _has_idle_core(self) -> bool:
        return len(self._pool) + 1 < machine.cores()

    def _fork_ahead(self, found: Import, traced: bool) -> None:
        """The project's fork handlers must run as part of a task, with its variables and under its recorder."""
        if traced and found.can_fork and not found.report.reply["has_fork_handlers"] and self._has_idle_core():
            self._pool.expect_a_function(found.host)

    def _bundle(self, trace: Trace) -> Bundle | None:
        return self._probe.make_bundle(tokens_of(self.observer, trace, "task", "library"))

    def _start(self, traced: bool, source: dict[str, Any], libraries: LibraryHost | None) -> tuple[Host, Report, bytes]:
        """Return a new host, the report of its import, and what that printed."""
        project, caller = self._project, self.observer.probe.machine.environment
        log = project.scratch("import")
        job = Job("host", "", None, environment.base(caller), traced, log, caller=caller, source=source)
        job = job._replace(ignore=list(project.settings.ignore), spin=self._has_idle_core())
        job = job._replace(announces=traced and job.spin and not libraries)
        host = self._begin_in_fork(job, libraries) if libraries else Host.start(self._site, job, None, self._pool.spare)
        if traced and job.spin:
            self._pool.expect_a_function(None)
        if job.announces:
            prefetch.hash_until_report(host.channel, host.lifeline, project.files)
        report, printed = host.report(), b""
        project.files.expire(report.trace.written)
        if report.logged:
            with open(log, "rb") as file:
                printed = file.read()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(log)
                os.unlink(stderr_path(log))
        return host, report, printed

    def _begin_in_fork(self, job: Job, libraries: LibraryHost) -> Host:
        """Use the fork that an earlier run has left standing by, and leave one for the next."""
        host = self._preloaded.standby(libraries.stamp)
        if host and not host.claim(job):
            host.close()
            host = None
        host = host or Host.start(self._site, job, libraries.host)
        self._preloaded.keep_standby(libraries.stamp, Host.standby(self._site, libraries.host))
        return host

    def imported(self, traced: bool) -> Import:
        """Return a host for the plan in use, with what its forks inherit."""
        if traced not in self._imports and not self._take_kept(traced):
            began = time.monotonic()
            error = self._import(traced, "")[1]
            self.late_imports.append((began, time.monotonic() - began))
            if error:
                raise Mistake(error)
        found = self._imports[traced]
        found.inherited = found.inherited or inherited_from(self.observer, found.report.trace)
        return found

    def _surroundings(self) -> object:
        """All variables count, even those that no task's key holds: the import may have put one in a global."""
        umask = os.umask(0o077)
        os.umask(umask)
        site, caller = tuple(self._site._replace(run="", jobserver=())), self.observer.probe.machine.environment
        return self._traced, site, self._project.settings.ignore, umask, sorted(caller.items())

    def _key(self) -> str:
        return of_data((self.identity(), self._project.graph.plan.basis.stamp, self._surroundings()))

    def _take_kept(self, traced: bool) -> bool:
        kept = self._preloaded.host(self._key()) if traced == self._traced else None
        if kept is None:
            return False
        found = Import(*kept, is_kept=True)
        self._fork_ahead(found, traced)
        found.inherited = inherited_from(self.observer, found.report.trace)
        if not found.inherited.changed:
            self._imports[traced] = found
        return not found.inherited.changed

    def code(self, reference: str | bytes) -> Code:
        """Return the fingerprint of a function, or of the project code named as "=module:name"."""
        plan, history = self._project.graph.plan, self._project.history
        if known := plan.code(reference):
            return known
        if self._plan is not plan:
            self._plan, self._code_sets = plan, {}
            self._codes = {which: (Code(*code), seen) for which, code, seen in plan.later_frames}
        if reference not in self._code_sets and reference in self._codes:
            self._code_sets[reference] = history.intern(self._codes[reference][1])
        digest = self._code_sets.get(reference)
        if digest is None or self.observer.set_differences(self.observer.view(None), digest):
            code, seen = self._codes[reference] = self._fingerprint(reference)
            self._code_sets[reference] = history.intern(seen)
            self._append_to_plan((reference, tuple(code), seen))
        return self._codes[reference][0]

    def rests_on(self, reference: str | bytes) -> str | None:
        """Return the set of observations behind a fingerprint that the plan does not hold."""
        return self._code_sets.get(reference)

    def code_digest(self, reference: str) -> str:
        return of_data(sorted(self.code(reference).parts.items()))[:32]

    def _append_to_plan(self, row: object) -> None:
        table, inherited = self._project.graph.plan.table, self._imports[self._traced].inherited
        if table is None or inherited is None or inherited.changed or not self.sees_all:
            return
        with contextlib.suppress(OSError), open(self._project.graph.plan.path, "ab", buffering=0) as file:
            if os.path.samestat(os.fstat(file.fileno()), table.stat):  # Another run may have replaced the plan.
                file.write(frames.frame(row))

    def ask(self, job: Job) -> Report:
        """Have a fork of the host do a small job that needs the project's code."""
        caller, found = self.observer.probe.machine.environment, self.imported(self._traced)
        job = job._replace(env=environment.base(caller), traced=self._traced, caller=caller)
        report = self._pool.call(job if found.can_fork else job._replace(source=self.job_source()), found.host)
        if "done" not in report.reply:
            why = report.reply.get("error") or report.ending or report.exit
            raise Mistake(f"cannot load the project's code: {why}")
        return report

    def _fingerprint(self, reference: str | bytes) -> tuple[Code, Observed]:
        report = self.ask(Job("code", "", [reference], {}, True, ""))
        tokens = tokens_of(self.observer, report.trace, "task")
        return Code(*report.reply["codes"][reference]), self.observer.probe.observe(
            self.observer.view(None), tokens, []
        )

    def _close_imports(self) -> None:
        for found in self._imports.values():
            if not found.is_kept:
                found.host.close()
        self._imports.clear()

    def close(self) -> None:
        found = self._imports.get(self._traced) if self._imports else None
        is_sound = found and not found.is_kept and not (found.inherited and found.inherited.changed)
        if found and is_sound and self._project.graph.plan.has_functions:  # Commands need no host.
            found.is_kept = self._preloaded.keep_host(self._key(), found.host, found.report)
        self._close_imports()
        if self._libraries:
            self._libraries.close()
