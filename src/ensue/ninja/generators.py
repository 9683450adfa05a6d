"""Keeps the build file itself up to date.

A generator's outputs must never be cleared or restored, so it is a task without outputs, and is not cached. People
mostly run it themselves, where nothing traces it. So it is due by its declared inputs, as under Ninja, and also, once
it has run as a task, by all that it was seen to read.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from ensue.engine.events import Request
from ensue.fingerprint import signature
from ensue.formats import depfile
from ensue.ninja import direct, response_file, stamps
from ensue.ninja.buildfile import BuildFile
from ensue.ninja.errors import NinjaError
from ensue.ninja.manifest import Edge
from ensue.ninja.runner import Runner
from ensue.ninja.stamps import NEVER_CURRENT, Signatures, Stamp
from ensue.observe.view import Consulted
from ensue.plan.task import Task, TaskResult
from ensue.records import Outcome


def update(build_file: BuildFile, runner: Runner) -> bool:
    """Run those generators that are due, and tell whether the last one was. Raises NinjaError and BuildStopped."""
    known, is_dry_run = stamps.read(build_file.path) or {}, runner.options.dry_run
    current: dict[str, Stamp] = {}
    has_run = False
    for name, declared in build_file.generators.items():
        edge, last = build_file.edge(name), known.get(name, Stamp({}, {}, {}))
        traced, has_run = last.traced, False
        if not all(map(os.path.exists, declared)):  # It runs every time, as does CMake's check of its globs.
            direct.build([edge], runner.options, runner.status)
            has_run, runner.worked[name] = True, Outcome.EXECUTED
        else:
            is_due = _is_due(edge, _inputs(edge, declared), last)
            if is_due or not stamps.hold(traced):
                if not is_dry_run:  # If it fails, what it leaves may look new. The next call must ask the engine.
                    stamps.write(build_file.path, known | {name: Stamp(last.outputs, last.inputs, NEVER_CURRENT)})
                has_run, traced = _update_as_task(build_file, name, runner, is_due)
        if not all(map(os.path.exists, declared + edge.all_outputs())):
            traced = NEVER_CURRENT
        current[name] = Stamp(stamps.sign(edge.all_outputs()), stamps.sign(_inputs(edge, declared)), traced)
    if not is_dry_run:
        stamps.write(build_file.path, current)
    return has_run


def _inputs(edge: Edge, declared: list[str]) -> list[str]:
    """Add what the depfile names. A folder counts by its entries, and a link also by what it leads to."""
    named = list(declared)
    if edge.depfile:
        try:
            with contextlib.suppress(FileNotFoundError):
                named += depfile.read(edge.depfile).inputs
        except depfile.DepfileError as error:
            raise NinjaError(f"{edge.depfile}: {error}") from None
    named += [os.path.realpath(path) for path in named if os.path.islink(path)]
    return [f"{path}/." if os.path.isdir(path) else path for path in named]


def _is_due(edge: Edge, inputs: list[str], last: Stamp) -> bool:
    """An input that the stamp knows counts if it has changed at all, and any other if it is newer than an output."""
    known = last.inputs if stamps.hold(last.outputs) else {}  # Otherwise someone else has run the generator since.
    if not stamps.hold({path: known[path] for path in inputs if path in known}):
        return True
    try:
        made = min(os.stat(path).st_mtime_ns for path in edge.all_outputs())
        return any(os.stat(path).st_mtime_ns > made for path in inputs if path not in known)
    except OSError:
        return True


class _Basis:
    """Hears what one task's outcome rests on."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.consulted, self.stays_due = Consulted(), False

    def decided(self, task: Task, result: TaskResult, consulted: Consulted) -> None:
        if task.name == self._name:
            self.consulted, self.stays_due = consulted, result.due

    def wrote(self, written: Iterable[str]) -> None:
        pass


def _update_as_task(build_file: BuildFile, name: str, runner: Runner, is_due: bool) -> tuple[bool, Signatures]:
    """Return whether the generator ran, and the signatures of all that it rests on now."""
    basis, edge = _Basis(name), build_file.edge(name)
    if edge.rspfile and not runner.options.dry_run:  # A task without outputs has no guard to rescue a file there.
        response_file.write(edge.rspfile, edge.rspfile_content, runner.status.warning)
    with runner.reporting(build_file) as listener:
        with runner.opened(build_file, listener, Request(force=is_due), dependencies=basis, is_local=True) as build:
            runner.perform(build, listener, [name])
            observer, traced = build.checker.observer, dict(basis.consulted.paths)
            for digest in basis.consulted.sets:
                traced.update(observer.consulted_by_set(digest).paths)
            for path in build.project.files.settle() & traced.keys():
                traced[path] = signature.UNKNOWN
    if observer.probe.untraced_because():
        return True, {}
    return name in listener.worked, NEVER_CURRENT if basis.stays_due else traced
