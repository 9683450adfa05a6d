"""The tasks of one run: those of the plan, decoded as they are needed, and those that tasks add."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from functools import cached_property, lru_cache

from ensue.errors import Mistake
from ensue.formats import codec
from ensue.graph.order import MAX_TASKS
from ensue.plan import validate
from ensue.plan.stored import Plan
from ensue.plan.task import Task
from ensue.spec import TaskSpec


class StaleExtension(Exception):
    """A task's stored result is lost, or refers to a task that the plan no longer has."""


class Graph:
    def __init__(self, plan: Plan, max_rounds: int, last_parent: Callable[[str], str | None]) -> None:
        """`last_parent` gives the task that added a name in an earlier run, or None if that name has never run."""
        self.plan, self._max_rounds, self._last_parent = plan, max_rounds, last_parent
        self._planned = plan.tasks
        self.loaded: dict[str, Task] = {}
        self.added_secrets: list[tuple[str, str]] = []  # As `Plan.secrets`, for the tasks that others have added.
        self._blobs: dict[str, bytes] = {}
        self._upstream: tuple[str, set[str]] = ("", set())  # The answer for the task that was last asked about.
        self._reload = lru_cache(maxsize=64)(lambda name: plan.task(name)[0])
        self.temporary: dict[str, str] = {}  # The task that makes each temporary output.
        self.temporary_in: dict[str, list[str]] = {}  # Their names by folder.
        self._add_temporary(plan.temporary)

    def _add_temporary(self, producers: dict[str, str]) -> None:
        self.temporary.update(producers)
        for path in producers:
            folder, _, name = path.rpartition("/")
            self.temporary_in.setdefault(folder or ".", []).append(name)

    @cached_property
    def names(self) -> dict[str, str]:
        """Each task's name by its ident."""
        return self.plan.take_names()

    @cached_property
    def producers(self) -> validate.Producers:
        return self.plan.take_producers()

    def __contains__(self, name: str) -> bool:
        return name in self._planned or name in self.loaded

    def __getitem__(self, name: str) -> Task:
        task = self.loaded.get(name)
        if task is None:
            task = self.loaded[name] = Task(*self.plan.task(name), reload=self._reload)
        return task

    def arguments_of(self, task: Task) -> list[tuple[str, Task]]:
        """Return the leaf and the task of each handle among a task's arguments."""
        return [(leaf, self[self.names[ident]]) for leaf, ident in task.spec.needs]

    def blob(self, digest: str) -> bytes:
        return self._blobs.get(digest) or self.plan.blob(digest)

    def is_upstream(self, name: str, task: Task) -> bool:
        """Tell whether the named task surely finishes before this one starts."""
        if name in task.needs:
            return True
        if self._upstream[0] != task.name:
            self._upstream = task.name, self._all_upstream(task)
        return name != task.name and name in self._upstream[1]

    def _all_upstream(self, task: Task) -> set[str]:
        seen, todo = {task.name}, [task]
        ancestors: set[str] = set()
        while todo:
            one = todo.pop()
            earlier = list(one.needs)
            if one.returned and one is not task:
                earlier.append(one.returned)
            # A task is added only after its parent has run, and so after all that the parent needed.
            parent = one.parent
            while parent and parent not in ancestors:
                ancestors.add(parent)
                earlier += self[parent].needs
                parent = self[parent].parent
            todo += [self[name] for name in earlier if name not in seen]
            seen.update(earlier)
        return seen | ancestors

    def extend(self, parent: Task, data: bytes) -> Task:
        """Add the tasks that a task returned, and return the one whose result it stands for."""
        goal, rows, full_names, blobs = marshal.loads(data)
        if parent.depth >= self._max_rounds:
            raise Mistake(
                f"tasks have returned further tasks {self._max_rounds:,} times over, so this loop may never end; "
                "fix its condition, or raise the setting max_rounds"
            )
        if len(self.loaded) + len(rows) > MAX_TASKS:
            raise Mistake(f"the graph has grown past {MAX_TASKS:,} tasks; fix the recursion, or give each more work")
        specs = [spec for spec in map(codec.decode_spec, rows) if spec.ident not in self.names]
        self._check_references(goal, specs)
        added: dict[str, TaskSpec] = {}
        for spec in specs:
            name = self._name(spec, full_names[spec.ident], parent, added)
            added[name] = spec._replace(name=name)
            self.producers.add(added[name], lambda other: (added.get(other) or self[other].spec).where)
        self.names.update({spec.ident: name for name, spec in added.items()})
        renamed = {spec.name: self.names[spec.ident] for spec in specs}
        for name, spec in added.items():
            if spec.traits.reports:
                reports = [renamed.get(one, one) for one in spec.traits.reports]
                spec = spec._replace(traits=spec.traits._replace(reports=reports))
            self.loaded[name] = Task(spec, validate.needs_of(spec, self.names, self.producers), [], parent)
            self._add_temporary({output.path: name for output in spec.outputs if output.temporary})
            for one in spec.variables:
                if one.secret and (one.name, one.default or "") not in self.added_secrets:
                    self.added_secrets.append((one.name, one.default or ""))
        self._blobs.update(blobs)
        return self[self.names[goal]]

    def _check_references(self, goal: str, specs: list[TaskSpec]) -> None:
        wanted = {goal}
        for spec in specs:
            wanted.update([ident for _, ident in spec.needs], spec.options.after)
        if not all(ident in self.names for ident in wanted - {spec.ident for spec in specs}):
            raise StaleExtension

    def _name(self, spec: TaskSpec, full_name: str, parent: Task, added: dict[str, TaskSpec]) -> str:
        """Choose so that a task keeps its name from run to run, in whichever order extensions arrive."""
        had_full_name = full_name != spec.name and self._last_parent(full_name) is not None
        short_name_is_free = not had_full_name and self._last_parent(spec.name) in (None, "", parent.name)
        for name in (spec.name, full_name) if short_name_is_free else (full_name,):
            if name not in self and name not in added:
                return name
        return f"{full_name}#{spec.ident[:12]}"
