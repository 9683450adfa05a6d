"""Loads the stored plan if all that it rests on is unchanged, and otherwise has the frontend make a new one."""

import contextlib
import os
import sys
from typing import NamedTuple, Protocol

from ensue import __version__, observations, paths, settings, variables
from ensue.errors import Mistake
from ensue.fingerprint import signature
from ensue.fingerprint.digest import of_data
from ensue.formats import frames
from ensue.formats.table import Table
from ensue.frontends.preloaded import Preloaded
from ensue.observe.tokens import Tokens
from ensue.observe.variables import Reach, VariableCheck
from ensue.observe.view import Consulted, View
from ensue.plan.stored import FORMAT, PLANS, Basis, Plan
from ensue.records import Observed

_TRIES = 3  # A `glob` may find a file that a task turns out to declare.
_MOST_KEPT = 24
_INSTALLED = ("//env/", "//python/")  # Thousands of a plan's paths start so, and no task's output does.


class Planning(NamedTuple):
    """What a frontend touched while it made a plan."""

    tokens: Tokens
    error: str = ""  # If it failed.
    is_complete: bool = True  # The tokens are all that the plan rests on.
    read_as_data: tuple[str, ...] = ()  # The files that its own code read. No task of the plan may make one.
    stayed_inside: bool = False  # It is known to have written nothing outside the project.


class Frontend(Protocol):
    def identity(self) -> object:
        """Return builtins that tell this plan from others in the project, such as its parameters."""

    def make_plan(self, path: str) -> Planning:
        """Write a plan to a file, with `plan.stored.write_plan`."""

    def check_request(self, plan: Plan) -> None:
        """Raise Mistake if the caller has asked for something that this plan does not have."""


class PlanLoader:
    def __init__(self, frontend: Frontend, variable_check: VariableCheck, preloaded: Preloaded) -> None:
        self._frontend, self._variables, self._preloaded = frontend, variable_check, preloaded
        self._observer, self._project = variable_check.observer, variable_check.observer.project
        self.consulted: Consulted | None = None  # What the plan rests on; None if a certificate has vouched for it.
        self.is_new = False  # It was made without any history, so nothing said which files tasks make.
        self.failed_on: Observed | None = None  # What the frontend had observed, if it failed.

    @property
    def path(self) -> str:
        which = __version__, FORMAT, sys.executable, sys.version, self._project.settings.ignore
        return f"{PLANS}/{of_data((which, self._frontend.identity()))[:24]}"

    def load(self, vouched: str = "") -> None:
        """Give the project its graph. `vouched` is the stamp of a plan that a certificate has just found unchanged."""
        if not self.load_stored(vouched):
            for _ in range(_TRIES):
                if self._make():
                    break
        self._frontend.check_request(self._project.graph.plan)

    def load_stored(self, vouched: str = "") -> bool:
        """Use the stored plan, and tell whether it is current. One that is not still says which files tasks make."""
        plan = self._preloaded.plan(self.path) or Plan.read(self.path)
        if not plan or not plan.table or not (plan.basis.stamp == vouched or plan.table.is_whole()):
            return False
        self._project.use(plan)
        return plan.basis.stamp == vouched or self.is_current()

    def _new_view(self) -> View:
        view = self._observer.view(None)
        self.consulted = view.consulted
        for name in settings.FILES:
            view.look(name)
        return view

    def is_current(self) -> bool:
        """Check all that the plan in use rests on."""
        view, basis = self._new_view(), self._project.graph.plan.basis
        view.consulted.paths[self.path] = signature.of_path(self.path)
        observed = basis.observed
        if not self._observer.holds(view, observed):
            return False
        differing = variables.differing(basis.environment, self._variables.snapshot)
        return differing.isdisjoint(self._counting(view, observed, differing))

    def is_outdated_by_tasks(self) -> bool:
        """Tell whether the plan rests on something that tasks make, and that has changed since it was made."""
        view, ownership = self._observer.view(None), self._project.ownership
        producers, observed = self._project.graph.producers, self._project.graph.plan.basis.observed
        for key in observed:
            if key.startswith(_INSTALLED, 1):
                continue
            path = observations.path_in(key)
            if key[0] == observations.GLOB:
                is_about_outputs = self.is_new
            elif key[0] == observations.LISTED and paths.inside(path):
                self._project.files.listing(path, again=True)
                children = (paths.child(path, entry.rstrip("/")) for entry in view.listing(path) or ())
                is_about_outputs = any(ownership.producer(child) or child in producers.above for child in children)
            else:
                is_about_outputs = key[0] in observations.OF_FILES and bool(
                    ownership.producer(path) or path in producers.above
                )
            if is_about_outputs and not self._observer.holds(view, {key: observed[key]}):
                return True
        return False

    def _counting(self, view: View, observed: Observed, differing: set[str]) -> set[str]:
        """Python's lookups are observed one by one, so the project's modules are searched only if it saw them all."""
        names = self._variables.varying | differing
        if not names:
            return set()
        modules = [key[1:] for key in observed if key[0] == observations.READ and _is_own_module(key[1:])]
        others = {key: state for key, state in observed.items() if not _is_own_module(key[1:])}
        # What is found in a set is remembered, so the libraries' files are not searched again after each edit.
        outside = {key: others.pop(key) for key in list(others) if key[0] in observations.OF_FILES and key[1] == "/"}
        sets = (self._project.history.intern(outside),)
        return self._variables.counting(view, Reach(others, sets, modules=modules), names)

    def _make(self) -> bool:
        """Make a plan, and tell whether nothing changed meanwhile."""
        project, draft = self._project, self._project.scratch("plan")
        self.is_new = not project.history.owners
        planning = self._frontend.make_plan(os.path.abspath(draft))
        project.forget(only_inside=planning.stayed_inside)
        if not planning.error:
            project.use(Plan(Table(draft), Basis(os.urandom(8).hex(), {}, self._variables.snapshot), [], self.path))
        view, basis = self._new_view(), project.graph.plan.basis
        changed: list[str] = []
        observed = self._observer.probe.observe(view, planning.tokens, changed)
        if changed or not planning.is_complete:
            observed[observations.NEVER_HOLDS] = ""
        error = planning.error or self._read_of_an_output(planning)
        if error:
            self.failed_on = observed
            raise Mistake(error)
        self._counting(view, observed, set())
        basis.observed.update(observed)
        with open(draft, "ab") as file:
            file.write(frames.frame(tuple(basis)))
        os.makedirs(PLANS, exist_ok=True)
        os.replace(draft, self.path)
        view.consulted.paths[self.path] = signature.of_path(self.path)
        keep_newest(PLANS)
        return not changed

    def _read_of_an_output(self, planning: Planning) -> str:
        declared = self._project.graph.producers.files if planning.read_as_data else {}
        for path in planning.read_as_data:
            if path in declared:
                return (
                    f"the build file reads {path}, which '{declared[path]}' makes, so its plan would rest on an old "
                    "result; read that file in a task, which may return further tasks"
                )
        return ""


def _is_own_module(path: str) -> bool:
    return path.endswith(".py") and paths.inside(path)


def keep_newest(folder: str) -> None:
    names = os.listdir(folder)
    if len(names) > _MOST_KEPT:
        with contextlib.suppress(OSError):
            for path in sorted((f"{folder}/{name}" for name in names), key=os.path.getmtime)[:-_MOST_KEPT]:
                os.unlink(path)
