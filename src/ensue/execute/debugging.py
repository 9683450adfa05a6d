"""Debuggers and the profiler, inside the process of a function task."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ensue.errors import EnsueError
from ensue.execute.job import Job
from ensue.execute.python_hooks import PythonHooks
from ensue.paths import PACKAGE

_DISPLAY_CLEARS_WITHIN = 0.25  # Seconds.


class Breakpoints:
    """Makes `breakpoint()` prompt on the user's terminal, though the task's own streams lead to its log."""

    def __init__(self, job: Job, hooks: PythonHooks) -> None:
        self._device, self._hooks = job.prompt, hooks
        self._debugger: Any = None
        has_own_hook = job.env.get("PYTHONBREAKPOINT") or sys.breakpointhook is not sys.__breakpointhook__
        if not job.terminal and not has_own_hook:
            sys.breakpointhook = self._stop_here

    @property
    def were_met(self) -> bool:
        return self._debugger is not None

    def _stop_here(self, *_: object, **__: object) -> None:
        if not self._device:
            raise EnsueError("it called breakpoint(), which needs a terminal; run it on one, or use `ensue debug`")
        if self._debugger is None:
            self._debugger = self._hooks.quietly(lambda: _debugger_on(self._device))
        self._debugger.set_trace(sys._getframe(1))


def _debugger_on(device: str) -> Any:
    import pdb

    from ensue.execute.terminal import Turn

    class Debugger(pdb.Pdb):
        def interaction(self, *args: Any) -> None:
            turn = Turn(device)
            turn.take(wait=True)
            try:
                time.sleep(_DISPLAY_CLEARS_WITHIN)
                super().interaction(*args)
            finally:
                turn.close()

    descriptor = os.open(device, os.O_RDWR | os.O_NOCTTY)
    typed, shown = open(descriptor, closefd=False), open(descriptor, "w", buffering=1, closefd=False)
    return Debugger(stdin=typed, stdout=shown, nosigint=True)


def call(function: Callable[[], Any], job: Job) -> Any:
    """Call a task's function as `ensue debug` asks."""
    try:
        return _profiled(function, job.profile) if job.profile else function()
    except Exception as error:
        if job.post_mortem:
            import pdb

            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            pdb.post_mortem(_from_the_task(error.__traceback__))
        raise


def _from_the_task(traceback: TracebackType | None) -> TracebackType | None:
    """Leave out Ensue's own frames at the start."""
    while traceback and traceback.tb_next and traceback.tb_frame.f_code.co_filename.startswith(PACKAGE + "/"):
        traceback = traceback.tb_next
    return traceback


def _profiled(function: Callable[[], Any], path: str) -> Any:
    import cProfile

    profile = cProfile.Profile()
    try:
        return profile.runcall(function)
    finally:
        profile.dump_stats(path)
