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
_MANY_OBJECTS = 20_000


class Libraries:
    """Watches what is imported from now on. The project's root is on `sys.path` once one has been made."""

    def __init__(self, hooks: PythonHooks, source: Source) -> None:
        self.hooks = hooks
        self.is_fork = False  # Of a library host.
        self.ensues_files: list[forks.OpenFile] = []  # Such a fork has its launcher's pipes.
        self.fork_safety = forks.ForkSafety(hooks.modules.owns)
        self.thread_counts = ThreadCounts()
        self.generators = Generators()
        hooks.on_load += [self.generators.module_loaded, self.thread_counts.module_loaded, self._age_objects]
        self.generators.start_collecting()
        for name in _STANDARD_MODULES:
            import_module(name)
        if source.payload:
            import_module("ensue.graph.payload")
        sys.path.insert(0, current.root)

    def _age_objects(self, _: str) -> None:
        """Move what a large library has made to the oldest generation, as the collector would have done by now.

        That takes no time, while going through it at the end of the import takes a tenth as long as the import did.
        """
        if gc.get_count()[0] > _MANY_OBJECTS and self.hooks.phase == LIBRARY and not self.is_fork:
            gc.freeze()
            gc.unfreeze()
            self.generators.note_dropped()

    def load(self, prelude: list[PreludeStep]) -> bool:
        """Carry out a prelude. Returns whether a fork of this process then goes on as a fresh interpreter would."""
        hooks = self.hooks
        shared = _not_devices(hooks.quietly(forks.open_descriptors))
        bound = [_carry_out(step) for step in prelude]
        if any(_is_replaced(step, names) for step, names in zip(prelude, bound, strict=True)):
            return False
        hooks.tell("k" + LIBRARY)
        return hooks.quietly(lambda: self._is_clean() and _not_devices(forks.open_descriptors()) == shared)

    def _is_clean(self) -> bool:
        has_used_the_project = self.hooks.modules.sources or current.params or current.handles or current.observed
        has_left_files = os.listdir(self.hooks.temporary)
        if has_used_the_project or has_left_files or self.generators.seeded_states():
            return False
        return self.fork_safety.is_safe()

    def prepare_for_forks(self) -> None:
        import_module("ensue.fingerprint.code.fingerprinter")
        from ensue.fingerprint.code.scopes import Scopes

        if not Scopes(self.hooks.modules, ()).loaded:
            self.hooks.modules.last_library = next(reversed(sys.modules))
        gc.collect(1)
        self.generators.before_freezing()
        gc.freeze()  # A collection in a fork would copy every page.

    def forked(self) -> None:
        """This and `resume` make a fork like an interpreter that has just imported the libraries itself."""
        self.is_fork = True
        self.ensues_files = self.hooks.quietly(forks.open_files)
        for finder in sys.path_importer_cache.values():
            if isinstance(finder, FileFinder):
                finder.invalidate_caches()
        self.generators.draw_anew()

    def resume(self, job: Job) -> None:
        hooks = self.hooks
        hooks.temporary = job.env["TMPDIR"]
        hooks.environ.move_temporary_folder(hooks.temporary)
        if "tempfile" in sys.modules:
            sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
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


def _not_devices(files: list[forks.OpenFile]) -> set[forks.OpenFile]:
    """Return the files, pipes and sockets, which all forks would share."""
    return {file for file in files if file.kind != stat.S_IFCHR}
