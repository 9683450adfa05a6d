"""One execution of a task: what is cleared before it, what its worker is told, and what is recorded after it."""

from __future__ import annotations

import contextlib
import os
import time
from typing import TYPE_CHECKING, Any

from ensue import paths
from ensue.engine import decide, faults, incremental
from ensue.engine.graph import Graph, Node
from ensue.engine.harvest import Harvest, depfile_inputs
from ensue.engine.history import sets_of
from ensue.engine.locks import log_path
from ensue.engine.planner import Imported
from ensue.engine.results import HOLDS_SECRET, Bundle
from ensue.engine.world import SET
from ensue.errors import EnsueError
from ensue.execute.job import Job, Report
from ensue.fingerprint import signature
from ensue.fingerprint.files import MISSING, UNKNOWN
from ensue.graph.order import upstream
from ensue.records import Entry, Manifest, Observed, Record, Value, is_file

if TYPE_CHECKING:
    from ensue.engine.session import Session

INTERRUPTED = "its last run was interrupted"
FAILED = "its last run failed"


class Execution:
    def __init__(self, session: Session, node: Node, key: str, manifest: Manifest, given: dict[str, Any]) -> None:
        self._session, self._node, self.key, self._manifest, self._given = session, node, key, manifest, given
        self._world, self._options = session.world, node.spec.options
        self.traced = session.is_traced(node)
        self.imported: Imported | None = None
        self._kept: dict[str, str] = {}
        self._earlier: Observed = {}
        self._earlier_sets: list[str] = []
        self._changes: dict[str, Any] = {}
        self._files = ""
        self._incremental = False
        self._resumes = [path for _, path, _, resume in node.spec.outputs if resume]
        self._before: dict[str, int] = {}
        self._secrets: list[str] = []

    def clear(self) -> None:
        """Remove what the task made last time, apart from what it goes on from."""
        session, node = self._session, self._node
        if (there := session.history.left(node.name).get(incremental.THERE)) is not None:
            known = {*there.split("\0"), *session.history.owners}
            session.history.journal(node.name, dict.fromkeys(self._signatures().keys() - known, UNKNOWN))
        if "changes" in self._options:
            self._files, lists = incremental.changes(node, self._manifest, self._world, bool(node.force))
            self._changes, self._incremental = {self._options["changes"]: lists}, lists[3]
        if self._incremental and node.record:
            self._kept, self._earlier = node.record.entry.outputs, node.record.entry.observed
            self._earlier_sets = list(node.record.entry.sets)
        elif self._resumes:
            self._kept, self._earlier = incremental.resumable(node, self.key, self._resumes, self._world)
        session.workspace.clear(node.name, node.record, self._kept)
        session.workspace.prepare(node, self._kept)
        if self._resumes or self._incremental:
            notes = {"\0" + key: state for key, state in self._earlier.items()} if self._resumes else {}
            session.history.write(node.name, node.record, {**self._kept, **notes, "\0": self.key})
        if not self.traced and any(is_folder for _, _, is_folder, _ in node.spec.outputs):
            # Nothing journals what it creates, so after a kill that is whatever was not there before.
            session.history.journal(node.name, {incremental.THERE: "\0".join(self._signatures())})
        with contextlib.suppress(FileNotFoundError):
            os.unlink(log_path(node.name))

    def fresh(self) -> Execution:
        """Set up for a full run, with nothing cleared."""
        if "changes" in self._options:
            self._changes = {
                self._options["changes"]: incremental.changes(self._node, self._manifest, self._world, True)[1]
            }
        return self

    def job(self, results: list[tuple[str, Any]], cpus: int, gpus: list[str]) -> Job:
        session, node, spec, options = self._session, self._node, self._node.spec, self._options
        env = session.manifests.env(node)
        if "gpus" in options:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        variables = [os.environ.get(name, default) for _, name, default, _ in spec.variables]
        self._secrets = secrets_of(node, self._world.graph)
        self._before = self._signatures()
        job = Job(
            "command" if spec.command else "function",
            "" if options.get("effect") else node.name,
            spec.action,
            env,
            self.traced,
            log_path(node.name),
            spec.tree,
            results,
            {digest: self._world.graph.blob(digest) for digest in spec.blobs},
            variables,
            self._secrets,
            cwd=options.get("cwd", "."),
            wrap=options.get("wrap", []),
            cpus=cpus,
            timeout=options.get("timeout", 0.0),
            ignore=list(self._world.ignores()),
            outputs=[(path, is_folder) for _, path, is_folder, _ in spec.outputs],
            kept=list(self._kept),
            resumes=bool(self._resumes),
            epoch=f"{session.run} {self._world.epoch}",
            spin=session.has_idle_core(),
        )
        if spec.command:
            return job
        self.imported = None if job.wrap else session.host_for(self.traced)
        if self.imported and self.imported.report.reply.get("unforkable"):
            self.imported = None  # so it imports the build file by itself
        covered, source = session.planner.code(spec.action)[1], {} if self.imported else session.planner.source()
        return job._replace(caller=session.manifests.caller, changes=self._changes, covered=covered, source=source)

    def _signatures(self) -> dict[str, int]:
        """Sign what is in the output folders, to find files that no traced process wrote, such as a container's."""
        makers = self._world.graph.makers
        alone = [
            path
            for _, path, is_folder, _ in self._node.spec.outputs
            if is_folder
            and path != "."
            and (not self.traced or (len(makers.of(path)) == 1 and path not in makers.above))
        ]
        walked = ((top, f"{at}/{n}") for top in alone for at, folders, names in os.walk(top) for n in folders + names)
        found = [path for top, path in walked if not paths.ignored_by_name(path[len(top) + 1 :])]
        return dict(zip(found, signature.of_names(found), strict=True))

    def collect(self, report: Report, refusal: str) -> tuple[Harvest, Bundle, Value | None, str]:
        """Read the outputs. The last item says why the task failed, if it did."""
        session, node, world = self._session, self._node, self._world
        if self._options.get("effect") or not self.traced:
            world.forget()
        error = faults.error_of(node, report)
        for secret in self._secrets:
            error = error.replace(secret, "***")
        if "depfile" in self._options and not error:
            error = self._read_depfile(report)
        harvest = Harvest(node, report, self._kept, self._given, world, session.reader)
        if harvest.wrote_outside:
            world.forget()
        made = [] if self._options.get("effect") else harvest.made
        folders = [path for _, path, is_folder, _ in node.spec.outputs if is_folder]
        if not all(self.traced and any(paths.under(path, one) for path in report.written) for one in folders):
            found = [path for path, signed in self._signatures().items() if self._before.get(path) != signed]
            made += [path for path in found if world.maker(path) in (None, node.name)]
        for path, copy in report.rescued.items():
            if copy:
                session.listener.say(
                    f"{path} was there before '{node.name}' overwrote it: rescued to {os.path.abspath(copy)}"
                )
        for _, path, _, _ in node.spec.outputs:
            world.files.forget(path)
            if not error and not os.path.lexists(path) and not (self._options.get("wrap") and appears(path)):
                error = f"it did not make its output {path}"
        error = error or faults.overlap(node, made, world)
        if harvest.edited and not self._options.get("effect"):
            refusal = f"it edited {harvest.edited[0]}, which is not its output; declare, ignore or delete that file"
        bundle = Bundle(world.root, self._secrets, error or refusal)
        if self._secrets:  # a file may be named after one
            bundle.scan(os.fsencode("\0".join(made)))
        for path in dict.fromkeys([*(path for _, path, _, _ in node.spec.outputs), *made]):
            world.files.forget(path)
            session.results.add_output(bundle, path)
        for path, state in bundle.outputs.items() if harvest.consumed else ():
            # It may hold all that is left of a source that the task moved or packed, so it is rescued, not removed.
            if is_file(state) and not harvest.consumed.isdisjoint((state, MISSING)):
                bundle.outputs[path] = UNKNOWN
        value = None
        if not error and node.spec.command and not node.spec.outputs and "value" not in report.reply:
            value = session.results.text_value(bundle, report.stdout, f"{paths.STATE}/tmp/{session.run}-text")
        elif not error and "value" in report.reply:
            value = session.results.add_value(bundle, Value._make(report.reply["value"]), report.reply["file"])
        return harvest, bundle, value, error

    def _read_depfile(self, report: Report) -> str:
        path, world = self._options["depfile"], self._world
        try:
            named = depfile_inputs(path, self._options.get("cwd", "."), world.root)
        except OSError as error:
            return f"its depfile {path} cannot be read: {error.strerror}"
        report.written.setdefault(path, MISSING)
        began = time.time_ns() - int(report.seconds * 1e9)
        for one in named if not self.traced else ():
            for name in {one, paths.normal(os.path.realpath(one), world.root)}:
                edited = os.path.exists(name) and began < os.stat(name).st_ctime_ns <= time.time_ns()
                report.phases["task"].setdefault("r" + name, signature.UNKNOWN if edited else signature.of_path(name))
        return ""

    def conclude(self, report: Report) -> None:
        """Record what happened, and set the node's outcome."""
        session, node, world, options = self._session, self._node, self._world, self._options
        node.logged = report.logged
        refusal = (
            "it always runs" if options.get("always") else "" if options.get("cache", True) else "it has cache=False"
        )
        harvest, bundle, value, error = self.collect(
            report, refusal or "it ran on changed files only" * self._incremental
        )
        declared = {path for _, path, _, _ in node.spec.outputs}
        if undeclared := {path: state for path, state in bundle.outputs.items() if path not in declared}:
            session.history.journal(node.name, undeclared)
        session.history.catch_up()
        moved = harvest.moved
        moved += self._inputs_moved()
        observed, sets = harvest.observe()
        observed = {**self._earlier, **observed}
        sets = list(dict.fromkeys([*self._earlier_sets, *self._inherited(report, moved), *sets]))
        if lacking := faults.unmet(session, node, harvest, observed, undeclared, bool(error)):
            error = lacking
        origin = session.origin(report.seconds)
        entry = Entry(
            observed, tuple(sets), bundle.outputs, value, origin, "", world.root * bundle.placed, bundle.modes
        )
        record = Record(
            self.key, self._manifest, entry, "executed", tuple(node.reasons), "", node.parent, "", self._files
        )
        session.history.keep_sets(sets_of(record))
        if error:
            return self._failed(record, error, report, bool(moved))
        due = ""
        if harvest.edited and not options.get("effect"):
            due = bundle.refusal
        elif moved:
            due = f"{moved[0]} changed while it ran"
        elif {"foreign", "sealed"} & set(report.troubles):
            due = "a program that it runs cannot be traced in full; declare its inputs and give it trace=False"
        elif bundle.secret and value:
            due = "its result contains a secret, so it is never kept"
        bundle.refusal = bundle.refusal or due or "it changed the Git repository" * harvest.touched_git
        if not bundle.refusal:
            self._store(bundle, entry, report.logged)
        node.record = record = record._replace(due=due, note=bundle.refusal)
        if bundle.secret and value:
            record = record._replace(entry=entry._replace(value=value._replace(data=None, digest="", blob="")))
        session.history.write(node.name, record)
        session.workspace.succeeded(node.name)
        # What the certificate will rest on.
        decide.output_changes(entry.outputs, world)
        world.differences(self._earlier, len(self._earlier))
        for digest in sets:
            world.set_differences(digest)
        node.outcome = "executed"

    def _inputs_moved(self) -> list[str]:
        """Name the declared inputs that changed while it ran, and leave in `deps` only what the manifest rests on."""
        node, world = self._node, self._world
        before = self._given
        files = [path for path in before if path[0] > SET]
        world.view(node)
        if self.traced and signature.of_names(files) == [before[path] for path in files]:
            world.deps.update(before)
            return []
        world.files.expire(files)
        try:
            now = self._session.manifests.of(node)
        except EnsueError:
            return ["an input"]
        return [one.removesuffix(" changed") for one in decide.changes(self._manifest, now, world)]

    def _store(self, bundle: Bundle, entry: Entry, logged: bool) -> None:
        results, placed = self._session.results, bundle.placed
        if logged:
            path = log_path(self._node.name)
            entry = entry._replace(log=results.add_file(bundle, path, os.path.getsize(path)))
        bundle.placed = placed
        if not bundle.refusal:
            results.save(
                bundle, self.key, entry._replace(inline=bundle.inline), push=True, replace=bool(self._node.force)
            )

    def _inherited(self, report: Report, moved: list[str]) -> list[str]:
        """Return the sets that a function has from the import of the build file."""
        if self._node.spec.command:
            return []
        planner, imported = self._session.planner, self.imported
        if imported is None:  # it imported the build file by itself
            imported = Imported(None, report._replace(phases={**report.phases, "task": {}}))
            planner.learn(imported)
        moved += imported.moved
        # Code that an argument or a pickle brings along can see the import as the function's own can.
        results = [
            need.source.record.entry.value for need in self._world.graph.needed(self._node) if need.source.record
        ]
        refs = [*self._node.spec.refs, *(ref for value in results if value for ref in value.refs)]
        refs += [key[2:] for key in report.phases.get("task", ()) if key[0] == "c"]
        actions = [self._node.spec.action, *("=" + ref for ref in refs)]
        return imported.library + imported.own * any(planner.code(action)[2] for action in actions)

    def _failed(self, record: Record, error: str, report: Report, moved: bool) -> None:
        node, entry = self._node, record.entry
        left = dict(entry.outputs)
        if self._resumes and not moved:
            sets = [self._world.find_set(digest) or {} for digest in entry.sets]
            left |= {
                "\0": self.key,
                **{"\0" + key: state for one in (*sets, entry.observed) for key, state in one.items()},
            }
        due = INTERRUPTED if report.ending == "stopped" else FAILED
        node.record = record._replace(
            entry=entry._replace(outputs={}, value=None), outcome="failed", due=due, note=error
        )
        self._session.history.write(node.name, node.record, left)
        if aside := self._session.workspace.waiting(node.name):
            node.hints.append(f"what it made before is in no cache, and waits in {aside}")
        if report.logged and node.spec.command:
            node.hints += faults.hidden_variables(node, self._session)
        node.mistake = bool(report.reply.get("mistake"))
        node.fail(error)


def secrets_of(node: Node, graph: Graph) -> list[str]:
    """Return the secrets that a task is given, or that can reach it inside other tasks' results."""

    def leaking(one: Node) -> list[Node]:
        graph.fill(one)
        earlier = [graph[name].source for name in one.needs] + ([graph[one.parent]] if one.parent else [])
        return [need for need in earlier if need.record and need.record.note == HOLDS_SECRET]

    variables = [variable for one in upstream([node], leaking) for variable in one.spec.variables]
    texts = [os.environ.get(name, default) or "" for _, name, default, secret in variables if secret]
    forms = {form for text in texts for form in (text, text.strip(), repr(text)[1:-1]) if form}  # as errors quote it
    return sorted(forms, key=len, reverse=True)


def appears(path: str) -> bool:
    """On a network disk, a file that another machine made can seem missing until its folder is listed."""
    for _ in range(10):
        with contextlib.suppress(OSError):
            os.listdir(os.path.dirname(path) or ".")
        if os.path.lexists(path):
            return True
        time.sleep(0.2)
    return False
