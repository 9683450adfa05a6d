"""One execution of a task on the worker where it has found room, from its job to its files in the project."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from ensue import observations, paths
from ensue.cluster import chunks, transfer, variables
from ensue.cluster.connection import Connection
from ensue.cluster.exchange import Exchange, RemoteLog
from ensue.cluster.inputs import Selection, Sender
from ensue.cluster.outputs import Outputs
from ensue.cluster.protocol import Inputs, JobResult, RunJob, holds_workers_path, may_hold_workers_path
from ensue.cluster.resources import Placement
from ensue.engine.collect import appears
from ensue.engine.executor import Execution, ExecutorParts
from ensue.engine.manifest import inputs_of
from ensue.engine.waits import Steps
from ensue.errors import EnsueError
from ensue.execute import environment
from ensue.execute.job import Job, Report, Trace
from ensue.fingerprint import signature, states
from ensue.fingerprint.files import Files
from ensue.fingerprint.states import FOLDER, MISSING
from ensue.observe.imports import Inherited, inherited_from
from ensue.observe.observer import Observer
from ensue.plan.task import Task
from ensue.project.removal import Move
from ensue.records import Value
from ensue.spec import Options

_MOST_CONFLICTS = 5
_STATES = {signature.ABSENT: MISSING, signature.A_FOLDER: FOLDER}


class Cluster(NamedTuple):
    """What all executions of a run share."""

    parts: ExecutorParts
    connection: Connection
    observer: Observer
    contents: Files  # It gives every file's state by its content, whatever the setting `by_mtime` says.


class Import(NamedTuple):
    """A slot's import of the build file."""

    source: dict[str, Any]
    inherited: Inherited
    can_fork: bool


class SlotMemory:
    """What the caller remembers of one slot from job to job."""

    def __init__(self) -> None:
        self.imports: dict[bool, Import] = {}  # By whether they are traced.
        self.asked: list[str] = []  # The paths that its last job asked for. The next is likely to need them too.


class RemoteExecution:
    def __init__(self, cluster: Cluster, task: Task, job: Job, placement: Placement, memory: SlotMemory) -> None:
        self._cluster, self._parts, self._project = cluster, cluster.parts, cluster.parts.project
        self._task, self._job, self._placement, self._memory = task, job, placement, memory
        self._is_shared = self._project.settings.shared_disk
        self.sender = Sender(self._project, cluster.contents, job)
        self.logged = False

    def steps(self) -> Steps[Execution]:
        job, imported = self._for_worker(self._job, self._task.spec.options), None
        if job.kind == "function":
            imported = None if job.wrap else (yield from self._import())
            if not imported or not imported.can_fork:  # The function imports the build file by itself.
                job, imported = job._replace(source=self._parts.hosts.job_source()), None
        report = yield from (self._run_in_place(job) if self._is_shared else self._run_in_mirror(job))
        inherited = imported.inherited if imported else None
        if job.source:
            of_import = report.trace._replace(phases={**report.trace.phases, "task": {}})
            inherited = inherited_from(self._cluster.observer, of_import)
        return Execution(report._replace(logged=self.logged), self._placement.worker.facts.host, inherited)

    def _for_worker(self, job: Job, options: Options) -> Job:
        common, placement = self._cluster.observer.probe.machine.environment, self._placement
        return variables.for_worker(job, options, common, placement.worker.facts.variables, placement.gpus)

    def _exchange(self, request: RunJob, ahead: Selection, sender: Sender) -> Steps[JobResult]:
        log = RemoteLog(self._job.log, variables.withheld_secrets(self._job))
        if self.logged:
            self._parts.listener.started(self._task)
        try:
            exchange = Exchange(self._cluster.connection, self._placement, self._task.name, sender, log)
            result = yield from exchange.run(request, ahead)
        finally:
            log.close()
            self.logged = log.is_used
        if result.wrote_outside:
            self._project.forget()
        return result

    def _import(self) -> Steps[Import]:
        """Have the slot import the build file, once for each plan."""
        project, source, traced = self._project, self._parts.hosts.job_source(), self._job.traced
        known = self._memory.imports.get(traced)
        if known and known.source is source:
            return known
        caller = self._job.caller
        job = Job("host", "", None, environment.base(caller), traced, self._job.log, caller=caller, source=source)
        job = self._for_worker(job._replace(ignore=list(project.settings.ignore), secrets=self._job.secrets), Options())
        ahead = Selection()
        if not self._is_shared:
            ahead.add_observed(project.graph.plan.basis.observed)
        sender = Sender(project, self._cluster.contents, job)
        result = yield from self._exchange(RunJob(job, Inputs(), {}, []), ahead, sender)
        report = result.report
        if report.status or report.ending or "error" in report.reply:
            why = report.reply.get("error") or report.ending or report.exit
            raise EnsueError(f"the worker {self._placement.worker.title} cannot import the build file: {why}")
        self._check_supplied(result)
        inherited = inherited_from(self._cluster.observer, self._as_seen_here(report.trace, job))
        self._memory.imports[traced] = Import(source, inherited, not report.reply.get("unforkable"))
        return self._memory.imports[traced]

    def _run_in_place(self, job: Job) -> Steps[Report]:
        result = yield from self._exchange(RunJob(job, Inputs(), {}, []), Selection(), self.sender)
        report, remover = result.report, self._parts.workspace.remover
        if not report.status and not report.ending:
            for path, _ in job.outputs:
                appears(path)
            if report.reply.get("value") and Value(*report.reply["value"]).data is None:
                appears(report.reply["file"])
        # The worker has not the caller's cache, so it has put in the trash what it could have deleted.
        moves = []
        for move in map(Move._make, report.interventions.moves):
            if move.task and remover.is_held(move.state, move.key):
                remover.drop_copy(move.target)
            else:
                moves.append(tuple(move))
        return report._replace(interventions=report.interventions._replace(moves=moves))

    def _run_in_mirror(self, job: Job) -> Steps[Report]:
        for path, _ in job.outputs:
            if path.startswith("/"):
                raise EnsueError(
                    f"its output {path} has an absolute path, which on a worker is another place; make it relative "
                    "to the project, or set shared_disk"
                )
        request = RunJob(job, Inputs(), self._absolute_inputs(), self._surveyed())
        for tries_left in reversed(range(_MOST_CONFLICTS)):
            result = yield from self._exchange(request, self._ahead(request), self.sender)
            self._memory.asked = self.sender.asked
            self._check_supplied(result)
            trace = self._as_seen_here(result.report.trace, job)
            outputs = Outputs(self._project, self._cluster.contents, self._task, self._job, trace, result.changes)
            staged = yield from self._download(result, outputs.digests())
            value = yield from self._download(result, {result.value} - {""})
            conflict = outputs.conflict()
            if not conflict:
                break
            if not tries_left or not job.name or self._parts.is_stopping():
                raise EnsueError(
                    f"it changed {conflict}, which changed here too while it ran, so nothing of it comes back from "
                    "the worker; let the tasks that change that file run one at a time, or set shared_disk"
                )
            self._parts.listener.say(f"'{self._task.name}' starts again: {conflict} changed here while it ran")
        return self._put_in_project(result, outputs, staged, value.get(result.value, ""))

    def _put_in_project(self, result: JobResult, outputs: Outputs, staged: dict[str, str], value_file: str) -> Report:
        outputs.check()
        workspace, report = self._parts.workspace, result.report
        trace = outputs.place(workspace, staged)
        if strays := [path for path, change in outputs.strays.items() if states.is_file(change.state)]:
            workspace.has_trashed = True
            self._parts.listener.say(
                f"'{self._task.name}' wrote {strays[0]}, outside the project, without declaring it; what it wrote "
                f"there is in {outputs.stray_folder()}"
            )
        if not report.status and not report.ending:
            if path := outputs.naming_the_mirror():
                report = report._replace(ending=holds_workers_path(path))
            elif what := outputs.unsearchable() or ("its result" if result.is_value_unsearchable else ""):
                report = report._replace(ending=may_hold_workers_path(what))
        interventions = self.sender.interventions()
        interventions.moves.extend(map(tuple, workspace.remover.take_moves()))
        reply = {**report.reply, "file": value_file} if "value" in report.reply else report.reply
        return report._replace(trace=trace, interventions=interventions, reply=reply)

    def _declared_inputs(self) -> list[str]:
        return [path for _, path, _ in inputs_of(self._task, self._project.graph, self._project.root)]

    def _absolute_inputs(self) -> dict[str, str]:
        view, found = self._cluster.observer.view(self._task), {}
        for path in self._declared_inputs():
            if path.startswith("/"):
                found[path] = view.content(path)
                found |= {one: view.content(one) for one in (view.tree(path) if found[path] == FOLDER else ())}
        return found

    def _surveyed(self) -> list[str]:
        """Return where a process that is not traced, such as a container's, may leave the task's files."""
        producers, found = self._project.graph.producers, []
        for path, is_folder in self._job.outputs:
            if not is_folder or not (path == "." or len(producers.of(path)) > 1 or path in producers.above):
                found.append(path)
        return [*found, *filter(None, [self._task.spec.options.depfile])]

    def _ahead(self, request: RunJob) -> Selection:
        project, job, ahead = self._project, request.job, Selection()
        view = self._cluster.observer.view(self._task)
        ahead.files += [job.cwd, *job.kept, *job.covered, *request.surveyed, *(path for path, _ in job.outputs)]
        for path in request.surveyed:
            ahead.add_tree(os.path.realpath(path), with_files=False)
        for path in job.state:
            if not paths.under(path, paths.STATE):
                ahead.files.append(path)
                ahead.add_tree(os.path.realpath(path))
        for path in self._declared_inputs():
            if path.startswith("/"):
                continue
            ahead.files.append(path)
            if view.content(path) == FOLDER:
                tree = view.tree(path)
                ahead.files += tree
                ahead.shown += [path, *(one for one, state in tree.items() if state == FOLDER)]
        if record := project.history.record(self._task.name):
            ahead.add_observed(record.entry.observed)
        if job.source:
            ahead.add_observed(project.graph.plan.basis.observed)
        ahead.files += filter(self._costs_no_bytes, self._memory.asked)
        return ahead

    def _costs_no_bytes(self, path: str) -> bool:
        if os.path.realpath(path) != path:
            return False
        state = self._cluster.contents.fresh(paths.normal(path, self._project.root))[1]
        return not states.is_file(state) or states.digest_in(state) in self._placement.worker.digests

    def _check_supplied(self, result: JobResult) -> None:
        """Raise unless the task saw the project as it is."""
        trace = result.report.trace
        if self._is_shared or result.report.ending:
            return
        way_out = "give it trace=False to run it on this machine, or set shared_disk"
        if trace.is_partial:
            raise EnsueError(f"not all of it could be traced, so the worker may have lacked its files; {way_out}")
        tokens = {key: token for phase in trace.phases.values() for key, token in phase.items()}
        for key in result.unsupplied:
            if key in tokens and _STATES.get(tokens[key], tokens[key]) != self._cluster.contents.fresh(key[1:])[1]:
                raise EnsueError(f"it used {key[1:]} before the worker could fetch it; declare that file, or {way_out}")

    def _download(self, result: JobResult, digests: set[str]) -> Steps[dict[str, str]]:
        """Return a scratch file for each digest."""
        connection, (worker, slot, _, _) = self._cluster.connection, self._placement
        prefix = os.path.abspath(self._project.scratch(""))
        staged = chunks.Receiver(prefix).take([chunk for chunk in result.small_files if chunk.digest in digests])
        if rest := digests - staged.keys():
            staged |= yield connection.do(transfer.download(connection, worker, slot, rest, prefix))
        worker.digests.update(digests)
        return staged

    def _as_seen_here(self, trace: Trace, job: Job) -> Trace:
        """A mirror is traced with nothing ignored, and with every file taken by its content."""
        files, contents = self._project.files, self._cluster.contents
        if self._is_shared or not (job.ignore or files.by_mtime):
            return trace
        is_ignored, declared = paths.matcher(job.ignore), {path for path, _ in job.outputs}

        def here(path: str, token: Any) -> Any:
            return files.fresh(path)[1] if files.by_mtime and contents.fresh(path)[1] == token else token

        phases: dict[str, dict[str, Any]] = {phase: {} for phase in trace.phases}
        for phase, tokens in trace.phases.items():
            for key, token in tokens.items():
                if key[0] not in observations.OF_PATHS or not is_ignored(observations.path_in(key)):
                    phases[phase][key] = here(key[1:], token) if key[0] in observations.OF_FILES else token
        written = {
            path: here(path, before)
            for path, before in trace.written.items()
            if path in declared or not is_ignored(path)
        }
        return trace._replace(phases=phases, written=written)
