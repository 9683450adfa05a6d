"""Puts a report into terms that hold on the caller's machine, and judges observations of the worker's own files."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

from ensue import paths
from ensue.cluster.mirror import Mirror
from ensue.cluster.terms import MOVED, SETTLED, Stay
from ensue.engine.graph import Graph
from ensue.engine.harvest import Reader, Tokens
from ensue.engine.history import History
from ensue.engine.world import World
from ensue.execute import environment
from ensue.execute.job import Job, Report
from ensue.fingerprint import signature
from ensue.fingerprint.files import FOLDER, MISSING, UNKNOWN, Files
from ensue.graph.layout import Makers
from ensue.store.local import Store


class Tools(World):
    """The worker's disk outside the project, where no task makes anything."""

    def __init__(self, stay: Stay, files: Files, store: Store) -> None:
        super().__init__(os.getcwd(), files, cast(History, SimpleNamespace(owners={})), store, stay.ignore)
        self.graph = cast(Graph, SimpleNamespace(makers=Makers({}, {}, set())))
        self.path = ""  # a task's own PATH
        self._carried = stay.python_path

    def search_path(self) -> list[str]:
        entries = (self.path or os.environ.get("PATH") or os.defpath).split(os.pathsep)
        return [entry.rstrip("/") for entry in entries if entry[:1] == "/"]

    def state(self, key: str) -> str:
        found = super().state(key)
        return os.pathsep.join([*self._carried, found]) if key[0] == "p" else found

    def states(self, keys: list[str], path: str) -> list[str]:
        self.forget()
        self.view(None)
        self.path = path
        return [self.state(key) for key in keys]


class Findings:
    """One report, sorted into what concerns the project and what concerns the worker."""

    def __init__(self, job: Job, report: Report, tools: Tools, mirror: Mirror | None, unseen: Callable[[str], bool]):
        """`unseen` are the paths outside the project that do not count."""
        self._job, self._report, self._tools, self._mirror, self._unseen = job, report, tools, mirror, unseen
        self._aliases: dict[str, str] = {}
        for path, is_folder in job.outputs:
            folder, name = (path, "") if is_folder else os.path.split(path)
            real = paths.normal(os.path.join(os.path.realpath(folder), name), tools.root)
            self._aliases[real] = path
            if not is_folder and folder and paths.inside(path) and not paths.inside(real):
                self._aliases[os.path.dirname(real)] = folder  # for what it writes beside an output behind a link
        self.written: Tokens = {}
        self.scribbled: set[str] = set()  # written outside the project, and no output
        self._opened: Tokens = {}  # what its writes have only looked at
        for path, before in report.written.items():
            if path[0] != "/" or self._as_output(path):
                self.written[self._as_output(path) or path] = before
            elif before != MISSING and before == signature.of_path(path):
                self._opened["r" + path] = before
            else:
                self.scribbled.add(path)
            # It failed to make a file for want of a folder, which the caller may have.
            folder = os.path.dirname(path) or "."
            if mirror and self._callers(folder) and folder not in report.written and not os.path.lexists(folder):
                self._opened["s" + folder] = signature.ABSENT
        self._scribbled_in = {path.rpartition("/")[0] for path in self.scribbled}

    def _as_output(self, path: str) -> str:
        for real, declared in self._aliases.items():
            if paths.under(path, real):
                return path if real == declared else declared + path[len(real) :]
        return ""

    def _callers(self, path: str) -> str:
        """Return the caller's name for a path, or nothing if it is the worker's own."""
        if path[0] != "/":
            return path
        if self._mirror and paths.under(path, self._mirror.base):
            return self._as_output(path) or os.path.relpath(path)
        return self._as_output(path)

    def phases(self) -> dict[str, Tokens]:
        self._tools.states([], self._job.env["PATH"])
        return {
            phase: self._settled({**tokens, **self._opened} if phase == "task" else tokens)
            for phase, tokens in self._report.phases.items()
        }

    def _settled(self, tokens: Tokens) -> Tokens:
        found: Tokens = {}
        outside: Tokens = {}
        for key, token in tokens.items():
            kind = key[0]
            if kind not in "rsdmeh":
                (outside if kind in "wpf" else found)[key] = token
                continue
            head, path, tail = split(key)
            if path in self.scribbled:
                continue
            if name := self._callers(path):
                if kind != "e":
                    found[head + name + tail] = self._state(path, token) if kind in "rs" else token
            elif not self._unseen(path) and not (kind == "d" and path in self._scribbled_in):
                outside[key] = token
        moved: list[str] = []
        for key, state in Reader(self._tools).observe(outside, moved).items():
            if key[0] in "wW":
                found["w" + key[1:]] = key, state
            else:
                found[SETTLED + key] = state
        for program in [key[1:] for key in outside if key[0] == "w"]:
            found = {**self._probes(program), **found}
        return found | dict.fromkeys(MOVED + name for name in moved)

    def _probes(self, program: str) -> Tokens:
        """A search of PATH is judged on a worker, so its steps through the project must count by themselves."""
        cwd = os.path.realpath(self._job.cwd)
        places = [
            paths.normal(f"{folder}/{program}", self._tools.root)
            for folder in environment.search_path(self._job.env["PATH"], cwd)
        ]
        return {"s" + name: self._state(path, None) for path in places if (name := self._callers(path))}

    def _state(self, path: str, token: Any) -> str:
        if token in (signature.ABSENT, signature.A_FOLDER):
            return MISSING if token == signature.ABSENT else FOLDER
        if type(token) is not str:
            signed, state = self._tools.files.fresh(path)
            token = state if token in (signed, None) else UNKNOWN
        return self._mirror.as_callers(token) if self._mirror else str(token)


def split(key: str) -> tuple[str, str, str]:
    """Return what comes before the path in the key of an observation of a file or folder, the path, and the rest."""
    if key[0] == "h":
        size, colon, path = key.partition(":")
        return size + colon, path, ""
    if key[0] == "m":
        folder, slash, module = key[1:].rpartition("/")
        return "m", folder or "/", slash * bool(folder) + module
    return key[0], key[1:], ""
