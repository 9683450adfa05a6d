"""The answers to questions about past runs: a task's rows, how two runs differ, and what a result rests on."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ensue.fingerprint import states
from ensue.provenance.contents import Contents, word_of
from ensue.provenance.journal import Run
from ensue.provenance.model import Result
from ensue.provenance.reader import Reader
from ensue.records import States

Row = dict[str, Any]
_ABSENT = "(none)"


def row_of(result: Result, contents: Contents) -> Row:
    return {
        "task": result.task,
        "run": result.origin.run,
        "time": result.origin.time,
        "commit": result.commit,
        "params": result.run.params,
        "arguments": result.details.arguments,
        "result": contents.data(result),
        "seconds": result.origin.seconds,
    }


def flattened(row: Row) -> Row:
    """Give each leaf of nested dicts a column of its own, such as `result.loss`."""
    flat: Row = {}
    _add_leaves(flat, "", row)
    return flat


def _add_leaves(flat: Row, prefix: str, nested: Row) -> None:
    for name, item in nested.items():
        if type(item) is dict:
            _add_leaves(flat, f"{prefix}{name}.", item)
        else:
            flat[prefix + name] = item


def params_text(params: dict[str, Any]) -> str:
    return " ".join(f"{name}={word_of(value)}" for name, value in params.items())


class Lineage(NamedTuple):
    results: list[Result]  # The result itself and all that led to it, the nearest first.
    sources: States  # The files that they read, and that none of them made.
    is_whole: bool


def lineage(reader: Reader, result: Result, most: int | None = None) -> Lineage:
    """With `most`, the search ends after that many tasks, and then names no sources."""
    results, seen = [result], {result.task}
    for one in results:  # It grows as it goes.
        for name in one.details.needs:
            if name not in seen:
                if len(results) == most:
                    return Lineage([found for found in results if not found.hidden], {}, is_whole=False)
                seen.add(name)
                if earlier := reader.result_in(name, result.run):
                    results.append(earlier)
    made = {path for one in results for path in reader.outputs_of(one)}
    read = {path: state for one in results for path, state in one.details.inputs.items() if path not in made}
    return Lineage([one for one in results if not one.hidden], dict(sorted(read.items())), is_whole=True)


class Difference(NamedTuple):
    """Lines of text for each way in which two runs can differ."""

    parameters: list[str]
    commit: list[str]
    code: list[str]
    inputs: list[str]
    results: list[str]


def difference(reader: Reader, contents: Contents, old: Run, new: Run) -> Difference:
    old_tasks, new_tasks = reader.tasks_of(old), reader.tasks_of(new)
    old_files, new_files = reader.code_of(old), reader.code_of(new)
    results, made = [], set[str]()
    for name in sorted(reader.touched_between(old, new, old_tasks & new_tasks) | (old_tasks ^ new_tasks)):
        before = reader.result_in(name, old) if name in old_tasks else None
        after = reader.result_in(name, new) if name in new_tasks else None
        if before and after:
            old_files |= before.details.inputs
            new_files |= after.details.inputs
            made.update(reader.outputs_of(before), reader.outputs_of(after))
        if any(one and one.hidden for one in (before, after)) or (before and after and before.number == after.number):
            continue
        sides = (
            _facts(reader, contents, name, old, before) if name in old_tasks else {},
            _facts(reader, contents, name, new, after) if name in new_tasks else {},
        )
        results += [f"{name}: {line}" for line in _changes(*sides)]
    code: list[str] = []
    inputs = []
    for path in sorted({path for path, _ in old_files.items() ^ new_files.items()} - made):
        lines = _text_diff(reader, path, old_files.get(path), new_files.get(path))
        code += lines
        if not lines:
            inputs.append(f"{path}: {short_state(old_files.get(path))} -> {short_state(new_files.get(path))}")
    commit = [f"{old.commit or _ABSENT} -> {new.commit or _ABSENT}"] if old.commit != new.commit else []
    return Difference(list(_changes(flattened(old.params), flattened(new.params))), commit, code, inputs, results)


def _facts(reader: Reader, contents: Contents, name: str, run: Run, result: Result | None) -> Row:
    if result is None:
        standing = reader.standing(name, run)
        return {standing.outcome.value: standing.error or True} if standing else {}
    facts = flattened({"arguments": result.details.arguments, "result": contents.data(result)})
    if result.value and str(facts.get("result")).startswith("<"):  # Two large values may have the same description.
        facts["result"] += f" {short_state(result.value.blob)}"
    outputs = reader.outputs_of(result)
    return facts | {f"file {path}": short_state(state) for path, state in outputs.items() if state != states.FOLDER}


def _changes(old: Row, new: Row) -> Iterator[str]:
    for name in old | new:
        before, after = (word_of(side[name]) if name in side else _ABSENT for side in (old, new))
        if before != after:
            yield f"{name}: {before} -> {after}"


def short_state(state: str | None) -> str:
    if state is None or state == states.MISSING:
        return _ABSENT
    if states.is_file(state) or states.tree_in(state):
        return (states.tree_in(state) or state)[:12]
    return state


def _text_diff(reader: Reader, path: str, old: str | None, new: str | None) -> list[str]:
    """Return nothing unless both texts are on record."""
    sides = []
    for state in (old, new):
        text = b"" if state is None else reader.text(states.digest_in(state))
        if text is None:
            return []
        sides.append(text.decode(errors="replace").splitlines())
    return list(difflib.unified_diff(sides[0], sides[1], f"a/{path}", f"b/{path}", lineterm=""))
