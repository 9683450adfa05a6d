"""The plan, cached like any task's result, and the hosts that have imported the build file."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from ensue import __version__, paths
from ensue.engine.events import Listener, Request
from ensue.engine.graph import PLANS as PLANS
from ensue.engine.graph import Graph, Plan
from ensue.engine.harvest import Reader
from ensue.engine.machine import cores
from ensue.engine.world import World
from ensue.errors import Mistake, suggestion
from ensue.execute import environment
from ensue.execute.job import Job, Report, Site
from ensue.execute.pool import Host, Pool
from ensue.fingerprint.digest import of_bytes, of_data
from ensue.fingerprint.signature import of_path
from ensue.formats import frames
from ensue.formats.table import Table
from ensue.graph.params import is_known
from ensue.records import Manifest, Observed
from ensue.settings import FILES, Settings

_TRIES = 3

Code = tuple[Manifest, dict[str, str], bool]  # its parts, the modules that they cover, whether import-time reads count


class Imported:
    """A host, and what its import observed."""

    def __init__(self, host: Host | None, report: Report) -> None:
        self.host, self.report = host, report
        self.library: list[str] = []
        self.own: list[str] = []
        self.moved: list[str] = []

    def close(self) -> None:
        if self.host:
            self.host.close()


class Planner:
    def __init__(
        self, world: World, reader: Reader, pool: Pool, settings: Settings, request: Request, listener: Listener
    ) -> None:
        self._world, self._reader, self._pool = world, reader, pool
        self._settings, self._request, self._listener = settings, request, listener
        self._params = {**settings.params, **request.params}
        self.traced = True
        self.hosts: dict[bool, Imported] = {}
        self.imports: list[Report] = []  # those that failed too
        self._codes: dict[str | bytes, tuple[Code, Observed]] | None = None
        self._code_sets: dict[str | bytes, str] = {}
        self.deps: dict[str, Any] | None = None  # what the plan rests on, once it has been checked

    @property
    def _path(self) -> str:
        which = (__version__, sys.executable, sys.version, self.traced, self._request.named, self._settings.ignore)
        return f"{PLANS}/{of_data((which, repr(sorted(self._params.items())), of_bytes(self._request.payload)))[:24]}"

    def _use(self, plan: Plan) -> None:
        self._world.graph = Graph(plan, self._world.history, self._settings.max_rounds)

    @staticmethod
    def read(path: str) -> tuple[Plan, list[Any]] | None:
        """Return a stored plan, and the frames of fingerprints that later runs added."""
        try:
            shelf = Table(path)
        except OSError:
            return None
        found_frames = shelf.frames(shelf.end)[0] if shelf.head else []
        return (Plan(shelf, found_frames[0]), found_frames[1:]) if found_frames and "stamp" in found_frames[0] else None

    def load(self, vouched: str = "") -> None:
        """Give the world its graph. `vouched` is the stamp of a plan that a certificate has just found unchanged."""
        if (stored := self.read(self._path)) and (stored[0].stamp == vouched or stored[0].shelf.is_whole()):
            plan, found_frames = stored
            self._use(plan)
            if plan.stamp == vouched or self.check():
                self._codes = {action: (code, seen) for frame in found_frames for action, code, seen in frame}
                return
        for _ in range(_TRIES):  # a `glob` may have found a file that a task turned out to declare
            self._make()
            if not self.hosts[self.traced].moved:
                break

    def check(self) -> bool:
        world = self._world
        world.view(None)
        self.deps = world.deps
        for name in FILES:
            world.look(name)
        world.deps[self._path] = of_path(self._path)
        return not world.differences(world.graph.plan.observed)

    def globs_differ(self) -> bool:
        world = self._world
        with world.impersonal():
            return bool(
                world.differences({key: was for key, was in world.graph.plan.observed.items() if key[0] == "g"})
            )

    def check_params(self) -> None:
        known = self._world.graph.plan["params"]
        for name in self._request.params:
            if name not in known and not is_known(name, self._world.graph.plan["param_data"]):
                listed = f" It has: {', '.join(known)}." if known else " It calls param() nowhere."
                raise Mistake(f"the build file has no parameter '{name}'.{suggestion(name, known) or listed}")
        for name in self._settings.params.keys() - known.keys():  # it may be one that only some plans ask for
            if near := suggestion(name, known.keys() - self._params.keys()):
                raise Mistake(f"the setting params has '{name}', which the build file does not ask for.{near}")

    def source(self) -> dict[str, Any]:
        world, request = self._world, self._request
        made = list(world.history.owners)
        if hasattr(world, "graph"):
            with world.impersonal():
                made = [*world.graph.makers.files, *filter(world.is_made, made)]
        params = {
            name: value if isinstance(value, bool | int | float | list | dict | None) else str(value)
            for name, value in self._params.items()
        }
        quoted = [name for name in params if type(params[name]) is str and name not in request.params]
        sent = {"payload": request.payload, "named": request.named}
        return {"params": params, "quoted": quoted, "made": made, "plan": "", **sent}

    def _import(self, traced: bool, plan: str) -> Imported:
        if old := self.hosts.pop(traced, None):
            old.close()
        site: Site = self._pool.site
        caller, log = environment.callers(), f"{paths.STATE}/tmp/{site.run}-import"
        job = Job(
            "host", "", None, environment.base(caller), traced, log, caller=caller, ignore=list(self._settings.ignore)
        )
        host = Host(site, job._replace(source={**self.source(), "plan": plan}, spin=len(self._pool) + 1 < cores()))
        self.hosts[traced] = imported = Imported(host, Report(0, 0.0, ""))
        imported.report = report = host.slot.report()
        self.imports.append(report)
        failed = report.status or report.ending or "error" in report.reply
        if report.logged:
            with open(log, "rb") as file:
                self._listener.printed(file.read() if plan or failed else b"")
            os.unlink(log)
        if failed:
            del self.hosts[traced]
            host.close()
            raise Mistake(
                report.reply.get("error") or f"importing the build file failed: {report.ending or report.exit}"
            )
        return imported

    def _tokens(self, report: Report, *phases: str) -> dict[str, Any]:
        ignored = {"v" + one[1:] for one in self._settings.ignore if one[0] == "$"}
        tokens = {
            key: token for phase in phases for key, token in report.phases.get(phase, {}).items() if key not in ignored
        }
        return {key: token for key, token in tokens.items() if key[0] not in "rs" or key[1:] not in report.written}

    def _make(self) -> None:
        world, draft = self._world, f"{paths.STATE}/tmp/{self._pool.site.run}-plan"
        imported = self._import(self.traced, os.path.abspath(draft))
        about: dict[str, Any] = {"observed": {}, "stamp": os.urandom(8).hex()}
        self._use(plan := Plan(Table(draft), about))
        self._codes, report = {}, imported.report
        world.forget()
        world.view(None)
        self.deps = world.deps
        for name in FILES:
            world.look(name)
        plan.observed.update(self._reader.observe(self._tokens(report, *report.phases), imported.moved))
        plan.observed.update({"r" + path: world.look(path) for path in report.written if path[0] != "/"})
        if imported.moved or {"foreign", "sealed"} & set(report.troubles):
            plan.observed["?"] = ""
        with open(draft, "ab") as file:
            file.write(frames.frame(about))
        os.makedirs(PLANS, exist_ok=True)
        os.replace(draft, self._path)
        self.deps[self._path] = of_path(self._path)
        keep_newest(PLANS)

    def host(self, traced: bool) -> Imported:
        """Return a host, and learn what the functions that are forked from it inherit."""
        imported = self.hosts.get(traced) or self._import(traced, "")
        if not imported.library:
            self.learn(imported)
        return imported

    def learn(self, imported: Imported) -> None:
        world, library = self._world, self._tokens(imported.report, "task", "library")
        for in_project in (False, True):
            part = {key: token for key, token in library.items() if (key[0] in "rsdm" and key[1] != "/") == in_project}
            imported.library += self._reader.shared(part, imported.moved)
        imported.own = self._reader.shared(self._tokens(imported.report, "import"), imported.moved)
        with world.impersonal():
            # The build file may have been saved since it was planned, and the keys describe the old one.
            now = self._reader.observe(self._tokens(imported.report, "plan", "import"), imported.moved)
        planned = world.graph.plan.observed
        imported.moved += [key[1:] for key, state in now.items() if key[0] == "r" and planned.get(key, state) != state]

    def code(self, action: str | bytes) -> Code:
        """Return the fingerprint of a function, or of the project code named as "=module:name"."""
        world = self._world
        if known := world.graph.plan["codes"].get(action):
            return known  # type: ignore[no-any-return]
        assert self._codes is not None
        if action not in self._code_sets and action in self._codes:
            self._code_sets[action] = world.history.intern(self._codes[action][1])
        if action not in self._code_sets or world.set_differences(self._code_sets[action]):
            self._codes[action] = code, seen = self._fingerprint(action)
            self._code_sets[action] = world.history.intern(seen)
            world.set_differences(self._code_sets[action])
            with contextlib.suppress(OSError), open(self._path, "ab", buffering=0) as file:
                # Only if the file still holds this plan: another run may have replaced it.
                same = os.path.samestat(os.fstat(file.fileno()), world.graph.plan.shelf.stat)
                if same and not self.hosts[self.traced].moved:
                    file.write(frames.frame([(action, code, seen)]))
        return self._codes[action][0]

    def ask(self, job: Job) -> Report:
        """Have a fork of the host do a small job that needs the project's code."""
        caller = environment.callers()
        job = job._replace(env=environment.base(caller), traced=self.traced, caller=caller)
        imported = self.host(self.traced)
        report = self._pool.call(
            job._replace(source=self.source()) if imported.report.reply.get("unforkable") else job, imported.host
        )
        if "done" not in report.reply:
            raise Mistake(
                f"cannot load the project's code: {report.reply.get('error') or report.ending or report.exit}"
            )
        return report

    def _fingerprint(self, action: str | bytes) -> tuple[Code, Observed]:
        world, report = self._world, self.ask(Job("code", "", [action], {}, True, ""))
        with world.impersonal():
            seen = self._reader.observe(self._tokens(report, "task"), [])
        return report.reply["codes"][action], seen

    def close(self) -> None:
        for imported in self.hosts.values():
            imported.close()
        self.hosts.clear()


def keep_newest(folder: str, count: int = 24) -> None:
    names = os.listdir(folder)
    if len(names) > count:
        with contextlib.suppress(OSError):
            for path in sorted((f"{folder}/{name}" for name in names), key=os.path.getmtime)[: len(names) - count]:
                os.unlink(path)
