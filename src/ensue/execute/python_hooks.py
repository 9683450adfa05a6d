"""Observes from inside the interpreter what no tracer can tell apart: whose import a read belongs to, and variables.

While the build file is imported, each observation falls in a phase:

    library   made while a library loads: counts for the plan and for every function
    plan      the project's source: counts for the plan; functions count code by their fingerprints
    import    made by the project's code: counts for the plan, and for functions that may see its effect
"""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
from collections.abc import Callable
from typing import Any, cast

from ensue.execute.environ import EnvironWatcher
from ensue.execute.job import Job, Site
from ensue.fingerprint.code import Modules
from ensue.fingerprint.digest import of_bytes
from ensue.graph.context import current

# Generators whose state a fork would either copy to every task or, for `random`, throw away.
_RANDOM = {"random": ("getstate", "setstate"), "numpy.random": ("get_state", "set_state")}


class PythonHooks:
    def __init__(self, site: Site, job: Job) -> None:
        self.site = site
        self.phase = "library"
        self.observed: dict[str, dict[str, Any]] = {}
        self.covered: dict[str, str] = {}
        self.modules = Modules(site.root, self._read_source)
        self.environ = EnvironWatcher(job.caller, self.note, self.modules.owns)
        self._hook = cast(Any, sys.modules["_ensue_hook"])
        self._seeds = {name: self._random_state(name) for name in _RANDOM if name in sys.modules}
        self._seeded: dict[str, Any] = {}
        self._auditor: Any = None
        if not job.traced:
            from ensue.trace.audit import Auditor

            self._auditor = Auditor()
            self._hook.tell = self._auditor.tell
            self._temporary = os.environ["TMPDIR"]
            self.audit(job)
        current.hosted, current.root = True, site.root
        current.quietly, current.project_refs = self.quietly, self.project_refs
        self.modules.install()
        self._watch_imports()
        self._excuse_tracebacks()
        self.enter("import")

    def audit(self, job: Job) -> None:
        if self._auditor:
            from ensue.execute.guard import Observer

            self._auditor.recorder = None
            self._auditor.recorder, self._guard = Observer(self.site, self._temporary).start(job, [])

    def tell(self, text: str) -> None:
        self._hook.tell(text)

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            self.phase = phase
            self.tell("b" + phase)

    def note(self, key: str, state: str | None) -> None:
        self.observed.setdefault(self.phase, {}).setdefault(key, state)

    def quietly(self, action: Callable[[], Any]) -> Any:
        self.tell("q")
        try:
            return action()
        finally:
            self.tell("u")

    def during(self, phase: str, action: Callable[[], Any]) -> Any:
        before = self.phase
        self.enter(phase if before != "task" else before)
        try:
            return action()
        finally:
            self.enter(before)

    def _read_source(self, path: str) -> bytes:
        def read() -> bytes:
            with open(path, "rb") as file:
                return file.read()

        source: bytes
        if path not in self.covered or of_bytes(source := self.quietly(read)) != self.covered[path]:
            source = self.during("plan", read)
        return source

    def _is_project(self, spec: Any) -> bool:
        places = [spec.origin] if spec.origin else [f"{one}/_.py" for one in spec.submodule_search_locations or ()]
        return any(self.modules.owns(place) for place in places if place.startswith("/"))

    def project_refs(self, refs: tuple[str, ...]) -> tuple[str, ...]:
        specs = ((ref, getattr(sys.modules.get(ref.partition(":")[0]), "__spec__", None)) for ref in refs)
        return tuple(ref for ref, spec in specs if spec and self._is_project(spec))

    def _watch_imports(self) -> None:
        bootstrap: Any = sys.modules["_frozen_importlib"]
        find, load, owns = bootstrap._find_spec, bootstrap._load_unlocked, self.modules.owns
        busy: list[str] = []

        def owns_quietly(path: str) -> bool:
            if busy or path in self.modules._owned:  # finding editable installs imports modules, and lists folders
                return self.modules._owned.get(path, False)
            busy.append(path)
            try:
                return bool(self.quietly(lambda: owns(path)))
            finally:
                busy.pop()

        def find_spec(*args: Any) -> Any:
            spec = find(*args)
            if self.phase != "task":
                self.tell("kplan" if spec and self._is_project(spec) else "klibrary")
            return spec

        def load_module(spec: Any) -> Any:
            module = self.during("import" if self._is_project(spec) else "library", lambda: load(spec))
            if spec.name in _RANDOM:
                self._seeds[spec.name] = self._random_state(spec.name)
            return module

        self.modules.owns = owns_quietly  # type: ignore[method-assign,assignment]
        bootstrap._find_spec, bootstrap._load_unlocked = find_spec, load_module

    def _excuse_tracebacks(self) -> None:
        """A warning or a look at the stack reads the project's source, which must not make its comments count."""

        def muted(function: Any, is_excused: Callable[[Any], bool]) -> Any:
            @functools.wraps(function)
            def call(*args: Any, **options: Any) -> Any:
                if args and not is_excused(args[0]):
                    return function(*args, **options)
                return self.quietly(lambda: function(*args, **options))

            return call

        @functools.wraps(source_lines := inspect.getsourcelines)
        def counted(target: Any) -> Any:
            found = source_lines(target)
            if self.phase == "task" and (path := inspect.getsourcefile(inspect.unwrap(target))) in self.modules.sources:
                open(str(path), "rb").close()  # the task asked for the text itself
            return found

        for name in ("updatecache", "checkcache"):
            setattr(linecache, name, muted(getattr(linecache, name), self.modules.sources.__contains__))
        for name in ("getsourcefile", "getmodule"):
            setattr(inspect, name, muted(getattr(inspect, name), lambda _: True))
        inspect.getsourcelines = counted  # type: ignore[assignment]

    @staticmethod
    def _random_state(name: str) -> str:
        state = getattr(sys.modules[name], _RANDOM[name][0])()
        return repr([list(part) if hasattr(part, "__len__") else part for part in state])

    def imported(self) -> None:
        self.tell("klibrary")
        if "jax" in sys.modules:  # its warning is for forks that go on to use it: see `findings`
            sys.modules["warnings"].filterwarnings("ignore", r"os\.fork\(\) was called", module=r"ensue\.execute")
        self._seeded = {
            name: getattr(sys.modules[name], _RANDOM[name][0])()
            for name, first in self._seeds.items()
            if self._random_state(name) != first
        }

    def enter_task(self, job: Job) -> None:
        self.enter("task")
        self.covered = {os.path.join(self.site.root, path): digest for path, digest in job.covered.items()}
        self.environ.enter_task(job.env, job.caller, job.secrets)
        current.running, current.cache_dir, current.secrets = True, self.site.cache_dir, job.secrets
        for name in self._seeds:  # a seed set at import holds in every task; without one, each draws its own numbers
            if name in self._seeded:
                getattr(sys.modules[name], _RANDOM[name][1])(self._seeded[name])
            elif name != "random":
                sys.modules[name].seed()

    def findings(self) -> dict[str, Any]:
        """Return the part of a reply that says what was observed."""
        for key, state in current.observed.items():
            self.observed.setdefault("task" if current.running else "plan", {})[key] = state
        current.observed = {}
        found: dict[str, Any] = {"observed": self.observed}
        self.observed = {}
        # XLA's thread pools do not survive a fork: whoever uses them next waits for ever.
        found["unforkable"] = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))
        if self._auditor:
            recorder, self._auditor.recorder = self._auditor.recorder, None
            os.chdir(self.site.root)
            found["audit"] = recorder.phases, recorder.written, self._guard.rescued(), recorder.usage()
        return found
