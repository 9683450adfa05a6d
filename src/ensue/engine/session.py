"""One run, from a request to its account. It works in the project root, which must be the current folder."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from ensue import paths
from ensue.engine import targets
from ensue.engine.certify import GROWTH, PLAN, Certifier
from ensue.engine.events import Listener, Request, Row
from ensue.engine.execution import Execution
from ensue.engine.graph import Node, StaleExtension
from ensue.engine.harvest import Reader
from ensue.engine.history import History
from ensue.engine.locks import Locks
from ensue.engine.machine import Capacity, cores
from ensue.engine.manifest import Manifests
from ensue.engine.planner import Imported, Planner
from ensue.engine.results import VALUES, Results
from ensue.engine.schedule import Schedule
from ensue.engine.workspace import Workspace
from ensue.engine.world import World
from ensue.errors import EnsueError
from ensue.execute.job import Job, Report, Site
from ensue.execute.pool import Pool
from ensue.fingerprint.certificate import Check
from ensue.fingerprint.digest import of_data
from ensue.fingerprint.files import Files
from ensue.formats import frames
from ensue.records import Origin
from ensue.settings import Settings
from ensue.store.local import Store

LAST_RUN = f"{paths.STATE}/last-run"


class Session:
    """Use it as a context manager: `open`, then `perform` or look around."""

    # The daemon and `--watch` have their own ways to come by these.
    new_files: Callable[[Callable[[str], bool] | None], Files] = Files
    new_history: Callable[[], History] = History
    new_planner: Callable[..., Planner] = Planner

    def __init__(self, settings: Settings, request: Request, listener: Listener) -> None:
        self.settings, self.request, self.listener = settings, request, listener
        self.root, self.host = os.getcwd(), os.uname().nodename
        self.run = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + os.urandom(3).hex()
        self._began = time.monotonic()
        try:
            if not os.path.exists(f"{paths.STATE}/.gitignore"):
                frames.replace(f"{paths.STATE}/.gitignore", b"*\n")
            self.locks = Locks()
        except OSError as error:
            raise EnsueError(
                f"cannot write to {self.root}/{paths.STATE}, where history is kept: {error.strerror}"
            ) from None
        self.files = self.new_files(paths.matcher(settings.by_mtime) if settings.by_mtime else None)
        self.history = self.new_history()
        self.history.run = self.run
        with contextlib.suppress(OSError):  # outputs that only their owner may read go there too
            os.makedirs(settings.cache_dir, 0o700)
        self.store = Store(settings.cache_dir, settings.cache_size)
        self.world = self.new_world()
        self.reader = Reader(self.world)
        site = Site(self.root, self.run, settings.cache_dir, settings.by_mtime, settings.grace, paths.HISTORY)
        self.pool = Pool(site, self.locks.descriptor)
        self.planner = self.new_planner(self.world, self.reader, self.pool, settings, request, listener)
        self.world.code = lambda ref: of_data(sorted(self.planner.code(ref)[0].items()))[:32]
        self.manifests = Manifests(self.world, lambda action: self.planner.code(action)[0], self.is_traced)
        self.results = Results(self.world, self.store, settings, listener.say)
        self.workspace = Workspace(self.world, self.store, self.run, listener.say)
        self.capacity = Capacity(settings.jobs)
        self.certifier = Certifier(b"", None)
        self.verifying = request.mode == "verify"  # it begins with a pass that makes what is missing
        self.stopping = 0  # how often the user has asked
        self.chosen: dict[str, None] = {}  # the tasks that the targets name
        self.nodes: list[Node] = []  # those that were decided
        self.settled: set[str] = set()  # those that always run, and have
        self.waited_for: set[str] = set()
        self.vain_reads: dict[str, list[Node]] = {}
        self.verdicts: dict[str, list[str]] = {}  # how each verified task differed
        self.answers: dict[str, tuple[str, Any]] = {}
        self._expected: dict[str, str] = {}
        self._earlier: dict[str, Row] = {}
        self._call, self._swept = b"", False

    def new_world(self) -> World:
        return World(self.root, self.files, self.history, self.store, self.settings.ignore)

    def host_for(self, traced: bool) -> Imported | None:
        return self.planner.host(traced)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.close()
        self.planner.close()
        self.results.close(wait=not self.stopping)
        with contextlib.suppress(OSError):
            self.files.save()
        with contextlib.suppress(OSError):
            # A run that was killed leaves its scratch files too.
            ours = "" if self.locks.alone() else self.run
            for name in os.listdir(scratch := f"{paths.STATE}/tmp"):
                if name.startswith(ours):
                    (paths.remove_tree if os.path.isdir(path := f"{scratch}/{name}") else os.unlink)(path)
        self.history.close()
        self.locks.close()
        if self.store.added:
            from ensue.store.eviction import keep_bounded

            keep_bounded(self.store)

    def origin(self, seconds: float) -> Origin:
        return Origin(self.run, self.host, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), round(seconds, 3))

    def clock(self) -> float:
        return time.monotonic() - self._began

    @cached_property
    def untraced_because(self) -> str:
        if not self.settings.trace:
            return "the setting trace is off"
        from ensue.trace.tracer import refusal

        return refusal()

    def is_traced(self, node: Node) -> bool:
        return self.planner.traced and node.spec.options.get("trace", True)

    def open(self, call: bytes = b"", check: Check | None = None) -> Session:
        """Load or make the plan. With `call`, a certificate is kept; `check` is how things differ from the last."""
        self._call, self.certifier = call, Certifier(call, check)
        self.planner.traced = not self.untraced_because
        trusted = self.certifier.old and PLAN not in self.certifier.suspects
        self.planner.load(self.certifier.old["plan"] if trusted else "")
        self.planner.check_params()
        if not self.certifier.narrow(self.world):
            self.certifier.forget()
            if self.planner.deps is None and not self.planner.check():
                self.planner.load()
        return self

    def perform(self, instead_of_defaults: list[str] | None = None) -> None:
        request, plan = self.request, self.world.graph.plan
        if plan["goal"]:
            self.chosen = {self.world.graph.names[plan["goal"]]: None}
        else:
            self.chosen = dict.fromkeys(
                name for one in request.targets for name in targets.named(one, request.here, self.world)
            )
        goals = [targets.planned_ancestor(name, self.world) for name in self.chosen]
        goals = goals or instead_of_defaults or plan["defaults"]
        if request.mode == "verify":
            self.request = request._replace(mode="run")
        unknown = request.mode == "run" and not self.history.owners
        with self._interruptible():
            self._pass(goals, request.force)
            # Without a history, `glob` takes what earlier runs made for sources, until their tasks claim it.
            if unknown and self.history.owners and not self.stopping and self.planner.globs_differ():
                self._start_over()
                return self.perform(instead_of_defaults)
            # A value that had to be made again came out differently, so those who used the old one are due.
            while self.ok and (self._expected or self.request != request):
                self.request, self._expected = request if not self._expected else self.request, {}
                self._start_over()
                self._pass(goals, False)
        self.pool.dismiss()
        if request.mode != "dry":
            with contextlib.suppress(OSError):
                self._write_up()

    def _start_over(self) -> None:
        """Get ready to decide every task again, keeping the account of the work that is done."""
        self._earlier |= {row.name: row for row in self.rows() if row.outcome in ("executed", "from-cache")}
        self.settled |= {node.name for node in self.nodes}
        self.certifier.forget()
        self.planner.load()

    def _pass(self, goals: list[str], force: bool) -> None:
        self._schedule = schedule = Schedule(self)
        self._forced = set(self.chosen or goals) if force else set()
        covered = self.certifier.covered
        try:
            schedule.want(goals if self.request.values else [name for name in goals if name not in covered])
            schedule.run()
            for name in self.chosen if self.request.values and not self.stopping else ():
                node = self.world.graph.nodes.get(name)
                if node and node.parent and not node.shown_as and len(self.chosen) > 1:
                    continue
                if node and node.done and not node.broken and self.result_of(node) is None:
                    schedule.redo(node.source)
                    schedule.run()
                if (
                    node
                    and node.done
                    and not node.source.broken
                    and not node.broken
                    and (found := self.result_of(node))
                ):
                    self.answers[name] = found
        finally:
            self.nodes = schedule.wanted

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        def stop(*_: object) -> None:
            self.stopping += 1
            self.pool.wake()

        numbers = [
            one for one in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(one) != signal.SIG_IGN
        ]
        before = [signal.signal(number, stop) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)

    @property
    def ok(self) -> bool:
        return not self.stopping and not any(node.outcome in ("failed", "skipped") for node in self.nodes)

    def trusts(self, node: Node) -> bool:
        if self._forced and (node.name in self._forced or (not self.chosen and node.parent)) and not node.force:
            node.force = "it was forced"
        value = node.record and node.record.entry.value
        return (
            node.name in self.certifier.covered and not node.force and bool(node.record) and not (value and value.grows)
        )

    def is_to_verify(self, node: Node) -> bool:
        if self.chosen and node.name not in self.chosen and node.parent not in self.verdicts:
            return False
        return not node.spec.options.get("hidden") or bool(node.spec.options.get("reports"))

    def submit(self, node: Node, job: Job, execution: Execution, then: Callable[[Report], None]) -> None:
        if not job.traced and not self._swept:
            from ensue.execute.guard import remove_all_stale

            self._swept = True
            remove_all_stale(self.world.places)
            if self.untraced_because:
                self.listener.say(
                    f"tasks are not traced ({self.untraced_because}), so only declared inputs, depfiles, programs and "
                    "the files that Python opens count"
                )
        self.start(node, job, execution, then)

    def start(self, node: Node, job: Job, execution: Execution, then: Callable[[Report], None]) -> None:
        self.pool.submit(job, execution.imported.host if execution.imported else None, then)

    def has_idle_core(self) -> bool:
        return len(self.pool) + 1 + self._schedule.backlog < cores()

    def unlock(self, node: Node) -> None:
        if node.locked:
            node.locked = False
            self.locks.release(node.name)

    def finished(self, node: Node) -> None:
        if node.name in self._expected and node.record and node.record.entry.value:
            if self._expected[node.name] == node.record.entry.value.digest:
                del self._expected[node.name]
        if self._call:
            self.certifier.add(GROWTH if node.parent else node.name, node.deps)
        node.deps = {}
        self.listener.finished(node)

    def expect(self, node: Node) -> None:
        self._expected[node.name] = node.record.entry.value.digest if node.record and node.record.entry.value else ""

    def fail_late(self, node: Node, error: str) -> None:
        if node.outcome != "failed":
            node.fail(error)
            self.listener.finished(node)

    def transfers(self) -> str:
        return str(self.results.remote.progress()) if "remote" in vars(self.results) else ""

    def result_of(self, node: Node) -> tuple[str, Any] | None:
        """Return a task's result in the form that a job takes; None if its value is lost."""
        record, outputs = node.source.record, node.source.spec.outputs
        if record and record.entry.value:
            return self.results.locate(record.entry)
        return ("path", outputs[0][1]) if len(outputs) == 1 else ("paths", {leaf: path for leaf, path, _, _ in outputs})

    def extension_of(self, node: Node) -> bytes:
        assert node.record
        found = self.results.locate(node.record.entry)
        if found is None:
            raise StaleExtension
        if found[0] == "data":
            return bytes(found[1])
        with open(found[1], "rb") as file:
            return file.read()

    def rows(self, everything: bool = False) -> list[Row]:
        """Return the account of the tasks that were decided, or also of those that the certificate vouched for."""
        rows: dict[str, Row] = {}
        for name, shown in self.certifier.untouched() if everything else ():
            origin = record.entry.origin if (record := self.history.record(name)) else None
            rows |= {
                one: Row(one, "up-to-date", ["nothing that it depends on has changed"], 0.0, origin) for one in shown
            }
        for own in (False, True):  # a task's own outcome wins over one that another reports for it
            for node in self.nodes:
                reasons = [*node.reasons, *filter(None, [node.error])]
                for name in node.shown_as:
                    if (name == node.name) == own:
                        rows[name] = Row(name, node.outcome, reasons, round(node.seconds, 4), node.origin, node.started)
        return list((rows | self._earlier).values())

    def counts(self) -> dict[str, int]:
        """Count the outcomes of all `rows`, without loading a record."""
        outcomes = {name: node.outcome for node in self.nodes for name in node.shown_as}
        outcomes |= {node.name: node.outcome for node in self.nodes if node.name in outcomes}
        outcomes |= {name: row.outcome for name, row in self._earlier.items()}
        counts = {"up-to-date": len(self.certifier.untouched_names() - outcomes.keys())}
        for outcome in outcomes.values():
            counts[outcome] = counts.get(outcome, 0) + 1
        return {outcome: count for outcome, count in counts.items() if count}

    def _write_account(self) -> None:
        rows = [(*row[:4], row.origin and tuple(row.origin), row.started) for row in self.rows()]
        asked = {"params": self.request.params, "targets": list(self.chosen)}
        frames.replace(LAST_RUN, frames.frame({"run": self.run, "seconds": self.clock(), "rows": rows, **asked}))

    def _write_up(self) -> None:
        history = self.history
        if any(node.outcome != "up-to-date" for node in self.nodes) or self._earlier:
            self._write_account()
        history.refresh()
        if (history.wants_compacting() or self.results.kept_here) and self.locks.alone():
            if history.wants_compacting():
                history.compact()
            self.sweep_values()
        if self._call and self.ok and not history.shared and self.request.mode == "run":
            deps = self.planner.deps
            if deps is not None and self.world.has_moved(deps) and not self.planner.check():
                return
            files = {item: self.files.look(item)[0] for tag, item in self.answers.values() if tag == "file"}
            for name in self.answers:
                self.certifier.add(targets.planned_ancestor(name, self.world) or GROWTH, files)
            due = any(node.record and node.record.due for node in self.nodes)  # such a result may hold a secret
            self.certifier.write(self.world, self.nodes, self.planner.deps, {"answers": {} if due else self.answers})

    def sweep_values(self) -> None:
        """Remove the values that are kept in the project and that no record names any more."""
        if os.path.isdir(VALUES) and (names := os.listdir(VALUES)):
            records = map(self.history.record, self.history.tables["task"])
            for name in set(names) - {one.entry.value.blob for one in records if one and one.entry.value}:
                os.unlink(f"{VALUES}/{name}")
