"""What the report shows of a task's arguments, log, result and outputs, within limits that keep the page small."""

from __future__ import annotations

import csv
import io
import json
import os
import sys
from base64 import b64encode
from typing import Any

from ensue import values
from ensue.engine.build import Build
from ensue.errors import EnsueError
from ensue.fingerprint.states import is_file
from ensue.plan.task import Task
from ensue.project.locks import log_path
from ensue.provenance.data import as_data
from ensue.records import Record
from ensue.store.sizes import readable
from ensue.text import without_escapes

LOG, FAILED_LOG, TEXT, VALUE, PICTURE = 8 << 10, 64 << 10, 4 << 10, 1 << 20, 2 << 20  # bytes of each
MOST_ITEMS = 20  # outputs of a task, or members of an argument
_ARGUMENT = 300  # characters
_PICTURES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp", ".svg": "svg+xml"}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_LINE, _FRAME_ROWS, _FRAME_COLUMNS = 60, 40, 50
_TEXTS = (".csv", ".tsv", ".txt", ".json", ".md")


class Previews:
    def __init__(self, build: Build) -> None:
        self._build, self._graph = build, build.project.graph
        self._room = {"logs": 8 << 20, "results": 64 << 20, "texts": 4 << 20, "pictures": 16 << 20}
        self._arguments: dict[str, str] = {}

    def _fits(self, kind: str, size: int) -> bool:
        if fits := size <= self._room[kind]:
            self._room[kind] -= size
        return fits

    def arguments(self, task: Task) -> list[tuple[str, str]]:
        return [(name, self._describe(tree, task)[:_ARGUMENT]) for name, tree in task.spec.tree.items()]

    def _describe(self, tree: Any, task: Task, depth: int = 0) -> str:
        if type(tree) is not tuple:
            return repr(tree[:_ARGUMENT] if isinstance(tree, str | bytes) else tree)
        tag = tree[0]
        if tag == "path":
            return str(tree[1])
        if tag == "handle":
            return f"‹{self._graph.names[task.spec.needs[tree[1]][1]]}›"
        if tag == "env":
            return f"${tree[2]}"
        if tag == "words":
            return " ".join(tree[2][:_ARGUMENT])
        if tag == "value":
            if tree[1] not in self._arguments:
                data = self._graph.blob(tree[1])
                self._arguments[tree[1]] = _plain_text(data, len(data))
            return self._arguments[tree[1]]
        items = [self._describe(item, task, depth + 1) for item in tree[-1][: MOST_ITEMS if depth < 3 else 0]]
        if keyed := tag in ("dict", "object") and type(tree[-2]) is list:
            items = [f"{key}: {item}" for key, item in zip(tree[-2], items, strict=False)]
        text = ", ".join(items + ["…"] * (len(items) < len(tree[-1])))
        return f"{{{text}}}" if keyed else f"[{text}]"

    def log(self, name: str, failed: bool) -> str:
        try:
            with open(log_path(name), "rb") as file:
                size = file.seek(0, os.SEEK_END)
                shown = min(size, FAILED_LOG if failed else LOG)
                shown *= self._fits("logs", shown)
                file.seek(size - shown)
                text = without_escapes(file.read(shown)).decode(errors="replace")
        except OSError:
            return ""
        return f"[{readable(size - shown)} left out; `ensue log` prints all]\n" * (shown < size) + text

    def result(self, record: Record | None) -> str:
        value = record and record.entry.value
        if not record or not value or value.dynamic or not value.blob:
            return ""
        if not value.plain or value.size > VALUE or not self._fits("results", value.size):
            return f"[a value of {readable(value.size)}; `ensue get` prints it]"
        found = self._build.cache.locate(value, record.entry.unsigned)
        return _plain_text(found[1], value.size) if found else "[no longer in the cache]"

    def outputs(self, record: Record | None, private: bool) -> list[dict[str, Any]]:
        """List the files that it made. Those that are still as it left them may come with their content."""
        made = record.entry.outputs if record else {}
        files = [(path, state) for path, state in made.items() if is_file(state)]
        files.sort(key=lambda pair: _suffix(pair[0]) not in _PICTURES)
        found = [
            {"path": path, **({} if private else self._content(path, state))} for path, state in files[:MOST_ITEMS]
        ]
        return found + [{"path": f"and {len(files) - MOST_ITEMS:,} more"}] * (len(files) > MOST_ITEMS)

    def _content(self, path: str, state: str) -> dict[str, Any]:
        try:
            size, kind = os.path.getsize(path), _PICTURES.get(_suffix(path))
            wanted = size <= PICTURE if kind else _suffix(path) in _TEXTS
            if not wanted or not (self._fits("pictures", size) if kind else self._fits("texts", min(size, TEXT))):
                return {"note": readable(size)}
            if self._build.project.files.state(path) != state:
                return {"note": "changed since"}
            with open(path, "rb") as file:
                data = file.read(size if kind else TEXT)
        except OSError:
            return {"note": "missing"}
        if kind:
            return {"note": readable(size), "picture": picture_url(path, data)}
        text = data.decode("utf-8-sig", errors="replace")
        rows = _rows_in(text, _SEPARATORS[_suffix(path)], size > TEXT) if _suffix(path) in _SEPARATORS else []
        if len(rows) > 1:
            return {"note": readable(size) + (", of which this is the start" if size > TEXT else ""), "rows": rows}
        return {"note": readable(size), "text": text + "…" if size > TEXT else text}


def _rows_in(text: str, separator: str, is_cut: bool) -> list[list[str]]:
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))
    except csv.Error:
        return []
    return rows[:-1] if is_cut else rows


def is_picture(path: str) -> bool:
    return _suffix(path) in _PICTURES


def picture_url(path: str, data: bytes) -> str:
    """An SVG file that is shown as an image runs no script and loads nothing."""
    return f"data:image/{_PICTURES[_suffix(path)]};base64,{b64encode(data).decode()}"


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _plain_text(source: str | bytes, size: int) -> str:
    """Describe a stored value, given as its file or its bytes. A pickle could run code here, so none is loaded."""
    try:
        if size <= VALUE and values.is_plain(source):
            value = values.load(source) if isinstance(source, str) else values.unpack(source)
            if isinstance(value, str):
                return value[:TEXT] + "…" * (len(value) > TEXT)
            if "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame):
                return str(value.to_string(max_rows=_FRAME_ROWS, max_cols=_FRAME_COLUMNS, show_dimensions="truncate"))
            return _json_lines(value) if isinstance(value, dict | list) else values.preview(value)
    except EnsueError:
        pass
    return f"[a value of {readable(size)}]"


def _json_lines(value: object) -> str:
    data = as_data(value)
    if isinstance(data, str):
        return data
    text = json.dumps(data, ensure_ascii=False)
    if isinstance(data, dict) and len(text) > _LINE:
        members = (json.dumps({name: item}, ensure_ascii=False)[1:-1] for name, item in data.items())
        text = "{\n  " + ",\n  ".join(members) + "\n}"
    return text if len(text) <= TEXT else text[:TEXT] + "…"
