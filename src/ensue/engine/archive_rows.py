"""Turns the tasks of a finished run into rows for the journal, without any secret.

A large restore spends some 200 µs on each task, so only a few are to be spent here. The rest is left to the fold.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ensue.engine.secrets import masked, masked_data
from ensue.fingerprint import states
from ensue.formats import frames, labels
from ensue.observations import READ
from ensue.plan.task import Task, TaskResult
from ensue.project.context import Project
from ensue.provenance.journal import TaskRow, sources_among
from ensue.records import SMALL_VALUE, Outcome, Record, States
from ensue.spec import Command

_BATCH = 50  # One row may list hundreds of inputs.
_MOST_ITEMS = 100  # Of a list or dict among the arguments.
_LONGEST_TEXT = 2000


class Rows:
    def __init__(self, project: Project, run: str, secrets: list[str], is_whole: bool) -> None:
        self._is_whole = is_whole
        self._history, self._graph, self._run, self._secrets = project.history, project.graph, run, secrets
        self._packed: dict[str, Any] = {}  # The arguments that are stored values, as data, by digest.
        self.sources: dict[str, str] = {}  # The digests of the source files among the inputs of the rows so far.

    def encoded(self, results: dict[str, TaskResult]) -> Iterator[bytes]:
        """Yield the rows in batches. Masking is slow, so it is done only where a batch may hold a secret."""
        signs = [b"://", *(secret.encode(errors="surrogatepass") for secret in self._secrets)]
        rest = iter(results.items())
        while rows := [tuple(self._row(name, result)) for name, result in islice(rest, _BATCH)]:
            batch = frames.encode(rows)
            if any(sign in batch for sign in signs):
                batch = frames.encode(masked_data(rows, self._secrets))
            yield batch

    def _row(self, name: str, result: TaskResult) -> TaskRow:
        if result.is_as_before and not self._is_whole and not result.returned:
            return TaskRow(name, result.outcome.value, "", is_as_before=True)
        task, origin = self._graph[name], result.origin
        final = task.source.result if result.returned else result
        if not result.is_usable or not origin:
            return TaskRow(name, result.outcome.value, result.error)
        if not final or not final.is_usable or (final.value and final.value.dynamic):
            return TaskRow(name, Outcome.SKIPPED.value, "the task that it returned did not succeed")
        outcome = result.outcome
        if origin.run == self._run and outcome is Outcome.UP_TO_DATE:  # An earlier pass has executed it.
            outcome = Outcome.EXECUTED
        record = self._history.record(name)
        if record and record.entry.origin != origin:  # Another run has replaced it meanwhile.
            record = None
        is_secret = result.secret or final.secret
        value = None if is_secret else final.value
        return TaskRow(
            name,
            outcome.value,
            "",
            tuple(origin),
            record.entry.commit if record else "",
            result.key,
            value.digest if value else final.key,
            (value.blob, value.size, value.data, final.unsigned) if value else (),
            record.entry.outputs if record and not is_secret else {},
            task.spec.traits.hidden,
            self._details(task, result, None if value else _paths_of(final), record, is_secret),
        )

    def _details(
        self, task: Task, result: TaskResult, paths: Any, record: Record | None, is_secret: bool
    ) -> tuple[Any, ...]:
        """Return the fields of `Details`."""
        spec = task.spec
        arguments = {name: self._argument(node, task) for name, node in spec.tree.items()}
        inputs = _inputs_of(record) if record else {}
        self.sources.update(sources_among(inputs))
        needs = list(filter(None, (*task.needs, *result.after, result.returned, task.parent)))
        command = self._text(spec.action.text) if isinstance(spec.action, Command) else ""
        return arguments, inputs, needs, result.returned, paths, command, is_secret

    def _argument(self, node: Any, task: Task) -> Any:
        """Return a node of a tree of arguments as JSON data."""
        if type(node) is not tuple:
            if isinstance(node, str | bytes):
                return self._text(os.fsdecode(node))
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
        from ensue.provenance.data import data_of

        if digest not in self._packed:
            data = self._graph.blob(digest)
            is_small = len(data) <= SMALL_VALUE
            self._packed[digest] = data_of(data, len(data)) if is_small else f"<the value {digest[:12]}>"
        return self._packed[digest]

    def _text(self, text: str) -> str:
        """Cut a long text short. It is masked first, so that no start of a secret is left."""
        return text if len(text) <= _LONGEST_TEXT else masked(text, self._secrets)[:_LONGEST_TEXT] + "…"


def _paths_of(result: TaskResult) -> str | dict[str, str] | None:
    if len(result.outputs) == 1:
        return result.outputs[0].path
    return {output.leaf: output.path for output in result.outputs} or None


def _inputs_of(record: Record) -> States:
    """Return the files that a task was given, and the project's files that it read."""
    found = labels.input_states(record.manifest)
    for key, state in record.entry.observed.items():
        if key[0] == READ and key[1] != "/" and state != states.MISSING:
            found[key[1:]] = state
    return found
