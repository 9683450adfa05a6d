"""What the commands that work on a project have in common."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ensue import paths, settings
from ensue.certificate.check import Check
from ensue.cli.flags import Call
from ensue.engine.events import Dependencies, Listener, Request
from ensue.errors import Mistake
from ensue.frontends.hosts import Source
from ensue.frontends.preloaded import NothingPreloaded, Preloaded
from ensue.settings import Settings

if TYPE_CHECKING:  # A question about past runs needs no engine, and does not pay for importing it.
    from ensue.engine.build import Build, Parts
    from ensue.engine.foreground import Services


def enter_project() -> None:
    here = os.getcwd()
    root = paths.find_top(here)
    if root is None:
        raise Mistake(f"there is no {paths.BUILD_FILE} in {here} or above it; `ensue init` writes a starter")
    os.chdir(root)


def _enter_scripts_project() -> bool:
    """Scripts and notebooks need no build file, so the record of their runs marks their project."""
    here = os.getcwd()
    for folder in (here, *paths.parents(here)):
        if os.path.isfile(f"{folder}/{paths.BUILD_FILE}"):
            break
        if os.path.isdir(f"{folder}/{paths.RUNS}"):
            os.chdir(folder)
            return True
    return False


def build_for(chosen: Settings, request: Request, listener: Listener, parts: Parts) -> Build:
    from ensue.cli.display import Display
    from ensue.engine.build import Build

    if chosen.cluster:
        from ensue.cluster import executor_for

        if chosen.shared_disk is None:
            chosen = chosen._replace(shared_disk=chosen.cluster == settings.SLURM)
        parts = parts._replace(remote=executor_for(chosen.cluster))
    build = Build(chosen, request, listener, parts)
    if isinstance(listener, Display):
        listener.project = build.project
    return build


class Invocation:
    """One call of such a command. Making it moves to the project's root."""

    def __init__(self, call: Call, check: Check | None, preloaded: Preloaded | None) -> None:
        self.flags, self.check, self.preloaded = call.flags, check, preloaded or NothingPreloaded()
        self._here = os.getcwd()
        if not (call.asks_about_the_past and _enter_scripts_project()):
            enter_project()
        self.identity = call.identity(self._here) if call.is_plain else b""  # It names the call's certificate.
        self._passed_on = tuple(call.passed_on)
        self.words = call.words
        self.targets: list[str] = []
        self.params: dict[str, Any] = {}
        for word in call.words:
            name, is_pair, value = word.partition("=")
            # A name such as `fit[rate=1]` or an output such as `runs/rate=1.csv` is not a parameter.
            if is_pair and name and not set(name) & set("[/*?"):
                self.params[name] = value
            else:
                self.targets.append(word)
        folder = os.path.relpath(paths.find_root(self._here) or ".")
        if call.command == "clean" and not self.targets and not self.flags and folder in paths.included_by("."):
            self.targets = [f"{folder}/*"]  # A sub-project cleans only what is its own.

    def path(self, flag: str) -> str:
        """Return the absolute form of a flag's path; or nothing, if the flag was not given."""
        return os.path.normpath(os.path.join(self._here, self.flags[flag])) if flag in self.flags else ""

    def request(self, **more: Any) -> Request:
        fields = {"keep_going": "keep_going" in self.flags, "here": os.path.relpath(self._here), **more}
        return Request(tuple(self.targets), self._source(), words=self._passed_on, **fields)

    def _source(self) -> Source:
        """A parameter on the command line overrides that of `--params`, with all its keys."""
        if "params" not in self.flags:
            return Source(self.params)
        from ensue.graph.params import read_file

        from_file = {
            name: value
            for name, value in read_file(os.path.relpath(self.path("params"))).items()
            if not any(name == given or name.startswith(given + ".") for given in self.params)
        }
        quoted = tuple(name for name, value in from_file.items() if isinstance(value, str))
        return Source(from_file | self.params, quoted=quoted)

    def settings(self) -> Settings:
        """The flags that were given override the settings."""
        found = settings.load(os.getcwd())
        jobs = self.flags.get("jobs", "0")
        if not jobs.isdecimal():
            raise Mistake(f"-j takes a number of cores, not '{jobs}'")
        return found._replace(jobs=int(jobs) or found.jobs, cluster=self.flags.get("cluster", found.cluster))

    def build(
        self,
        request: Request,
        listener: Listener,
        dependencies: Dependencies | None = None,
        services: Services | None = None,
    ) -> Build:
        return build_for(self.settings(), request, listener, self.parts(dependencies)._replace(services=services))

    def parts(self, dependencies: Dependencies | None = None) -> Parts:
        """A project without a build file of Ensue's is a folder that `ensue-ninja` has built."""
        from ensue.engine.build import Parts

        parts = Parts(preloaded=self.preloaded, dependencies=dependencies)
        if os.path.isfile(paths.BUILD_FILE):
            return parts
        from ensue.ninja.frontend import with_last_build_file

        return with_last_build_file(parts)
