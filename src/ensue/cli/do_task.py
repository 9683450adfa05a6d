"""Takes the command of `ensue do` through the engine."""

from __future__ import annotations

import contextlib
import os
import sys

from ensue import paths, settings
from ensue.cli.replay import Replay
from ensue.engine.build import Build, Parts
from ensue.engine.events import Listener, Mode, Progress, Request
from ensue.errors import EnsueError
from ensue.execute.job import exit_code
from ensue.frontends.command import CommandFrontend
from ensue.frontends.preloaded import NothingPreloaded
from ensue.plan.task import Task, TaskResult
from ensue.project.history import History
from ensue.text import printable


class _OwnHistory(NothingPreloaded):
    """To a build file in the same folder, what these commands make must be sources and not the files of lost tasks."""

    def history(self) -> History:
        return History(paths.DO_HISTORY)


class _Follower(Listener):
    """Shows the command's output as it comes."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self.has_started = False
        self.result: TaskResult | None = None

    def say(self, text: str) -> None:
        print(f"ensue: {text}", file=sys.stderr, flush=True)

    def started(self, task: Task) -> None:
        self.has_started = True
        self._replay.rewind()

    def tick(self, progress: Progress) -> None:
        if self.has_started:
            self._replay.show_new()

    def finished(self, task: Task, result: TaskResult) -> None:
        self.result = result


def _build(words: list[str], stdin: str, replay: Replay, mode: Mode, listener: Listener) -> Build:
    frontend = CommandFrontend(words, replay.task, stdin, replay.stdout)
    parts = Parts(frontend=lambda _: frontend, preloaded=_OwnHistory())
    return Build(settings.load(os.getcwd()), Request(mode=mode), listener, parts)


def explain(words: list[str], stdin: str, replay: Replay) -> int:
    """Say what `ensue why` says of a task."""
    from ensue.cli.query import explanation

    with _build(words, stdin, replay, Mode.DRY, Listener()) as build:
        build.open().perform()
        print("\n".join(map(printable, explanation(build, replay.task))))
    return 0


def perform(words: list[str], stdin: str, replay: Replay, call: bytes) -> int:
    """Run or restore the command, and return its exit status."""
    follower = _Follower(replay)
    with _build(words, stdin, replay, Mode.RUN, follower) as build:
        build.open(call).perform()
        if follower.has_started or build.ok:
            replay.show_new()
        record = build.project.history.record(replay.task)
        if follower.has_started and (not build.ok or (record and record.note)):
            # What is not stored is not repeated either. It may hold a secret.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(replay.stdout)
    result = follower.result
    if build.is_stopping or result is None:
        return 130
    if result.error and not result.status:
        raise EnsueError(result.error)
    return exit_code(result.status)
