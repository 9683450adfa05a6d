"""One call of `ensue.run` that has work to do."""

from __future__ import annotations

import gc
import os
import signal
from typing import Any

from ensue import settings
from ensue.certificate.check import Check
from ensue.cli.display import Display
from ensue.cli.invocation import build_for
from ensue.engine.build import Build, Parts
from ensue.engine.events import Listener, Progress, Request
from ensue.errors import EnsueError, Mistake
from ensue.frontends.hosts import Source
from ensue.frontends.preloaded import Preloaded
from ensue.plan.task import Task


def perform(question: Any, quiet: bool, call: bytes, check: Check | None, preloaded: Preloaded) -> dict[str, Any]:
    """Return the answer for `ensue.api`."""
    gc.disable()  # A run makes many objects that live to its end.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _answer(_build(question, quiet, call, check, preloaded), quiet)
    except (EnsueError, OSError) as error:
        return {"error": str(error), "failed": not isinstance(error, Mistake), "mistake": isinstance(error, Mistake)}


def _build(question: Any, quiet: bool, call: bytes, check: Check | None, preloaded: Preloaded) -> Build:
    parent = os.getppid()

    class Tied(Listener if quiet else Display):  # type: ignore[misc]
        """Stops the run if the process that waits for it is killed."""

        def tick(self, progress: Progress) -> None:
            super().tick(progress)
            if os.getppid() != parent:
                build.stop()

    targets, params, payload, named, script_code = question
    request = Request(targets, Source(params, payload, named), values=True, script_code=script_code)
    listener = Tied()
    with build_for(settings.load(os.getcwd()), request, listener, Parts(preloaded=preloaded)) as build:
        try:
            build.open(call, check).perform()
        finally:
            if not quiet:
                listener.flush()
    return build


def _answer(build: Build, quiet: bool) -> dict[str, Any]:
    failed = [(task.name, task.result) for task in build.summary.decided if task.result and task.result.error]
    if failed:
        first, text = failed[0][1], "\n".join(f"'{name}' failed: {result.error}" for name, result in failed)
        return {"error": first.error if quiet else text, "failed": True, "mistake": first.mistake, "shown": not quiet}
    if not build.ok or not build.answers:
        raise EnsueError("the run was interrupted" if build.is_stopping else "the task is no longer in the graph")
    is_pure = not build.certified and all(_is_pure(build, task) for task in build.summary.decided)
    return {"results": build.answers, "is_pure": is_pure}


def _is_pure(build: Build, task: Task) -> bool:
    """Tell whether all that a task leaves is a value in the cache."""
    record = build.project.history.record(task.name)
    if record is None or record.note or record.due or not task.spec.options.cache:
        return False
    entry = record.entry
    return not (entry.outputs or entry.logs or entry.state or entry.amended or entry.on_kept_state or record.earlier)
