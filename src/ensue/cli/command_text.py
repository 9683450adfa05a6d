"""A task's command with its arguments filled in, for people to read."""

from __future__ import annotations

import json
import os
import shlex
from typing import Any

from ensue import values
from ensue.engine.secrets import Secrets, masked
from ensue.execute import shell
from ensue.plan.graph import Graph
from ensue.plan.task import Task
from ensue.spec import Command
from ensue.text import printable

_LONGEST = 4000  # Characters. A link of thousands of objects would push the error off the screen.


def command_lines(task: Task, graph: Graph) -> list[str]:
    """Return the lines that show a command. A function has none. Variables appear by name, and secrets never."""
    spec = task.spec
    if not isinstance(spec.action, Command):
        return []
    text = filled(task, graph)
    if len(text) > _LONGEST:
        text = f"{text[:_LONGEST]}… ({len(text) - _LONGEST:,} more characters)"
    if spec.options.cwd != ".":
        text = f"cd {shlex.quote(spec.options.cwd)}; {text}"
    first, *rest = map(printable, text.split("\n"))
    return [f"$ {first}", *(f"  {line}" for line in rest)]


def filled(task: Task, graph: Graph) -> str:
    """Return a command's whole text; or nothing, for a function."""
    spec = task.spec
    if not isinstance(spec.action, Command):
        return ""
    filler = _Filler(task, graph)
    return "".join(map(filler.text_of, shell.parse(spec.action.text, frozenset(spec.tree)).pieces)).strip()


class _Filler:
    def __init__(self, task: Task, graph: Graph) -> None:
        self._spec = task.spec
        self._needs = [need for _, need in graph.arguments_of(task)]
        self._secrets = Secrets(graph).of(task)

    def text_of(self, piece: str | shell.Hole | shell.Verbatim) -> str:
        if isinstance(piece, shell.Hole):
            return " ".join(self._words(self._spec.tree[piece.name]))
        return self._masked(piece.text if isinstance(piece, shell.Verbatim) else piece)

    def _masked(self, text: str) -> str:
        return masked(text, self._secrets)

    def _quoted(self, word: object) -> str:
        return shlex.quote(self._masked(str(word)))

    def _path(self, path: str) -> str:
        return self._quoted(path if os.path.isabs(path) else os.path.relpath(path, self._spec.options.cwd))

    def _words(self, node: Any) -> list[str]:
        if type(node) is not tuple:
            return [] if node is None else [self._quoted(node)]
        tag = node[0]
        if tag == "path":
            return [self._path(node[1])]
        if tag == "env":
            return [f'"${node[2]}"']
        if tag == "handle":
            return self._result(self._needs[node[1]])
        if tag == "words":
            return [self._quoted(word) for word in node[2]]
        return [word for item in node[-1] for word in self._words(item)]

    def _result(self, need: Task) -> list[str]:
        result = need.source.result
        if not result or not result.value:
            paths = [self._path(output.path) for output in need.source.spec.outputs]
            return paths or [f"<result of {need.name}>"]
        if result.value.data is not None and result.value.plain and not result.secret:
            value = json.loads(values.to_json(values.unpack(result.value.data)) or "{}")
            if not isinstance(value, dict):
                items = value if isinstance(value, list) else [value]
                return [self._quoted(item) for item in items if item is not None]
        return [f"<result of {need.name}>"]
