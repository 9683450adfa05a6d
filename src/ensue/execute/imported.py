"""Imports the build file, and holds what each task that runs in that interpreter, or in a fork of it, starts from."""

from __future__ import annotations

import functools
import os
import posix
import sys
from typing import TYPE_CHECKING, Any

from ensue import paths, values
from ensue.execute import child_processes
from ensue.execute.job import Job
from ensue.execute.libraries import Libraries
from ensue.execute.messages import Source
from ensue.execute.python_hooks import CODE, LIBRARY
from ensue.execute.shutdown import Shutdown
from ensue.fingerprint.digest import of_data
from ensue.graph import freeze, generators
from ensue.graph.context import current
from ensue.graph.handle import Handle

if TYPE_CHECKING:
    from ensue.graph.payload import Receiver

# The state of a global random generator counts like project code of this name, for the tasks that draw from it.
SEED_REFS = {f"{module}:<seed>": module for module in generators.GLOBALS}


class ImportedProject:
    """An interpreter that has imported the build file. Making one does that, and raises what the import raises."""

    def __init__(self, libraries: Libraries, source: Source) -> None:
        self.hooks = hooks = libraries.hooks
        self._notes = ""
        self.fork_safety, self.thread_counts = libraries.fork_safety, libraries.thread_counts
        self._generators = libraries.generators
        hooks.modules.left_out = dict(source.left_out)
        self._receiver = child_processes.take_parameters(source)
        self.handles, self.goal = self._declare(source)
        hooks.modules.outputs = {output[1] for handle in self.handles for output in handle.arguments.outputs}
        os.chdir(current.root)
        hooks.tell("k" + LIBRARY)
        self.unseeded = self._generators.stop_collecting()
        self._seeds = self._generators.seeded_states()
        self.thread_counts.imported()
        _forget_jax_traces()
        self._inheritance = hooks.quietly(lambda: child_processes.save(hooks, source, self.handles))
        self.shutdown = hooks.quietly(lambda: Shutdown(hooks.modules.owns, libraries.ensues_files))

    def _declare(self, source: Source) -> tuple[list[Handle], Handle | None]:
        receiver: Receiver | None = self._receiver
        if receiver:
            receiver.before_build_file()
        handles, goal = [], None
        if source.named:
            self.hooks.modules.run_main(paths.BUILD_FILE)
            handles = list(current.handles)
        if receiver:
            from ensue.graph.payload import graph_of

            sent, goal, feed = receiver.after_build_file()
            receiver.set_options(source.named)
            receiver.set_seeds()
            self.hooks.modules.script_twins = receiver.twins
            handles = graph_of(handles, sent, feed)
        handles = freeze.lowered(handles)
        for handle in handles:
            handle.planned = True
        return handles, goal

    def seed_digest(self, module: str) -> str:
        return of_data(self._seeds.get(module))

    def library_settings(self) -> dict[str, str]:
        """Return digests of what a script has set in modules that count by their files, where no fingerprint looks."""
        settings = self._receiver.settings.items() if self._receiver else ()
        outside = [(place, one) for place, one in settings if not self.hooks.project_refs((place.module,))]
        found = {f"global {place}": setting.value for place, setting in outside}
        found |= self._receiver.options if self._receiver else {}
        return {name: values.digest_of(value) for name, value in found.items()}

    def watch_tasks(self) -> None:
        """Install the hooks that only tasks need. Work that is done before the fork costs far less."""
        self.hooks.watch_lookups()
        self.hooks.expect_tasks()
        # These ways of using a seed leave the generator's state as it was.
        for module in self._seeds:
            self._note_calls(module, generators.GLOBALS[module][0])
        if generators.TORCH in self._seeds:
            self._note_calls(generators.TORCH, "initial_seed")

    def prepare(self, env: dict[str, str], caller: dict[str, str]) -> None:
        """Take on a task's variables. Before a fork, that is done once for all tasks that have the same."""
        self._notes = f"{env.get('TMPDIR', self.hooks.temporary)}/ensue-notes"
        child_processes.announce(self._inheritance, self._notes)
        self.thread_counts.prepare(env, self.hooks.quietly)
        self.hooks.environ.use(env, caller)

    def enter_task(self, job: Job) -> None:
        """Turn this process, which is a fork unless it imported for this job alone, into the job's."""
        self.hooks.enter_task(job, self._notes)
        self.thread_counts.apply()
        self._generators.enter_task(self._seeds, self.unseeded)
        posix.register_at_fork(before=self._note_inherited_seeds)
        self.shutdown.enter_task()
        if "tempfile" in sys.modules:
            sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]

    def _note_inherited_seeds(self) -> None:
        self._note_seeds([generators.NUMPY, generators.TORCH])  # `random` is seeded anew in a fork.

    def _note_calls(self, module: str, name: str) -> None:
        function = getattr(sys.modules[module], name)

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            self._note_seeds([module])
            return function(*args, **options)

        setattr(sys.modules[module], name, call)

    def note_draws(self) -> None:
        self._note_seeds(self._generators.drawn_from())

    def _note_seeds(self, modules: list[str]) -> None:
        if self.hooks.is_calling:
            for module in modules:
                self.hooks.note(f"{CODE}{module}:<seed>", None)


def _forget_jax_traces() -> None:
    """A task that found a function already traced would never open the files that the function reads."""
    jax = sys.modules.get("jax")
    if jax is not None and hasattr(jax, "clear_caches"):
        jax.clear_caches()
        # Its warning is for forks that go on to use a backend, and `ForkSafety` prevents those.
        sys.modules["warnings"].filterwarnings("ignore", r"os\.fork\(\) was called", module=r"ensue\.execute")
