"""All that is known about a task before it runs. Its digest is the key, and the difference of two gives the reasons."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from ensue import observations, paths, variables
from ensue.errors import Mistake, suggestion
from ensue.fingerprint import states
from ensue.fingerprint.digest import of_data
from ensue.fingerprint.states import FOLDER, MISSING, SPECIAL, UNREADABLE
from ensue.formats import labels
from ensue.frontends.hosts import Hosts
from ensue.observe.kinds import change_between
from ensue.observe.observer import Observer
from ensue.observe.view import View
from ensue.plan.graph import Graph
from ensue.plan.task import Task
from ensue.reasons import Reason, Why
from ensue.records import Key, Manifest, Observed
from ensue.spec import Command, Function

# The first release had these in every key. They now count only for a task that can have read them.
RELEASED_IN_EVERY_KEY = frozenset(
    """CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH PKG_CONFIG_PATH PYTHONHOME CONDA_PREFIX JAVA_HOME GOROOT
    CUDA_HOME SDKROOT XDG_CONFIG_HOME PYENV_VERSION RUSTUP_HOME RUSTUP_TOOLCHAIN CARGO_HOME""".split()
)
_DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb")
_PYTHON = sys.version.partition(" ")[0]


def key_of(manifest: Manifest) -> Key:
    # The tag keeps later formats from colliding with this one.
    return Key(of_data(("task/1", sorted(manifest.items()))))


def inputs_of(task: Task, graph: Graph, root: str) -> Iterator[tuple[str, str, bool]]:
    """Yield the leaf and path of each file or folder that a task is given, and whether it must exist."""
    for leaf, path in task.spec.inputs:
        yield leaf, path, not task.spec.options.lenient
    for leaf, need in graph.arguments_of(task) if task.spec.needs else ():
        result = need.final_result
        if result.value:
            yield from ((leaf, paths.normal(path, root), False) for path in result.value.paths)
        else:
            yield from ((leaf, output.path, False) for output in result.outputs)


def missing_input(task: Task, leaf: str, path: str, view: View) -> Mistake:
    subject = f"{task.spec.where}: {path}, the input {leaf} of '{task.name}',"
    if os.path.islink(path):
        return Mistake(f"{subject} is a link that leads nowhere; mend or remove it")
    assert view.project
    folder = os.path.dirname(path) or "."
    near = [paths.child(folder, name.rstrip("/")) for name in (view.files.listing(folder)[1] or ())[:5000]]
    hint = suggestion(path, [*near, *list(view.project.graph.producers.files)[:5000]])
    return Mistake(f"{subject} does not exist and no task makes it.{hint or ' Create it, or declare it with out().'}")


def state_sharers(task: Task, graph: Graph, path: str) -> list[Task]:
    """Return the tasks before this one that name the same state. It builds on what they leave there."""
    return [graph[name] for name in graph.producers.state.get(path, ()) if graph.is_upstream(name, task)]


class Manifests:
    """Makes the manifests of tasks that run on one machine."""

    def __init__(self, observer: Observer, hosts: Hosts) -> None:
        self._observer, self._probe, self._project, self._hosts = observer, observer.probe, observer.project, hosts

    def is_traced(self, task: Task) -> bool:
        return task.spec.options.trace and not self._probe.untraced_because()

    @cached_property
    def _common_set(self) -> str:
        """This stands for the variables in every key, so that each task need not list them in the certificate."""
        environment = self._probe.machine.environment
        names = variables.IN_EVERY_KEY | RELEASED_IN_EVERY_KEY
        observed = {observations.VARIABLE + name: variables.state_of(environment.get(name)) for name in names}
        return self._project.history.intern(observed)

    def _variable_labels(self, names: frozenset[str]) -> Manifest:
        machine, found = self._probe.machine, {}
        for name in names.intersection(machine.environment):
            parts = machine.environment[name].split(os.pathsep)
            portable = [machine.places.portable(os.path.normpath(one)) if one[:1] == "/" else one for one in parts]
            found[labels.of_variable(name)] = variables.state_of(os.pathsep.join(portable))
        return found

    @cached_property
    def _common(self) -> Manifest:
        return {**self._variable_labels(variables.IN_EVERY_KEY), labels.PLATFORM: self._probe.platform}

    @cached_property
    def _released(self) -> Manifest:
        return self._variable_labels(RELEASED_IN_EVERY_KEY)

    def released_key(self, manifest: Manifest) -> Key | None:
        """Return the key that the first release gave this work, if that is another."""
        return key_of({**self._released, **manifest}) if self._released else None

    def of(self, task: Task, view: View) -> Manifest:
        spec = task.spec
        # Inside a traced task, only results that were traced by themselves can be used.
        is_traced = self.is_traced(task) or (spec.options.trace and self._probe.is_nested())
        found = {**spec.fixed, **self._common, labels.TRACING: "on" if is_traced else "off"}
        view.consulted.sets.add(self._common_set)
        if isinstance(spec.action, Function):
            found[labels.PYTHON] = _PYTHON
            for reference in (spec.action.reference, *("=" + ref for ref in spec.refs)):
                found |= self._code(reference, view)
        if spec.needs:
            self._add_results(task, view, found)
        self._add_inputs(task, view, found, is_traced)
        for path in spec.options.state:
            if sharers := state_sharers(task, self._project.graph, path):
                found[labels.of_state(path)] = of_data(sorted(one.final_result.trace_digest for one in sharers))[:32]
        text = spec.action.text if isinstance(spec.action, Command) else ""
        if spec.variables or spec.options.env or "$" in text or view.ignore_patterns():
            self._add_variables(task, view, found, text)
        if spec.traits.cpu_features or "=native" in text:
            found[labels.PROCESSOR] = self._probe.processor()
        if spec.traits.device:
            view.variable("CUDA_VISIBLE_DEVICES")
            found[labels.DEVICE] = self._probe.device()
        return found

    def _code(self, reference: str | bytes, view: View) -> Manifest:
        parts = self._hosts.code(reference).parts
        if digest := self._hosts.rests_on(reference):
            view.consulted.sets.add(digest)
        return parts

    def _add_results(self, task: Task, view: View, found: Manifest) -> None:
        for leaf, need in self._project.graph.arguments_of(task):
            result = need.final_result
            if result.value:
                found[labels.of_argument(leaf)] = result.value.digest[:32]
                for ref in result.value.refs:
                    found |= self._code("=" + ref, view)
            elif len(result.outputs) > 1:
                found[labels.of_argument(leaf)] = of_data([(one.leaf, one.path) for one in result.outputs])[:32]

    def _add_inputs(self, task: Task, view: View, found: Manifest, is_traced: bool) -> None:
        for leaf, path, is_required in inputs_of(task, self._project.graph, self._project.root):
            state = view.content(path)
            if state == FOLDER:
                state = states.of_tree(self._project.history.intern(view.tree(path)))
            elif is_required and state == MISSING:
                raise missing_input(task, leaf, path, view)
            elif is_required and state in (SPECIAL, UNREADABLE) and path != os.devnull:
                raise Mistake(
                    f"{task.spec.where}: the input {path} is not a file that can be read; "
                    "check its kind and permissions"
                )
            found[labels.of_input(leaf, path)] = state
            for journal in (path + "-wal", path + ".wal") if not is_traced and path.endswith(_DATABASES) else ():
                if states.digest_in(view.content(journal)) not in (MISSING, states.EMPTY_FILE):
                    found[labels.of_input(leaf, journal)] = view.content(journal)

    def _add_variables(self, task: Task, view: View, found: Manifest, text: str) -> None:
        spec, options = task.spec, task.spec.options
        exempt = {one.name for one in spec.variables if one.secret}.union(options.set_variables)
        if options.gpus is not None:
            exempt.add("CUDA_VISIBLE_DEVICES")
        in_text = mentioned_variables(text)
        for name in (*in_text, *self._listed(options.counted_variables, view)):
            if (
                name in exempt
                or name in variables.SET_FOR_EACH_TASK
                or (name in in_text and variables.never_counts(name))
            ):
                continue
            value = view.variable(name)
            # An unset variable has no label where the first release gave it none, so that its keys stay valid.
            had_label = name != "PYTHONHASHSEED" and (name in in_text or not variables.says_where_or_who(name))
            if value is not None or had_label:
                found[labels.of_variable(name)] = variables.state_of(value)
        for leaf, name, default, is_secret in spec.variables:
            if not is_secret and name not in exempt.difference(options.set_variables):
                value = view.variable(name)
                found[labels.of_variable(name, leaf)] = variables.state_of(default if value is None else value)
        if any(pattern[0] == "$" for pattern in view.ignore_patterns()):
            for label in [one for one in found if labels.variable_in(one)]:
                if view.ignores_variable(labels.variable_in(label)):
                    del found[label]
        if configured := [one for one in view.ignore_patterns() if one not in options.ignore]:
            found[labels.IGNORE] = of_data(configured)[:32]

    def _listed(self, names_and_patterns: list[str], view: View) -> list[str]:
        found = []
        for name in names_and_patterns:
            found += (view.variable(name) or "").split() if variables.is_pattern(name) else [name]
        return found


def mentioned_variables(text: str) -> tuple[str, ...]:
    if "$" not in text:
        return ()
    from ensue.execute.shell import mentioned

    return mentioned(text)


def differing_labels(old: Manifest, new: Manifest) -> list[str]:
    return sorted({label for label, _ in old.items() ^ new.items()})


def changes(old: Manifest, new: Manifest, find_set: Callable[[str], Observed | None]) -> Iterator[Reason]:
    """Describe how two manifests differ."""
    differing = differing_labels(old, new)
    if len(differing) > 1 and labels.STRUCTURE in differing:
        differing.remove(labels.STRUCTURE)
    # A file added to a list renumbers those after it, which is not news.
    old_files, new_files = _files_in(old), _files_in(new)
    news = [
        label
        for label in differing
        if not labels.is_input(label) or old_files.get(labels.input_in(label)) != new_files.get(labels.input_in(label))
    ]
    for label in news or differing:
        before, now = old.get(label), new.get(label)
        if news and labels.is_input(label):
            if now is None and labels.input_in(label) in new_files:
                continue
            before = old_files.get(labels.input_in(label))
        if before is None or now is None:
            yield Reason(Why.ADDED if before is None else Why.REMOVED, label)
        elif states.tree_in(before) and states.tree_in(now) and (was := find_set(states.tree_in(before))) is not None:
            yield from _tree_changes(label, was, find_set(states.tree_in(now)) or {})
        elif leaf := labels.argument_in(label):
            yield Reason(Why.ARGUMENT_CHANGED, leaf)
        else:
            yield Reason(Why.CHANGED, label)


def _files_in(manifest: Manifest) -> dict[tuple[str, str], str]:
    return {labels.input_in(label): state for label, state in manifest.items() if labels.is_input(label)}


def _tree_changes(label: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Reason]:
    for path in sorted({path for path, _ in old.items() ^ new.items()}):
        change = Reason(change_between(old.get(path, MISSING), new.get(path, MISSING)), path)
        yield Reason(Why.IN_FOLDER, str(change), label)
