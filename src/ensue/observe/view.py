"""The disk and the variables as one task is allowed to see them. A view notes all that it is asked."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import lru_cache

from ensue import paths, variables
from ensue.execute.environment import search_path
from ensue.fingerprint import signature, states
from ensue.fingerprint.files import Entries, Files, listing_path
from ensue.fingerprint.states import FOLDER, MISSING, UNKNOWN
from ensue.plan.task import Task
from ensue.project.context import Project
from ensue.project.file_kinds import SIDE_FILES
from ensue.records import States

_MAX_LINKS = 40
_matcher = lru_cache(maxsize=64)(paths.matcher)


class Consulted:
    """All that an answer rests on. The certificate and `--watch` are made from these."""

    __slots__ = ("paths", "sets", "variables")

    def __init__(self) -> None:
        self.paths: dict[str, int] = {}  # The signature of each path and listing.
        self.variables: dict[str, str] = {}  # The state of each variable or pattern.
        self.sets: set[str] = set()  # Each shared set stands for all that it rests on.

    def add(self, other: Consulted) -> None:
        self.paths.update(other.paths)
        self.variables.update(other.variables)
        self.sets.update(other.sets)


class Machine:
    """What all views of one machine have in common."""

    def __init__(self, root: str, files: Files, environment: dict[str, str], ignore: tuple[str, ...]) -> None:
        self.root, self.files, self.ignore = root, files, ignore
        self.environment = environment  # The variables that tasks get.
        self.places = paths.Places(root)
        self.spellings: dict[tuple[str, bool], list[str]] = {}  # The answers of `tokens.spellings_of`.
        self.place = root  # Where tasks find the project, for results that depend on that.
        if self.places.source:
            self.place = f"{root}, with the sources in {self.places.source}"
        # The frontend supplies this: the digest of the project code that an observation names.
        self.code_digest: Callable[[str], str] = lambda reference: UNKNOWN


class View:
    """Without a task, it shows what is the same for every task, and hides nothing that tasks make.

    Without a project, it shows a cluster's worker, on which no task makes anything.
    """

    __slots__ = ("consulted", "files", "machine", "project", "task")

    def __init__(self, machine: Machine, project: Project | None, task: Task | None = None) -> None:
        self.machine, self.files, self.project, self.task = machine, machine.files, project, task
        self.consulted = Consulted()

    def look(self, path: str) -> str:
        """Return the state of a path itself."""
        self.consulted.paths[path], state = self.files.look(path)
        if state == MISSING and self.project and path in self.project.graph.temporary:
            return self._as_last_made(path)
        return state

    def is_missing_for_all(self, path: str) -> bool:
        """Tell quickly whether nothing is at a local path, and no task makes it. False may also mean "not known".

        A compile has hundreds of such observations, one for each header in each folder that lacks it.
        """
        if path.startswith("//") or self.files.look(path) != (signature.ABSENT, MISSING):
            return False
        if self.task and self.project and self.project.ownership.producer(path):
            return False
        self.consulted.paths[path] = signature.ABSENT
        return True

    def _as_last_made(self, path: str) -> str:
        """A temporary output that has been removed looks to tasks as if it were still there."""
        assert self.project
        record = self.project.history.record(self.project.graph.temporary[path])
        if self.task and record and path in record.entry.temporary:
            return record.entry.outputs.get(path, MISSING)
        return MISSING

    def content(self, path: str) -> str:
        """Return the state of what a path leads to."""
        for _ in range(_MAX_LINKS):
            state = self.look(path)
            if not states.is_link(state):
                return state
            path = os.path.join(os.path.dirname(path), states.link_target(state))
        return MISSING

    def variable(self, name: str) -> str | None:
        value = variables.value_of(name, self.machine.environment)
        self.consulted.variables[name] = variables.state_of(value)
        return value

    def listing(self, folder: str) -> Entries:
        self.consulted.paths[listing_path(folder)], entries = self.files.listing(folder)
        if entries is not None and self.project and folder in self.project.graph.temporary_in:
            names = self.project.graph.temporary_in[folder]
            made = [name for name in names if self._as_last_made(paths.child(folder, name)) != MISSING]
            return tuple(sorted({*entries, *made}))
        return entries

    def ignore_patterns(self) -> tuple[str, ...]:
        """Return the task's `ignore` patterns and `$NAMES`, with those of the settings."""
        return (*self.machine.ignore, *self.task.spec.options.ignore) if self.task else self.machine.ignore

    def ignores_variable(self, name: str) -> bool:
        patterns = [pattern[1:] for pattern in self.ignore_patterns() if pattern[0] == "$"]
        if not patterns:
            return False
        from fnmatch import fnmatchcase

        return any(fnmatchcase(name, pattern) for pattern in patterns)

    def is_hidden(self, path: str, is_folder: bool) -> bool:
        """What the task itself, or a task not upstream of it, makes is left out; and so is a folder with only that.

        Thus the order in which tasks finish changes nothing.
        """
        if not self.project or not self.task:
            return False
        graph, ownership = self.project.graph, self.project.ownership
        producer = ownership.producer(path)
        if producer and producer not in graph and self.task.spec.options.lenient:  # To it, that is a plain file.
            return False
        if is_folder:
            names = [*graph.producers.folders.get(path, ()), *filter(None, [producer])]
            if path in graph.producers.state:
                return not any(graph.is_upstream(name, self.task) for name in graph.producers.state[path])
            if not names and path not in graph.producers.above:
                return False
            if any(graph.is_upstream(name, self.task) and self._still_makes(name, path) for name in names):
                return False
            return next(self.visible(path, self.listing(path) or ()), None) is None
        if producer is None:
            return path in graph.producers.state
        if ownership.is_output_of(producer, path):
            return not graph.is_upstream(producer, self.task)
        claim = ownership.claim(producer, path)
        if claim and claim.state not in (UNKNOWN, self.look(path)):  # Someone has changed it, so it is the user's.
            return False
        return not graph.is_upstream(producer, self.task) or ownership.is_superseded(path, self.task)

    def _still_makes(self, name: str, folder: str) -> bool:
        record = self.project and self.project.history.record(name)
        return not (record and folder in record.earlier)

    def visible(self, folder: str, entries: tuple[str, ...]) -> Iterator[str]:
        """Yield the entries of a folder that count."""
        is_ignored = _matcher(self.ignore_patterns())
        if entries and self.project:
            self.project.history.catch_up()
        for entry in entries:
            name = entry.rstrip("/")
            path = paths.child(folder, name)
            if paths.is_unlisted(folder, name) or is_ignored(path) or self._is_idle_side_file(path, name, entries):
                continue
            if not self.is_hidden(path, entry[-1] == "/"):
                yield entry

    def _is_idle_side_file(self, path: str, name: str, entries: tuple[str, ...]) -> bool:
        """Merely reading a database makes and removes these."""
        if not name.endswith(SIDE_FILES):
            return False
        has_database = any(name.endswith(ending) and name.removesuffix(ending) in entries for ending in SIDE_FILES)
        return has_database and side_file_state(path, self.look(path)) == MISSING

    def is_made(self, path: str) -> bool:
        """Tell `glob` what to leave out. A file is a source again once it is edited, unless it is a current output."""
        assert self.project
        graph, ownership = self.project.graph, self.project.ownership
        if path in graph.producers.files or ownership.is_in_declared_state(path):
            return True
        producer = ownership.producer(path)
        if producer is None:
            return False
        is_current = producer in graph.plan.tasks or bool(self.project.history.last_parent(producer))
        if is_current and ownership.is_output_of(producer, path):
            return True
        claim = ownership.claim(producer, path)
        return claim is not None and claim.state in (UNKNOWN, self.look(path))

    def tree(self, folder: str) -> States:
        """Return the state of everything visible below a folder."""
        found, todo = {}, [folder]
        for at in todo:
            for entry in self.visible(at, self.listing(at) or ()):
                path = paths.child(at, entry.rstrip("/"))
                state = found[path] = FOLDER if entry[-1] == "/" else self.look(path)
                if state == FOLDER:
                    todo.append(path)
                elif states.is_link(state):
                    found[path] += " " + self.content(path)
        return found

    def which(self, name: str) -> tuple[str, str]:
        """Return the folder in which PATH has a program, and the program's state."""
        root, path, cwd = self.machine.root, None, self.machine.root
        if self.task:
            path = self.task.spec.options.set_variables.get("PATH")
            if self.task.spec.options.cwd != ".":
                cwd = os.path.join(root, self.task.spec.options.cwd)
        for folder in search_path(path or self.variable("PATH") or os.defpath, cwd):
            state = self.content(paths.normal(f"{folder}/{name}", root))
            if states.is_executable(state) or states.is_by_time(state):
                return folder, state
        return "", MISSING


def side_file_state(path: str, state: str) -> str:
    """A database's side file counts only while it holds commits."""
    if states.is_file(state) and (path.endswith("-shm") or states.digest_in(state) == states.EMPTY_FILE):
        return MISSING
    return state
