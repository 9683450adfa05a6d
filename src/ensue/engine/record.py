"""Turns one execution into a record in history and an entry in the cache."""

import os
import time
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from ensue import observations
from ensue.engine import incremental, manifest, state, temporary
from ensue.engine.cache import secret_states
from ensue.engine.check import Checker, Decision
from ensue.engine.collect import Collected, collect
from ensue.engine.context import Context
from ensue.engine.executor import Execution
from ensue.engine.run import RESUMED, Preparation
from ensue.errors import EnsueError
from ensue.execute.job import Job
from ensue.fingerprint import signature
from ensue.fingerprint.digest import of_data
from ensue.fingerprint.states import FOLDER, MISSING, UNKNOWN
from ensue.formats import labels
from ensue.observations import READ
from ensue.observe import diagnose, place
from ensue.observe.view import Consulted
from ensue.plan.task import Task
from ensue.project.context import Project
from ensue.project.locks import stderr_path
from ensue.project.removal import Claim
from ensue.project.state_log import StateRun
from ensue.reasons import Reason, Why
from ensue.records import Entry, Observed, Origin, Outcome, Record, Spans, States, Unfinished
from ensue.spec import Command
from ensue.store.scanner import places_of

_MOST_RESTARTS_FOR_NEW_FILES = 2


class Conclusion(NamedTuple):
    record: Record
    consulted: Consulted
    error: str = ""
    hints: list[str] = []
    again: str = ""  # Why this execution does not count, and the task is to start again.
    misled: list[str] = []  # Other tasks that the same stale state may have misled.
    undeclared: list[str] = []  # As in `TaskResult`.


class _Observations(NamedTuple):
    observed: Observed
    sets: tuple[str, ...]
    own: Observed  # For a task with state: all that this execution observed by itself, in one dict.
    changed: list[str]  # What changed while it ran.
    consulted: Consulted


def origin_now(project: Project, host: str, seconds: float) -> Origin:
    return Origin(project.run, host, _time_text(int(time.time())), round(seconds, 3))


@lru_cache(maxsize=1)  # Hundreds of quick tasks end within one second, and share the text.
def _time_text(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))


def trace_digest(record: Record) -> str:
    """Return what tells this result from any that would leave something else in a state."""
    return of_data((record.key, sorted(record.entry.observed.items()), record.entry.sets))


def earlier_files(project: Project, old: dict[str, Claim], outputs: States) -> dict[str, tuple[str, str]]:
    """Return those of a task's old by-products that are still there, though it has not made them again."""
    return {
        path: (claim.state, claim.key)
        for path, claim in old.items()
        if path not in outputs and claim.state in (project.files.fresh(path)[1], UNKNOWN) and os.path.lexists(path)
    }


def secrets_in_earlier_files(last: Record | None, earlier: Collection[str]) -> dict[str, Spans]:
    return {path: spans for path, spans in last.secrets_at.items() if path in earlier} if last else {}


def learned_needs(project: Project, task: Task, observed: Observed) -> tuple[str, ...]:
    """Return the tasks whose by-products this one has read without depending on them."""
    read = [key[1:] for key in observed if key[0] == READ and key[1] != "/"] + [path for _, path in task.spec.inputs]
    declared = () if task.spec.options.lenient else project.graph.producers.files
    found = {project.ownership.unrelated_producer(path, task) for path in read if path not in declared}
    return tuple(sorted(name for name in found if name))


class Recording:
    """One execution, from its report to its record."""

    def __init__(
        self, context: Context, task: Task, decision: Decision, checker: Checker, prepared: Preparation, job: Job
    ) -> None:
        self._context, self._project, self._task, self._decision = context, context.project, task, decision
        self._checker, self._observer, self._prepared, self._job = checker, checker.observer, prepared, job

    def conclude(self, execution: Execution, is_forced: bool, restarts: int) -> Conclusion:
        context, task, report = self._context, self._task, execution.report
        collected = collect(context, task, self._decision, self._checker, self._prepared, self._job, report)
        self._journal(collected)
        seen = self._observe(collected, execution)
        listed = diagnose.listed_folders(report)
        error = diagnose.missing_dependency(self._project, task, seen.observed, listed) or collected.error
        context.workspace.announce(context.workspace.remover.settle(collected.moves))
        record = self._record_of(collected, seen, execution)
        conclusion = Conclusion(record, seen.consulted, error, undeclared=_undeclared(task, collected))
        if not report.ending:
            conclusion = self._check_reads(self._check_folders(conclusion, execution))
            # A file that keeps changing must not fail the task, which then only stays due.
            if restarts < _MOST_RESTARTS_FOR_NEW_FILES:
                conclusion = self._check_new_by_products(conclusion, seen)
        if collected.files.state or "go" in report.trace.programs:
            conclusion = self._check_state(conclusion, collected, seen, execution)
        if conclusion.error or conclusion.again:
            return self._failed(conclusion, seen, execution)
        return self._succeeded(conclusion, collected, seen, execution, is_forced)

    def _journal(self, collected: Collected) -> None:
        """History must know what the task made before listings are observed, since those leave it out."""
        history, declared = self._project.history, {output.path for output in self._task.spec.outputs}
        history.catch_up()
        if undeclared := {path: one for path, one in collected.capture.outputs.items() if path not in declared}:
            history.journal(self._task.name, Unfinished(undeclared))

    def _observe(self, collected: Collected, execution: Execution) -> _Observations:
        task, files, observer, prepared = self._task, collected.files, self._observer, self._prepared
        view, changed = observer.view(task), files.changed
        changed += self._changed_inputs(view.consulted)
        secret_keys = [observations.VARIABLE + one.name for one in task.spec.variables if one.secret]
        for key in (*secret_keys, *collected.capture.check_names([*files.in_project, *files.outside])):
            files.in_project.pop(key, None)
            files.outside.pop(key, None)
        observed = observer.probe.observe(view, files.in_project, changed)
        # An old claim on such a file may fit its new bytes, which would make it count as missing.
        observed.update({READ + path: left for path, left in files.overwritten.items()})
        sets = observer.shared_set(files.outside, changed)
        own: Observed = {}
        if files.state or "go" in execution.report.trace.programs:
            own = {READ + path: self._project.files.state(path) for path in files.given_reads} | observed
            own |= self._project.find_set(sets[0]) or {} if sets else {}
        if prepared.state.last:
            observed, sets = self._with_inherited(state.inherited(prepared.state), own, observed, sets)
        if inherited := execution.inherited:
            sets = [*inherited.library, *(inherited.own if self._sees_import(observed) else ()), *sets]
            changed += inherited.changed
        observed = {**prepared.continuation.observed, **observed}
        all_sets = tuple(dict.fromkeys([*prepared.continuation.sets, *sets]))
        return _Observations(observed, all_sets, own, changed, view.consulted)

    def _sees_import(self, observed: Observed) -> bool:
        """Code that an argument or a pickle brings along can see the import as the function's own can."""
        spec = self._task.spec
        values = [need.final_result.value for _, need in self._project.graph.arguments_of(self._task)]
        refs = [*spec.refs, *(ref for value in values if value for ref in value.refs)]
        references = [spec.action[0], *("=" + ref for ref in refs)]
        references += [key[1:] for key in observed if key[0] == observations.CODE]
        return any(self._context.hosts.code(reference).sees_import for reference in references)

    def _with_inherited(
        self, inherited: Observed, own: Observed, observed: Observed, sets: list[str]
    ) -> tuple[Observed, list[str]]:
        in_project: Observed = {}
        outside: Observed = {}
        for key, found in inherited.items():
            if key in own or (key[0] == READ and key[1:] in self._decision.given.paths):
                continue
            is_about_project = observations.path_in(key)[:1] not in ("/", "") or key[0] == observations.GLOB
            (in_project if is_about_project else outside)[key] = found
        return in_project | observed, [*sets, self._project.history.intern(outside)] if outside else sets

    def _changed_inputs(self, consulted: Consulted) -> list[str]:
        """Name the declared inputs that changed while it ran, and note what the manifest rests on now."""
        given, signed_paths = self._decision.given, list(self._decision.given.paths)
        if self._prepared.is_traced and signature.of_names(signed_paths) == list(given.paths.values()):
            consulted.add(given)
            return []
        self._project.files.expire(signed_paths)
        try:
            now = self._checker.declaration(self._task)
        except EnsueError:
            consulted.add(given)
            return ["an input"]
        consulted.add(now.given)
        return [_subject_of(label) for label in manifest.differing_labels(self._decision.manifest, now.manifest)]

    def _record_of(self, collected: Collected, seen: _Observations, execution: Execution) -> Record:
        project, task, prepared = self._project, self._task, self._prepared
        files, capture, last = collected.files, collected.capture, prepared.record
        depends_on_place = capture.placed or self._asks_for_place(collected, seen, execution)
        entry = Entry(
            observed=seen.observed,
            sets=seen.sets,
            outputs=capture.outputs,
            value=capture.value,
            origin=origin_now(project, execution.host, execution.report.seconds),
            place=self._observer.probe.machine.place if depends_on_place or capture.packed else "",
            unsought_places=places_of(project.root) if capture.packed and not depends_on_place else (),
            modes=capture.modes,
            environment=self._checker.variables.digest,
            secrets=secret_states(task) if task.spec.variables else {},
            probed=tuple(path for path in files.probed if path in capture.outputs),
            logs=tuple(path for path in files.logs if path not in collected.unnamable),
            state=tuple(sorted(files.state.difference(task.spec.options.state))),
            amended=files.amended,
            left_outside={} if collected.unnamable else files.left_outside,
            temporary=temporary.declared_by(task),
            commit=project.commit,
            on_kept_state=state.kept_state(self._context, task, prepared.state, files) if files.state else "",
        )
        if task.spec.options.state:  # The tasks that follow it on that state must see the variables that it read.
            reach = self._checker.reach(task, entry, self._decision.manifest)
            entry = self._checker.variables.resolved(self._observer.view(task), entry, reach)
        input_files = (
            incremental.input_files(project, task, self._decision.manifest) if task.spec.options.changes else None
        )
        earlier = earlier_files(project, prepared.by_products, capture.outputs)
        return Record(
            key=self._decision.key,
            manifest=self._decision.manifest,
            entry=entry,
            outcome=Outcome.EXECUTED,
            reasons=tuple(map(str, self._decision.reasons)),
            parent=task.parent,
            files="" if input_files is None else project.history.intern(input_files),
            secret=capture.secret,
            times=capture.times,
            earlier=earlier,
            precious=collected.precious,
            overwritten=files.overwritten,
            hide_first=last.hide_first if last else (),
            after=learned_needs(project, task, seen.observed),
            secrets_at=secrets_in_earlier_files(last, earlier) | capture.secrets_at(),
        )

    def _asks_for_place(self, collected: Collected, seen: _Observations, execution: Execution) -> bool:
        action = self._task.spec.action
        if isinstance(action, Command) and place.text_asks(action.text):
            return True
        if observations.PLACE_ASKED in collected.files.outside:
            return True
        if execution.inherited and execution.inherited.asked_for_place and self._sees_import(seen.observed):
            return True
        read = {path: self._project.files.state(path) for path in collected.files.given_reads}
        read.update({key[1:]: found for key, found in seen.observed.items() if key[0] == READ and key[1] != "/"})
        return any(place.script_asks(path, found) for path, found in read.items())

    def _check_folders(self, conclusion: Conclusion, execution: Execution) -> Conclusion:
        """Start again if an old folder of by-products may have passed for work already done."""
        last, record = self._prepared.record, conclusion.record
        if not execution.report.interventions.met:
            return conclusion
        recent = last.entry.outputs if last and last.entry.outputs else self._prepared.by_products
        old, failed = self._prepared.by_products, bool(conclusion.error)
        folders = diagnose.misleading_folders(execution.report, old, recent, self._job.log, failed)
        folders = [folder for folder in folders if folder not in record.hide_first]
        if not folders:
            return conclusion
        record = record._replace(hide_first=(*record.hide_first, *folders))
        return conclusion._replace(record=record, again=f"it came upon its old folder {folders[0]}")

    def _check_reads(self, conclusion: Conclusion) -> Conclusion:
        """Start again if it read a by-product that a clean run would not have yet. Now the guard will know of it."""
        task, ownership, owners = self._task, self._project.ownership, self._project.history.owners
        if path := self._absent_temporary(conclusion.record):
            return conclusion._replace(again=f"it looked for the temporary output {path}, which is to be made again")
        for key, found in conclusion.record.entry.observed.items() if task.users else ():
            path = key[1:]
            if key[0] == READ and found != MISSING and owners.get(path, task.name) != task.name:
                if ownership.is_superseded(path, task):
                    return conclusion._replace(again=f"it read {path}, which '{owners[path]}' makes only later")
        return conclusion

    def _check_new_by_products(self, conclusion: Conclusion, seen: _Observations) -> Conclusion:
        """Start again if another task created a file that this one used meanwhile, such as an index or a lock file."""
        history, options = self._project.history, self._task.spec.options
        for path in () if options.effect or options.always or options.lenient else seen.changed:
            owner = history.owners.get(path)
            if owner and owner != self._task.name and not self._project.ownership.is_output_of(owner, path):
                record = history.record(owner)
                if history.has_unfinished(owner) or (record and record.entry.origin.run == self._project.run):
                    return conclusion._replace(again=f"'{owner}' created {path} meanwhile")
        return conclusion

    def _absent_temporary(self, record: Record) -> str:
        """A task may remove a temporary file that it was given, as gzip does. That is no reason to start again."""
        if not self._project.graph.temporary:
            return ""
        known = self._prepared.record.entry.observed if self._prepared.record else {}
        given = self._decision.given.paths
        new = [key for key in record.entry.observed if key not in known and key[1:] not in given]
        return temporary.unready_among(self._project, self._task, new)

    def _check_state(
        self, conclusion: Conclusion, collected: Collected, seen: _Observations, execution: Execution
    ) -> Conclusion:
        context, task, start, record = self._context, self._task, self._prepared.state, conclusion.record
        has_succeeded = not conclusion.error and not conclusion.again
        objection = state.objection(context, task, start, collected.files, seen.own) if has_succeeded else ""
        run = StateRun(
            trace_digest=trace_digest(record) if has_succeeded and not objection else "",
            key=record.key,
            manifest=record.manifest,
            environment=self._checker.variables.snapshot,
            observed=seen.own | dict.fromkeys([READ + path for path in seen.changed], UNKNOWN),
            outputs=record.entry.outputs,
            from_empty=not record.entry.on_kept_state,
            ended=signature.tick(),
        )
        state.end(context, task, start, collected.files, run, has_succeeded)
        if objection:
            misled = state.misled_tasks(self._project, task, collected.files.state)
            state.distrust(self._project, collected.files.state)
            return conclusion._replace(again=f"{objection}, so its state is emptied", misled=misled)
        if has_succeeded and state.needs_own_go_cache(task, start, execution.report.trace.programs, seen.own):
            entry = record.entry._replace(state=(*record.entry.state, state.go_cache_of(task)))
            again = "Go's cache does not follow C headers, so it gets a cache of its own"
            return conclusion._replace(record=record._replace(entry=entry), again=again)
        return conclusion

    def _failed(self, conclusion: Conclusion, seen: _Observations, execution: Execution) -> Conclusion:
        """What a failed try made is its own, but counts as no result."""
        task, record, entry = self._task, conclusion.record, conclusion.record.entry
        left = Unfinished(entry.outputs)
        if self._job.resumes and not seen.changed and self._prepared.continuation.refusal != RESUMED:
            observed = {
                key: one for digest in entry.sets for key, one in (self._project.find_set(digest) or {}).items()
            }
            left = Unfinished(entry.outputs, record.key, observed | entry.observed)
        if conclusion.again or execution.report.ending == "stopped":
            due = Reason(Why.INTERRUPTED)
        else:
            due = Reason(Why.CHANGED_DURING_RUN, seen.changed[0]) if seen.changed else Reason(Why.FAILED)
        error = "" if conclusion.again else conclusion.error
        entry = entry._replace(outputs={}, value=None)
        record = record._replace(entry=entry, outcome=Outcome.FAILED, due=due, note=error, times={})
        self._project.history.write(task.name, record, left)
        for digest in entry.sets:
            conclusion.consulted.sets.add(digest)
        hints = diagnose.hints_for_failure(self._project, task, seen.observed)
        return conclusion._replace(record=record, error=error, hints=hints)

    def _succeeded(
        self, conclusion: Conclusion, collected: Collected, seen: _Observations, execution: Execution, is_forced: bool
    ) -> Conclusion:
        project, task, capture, record = self._project, self._task, collected.capture, conclusion.record
        due = self._due(collected, seen, execution)
        if due:
            capture.refuse(str(due))
        if collected.files.changed_repository:
            capture.refuse("it changed the Git repository")
        if execution.report.logged:
            capture.add_logs(self._job.log, stderr_path(self._job.log))
        entry = record.entry
        if self._prepared.state.last:
            entry = state.to_store(task, self._prepared.state, collected.files, entry)
        stored = capture.commit(record.key, entry, project.find_set)
        if capture.failure:
            self._context.cache.cannot_write(capture.failure)
        if stored:
            self._context.cache.was_stored(
                task, self._decision, stored, self._checker, self._context.exposure, replace=is_forced
            )
        record = record._replace(due=due, note=capture.refusal, secret=capture.secret)
        value = record.entry.value
        if value and record.secret:
            blank = value._replace(data=None, digest="", blob="", paths=())
            project.history.write(task.name, record._replace(entry=record.entry._replace(value=blank)))
        else:
            project.history.write(task.name, record)
        self._note_basis(record, conclusion.consulted)
        return conclusion._replace(record=record)

    def _due(self, collected: Collected, seen: _Observations, execution: Execution) -> Reason | None:
        """Return why the next run must do the task again, if so."""
        if collected.files.edited:
            return Reason(Why.EDITED, collected.files.edited[0])
        if seen.changed:
            return Reason(Why.CHANGED_DURING_RUN, seen.changed[0])
        if self._task.spec.options.lenient and (absence := _absence(self._task)):
            return absence
        if execution.report.reply.get("debugged"):
            return Reason(Why.DEBUGGED)
        if execution.report.trace.is_partial:
            return Reason(Why.PARTLY_TRACED)
        if self._task.spec.options.trace and self._observer.probe.is_nested():
            return Reason(Why.INSIDE_A_TASK)
        if collected.capture.secret and (collected.capture.value or collected.unnamable):
            return Reason(Why.HOLDS_SECRET)
        return None

    def _note_basis(self, record: Record, consulted: Consulted) -> None:
        """Add the rest of what a check of the new record would consult."""
        view, entry = self._observer.view(self._task), record.entry
        for path in (*entry.outputs, *map(view.machine.places.local, entry.left_outside)):
            view.look(path)
        if self._prepared.continuation.observed or self._prepared.state.last:
            self._observer.probe.differences(view, entry.observed, len(entry.observed))
        view.consulted.sets.update(entry.sets)
        self._checker.counting_variables(self._task, view, entry, record.manifest)
        consulted.add(view.consulted)


def _undeclared(task: Task, collected: Collected) -> list[str]:
    """A file that it looked for first is left out, since several tasks may build the same index on first use."""
    if not task.spec.options.lenient:
        return []
    files = collected.files
    left_out = {*files.probed, *collected.unnamable, *(output.path for output in task.spec.outputs)}
    written = [*files.made, *files.edited, *files.overwritten]
    return [path for path in written if path not in left_out and not os.path.isdir(path)]


def _absence(task: Task) -> Reason | None:
    """Ninja runs an edge every time if one of its outputs or inputs is a name at which no file appears."""
    for output in task.spec.outputs:
        if not os.path.lexists(output.path):
            return Reason(Why.OUTPUT_MISSING, output.path)
    if not all(os.path.lexists(path) for _, path in task.spec.inputs):
        return Reason(Why.ALWAYS)
    return None


def _subject_of(label: str) -> str:
    return labels.input_in(label)[1] if labels.is_input(label) else label


def vain_reads(record: Record) -> list[str]:
    """Return the project's files that a task tried to read and found missing."""
    return [key[1:] for key, found in record.entry.observed.items() if found == MISSING and key[0] == READ]


def files_in_output_folders(project: Project, task: Task, record: Record) -> list[str]:
    outputs = record.entry.outputs if task.spec.output_folders else {}
    return [path for path, one in outputs.items() if one != FOLDER and project.ownership.is_output_of(task.name, path)]
