"""Puts a run on record. Nothing that goes wrong here fails a build."""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
import time
from collections.abc import Iterable, Iterator

from ensue import variables
from ensue.engine.archive_rows import Rows
from ensue.engine.attempts import result_of
from ensue.engine.context import Context
from ensue.engine.events import Mode
from ensue.engine.secrets import masked, masked_data, printed_forms
from ensue.engine.summary import Summary
from ensue.engine.update import NOTHING_CHANGED
from ensue.errors import EnsueError
from ensue.fingerprint import states
from ensue.fingerprint.digest import of_bytes
from ensue.observations import READ
from ensue.plan.task import TaskResult
from ensue.provenance import journal
from ensue.provenance.journal import Ending, Journal, Run
from ensue.records import Outcome

_LARGEST_SOURCE = 1 << 20
# A run folds the journal if that takes no more than this share of its time, at these measured costs.
_SHARE_FOR_FOLDING, _SECONDS_TO_START, _BYTES_PER_SECOND = 0.02, 0.02, 10e6
# Past either of these, a process of its own folds it. They bound the wait of the first question that follows.
MOST_RUNS_UNFOLDED, LARGEST_JOURNAL = 100, 1 << 17
_LARGEST_FOLDED_IN_A_RUN = 4 << 20  # More would add to the peak of a large run's memory.


class Archiver:
    """Make it before the first task is decided, since the code may be edited or committed while tasks run."""

    def __init__(self, context: Context, instead_of_defaults: list[str] | None) -> None:
        project, plan = context.project, context.project.graph.plan
        self._project = project
        self._asked_for = context.request.targets, context.request.here, instead_of_defaults
        self._secrets = [text for _, text in plan.secrets if len(text) >= variables.SHORTEST_SECRET]
        self._secrets += context.secrets.common()
        for name, value in plan.param_data.items():
            if isinstance(value, str):
                self._secrets += variables.secrets_in(name, value)
        self._run = Run(
            project.run,
            time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            os.uname().nodename,
            project.commit or None,
            masked_data(plan.param_data, self._secrets),
            masked_data(list(context.request.targets), self._secrets),
        )
        modules = {path: plan.basis.observed[READ + path] for path in plan.modules}
        self._code = {path: states.digest_in(state) for path, state in modules.items() if states.is_file(state)}
        self._new_texts = dict(_unkept_sources(self._code))
        for name, text in context.request.script_code.items():
            self._code[name] = of_bytes(text)
            if not journal.has_text(self._code[name]):
                self._new_texts[self._code[name]] = text
        self._note = None
        with contextlib.suppress(OSError):
            self._note = journal.leave_note(self._run)

    def finish(self, context: Context, summary: Summary, status: str, seconds: float) -> None:
        try:
            killed = [run for run in journal.unrecorded() if run.status == journal.CUT_SHORT]
            ended = None
            if summary.has_worked or context.request.mode is Mode.ACCEPT:
                counts = {outcome.value: count for outcome, count in summary.counts().items()}
                ended = self._run._replace(status=status, seconds=round(seconds, 3), counts=counts)
            is_to_fold = is_full = False
            if ended or killed:
                self._secrets = printed_forms([*context.secrets.common(), *self._secrets])
                with Journal(self._project.root) as opened:
                    self._append(opened, summary, killed, ended)
                    is_to_fold = self._is_to_fold(opened, seconds)
                    is_full = opened.head.count > MOST_RUNS_UNFOLDED or opened.size > LARGEST_JOURNAL
            for run in (self._run, *killed):
                journal.remove_note(run)
            if is_to_fold:
                from ensue.provenance.folding import fold

                fold(self._project.root, context.listener.say)
            elif is_full:
                _fold_in_the_background(self._project.root)
        except (EnsueError, OSError) as error:  # If the note stays, a later run records what this one made.
            context.listener.say(f"this run may not be on record: {error}")
        finally:
            if self._note is not None:
                os.close(self._note)

    def _append(self, opened: Journal, summary: Summary, killed: list[Run], ended: Run | None) -> None:
        """If the run before had the same tasks, and has them all on record, only what has changed is written."""
        graph = self._project.graph
        # If planning anew has failed, the tasks that were decided belong to a graph that is gone.
        decided = [task for task in summary.decided if graph.loaded.get(task.name) is task]
        results = {task.name: task.result for task in decided if task.result}
        scope = of_bytes(marshal.dumps((graph.plan.basis.stamp, self._asked_for), 2))
        is_whole = scope != opened.head.scope or bool(killed) or self._project.history.is_shared or summary.passes > 1
        if is_whole or any(task.parent or task.returned for task in decided):
            tasks = self._keep_names({*results, *summary.certified})
        else:
            tasks = opened.head.tasks
            results = {name: one for name, one in results.items() if one.reasons != NOTHING_CHANGED}
        if is_whole:
            results |= self._last_results(name for name in summary.certified if name not in results)
        for run in killed:  # It gets those of its results that are still current.
            made = {name: one for name, one in results.items() if one.origin and one.origin.run == run.id}
            counts = {Outcome.EXECUTED.value: len(made)} if made else {}
            opened.append(self._ending(run._replace(counts=counts, tasks=self._keep_names(made)), made, True), "")
        if ended:
            self._keep_sources(self._new_texts.items())
            code = _keep(marshal.dumps(sorted(self._code.items()), 2))
            ending = self._ending(ended._replace(code=code, tasks=tasks), results, is_whole)
            opened.append(ending, scope if ended.status == "ok" else "")

    def _ending(self, run: Run, results: dict[str, TaskResult], is_whole: bool) -> Ending:
        return Ending(run, self._batches(run, results, is_whole), is_whole, self._project.settings.history_runs)

    def _batches(self, run: Run, results: dict[str, TaskResult], is_whole: bool) -> Iterator[bytes]:
        rows = Rows(self._project, run.id, self._secrets, is_whole)
        yield from rows.encoded(results)
        self._keep_sources(_unkept_sources(rows.sources))

    def _last_results(self, names: Iterable[str]) -> dict[str, TaskResult]:
        graph, found = self._project.graph, {}
        for name in names:
            record = self._project.history.record(name)
            if record and name in graph and not (record.entry.value and record.entry.value.dynamic):
                found[name] = result_of(graph[name], record, Outcome.UP_TO_DATE, ())
        return found

    def _keep_names(self, names: Iterable[str]) -> str:
        text = "\0".join(sorted(names))
        if masked(text, self._secrets) != text:
            text = "\0".join(masked(name, self._secrets) for name in sorted(names))
        return _keep(os.fsencode(text))

    def _keep_sources(self, texts: Iterable[tuple[str, bytes]]) -> None:
        for digest, text in texts:
            journal.keep_text(digest, os.fsencode(masked(os.fsdecode(text), self._secrets)))

    def _is_to_fold(self, opened: Journal, seconds: float) -> bool:
        if opened.head.count > self._project.settings.history_runs // 10:  # The setting's bound holds at all times.
            return True
        if opened.size > _LARGEST_FOLDED_IN_A_RUN:
            return False
        return _SECONDS_TO_START + opened.size / _BYTES_PER_SECOND <= _SHARE_FOR_FOLDING * seconds


def _fold_in_the_background(root: str) -> None:
    """Nothing waits for it. If it fails, the next question folds the journal, and says what is wrong."""
    code = "import sys; from ensue.provenance.folding import fold_if_there; fold_if_there(sys.argv[1])"
    silent = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1, 2)]
    os.posix_spawn(
        sys.executable, [sys.executable, "-P", "-c", code, root], os.environ, file_actions=silent, setsid=True
    )


def _keep(text: bytes) -> str:
    digest = of_bytes(text)
    if not journal.has_text(digest):
        journal.keep_text(digest, text)
    return digest


def _unkept_sources(digests: dict[str, str]) -> Iterator[tuple[str, bytes]]:
    """Yield the digest and the text of each of these files that is not on record, and that still has its digest."""
    for path, digest in digests.items():
        if journal.has_text(digest):
            continue
        try:
            with open(path, "rb") as file:
                text = file.read(_LARGEST_SOURCE)
        except OSError:
            continue
        if of_bytes(text) == digest:
            yield digest, text
