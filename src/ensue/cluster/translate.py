"""Puts the trace of a job on a worker into terms that hold on the caller's machine.

The project's files get the caller's paths, and states in place of signatures. The worker's own files are judged here.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ensue import observations, paths
from ensue.cluster.mirror import Mirror
from ensue.cluster.protocol import CHANGED, JUDGED
from ensue.cluster.tools import Tools
from ensue.execute import environment
from ensue.execute.job import Job, Trace
from ensue.fingerprint import signature
from ensue.fingerprint.states import MISSING, UNKNOWN
from ensue.observations import EXAMINED, LISTED, OF_FILES, PLACED_PROGRAM, PROGRAM, READ
from ensue.observe.classify import OutsideWrite, sort_outside_write
from ensue.observe.tokens import Tokens
from ensue.project.aliases import Aliases

_OF_THE_MACHINE = PROGRAM + observations.PYTHON_PATH + observations.PROCESSOR
_SAME_EVERYWHERE = (signature.ABSENT, signature.A_FOLDER, signature.UNKNOWN)


class Translation:
    """One job's trace. The current folder must be the root in which the job ran."""

    def __init__(
        self, job: Job, trace: Trace, tools: Tools, mirror: Mirror | None, is_left_out: Callable[[str], bool]
    ) -> None:
        """`is_left_out` tells which of the worker's own files do not count."""
        self._job, self._trace, self._tools, self._mirror, self._is_left_out = job, trace, tools, mirror, is_left_out
        self._view = tools.view(job.env["PATH"])
        self._owned = [*job.outputs, *((path, True) for path in job.state)]
        self._aliases = Aliases(self._owned, os.getcwd())
        self._written_outside = {path for path in trace.written if not self.local_name(path)}
        self._folders_written_in = {os.path.dirname(path) for path in self._written_outside}
        self.wrote_outside = False

    def local_name(self, path: str) -> str:
        """Return the caller's name for a path in the trace; nothing if it is the worker's own."""
        declared = self._aliases.declared_form(path)
        if not declared.startswith("/") or any(paths.under(declared, one) for one, _ in self._owned):
            return declared
        return os.path.relpath(path) if self._mirror and self._mirror.callers(path) else ""

    def trace(self) -> Trace:
        trace, name = self._trace, self.local_name
        written = {
            name(path): self._token(path, before)
            for path, before in trace.written.items()
            if path not in self._written_outside
        }
        return trace._replace(
            phases={phase: self._tokens(phase, tokens) for phase, tokens in trace.phases.items()},
            written=written,
            appended=set(map(name, trace.appended)) - {""},
            probed=set(map(name, trace.probed)) - {""},
            read_back=set(map(name, trace.read_back)) - {""},
            moved={
                name(target): name(source) for target, source in trace.moved.items() if name(target) and name(source)
            },
        )

    def _tokens(self, phase: str, tokens: Tokens) -> Tokens:
        found: Tokens = {}
        outside: Tokens = {}
        for key, token in tokens.items():
            path = observations.path_in(key)
            if not path:
                (outside if key[0] in _OF_THE_MACHINE else found)[key] = token
            elif name := self.local_name(path):
                if key[0] != observations.FROM_PROJECT:
                    found[observations.with_path(key, name)] = self._token(path, token) if key[0] in OF_FILES else token
            elif not self._is_left_out(path) and not self._is_tasks_doing(key, path):
                outside[key] = token
        changed: list[str] = []
        if phase == "task":
            outside |= self._tokens_of_writes(tokens, changed)
        for key in outside:
            if key[0] == PROGRAM:
                found = self._looks_into_project(key[1:]) | found
        for key, state in self._tools.observe(self._view, outside, changed).items():
            if key[0] in (PROGRAM, PLACED_PROGRAM):  # The engine must see that it is a search of PATH.
                found[PROGRAM + key[1:]] = key, state
            else:
                found[JUDGED + key] = state
        return found | dict.fromkeys(CHANGED + name for name in changed)

    def _is_tasks_doing(self, key: str, path: str) -> bool:
        return path in self._written_outside or (key[0] == LISTED and path in self._folders_written_in)

    def _tokens_of_writes(self, tokens: Tokens, changed: list[str]) -> Tokens:
        """Return what counts of the worker's own files that the task opened for writing."""
        found: Tokens = {}
        for path in self._written_outside:
            before = self._trace.written[path]
            kind = sort_outside_write(path, before, tokens, path in self._trace.appended)
            self.wrote_outside |= kind.changed_the_disk
            if self._is_left_out(path):
                continue
            if kind is OutsideWrite.REMOVED_INPUT:
                changed.append(path)
            elif kind in (OutsideWrite.UNCHANGED, OutsideWrite.COUNTS_AS_LEFT):
                found[(EXAMINED if os.path.isdir(path) else READ) + path] = signature.of_path(path)
        return found

    def _looks_into_project(self, program: str) -> Tokens:
        """A search of PATH is judged on a worker, so its steps through the project must count by themselves."""
        found: Tokens = {}
        for folder in environment.search_path(self._job.env["PATH"], os.path.realpath(self._job.cwd)):
            path = paths.normal(os.path.join(os.path.realpath(folder), program), os.getcwd())
            if name := self.local_name(path):
                found[EXAMINED + name] = self._token(path, signature.of_path(path))
            if os.access(path, os.X_OK):
                break
        return found

    def _token(self, path: str, token: Any) -> Any:
        """Turn the signature of one of the caller's files into its state."""
        if token in _SAME_EVERYWHERE or token == MISSING:
            return token
        if not self._mirror:
            signed, state = self._tools.files.fresh(path) if type(token) is int else (token, token)
            return state if signed == token else UNKNOWN
        if type(token) is int:
            return self._mirror.state_for(self._mirror.callers(os.path.abspath(path)), token)
        return self._mirror.callers_state(token)
