"""Which task made each file, from the plan and from history. Nothing here changes anything."""

from __future__ import annotations

from collections.abc import Container, Iterator

from ensue import paths
from ensue.fingerprint.files import Files
from ensue.fingerprint.states import FOLDER, MISSING, UNKNOWN
from ensue.formats import labels
from ensue.observations import OF_FILES
from ensue.plan.graph import Graph
from ensue.plan.task import Task, TaskState
from ensue.project.file_kinds import FileFacts, FileKind, MarkedFolders, database_of, is_lock_file, kind_of
from ensue.project.git import Git
from ensue.project.history import History
from ensue.project.removal import Claim
from ensue.records import Record


class Ownership:
    def __init__(self, graph: Graph, history: History, files: Files, git: Git) -> None:
        self._graph, self._history, self._files, self._git = graph, history, files, git
        self._declared: tuple[str, Record | None, set[str]] = ("", None, set())  # The last answer of `declared_by`.

    def producer(self, path: str) -> str | None:
        """Return the task that declares a file, or else the one that last made it."""
        name = self._graph.producers.files.get(path)
        if name is None:
            name = self._history.owners.get(path)
            if name and is_lock_file(path) and not self.is_output_of(name, path):
                return None
        return name

    def declared_by(self, name: str) -> set[str]:
        """Return the outputs that a task declares, and those that it declared when it last ran."""
        record = self._history.record(name)
        if self._declared[0] != name or self._declared[1] is not record:
            found = set(labels.output_paths(record.manifest)) if record else set()
            if name in self._graph:
                found.update([output.path for output in self._graph[name].spec.outputs])
            self._declared = name, record, found
        return self._declared[2]

    def is_output_of(self, name: str, path: str) -> bool:
        """Tell whether a file that a task made is declared or lies in an output folder, and so is no by-product."""
        if self._graph.producers.files.get(path) == name:
            return True
        declared = self.declared_by(name)
        return path in declared or not declared.isdisjoint(paths.parents(path)) or ("." in declared and path[0] != "/")

    def is_settled(self, path: str, producer: str) -> bool:
        """Tell whether a file can no longer pass to another task: it is declared, or its producer is done."""
        if path in self._graph.producers.files:
            return True
        task = self._graph.loaded.get(producer)
        return task is not None and task.state is TaskState.DONE

    def unrelated_producer(self, path: str, task: Task) -> str | None:
        """Return the task that makes a file, if this task does not depend on it."""
        name = self.producer(path)
        if name and name != task.name and name in self._graph and not self._graph.is_upstream(name, task):
            return name
        return None

    def missing_dependency(self, path: str, task: Task) -> str | None:
        """The same for outputs only. A by-product may be read without depending on its producer."""
        name = None if task.spec.options.lenient else self.unrelated_producer(path, task)
        return name if name and self.is_output_of(name, path) else None

    def claim(self, name: str, path: str) -> Claim | None:
        """Return how a task left a file."""
        state = self._history.unfinished_state(name, path)
        record = self._history.record(name)
        is_precious = record is not None and path in record.precious
        secrets_at = record.secrets_at.get(path, ()) if record else ()
        if state is not None:
            # A killed task leaves no state, and then nothing shows that the file is still as it was left.
            return Claim(name, state, "", is_precious or state == UNKNOWN, secrets_at)
        if record and path in record.entry.outputs:
            return Claim(name, record.entry.outputs[path], record.key, is_precious, secrets_at)
        if record and path in record.earlier:
            return Claim(name, *record.earlier[path], is_precious, secrets_at)
        return None

    def claims(self, name: str, apart_from: Container[str] = ()) -> dict[str, Claim]:
        """Return the files that a task has left."""
        record = self._history.record(name)
        left = [*record.earlier, *record.entry.outputs] if record else []
        if self._history.has_unfinished(name):
            left += self._history.unfinished(name).outputs
        return {path: claim for path in left if path not in apart_from and (claim := self.claim(name, path))}

    def current_claim(self, path: str) -> Claim | None:
        """Return the claim of the task that last made a file, if the file is still as it left it."""
        name = self._history.owners.get(path)
        claim = self.claim(name, path) if name else None
        return claim if claim and claim.state == self._files.state(path) else None

    def kind(self, path: str, claim: Claim, marked: MarkedFolders | None = None) -> FileKind:
        """Return what a file that a task once made is now."""
        if self.is_output_of(claim.task, path):
            return FileKind.OUTPUT
        now = self._files.state(path)
        facts = FileFacts(
            in_state=self.is_in_declared_state(path) or bool((marked or MarkedFolders()).around(path)),
            created=True,
            beside_users_database=self.is_beside_users_database(path),
            changed_since=now != MISSING and claim.state not in (now, UNKNOWN),
        )
        return kind_of(path, facts, self._git.tracks)

    def is_beside_users_database(self, path: str) -> bool:
        database = database_of(path)
        if not database:
            return False
        if database in self._graph.producers.files:
            return False
        name = self.producer(database)
        claim = self.claim(name, database) if name else None
        return claim is None or self.kind(database, claim) is FileKind.USERS

    def is_in_declared_state(self, path: str) -> bool:
        declared = self._graph.producers.state
        return bool(declared) and any(one in declared for one in (path, *paths.parents(path)))

    def by_products(self, name: str) -> dict[str, Claim]:
        """Return those of a task's undeclared files that are still there, and still Ensue's to remove."""
        found, marked = {}, MarkedFolders()
        for path, claim in self.claims(name, apart_from=self._graph.producers.files).items():
            if self.is_output_of(name, path) or self._files.fresh(path)[1] == MISSING:
                continue
            is_own = claim.state == FOLDER or self.producer(path) == name
            if is_own and self.kind(path, claim, marked) is FileKind.BY_PRODUCT:
                found[path] = claim
        return found

    def is_superseded(self, path: str, task: Task) -> bool:
        """Tell whether a path holds an old by-product that would be removed if this task asked for it."""
        name = self._history.owners.get(path)
        if not name or path in self._graph.producers.files:
            return False
        if name != task.name and not self._is_no_longer_made(name, path, task) and not self._comes_after(name, task):
            return False
        claim = self.current_claim(path)
        return claim is not None and claim.state != FOLDER and self.kind(path, claim) is FileKind.BY_PRODUCT

    def _is_no_longer_made(self, name: str, path: str, task: Task) -> bool:
        if name not in self._graph:
            own = self._history.record(task.name)
            return own is not None and name in own.after and not self.planned_ancestor(name)
        record = self._history.record(name)
        return record is not None and path in record.earlier and self._follows(task, name)

    def _comes_after(self, name: str, task: Task) -> bool:
        return bool(task.users) and name in self._graph and self._graph.is_upstream(task.name, self._graph[name])

    def _follows(self, task: Task, name: str) -> bool:
        own = self._history.record(task.name)
        return (own is not None and name in own.after) or self._graph.is_upstream(name, task)

    def superseded_for(self, task: Task) -> dict[str, Claim]:
        """Return the by-products of other tasks that a clean run would not have when this task starts."""
        found: dict[str, Claim] = {}
        own = self._history.record(task.name)
        for name in self._producers_with_earlier_files(task, own):
            for path, claim in self.by_products(name).items():
                if self._is_no_longer_made(name, path, task):
                    found[path] = claim
        for path in self._left_by_later_tasks(task, own):
            left = self.current_claim(path)
            if left and self.is_superseded(path, task):
                found[path] = left
        return found

    def _producers_with_earlier_files(self, task: Task, own: Record | None) -> Iterator[str]:
        yield from (name for name in self._history.with_earlier_files if self._follows(task, name))
        yield from (name for name in (own.after if own else ()) if name not in self._graph)

    def _left_by_later_tasks(self, task: Task, own: Record | None) -> list[str]:
        """Return what the tasks after this one have left in its output folders, or where it looked last time."""
        if not task.users:
            return []
        owners = self._history.owners
        met = [key[1:] for key in own.entry.observed if key[0] in OF_FILES and key[1:] in owners] if own else []
        for folder in task.spec.output_folders:
            met += [path for path, name in owners.items() if name != task.name and paths.under(path, folder)]
        return [path for path in met if owners[path] != task.name and self._comes_after(owners[path], task)]

    def upstream_claim(self, path: str, task: Task) -> Claim | None:
        """Return how the tasks before this one left a file that it goes on to change."""
        for name in reversed(self._history.all_owners(path)):
            if name in self._graph and self._graph.is_upstream(name, task):
                return self.claim(name, path)
        return None

    def is_amended(self, path: str, by_other_than: str) -> bool:
        """Tell whether a file is as a later task left it, after changing what its first producer had made."""
        claim = self.current_claim(path)
        if claim is None or claim.task == by_other_than or claim.task not in self._graph:
            return False
        record = self._history.record(claim.task)
        return record is not None and path in record.entry.amended

    def planned_ancestor(self, name: str) -> str:
        """Return the task of the plan that led to this one when it last ran; or nothing."""
        planned, seen = self._graph.plan.tasks, set()
        while name and name not in planned and name not in seen:
            seen.add(name)
            name = self._history.last_parent(name) or ""
        return name if name in planned else ""

    def is_orphan(self, path: str, task: Task) -> bool:
        """Tell whether a path's producer is surely gone: the plan lacks it, and so does whatever once added it."""
        name = self.producer(path)
        if not name or name in self._graph:
            return False
        ancestor, seen = name, set()
        while ancestor and ancestor not in self._graph and ancestor not in seen:
            seen.add(ancestor)
            ancestor = self._history.last_parent(ancestor) or ""
        return ancestor not in self._graph or self._graph.is_upstream(ancestor, task)
