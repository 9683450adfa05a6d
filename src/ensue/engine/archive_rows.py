"""Turns the tasks of a finished run into rows of the record of runs, without any secret."""

from __future__ import annotations

import json
import marshal
import os
from typing import Any, NamedTuple

from ensue import paths
from ensue.engine.context import Context
from ensue.engine.secrets import masked, masked_data
from ensue.engine.summary import Summary
from ensue.engine.update import result_of
from ensue.fingerprint import states
from ensue.fingerprint.digest import of_bytes
from ensue.formats import labels
from ensue.observations import READ
from ensue.plan.task import Task, TaskResult
from ensue.provenance import database
from ensue.provenance.begun import Begun
from ensue.provenance.model import CUT_SHORT, Details, NewResult, StoredValue
from ensue.provenance.writer import Writer
from ensue.records import SMALL_VALUE, Outcome, Record, States
from ensue.spec import Command

_SOURCE_SUFFIXES = tuple(
    """.py .pyx .r .rmd .qmd .jl .m .sh .bash .sql .pl .rb .lua .js .ts .awk .do .sas .stan .c .h .cc .cpp .hpp .cu .f90
    .go .rs .java .scala""".split()
)
_LARGEST_SOURCE = 1 << 20
_MOST_ITEMS = 100  # Of a list or dict among the arguments.
_LONGEST_TEXT = 2000


class Ending(NamedTuple):
    begun: Begun | None  # None if this run had nothing to do, and only killed ones are to be recorded.
    status: str
    seconds: float
    code: dict[str, str]  # The digest of each module that the build file loaded.
    texts: dict[str, bytes]  # Those modules, as they were when the run began.
    killed: list[Begun]


def write(context: Context, summary: Summary, ending: Ending, secrets: list[str]) -> None:
    root = context.project.root
    try:
        _Rows(context, summary, ending, secrets).write()
    except database.Damaged:
        context.listener.say(f"the record of runs was damaged, and starts anew; it is now {database.set_aside(root)}")
        _Rows(context, summary, ending, secrets).write()


class _Rows:
    def __init__(self, context: Context, summary: Summary, ending: Ending, secrets: list[str]) -> None:
        self._project, self._graph = context.project, context.project.graph
        self._summary, self._ending, self._secrets = summary, ending, secrets
        self._secrets_in_json = [json.dumps(secret)[1:-1] for secret in secrets]
        self._packed: dict[str, Any] = {}  # The arguments that are stored values, as data, by digest.

    def write(self) -> None:
        ending, summary = self._ending, self._summary
        with database.opened(self._project.root, to_write=True) as connection:
            writer = Writer(connection, self._read_source)
            # If planning anew has failed, the tasks that were decided belong to a graph that is gone.
            decided = [task for task in summary.decided if self._graph.loaded.get(task.name) is task]
            results = {task.name: task.result for task in decided if task.result}
            certified = [name for name in summary.certified if name not in results]
            if ending.killed or self._project.history.is_shared:  # The record may be behind on any task.
                results |= self._last_results(certified)
            newest = 0
            for killed in ending.killed:
                if not writer.has_run(killed.id):
                    newest = self._add_killed(writer, killed, results)
            if ending.begun:
                counts = {outcome.value: count for outcome, count in summary.counts().items()}
                names = [self._masked(name) for name in {*results, *certified}]
                seconds = round(ending.seconds, 3)
                newest = writer.add_run(ending.begun, ending.status, seconds, counts, ending.code, names)
                results = self._last_results(writer.without_result(certified, newest)) | results
                for name, result in results.items():
                    self._add_task(writer, newest, ending.begun, name, result)
            writer.keep_bounded(self._project.settings.history_runs, newest)

    def _add_killed(self, writer: Writer, killed: Begun, results: dict[str, TaskResult]) -> int:
        """Record a killed run, with those of its results that are still current."""
        made = {name: one for name, one in results.items() if one.origin and one.origin.run == killed.id}
        counts = {Outcome.EXECUTED.value: len(made)} if made else {}
        number = writer.add_run(killed, CUT_SHORT, 0.0, counts, {}, [self._masked(name) for name in made])
        for name, result in made.items():
            self._add_task(writer, number, killed, name, result)
        return number

    def _last_results(self, names: list[str]) -> dict[str, TaskResult]:
        """Return the results of tasks that a certificate has vouched for."""
        found = {}
        for name in names:
            record = self._project.history.record(name)
            if record and name in self._graph and not (record.entry.value and record.entry.value.dynamic):
                found[name] = result_of(self._graph[name], record, Outcome.UP_TO_DATE, ())
        return found

    def _add_task(self, writer: Writer, run: int, begun: Begun, name: str, result: TaskResult) -> None:
        task, shown = self._graph[name], self._masked(name)
        final = task.source.result if result.returned else result
        if not result.is_usable or not result.origin:
            return writer.add_outcome(shown, run, result.outcome, None, self._masked(result.error))
        if not final or not final.is_usable or (final.value and final.value.dynamic):
            return writer.add_outcome(shown, run, Outcome.SKIPPED, None, "the task that it returned did not succeed")
        record = self._project.history.record(name)
        if record and record.entry.origin != result.origin:  # Another run has replaced it meanwhile.
            record = None
        is_secret = result.secret or final.secret
        read = _files_read(record)
        outputs = record.entry.outputs if record and not is_secret else {}
        value = final.value.digest if final.value and not is_secret else final.key
        parts = result.key, value, sorted(read.items()), sorted(outputs.items())
        identity = bytes.fromhex(of_bytes(marshal.dumps(parts, 2))[:32])
        number = writer.find_result(shown, identity)
        if number is None:
            inputs = self._files_given(record) | read
            new = self._new_result(task, result, final, inputs, outputs)
            number = writer.add_result(shown, identity, run, new)
        # A later pass of a run finds up to date what an earlier one has executed.
        is_own = result.outcome is Outcome.UP_TO_DATE and result.origin.run == begun.id
        writer.add_outcome(shown, run, Outcome.EXECUTED if is_own else result.outcome, number)

    def _files_given(self, record: Record | None) -> States:
        found: States = {}
        for label, state in record.manifest.items() if record else ():
            if labels.is_input(label):
                found[labels.input_in(label)[1]] = state
        return found

    def _new_result(
        self, task: Task, result: TaskResult, final: TaskResult, inputs: States, outputs: States
    ) -> NewResult:
        spec, is_secret = task.spec, result.secret or final.secret
        value = None
        declared: str | dict[str, str] | None = None
        if final.value and not is_secret:
            value = StoredValue(final.value.blob, final.value.size, final.value.data, final.unsigned)
        elif len(final.outputs) == 1:
            declared = final.outputs[0].path
        elif final.outputs:
            declared = {output.leaf: output.path for output in final.outputs}
        details = Details(
            arguments={name: self._argument(node, task) for name, node in spec.tree.items()},
            inputs=inputs,
            needs=[name for name in (*task.needs, *result.after, result.returned, task.parent) if name],
            returned=result.returned,
            paths=declared,
            command=self._text(spec.action.text) if isinstance(spec.action, Command) else "",
            secret=is_secret,
        )
        fields = {name: item for name, item in details._asdict().items() if item}
        text = json.dumps(fields)
        if masked(text, self._secrets_in_json) != text:
            text = json.dumps(masked_data(fields, self._secrets))
        sources = {
            states.digest_in(state): path
            for path, state in inputs.items()
            if path.lower().endswith(_SOURCE_SUFFIXES) and states.is_file(state) and paths.inside(path)
        }
        assert result.origin
        return NewResult(result.origin, result.key, spec.traits.hidden, text, value, outputs, sources)

    def _argument(self, node: Any, task: Task) -> Any:
        """Return a node of a tree of arguments as JSON data."""
        if isinstance(node, str | bytes):
            return self._text(os.fsdecode(node))
        if type(node) is not tuple:
            return hex(node) if isinstance(node, int) and node.bit_length() > _LONGEST_TEXT else node
        tag = node[0]
        if tag == "path":
            return node[1]
        if tag == "handle":
            return f"<{self._graph.names[task.spec.needs[node[1]][1]]}>"
        if tag == "env":
            _, _, name, default, is_secret = node
            return f"${name}" if is_secret else os.environ.get(name, default)
        if tag == "words":
            return self._text(" ".join(node[2]))
        if tag == "value":
            return self._packed_argument(node[1])
        if len(node[-1]) > _MOST_ITEMS:
            return f"<{len(node[-1]):,} items>"
        items = [self._argument(item, task) for item in node[-1]]
        if tag in ("dict", "object") and type(node[-2]) is list:
            return dict(zip(map(str, node[-2]), items, strict=True))
        return items

    def _packed_argument(self, digest: str) -> Any:
        from ensue.provenance.contents import data_of

        if digest not in self._packed:
            data = self._graph.blob(digest)
            is_small = len(data) <= SMALL_VALUE
            self._packed[digest] = data_of(data, len(data)) if is_small else f"<the value {digest[:12]}>"
        return self._packed[digest]

    def _masked(self, text: str) -> str:
        return masked(text, self._secrets)

    def _text(self, text: str) -> str:
        """Cut a long text short. It is masked first, so that no start of a secret is left."""
        return text if len(text) <= _LONGEST_TEXT else self._masked(text)[:_LONGEST_TEXT] + "…"

    def _read_source(self, path: str, digest: str) -> bytes | None:
        data = self._ending.texts.get(path)
        if data is None:
            try:
                with open(path, "rb") as file:
                    data = file.read(_LARGEST_SOURCE)
            except OSError:
                return None
        return os.fsencode(self._masked(os.fsdecode(data))) if of_bytes(data) == digest else None


def _files_read(record: Record | None) -> States:
    """Return the project's files that a task read without being given them."""
    observed = record.entry.observed.items() if record else ()
    return {key[1:]: state for key, state in observed if key[0] == READ and key[1] != "/" and state != states.MISSING}
