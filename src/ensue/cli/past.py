"""The commands that ask about past runs. None imports the build file's tasks, runs one, or changes an output."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import sys
from collections.abc import Iterator

from ensue import values
from ensue.cli import columns
from ensue.cli.invocation import Invocation
from ensue.errors import EnsueError, Mistake
from ensue.fingerprint.files import digest_file
from ensue.graph.names import is_pattern
from ensue.provenance import answers, journal
from ensue.provenance.answers import params_text
from ensue.provenance.contents import Contents, results_in
from ensue.provenance.model import Result
from ensue.provenance.reader import Reader, reading
from ensue.records import Entry, Outcome
from ensue.store.local import Store
from ensue.text import duration, printable

_MOST_LISTED = 20  # Of the tasks and sources behind a file, and of the results that made it.


@contextlib.contextmanager
def _record(invocation: Invocation, to_write: bool = False) -> Iterator[tuple[Reader, Contents]]:
    """Print only after the block, since a reader that waits for a pager would keep runs from writing."""
    gc.disable()  # An answer may have many objects, which all live to the end.
    settings = invocation.settings()
    with reading(os.getcwd(), to_write) as reader:
        yield reader, Contents(reader, Store(settings.cache_dir, settings.cache_size))


def _words(invocation: Invocation, counts: tuple[int, ...], example: str) -> list[str]:
    if len(invocation.words) not in counts:
        raise Mistake(f"call it as in `ensue {example}`")
    return invocation.words


def _print(lines: list[str]) -> None:
    sys.stdout.write("".join(printable(line.expandtabs(4)) + "\n" for line in lines))


def runs(invocation: Invocation) -> int:
    _words(invocation, (0,), "runs")
    with _record(invocation) as (reader, _):
        recorded, pins = reader.runs(), reader.pins()
    known = {run.id for run in recorded}
    unrecorded = [run for run in reversed(journal.unrecorded()) if run.id not in known]
    pinned: dict[int, list[str]] = {}
    for name, number in pins.items():
        pinned.setdefault(number, []).append(name)
    rows = [
        {
            "run": run.id,
            "time": run.time,
            "status": run.status,
            "commit": run.commit,
            "params": run.params,
            "seconds": run.seconds,
            "targets": run.targets,
            "tasks": run.counts,
            "pins": pinned.get(run.number, []),
        }
        for run in (*unrecorded, *recorded)
    ]
    if "json" in invocation.flags:
        print(json.dumps(rows))
    elif rows:
        _print(columns.aligned(columns.columns_of([_run_for_people(row) for row in rows])))
    else:
        print("No run is on record yet.", file=sys.stderr)
    return 0


def _run_for_people(row: answers.Row) -> answers.Row:
    counts = row["tasks"]
    return {
        "run": row["run"],
        "status": row["status"],
        "took": duration(row["seconds"]) if row["seconds"] else "",
        "tasks": ", ".join(f"{count} {name}" for name, count in counts.items() if name != Outcome.UP_TO_DATE.value),
        "commit": (row["commit"] or "")[:8],
        "pins": " ".join(row["pins"]),
        "targets": " ".join(row["targets"]),
        "params": params_text(row["params"]),
    }


def history(invocation: Invocation) -> int:
    flags = invocation.flags
    if len(invocation.targets) != 1:
        raise Mistake("history takes one task, pattern or output, as in `ensue history train`")
    if "json" in flags and "csv" in flags:
        raise Mistake("give either --json or --csv")
    with _record(invocation) as (reader, contents):
        names = reader.named(invocation.targets[0], invocation.request().here)
        rows = [answers.row_of(result, contents) for result in reader.results_of(names)]
    table = columns.Table(rows)
    for name, word in invocation.params.items():
        table.keep(name, word)
    if "sort" in flags:
        table.sort(flags["sort"])
    if "reverse" in flags:
        table.reverse()
    picked = [table.column(name.strip()) for name in flags["columns"].split(",")] if "columns" in flags else []
    if "json" in flags:
        print(_json_of(columns.rows_of(table.columns(picked)) if picked else table.rows))
    elif "csv" in flags:
        columns.write_csv(table.columns(picked or table.names))
    else:
        _print(columns.aligned(table.columns(picked) if picked else table.telling()))
    return 0


def _json_of(rows: list[answers.Row]) -> str | None:
    try:
        return json.dumps(rows, allow_nan=False, check_circular=False)
    except ValueError:  # JSON has no NaN. This slower writer gives null for it.
        return values.to_json(rows)


def diff(invocation: Invocation) -> int:
    words = _words(invocation, (1, 2), "diff last~1 last")
    with _record(invocation) as (reader, contents):
        old, new = reader.run(words[0]), reader.run(words[1] if len(words) == 2 else "last")
        found = answers.difference(reader, contents, old, new)
    lines = [f"run {old.id} -> run {new.id}"]
    for title, part in found._asdict().items():
        if part:
            lines += ["", f"{title}:", *(f"  {line}" for line in part)]
    _print(lines if any(found) else [*lines, "Nothing differs."])
    return 0


def origin(invocation: Invocation) -> int:
    (file,) = _words(invocation, (1,), "origin figure.png")
    path = os.path.join(invocation.request().here, file)
    if not os.path.isfile(path):
        raise Mistake(f"{file} is not a file; origin looks a file up by its content")
    digest = digest_file(path)
    with _record(invocation) as (reader, _):
        makers, count = reader.makers_of(digest, os.path.relpath(path), _MOST_LISTED + 1)
        if not makers:
            raise EnsueError(f"no run on record made a file with the content of {file}; it may have been edited since")
        lines = _origin_lines(reader, *makers[0])
    others = [f"{made} in run {one.origin.run} {params_text(one.run.params)}" for one, made in makers[1:]]
    _print(lines + _listed("the same content was also made as", others, count - len(makers)))
    return 0


def _origin_lines(reader: Reader, result: Result, path: str) -> list[str]:
    made, found = result.origin, answers.lineage(reader, result)
    lines = [f"{path}, made by '{result.task}'", f"  run: {made.run} on {made.host} at {made.time}"]
    lines += _setting_lines(result.run.params, result.commit)
    if result.details.command:
        lines.append(f"  command: {result.details.command}")
    if result.details.arguments:
        lines.append(f"  arguments: {params_text(result.details.arguments)}")
    earlier = [f"{one.task}: {params_text(one.details.arguments)} (run {one.origin.run})" for one in found.results[1:]]
    sources = [f"{source} ({answers.short_state(state)})" for source, state in found.sources.items()]
    return lines + _listed("after", earlier) + _listed("sources", sources)


def _listed(title: str, items: list[str], left_out: int = 0) -> list[str]:
    left_out += len(items[_MOST_LISTED:])
    if left_out:
        items = [*items[:_MOST_LISTED], f"and {left_out:,} more"]
    return [f"  {title}:", *(f"    {item}" for item in items)] if items else []


def _setting_lines(params: answers.Row, commit: str | None) -> list[str]:
    lines = [f"  parameters: {params_text(params)}"] if params else []
    return [*lines, f"  commit: {commit}"] if commit else lines


def made_with(task: str, entry: Entry) -> list[str]:
    """Return the lines of `why` that give the parameters and the commit of a task's last result."""
    params = {}
    with contextlib.suppress(EnsueError), reading(os.getcwd()) as reader:
        if run := reader.run_with_id(entry.origin.run):
            params = run.params
        elif result := reader.result_from(task, entry.origin):
            params = result.run.params
    return _setting_lines(params, entry.commit)


def get(invocation: Invocation) -> int:
    """Answer `get --run`."""
    if invocation.params:
        raise Mistake("a past run has its own parameters; leave them out, or leave out --run")
    (target,), word = invocation.targets, invocation.flags["run"]
    with _record(invocation) as (reader, contents):
        results = results_in(reader, target, word, invocation.request().here)
        if "output" in invocation.flags:
            run = reader.run(word)
            outputs = [output for result in results.values() for output in contents.outputs(result, run)]
            if not outputs:
                raise Mistake(f"'{target}' made no files; leave out -o to print its result")
        else:
            found = {name: contents.value(one) if one.value else one.details.paths for name, one in results.items()}
    if "output" in invocation.flags:
        _print(contents.copy_files(outputs, invocation.path("output")))
        return 0
    value = found if len(found) > 1 or is_pattern(target) else next(iter(found.values()))
    print(values.to_json(value) or values.preview(value))
    if any(one.details.paths for one in results.values()):
        print("ensue: the files at these paths may be newer; -o DIR writes those of that run", file=sys.stderr)
    return 0


def pin(invocation: Invocation) -> int:
    word, name = _words(invocation, (2,), "pin last paper")
    with _record(invocation, to_write=True) as (reader, contents):
        run = reader.run(word)
        lost = contents.pin(run, name)
    _print([f"Pinned run {run.id} as '{name}'.", *_listed("not in the cache, and so not kept", lost)])
    return 0


def unpin(invocation: Invocation) -> int:
    (name,) = _words(invocation, (1,), "unpin paper")
    with _record(invocation, to_write=True) as (_, contents):
        contents.unpin(name)
    return 0
