"""The state of an interpreter before the project's code runs in it, which may include the project's libraries."""

from __future__ import annotations

import gc
import os
import stat
import sys
import warnings
from importlib import import_module
from importlib.machinery import FileFinder

from ensue.execute import forks
from ensue.execute.job import Job
from ensue.execute.messages import PreludeStep, Source
from ensue.execute.python_hooks import IMPORT, LIBRARY, TASK, PythonHooks
from ensue.execute.thread_counts import ThreadCounts
from ensue.graph.context import current
from ensue.graph.generators import Generators

# Ensue's fingerprints need these. Every host loads them, so that a task observes the same whichever kind it came from.
_STANDARD_MODULES = ("contextvars", "copy", "weakref")


class Libraries:
    """Watches what is imported from now on. The project's root is on `sys.path` once one has been made."""

    def __init__(self, hooks: PythonHooks, source: Source) -> None:
        self.hooks = hooks
        self.is_fork = False  # Of a library host.
        self.fork_safety = forks.ForkSafety(hooks.modules.owns)
        self.thread_counts = ThreadCounts()
        self.generators = Generators()
        hooks.on_load += [self.generators.module_loaded, self.thread_counts.module_loaded]
        self.generators.start_collecting()
        for name in _STANDARD_MODULES:
            import_module(name)
        if source.payload:
            import_module("ensue.graph.payload")
        sys.path.insert(0, current.root)

    def load(self, prelude: list[PreludeStep]) -> bool:
        """Carry out a prelude. Returns whether a fork of this process then goes on as a fresh interpreter would."""
        hooks = self.hooks
        descriptors = hooks.quietly(_shared_descriptors)
        bound = [_carry_out(step) for step in prelude]
        if any(_is_replaced(step, names) for step, names in zip(prelude, bound, strict=True)):
            return False
        hooks.tell("k" + LIBRARY)
        return hooks.quietly(lambda: self._is_clean() and _shared_descriptors() == descriptors)

    def _is_clean(self) -> bool:
        has_used_the_project = self.hooks.modules.sources or current.params or current.handles or current.observed
        has_left_files = os.listdir(self.hooks.temporary)
        if has_used_the_project or has_left_files or self.generators.seeded_states():
            return False
        return self.fork_safety.is_safe()

    def prepare_for_forks(self) -> None:
        import_module("ensue.fingerprint.code.fingerprinter")
        gc.collect(1)
        self.generators.before_freezing()
        gc.freeze()  # A collection in a fork would copy every page.

    def resume(self, job: Job) -> None:
        """Make a fork like an interpreter that has just started, and has imported the libraries itself."""
        hooks = self.hooks
        self.is_fork = True
        hooks.temporary = job.env["TMPDIR"]
        hooks.environ.move_temporary_folder(hooks.temporary)
        if "tempfile" in sys.modules:
            sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
        for finder in sys.path_importer_cache.values():
            if isinstance(finder, FileFinder):
                finder.invalidate_caches()
        self.generators.draw_anew()
        hooks.phase = TASK  # Every recording starts in that phase.
        hooks.enter(IMPORT)


def _carry_out(step: PreludeStep) -> dict[str, object]:
    """Run a step as if it stood in its module, since warnings and Ensue's hooks ask for that. Returns what it binds."""
    code = compile("\n" * (step.line - 1) + step.text, step.path, "exec", dont_inherit=True)
    names: dict[str, object] = {}
    exec(code, {"__name__": step.module}, names)
    return names


def _is_replaced(step: PreludeStep, names: dict[str, object]) -> bool:
    """A later library may patch an earlier one. The project's module would then get the patch, and not the original."""
    if not step.is_import:
        return False
    with warnings.catch_warnings(action="ignore"):
        return any(now is not names[name] for name, now in _carry_out(step).items())


def _shared_descriptors() -> set[int]:
    """Return the open files, pipes and sockets, which all forks would share."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        try:
            if not stat.S_ISCHR(os.fstat(number).st_mode):
                found.add(number)
        except OSError:  # The listing's own descriptor is closed by now.
            continue
    return found
