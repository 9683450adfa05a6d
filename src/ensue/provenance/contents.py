"""Finds the values and files of past results, and keeps those of pinned runs in the cache."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shlex
import sys
from typing import Any

from ensue import values
from ensue.errors import EnsueError, Mistake
from ensue.fingerprint import states
from ensue.fingerprint.files import chunks, digest_file
from ensue.provenance.data import data_of, load
from ensue.provenance.journal import Run
from ensue.provenance.model import Result, StoredValue
from ensue.provenance.reader import Reader
from ensue.store import leases
from ensue.store.capture import VALUES
from ensue.store.local import Store
from ensue.store.sizes import readable

LARGEST_SHOWN = 1 << 16  # A table describes a larger value by its size.


def command_for(result: Result) -> str:
    """Return the command that asks for a result, with the parameters that it was made with."""
    params = [f"{name}={word_of(value)}" for name, value in result.run.params.items() if value is not None]
    return shlex.join(["ensue", "run", result.task, *params])


def word_of(data: Any) -> str:
    if isinstance(data, str):
        return data
    if type(data) is int or (type(data) is float and math.isfinite(data)):  # As JSON has them, but much sooner.
        return repr(data)
    return json.dumps(data, ensure_ascii=False)


def copy_path(folder: str, output: str) -> str:
    """An output may lie outside the project, but its copy stays inside the folder."""
    return os.path.join(folder, *(part for part in output.split("/") if part not in ("", "..")))


def _lost(what: str, result: Result) -> EnsueError:
    at = f"at commit {result.commit[:12]}" if result.commit else "with the code of that time"
    return EnsueError(
        f"{what} of run {result.origin.run} is not in the cache; `{command_for(result)}` makes it again {at}, "
        f"and `ensue diff {result.run.id}` shows what has changed since"
    )


def results_in(reader: Reader, target: str, word: str, here: str = ".") -> dict[str, Result]:
    """Return what a target's tasks had in a run. For `last`, tasks that it left out have their latest results."""
    run, names = reader.run(word), reader.named(target, here)
    members = reader.tasks_of(run)
    chosen = [name for name in names if name in members]
    if not chosen and word == "last":
        chosen = names
    if not chosen:
        raise Mistake(f"'{target}' was no part of run {run.id}; `ensue history {target}` lists the runs that made it")
    found = {}
    for name in [target] if target in chosen else chosen:
        result = reader.result_in(name, run)
        if result is None:
            standing = reader.standing(name, run)
            why = f": {standing.error or standing.outcome.value}" if standing else ""
            raise EnsueError(f"'{name}' has no result in run {run.id}{why}")
        if result.details.secret:
            raise EnsueError(f"the result of '{name}' in run {run.id} held a secret, so it was not kept")
        found[name] = result
    return found


class Contents:
    def __init__(self, reader: Reader, store: Store) -> None:
        self._reader, self._store, self._root = reader, store, reader.root

    def _source(self, value: StoredValue) -> bytes | str | None:
        """Return a value's bytes or its file; None if it is lost."""
        if value.data is not None:
            return value.data
        return _first_with(value.blob, self._store.blob_path(value.blob), f"{self._root}/{VALUES}/{value.blob}")

    def value(self, result: Result) -> Any:
        """Load a result's value. That may import the project's modules, for their classes."""
        assert result.value
        source = self._source(result.value)
        if source is None or (result.value.unsigned and not values.is_plain(source)):
            raise _lost(f"the result of '{result.task}'", result)
        sys.path.append(self._root)
        try:
            return load(source)
        finally:
            sys.path.remove(self._root)

    def data(self, result: Result) -> Any:
        """Return a result as JSON data, or else a few words about it. This runs none of the project's code."""
        value = result.value
        if value is None:
            return "***" if result.details.secret else result.details.paths
        if value.size > LARGEST_SHOWN:
            return f"<a value of {readable(value.size)}>"
        source = self._source(value)
        if source is None:
            return f"<no longer in the cache; made by: {command_for(result)}>"
        return data_of(source, value.size)

    def file(self, result: Result, path: str, state: str) -> bytes | str | None:
        """Return an output's bytes, or a file that has them; None if they are lost."""
        digest = states.digest_in(state)
        found = _first_with(digest, self._store.blob_path(digest), os.path.join(self._root, path))
        if found:
            return found
        return next((entry.inline[digest] for entry in self._store.entries(result.key) if digest in entry.inline), None)

    def outputs(self, result: Result, run: Run) -> list[tuple[Result, str, str]]:
        """Return the maker, path and state of a result's outputs, with those of the task that it returned."""
        found = [(result, path, state) for path, state in self._reader.outputs_of(result).items()]
        returned = self._reader.result_in(result.details.returned, run) if result.details.returned else None
        return found + self.outputs(returned, run) if returned else found

    def copy_files(self, outputs: list[tuple[Result, str, str]], folder: str) -> list[str]:
        """Write outputs below a folder, and return their paths. No file that is there is replaced."""
        copies = []
        for result, path, state in outputs:
            if not states.is_file(state):
                continue
            target = copy_path(folder, path)
            source = self.file(result, path, state)
            if source is None:
                raise _lost(path, result)
            if os.path.lexists(target) and not _first_with(states.digest_in(state), target):
                raise Mistake(f"{target} exists and holds something else; give -o another folder")
            copies.append((source, target, states.usual_mode(state)))
        for source, target, mode in copies:
            if not os.path.lexists(target):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                    file.writelines([source] if isinstance(source, bytes) else chunks(source))
        return [target for _, target, _ in copies]

    def pin(self, run: Run, name: str) -> list[str]:
        """Keep a run and its results. Returns the files and tasks whose contents are lost already."""
        if not re.fullmatch(r"[^\W\d][\w.-]*", name) or name == "last":
            raise Mistake(f"'{name}' cannot name a pin; start with a letter, as in paper-v2, and avoid 'last'")
        if self._reader.pins().get(name, run.number) != run.number:
            raise Mistake(f"'{name}' pins run {self._reader.run(name).id}; choose another name, or unpin it first")
        row = self._reader.execute("SELECT token FROM pins WHERE name = ?", (name,)).fetchone()
        token = row[0] if row else os.urandom(8).hex()
        results = [one for task in sorted(self._reader.tasks_of(run)) if (one := self._reader.result_in(task, run))]
        leases.pin(self._store, token, {digest for result in results for digest in self._cached_as(result)})
        self._reader.execute("INSERT OR REPLACE INTO pins VALUES (?, ?, ?)", (name, run.number, token))
        return [lost for result in results for lost in self._store_all(result)]

    def _cached_as(self, result: Result) -> set[str]:
        """Return the names of all that the cache needs to give a result back, also to a later run."""
        outputs = self._reader.outputs_of(result).values()
        names = {result.key, *(states.digest_in(state) for state in outputs if states.is_file(state))}
        if result.value:
            names.add(result.value.blob)
        for entry in self._store.entries(result.key):
            names.update(entry.sets, [entry.environment, states.digest_in(entry.log), states.digest_in(entry.stderr)])
        return names

    def _store_all(self, result: Result) -> list[str]:
        """Give each of a result's files a blob, since an entry that holds small ones may be replaced."""
        lost = []
        if result.value and result.value.data is None and not self._store.has(result.value.blob):
            if not self._put(self._source(result.value)):
                lost.append(result.task)
        for path, state in self._reader.outputs_of(result).items():
            if states.is_file(state) and not self._store.has(states.digest_in(state)):
                if not self._put(self.file(result, path, state)):
                    lost.append(path)
        return lost

    def _put(self, source: bytes | str | None) -> bool:
        if source is not None:
            self._store.put([source] if isinstance(source, bytes) else chunks(source))
        return source is not None

    def unpin(self, name: str) -> None:
        row = self._reader.execute("SELECT token FROM pins WHERE name = ?", (name,)).fetchone()
        if row is None:
            raise Mistake(f"there is no pin '{name}'; `ensue runs` shows the pins")
        self._reader.execute("DELETE FROM pins WHERE name = ?", (name,))
        leases.unpin(self._store, row[0])


def _first_with(digest: str, *files: str) -> str | None:
    for file in files:
        with contextlib.suppress(OSError):
            if os.path.isfile(file) and digest_file(file) == digest:
                return file
    return None
