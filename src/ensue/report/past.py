"""What the report shows of earlier runs. past.js draws it."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from typing import Any

from ensue import values
from ensue.fingerprint import states
from ensue.provenance import answers
from ensue.provenance.answers import flattened, params_text
from ensue.provenance.contents import Contents, word_of
from ensue.provenance.journal import Run
from ensue.provenance.model import Result
from ensue.provenance.reader import Reader
from ensue.report.previews import PICTURE, is_picture, picture_url

MOST_RUNS, MOST_RESULTS = 30, 1000
_MOST_COLUMNS, _MOST_PICTURES, _MOST_TRACED, _LONGEST_CELL = 40, 4, 20, 200
_MOST_LINEAGES = 100
_ROOM_FOR_PICTURES = 16 << 20


class Past:
    def __init__(
        self, reader: Reader, contents: Contents, only: Collection[str] | None, public: Collection[str]
    ) -> None:
        """`only` are the tasks to show, if not all. The files of tasks that are not `public` may hold a secret."""
        self._reader, self._contents, self._only, self._public = reader, contents, only, public
        self._pictures: dict[str, str] = {}  # By digest.
        self._room, self._lineages = _ROOM_FOR_PICTURES, 0

    def data(self) -> dict[str, Any]:
        newest = self._reader.newest_results(MOST_RESULTS)
        results = [one for one in newest if self._only is None or one.task in self._only]
        pins = self._reader.pins()
        return {
            "runs": [self._run(run, results, pins) for run in self._reader.runs(MOST_RUNS)],
            "results": [self._result(result) for result in results],
            "pictures": self._pictures,
            "cut": len(newest) == MOST_RESULTS,
        }

    def _run(self, run: Run, results: list[Result], pins: dict[str, int]) -> dict[str, Any]:
        names = self._reader.tasks_of(run).intersection(result.task for result in results)
        standings = {name: self._reader.standing(name, run) for name in sorted(names)}
        return {
            "id": run.id,
            "status": run.status,
            "seconds": run.seconds,
            "commit": run.commit,
            "params": {name: word_of(item) for name, item in flattened(run.params).items()},
            "pins": [name for name, number in pins.items() if number == run.number],
            # Each task's result by its number, or else its outcome.
            "had": [(name, one.result or one.outcome.value) for name, one in standings.items() if one],
        }

    def _result(self, result: Result) -> dict[str, Any]:
        row = answers.row_of(result, self._contents)
        cells = flattened({name: row[name] for name in ("result", "arguments", "params")})
        files = {path: state for path, state in self._reader.outputs_of(result).items() if states.is_file(state)}
        pictures = [path for path in files if is_picture(path) and result.task in self._public][:_MOST_PICTURES]
        return {
            "number": result.number,
            "task": result.task,
            "run": result.origin.run,
            "commit": result.commit,
            "cells": [(name, _cell(item)) for name, item in list(cells.items())[:_MOST_COLUMNS]],
            "files": [(path, answers.short_state(files[path])) for path in list(files)[:_MOST_TRACED]],
            "pictures": [(path, self._picture(result, path, files[path])) for path in pictures],
            "lineage": self._lineage(result) if files else None,
        }

    def _picture(self, result: Result, path: str, state: str) -> str:
        """Return the key of a picture, which is on the page unless it is lost or there is no room."""
        digest = states.digest_in(state)
        source = None if digest in self._pictures else self._contents.file(result, path, state)
        if isinstance(source, str) and os.path.getsize(source) <= PICTURE:
            with open(source, "rb") as file:
                source = file.read()
        if isinstance(source, bytes) and len(source) <= self._room:
            self._room -= len(source)
            self._pictures[digest] = picture_url(path, source)
        return digest

    def _lineage(self, result: Result) -> list[str] | None:
        if self._lineages == _MOST_LINEAGES:
            return None
        self._lineages += 1
        found = answers.lineage(self._reader, result, _MOST_TRACED)
        lines = [f"{one.task}: {params_text(one.details.arguments)}"[:_LONGEST_CELL] for one in found.results]
        lines += [f"source {path} ({answers.short_state(state)})" for path, state in found.sources.items()]
        return lines[: 2 * _MOST_TRACED] + ([] if found.is_whole and len(lines) <= 2 * _MOST_TRACED else ["…"])


def _cell(item: Any) -> float | str:
    """Return a number that can be plotted, or else text. The page's JSON cannot hold NaN."""
    if type(item) in (int, float) and values.to_json(item) == json.dumps(item) and abs(item) < 2**53:
        return float(item)
    return word_of(item)[:_LONGEST_CELL]
