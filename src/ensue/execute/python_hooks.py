"""Observes from inside the interpreter what no tracer can tell: whose import a read belongs to, variables, and code.

Each observation falls in a phase. While the build file is imported, that is one of the first three:

    library   made while a library loads: counts for the plan and for every function
    plan      the project's source: counts for the plan; functions count code by their fingerprints
    import    made by the project's code: counts for the plan, and for functions that may see its effect
    task      made by a task, and counts for it
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar, cast

from ensue import observations, paths, variables
from ensue.execute import module_access
from ensue.execute.environ import EnvironWatcher
from ensue.execute.job import Job, Site
from ensue.execute.messages import Reply
from ensue.fingerprint.code import Modules
from ensue.fingerprint.code.modules import MAIN
from ensue.fingerprint.digest import of_bytes
from ensue.formats import frames
from ensue.graph.context import current

T = TypeVar("T")

LIBRARY, PLAN, IMPORT, TASK = "library", "plan", "import", "task"
CODE = "c="  # With "module:qualname" after it, the key of an observation of project code.
_PICKLERS = ("pickle", "cloudpickle", "dill")  # What these look up is seen name by name: see `unpickled`.


class PythonHooks:
    """The hooks of one interpreter. They stay for as long as it lives."""

    def __init__(self, site: Site, job: Job, phase: str = IMPORT) -> None:
        self.site = site
        self.temporary = os.environ.get("TMPDIR", "/tmp")
        self.phase = TASK if phase == TASK else LIBRARY
        self.observed: dict[str, dict[str, Any]] = {}
        self.covered: dict[str, str] = {}  # The digests of the source files that the task's fingerprint accounts for.
        self.on_load: list[Callable[[str], None]] = []  # Each is told the name of every module that is loaded.
        # The processes that a task starts append their observations to this file.
        self.children_notes = ""
        self._task_pid = 0
        self._imported_sources: frozenset[str] = frozenset()  # The project's files that the build file imported.
        self._project_modules = {MAIN}  # The names of those that are loaded.
        self.is_calling = phase == TASK  # A task's function is running, and not a job of Ensue's own.
        self.unpickled: set[str] = set()  # The names that pickle has looked up for that function, as "module:qualname".
        self._watched_module = module_access.watching_class(self._taken)
        self.modules = Modules(site.root, self._read_source, self.quietly)
        self.environ = EnvironWatcher(job.caller, self.note, self.modules.owns)
        self._hook = cast(Any, sys.modules["_ensue_hook"])
        self._auditor: Any = None
        if not job.traced:
            from ensue.trace.audit import Auditor

            self._auditor = Auditor()
            self._hook.tell = self._auditor.tell
            self.audit(job)
        current.hosted, current.root = True, site.root
        current.quietly, current.project_refs = self._quietly_if_noted, self.project_refs
        self.modules.install()
        self._watch_imports()
        self._watch_getcwd()
        self._excuse_tracebacks()
        self.enter(phase)

    def audit(self, job: Job) -> None:
        """Where nothing is traced, start recording a job through Python's audit hooks."""
        if self._auditor:
            from ensue.execute.guard import Recorders

            self._auditor.recorder = None
            temporary = job.env.get("TMPDIR", self.temporary)
            self._auditor.recorder, self._guard = Recorders(self.site, temporary).start(job, [])

    def tell(self, text: str) -> None:
        """Send a message to the recorder: see `Recorder.mark`."""
        self._hook.tell(text)

    def tell_end(self) -> None:
        """Let the tracer go on without waiting for this process, which must end at once."""
        self.tell("e")

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            self.phase = phase
            self.tell("b" + phase)

    def note(self, key: str, state: str | None) -> None:
        seen = self.observed.setdefault(self.phase, {})
        if key in seen:
            return
        seen[key] = state
        if self._is_child():
            with contextlib.suppress(OSError):  # The task has ended, and its folder is gone.
                descriptor = os.open(self.children_notes, frames.APPEND, 0o600)
                os.write(descriptor, frames.frame((key, state)))
                os.close(descriptor)

    def _is_child(self) -> bool:
        return bool(self.children_notes) and os.getpid() != self._task_pid

    def quietly(self, action: Callable[[], T]) -> T:
        """Do something whose files do not count."""
        self.tell("q")
        try:
            return action()
        finally:
            self.tell("u")

    def _quietly_if_noted(self, action: Callable[[], T]) -> T:
        """`glob` and its like keep their own notes, which a task's child process cannot hand back."""
        return action() if current.running and self._is_child() else self.quietly(action)

    @contextlib.contextmanager
    def _during(self, phase: str) -> Iterator[None]:
        before = self.phase
        if before in (LIBRARY, IMPORT):
            self.enter(phase)
        try:
            yield
        finally:
            self.enter(before)

    def _read_source(self, path: str) -> bytes:
        def read() -> bytes:
            with open(path, "rb") as file:
                return file.read()

        if path in self.covered:
            source = self.quietly(read)
            if of_bytes(source) == self.covered[path]:
                return source
        with self._during(PLAN):
            return read()

    def is_project_module(self, spec: Any) -> bool:
        if spec is None:
            return False
        places = [spec.origin] if spec.origin else [f"{one}/_.py" for one in spec.submodule_search_locations or ()]
        return any(self.modules.owns(place) for place in places if place.startswith("/"))

    def project_refs(self, refs: tuple[str, ...]) -> tuple[str, ...]:
        """Of some names like "module:qualname", return those of the project's code or of the script's."""
        return tuple(ref for ref in refs if self._is_project_name(ref.partition(":")[0]))

    def _is_project_name(self, module: str) -> bool:
        return module == "__main__" or self.is_project_module(getattr(sys.modules.get(module), "__spec__", None))

    def _watch_imports(self) -> None:
        bootstrap: Any = sys.modules["_frozen_importlib"]
        find, load = bootstrap._find_spec, bootstrap._load_unlocked

        def find_spec(*args: Any) -> Any:
            spec = find(*args)
            if self.phase != TASK:
                self.tell("k" + (PLAN if self.is_project_module(spec) else LIBRARY))
            return spec

        def load_module(spec: Any) -> Any:
            is_ours = self.is_project_module(spec)
            if is_ours:
                self._project_modules.add(spec.name)
            with self._during(IMPORT if is_ours else LIBRARY):
                module = load(spec)
            for listener in self.on_load:
                listener(spec.name)
            return module

        bootstrap._find_spec, bootstrap._load_unlocked = find_spec, load_module

    def watch_lookups(self) -> None:
        """Note the project's modules that a library imports by name, as for a class that a data file names.

        No fingerprint can foresee those. One that is not loaded yet counts by its file, which will be read.
        """
        bootstrap: Any = sys.modules["_frozen_importlib"]
        import_statement, import_by_name = builtins.__import__, bootstrap._gcd_import

        def gcd_import(name: str, package: Any = None, level: int = 0) -> Any:
            if name in self._project_modules and not level and self.is_calling:
                self.note(f"{CODE}{name}:", None)
            return import_by_name(name, package, level)

        def noting(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            # C code, such as pickle's, passes an empty list.
            if name in self._project_modules and not level and fromlist != [] and self.is_calling:
                caller = sys._getframe(1)
                if self._is_library_code(caller.f_code.co_filename, str(caller.f_globals.get("__name__"))):
                    self.note(f"{CODE}{name}:", None)
            return import_statement(name, globals, locals, fromlist, level)

        builtins.__import__, bootstrap._gcd_import = noting, gcd_import

    def watch_modules(self) -> None:
        """Note what libraries take from the project's loaded modules. Call this in the task's own process."""
        for name in self._project_modules:
            if type(sys.modules.get(name)) is ModuleType:
                sys.modules[name].__class__ = self._watched_module

    def _taken(self, frame: Any, module: str, name: str) -> bool:
        path, asker = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if self._is_library_code(path, asker):
            self.note(f"{CODE}{module}:{name}", None)
            return True
        # A fingerprint has followed the project's own lookups, but not those of Ensue or of a pickler.
        return asker == "__main__" or path in self.covered or path in self._imported_sources

    def _is_library_code(self, path: str, module: str) -> bool:
        """Tell whether no fingerprint has followed a file's imports. That also holds for a generated module."""
        if module == "__main__" or any(part in _PICKLERS for part in module.split(".")):
            return False
        is_followed = path in self.covered or path in self._imported_sources
        return not is_followed and not path.startswith(paths.PACKAGE + "/")

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "pickle.find_class" and self.is_calling:
            self.unpickled.add(f"{args[0]}:{args[1]}")

    def _watch_getcwd(self) -> None:
        """Note when the project's code asks where it is, with `os.getcwd` or `Path.cwd`."""
        getcwd = os.getcwd

        @functools.wraps(getcwd)
        def noting() -> str:
            asker: Any = sys._getframe(1)
            is_explicit = not asker.f_globals.get("__name__", "").startswith("pathlib")
            while asker and asker.f_globals.get("__name__", "").startswith("pathlib"):
                is_explicit |= asker.f_code.co_name == "cwd"
                asker = asker.f_back
            source = asker.f_code.co_filename if asker else ""
            if is_explicit and os.path.isabs(source) and self.modules.owns(source):
                self.note(observations.PLACE_ASKED, "")
            return getcwd()

        noting.__module__ = "os"  # Pickle must find it under its name.
        os.getcwd = noting

    def _excuse_tracebacks(self) -> None:
        """A warning or a look at the stack reads the project's source, which must not make its comments count."""

        def muted(function: Any, is_excused: Callable[[Any], bool]) -> Any:
            @functools.wraps(function)
            def call(*args: Any, **options: Any) -> Any:
                if args and not is_excused(args[0]):
                    return function(*args, **options)
                return self.quietly(lambda: function(*args, **options))

            return call

        source_lines = inspect.getsourcelines

        @functools.wraps(source_lines)
        def counted(target: Any) -> Any:
            found = source_lines(target)
            path = inspect.getsourcefile(inspect.unwrap(target))
            if self.phase == TASK and path in self.modules.sources:
                open(str(path), "rb").close()  # The task asked for the text itself.
            return found

        for name in ("updatecache", "checkcache"):
            setattr(linecache, name, muted(getattr(linecache, name), self.modules.sources.__contains__))
        for name in ("getsourcefile", "getmodule"):
            setattr(inspect, name, muted(getattr(inspect, name), lambda _: True))
        inspect.getsourcelines = counted  # type: ignore[assignment]

    def expect_tasks(self) -> None:
        """Call this once the build file has been imported."""
        self._imported_sources = frozenset(self.modules.sources)
        sys.addaudithook(self._on_event)

    def enter_task(self, job: Job, children_notes: str) -> None:
        root = self.site.root.rstrip("/")
        self.covered = {path if path[0] == "/" else f"{root}/{path}": digest for path, digest in job.covered.items()}
        self.enter(TASK)
        current.running, current.cache_dir, current.secrets = True, self.site.cache_dir, job.secrets
        self.children_notes, self._task_pid = children_notes, os.getpid()

    def _take_children_notes(self) -> None:
        for key, state in frames.read(self.children_notes):
            if not key.startswith(observations.VARIABLE) or self._is_callers_variable(
                key.removeprefix(observations.VARIABLE), state
            ):
                self.note(key, state)

    def _is_callers_variable(self, name: str, state: str | None) -> bool:
        """A child process cannot tell the caller's variables from those that the task or its pool has set."""
        return state == variables.state_of(self.environ.caller.get(name))

    def findings(self) -> Reply:
        """Return the part of a reply that says what was observed."""
        if self.children_notes and os.access(self.children_notes, os.F_OK):
            self._take_children_notes()
        for key, state in current.observed.items():
            self.observed.setdefault(TASK if current.running else PLAN, {})[key] = state
        current.observed = {}
        found: Reply = {"observed": self.observed}
        self.observed = {}
        if self._auditor:
            recorder, self._auditor.recorder = self._auditor.recorder, None
            os.chdir(self.site.root)
            found["audit"] = self._guard.findings(recorder)
        return found
