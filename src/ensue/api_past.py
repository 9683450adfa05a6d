"""`ensue.history` and `ensue.load`: past results, from a script or a notebook. Neither runs a task."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ensue import paths, settings
from ensue.errors import Mistake
from ensue.fingerprint import states
from ensue.graph.context import current
from ensue.graph.names import by_name, is_pattern
from ensue.provenance.answers import row_of
from ensue.provenance.contents import Contents, copy_path, results_in
from ensue.provenance.journal import Run
from ensue.provenance.model import Result
from ensue.provenance.reader import Reader, reading
from ensue.store.local import Store


def history(target: str | os.PathLike[str], *, root: str | os.PathLike[str] | None = None) -> list[dict[str, Any]]:
    """Return one row for each different result that the target's tasks have had, oldest first."""
    with reading(_root("history", target, root)) as reader:
        contents = _contents(reader)
        return [row_of(result, contents) for result in reader.results_of(reader.named(os.fspath(target)))]


def load(target: str | os.PathLike[str], run: str = "last", *, root: str | os.PathLike[str] | None = None) -> Any:
    """Return the value that a task had in a run. A pattern, or a name that means several, gives a dict by name."""
    with reading(_root("load", target, root)) as reader:
        name, contents = os.fspath(target), _contents(reader)
        results = results_in(reader, name, run)
        found = {task: _value(contents, result, reader.run(run), reader.root) for task, result in results.items()}
    return by_name(found) if len(found) > 1 or is_pattern(name) else next(iter(found.values()))


def _root(function: str, target: object, root: str | os.PathLike[str] | None) -> str:
    if current.running or current.hosted:
        raise Mistake(f"a task or build file cannot call ensue.{function}, since no run could repeat its answer")
    if not isinstance(target, str | os.PathLike):
        raise Mistake(f"ensue.{function} takes a task's name, a pattern or an output's path, not {target!r}")
    return os.path.realpath(current.root if root is None else root)


def _contents(reader: Reader) -> Contents:
    chosen = settings.load(reader.root)
    return Contents(reader, Store(chosen.cache_dir, chosen.cache_size))


def _value(contents: Contents, result: Result, run: Run, root: str) -> Any:
    """The project's own files may be newer than the run, so a path in the answer is that of a copy."""
    if result.value:
        return contents.value(result)
    declared = result.details.paths
    if not declared:
        return None
    folder = Path(root, paths.LOADED, run.id)
    outputs = contents.outputs(result, run)
    contents.copy_files(outputs, str(folder))
    for _, path, state in outputs:
        if state == states.FOLDER:
            Path(copy_path(str(folder), path)).mkdir(parents=True, exist_ok=True)
    if isinstance(declared, str):
        return Path(copy_path(str(folder), declared))
    return {leaf: Path(copy_path(str(folder), path)) for leaf, path in declared.items()}
