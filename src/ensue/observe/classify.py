"""Sorts the files in a trace: what the task read, what it made, and what it changed of other people's."""

import os
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from ensue import observations, paths
from ensue.execute.job import Trace
from ensue.fingerprint import signature, states
from ensue.fingerprint.files import listing_path
from ensue.fingerprint.states import FOLDER, MISSING
from ensue.observations import EXAMINED, LISTED, MODULE, READ
from ensue.observe.tokens import Tokens, spellings_of
from ensue.observe.view import View, side_file_state
from ensue.project.aliases import Aliases
from ensue.project.file_kinds import (
    FileFacts,
    FileKind,
    MarkedFolders,
    database_of,
    is_in_a_repository,
    is_lock_file,
    kind_of,
)
from ensue.records import States
from ensue.trace.scope import tool_caches

# What experiment trackers read of their earlier runs. Anything else that a task reads in their folders is data.
_BOOKKEEPING_FOLDERS = frozenset({"tags", "params", "metrics", "inputs", "outputs", "logs", "tmp"})
_BOOKKEEPING_FILES = ("meta.yaml", "settings", ".log", ".wandb", "latest-run", "wandb-resume.json")
_CONCERN_THE_PROJECT = observations.CODE + observations.GLOB + observations.HEAD


class Start(NamedTuple):
    """What was in place as the task began."""

    given: Mapping[str, int] = {}  # The signatures of the paths and listings that its manifest covers.
    kept: Collection[str] = ()  # What it made earlier, and went on from.
    state: Collection[str] = ()  # The folders of state that it was known to have.


class SortedFiles:
    """The answer of `sort_files`."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace  # With the paths that the task declared, where its outputs lie behind links.
        self.made: list[str] = []  # Outputs and by-products. Some may be gone again.
        self.probed: list[str] = []  # The by-products that it looked for first.
        self.amended: States = {}  # Files of other tasks that it changed, with their states before.
        self.logs: list[str] = []
        self.state: set[str] = set()  # The folders of state that it used, declared or marked.
        self.used_old_state: set[str] = set()  # Those in which it touched a file from before it began.
        self.edited: list[str] = []  # The user's files that it read and changed, or removed.
        self.overwritten: States = {}  # The user's files that it replaced without reading them, as it left them.
        self.left_outside: States = {}  # The files outside the project that it only wrote, as it left them.
        self.consumed: set[str] = set()  # The earlier states of what it edited, and MISSING if a file is gone.
        self.changed: list[str] = []  # Inputs that changed while it ran.
        self.given_reads: list[str] = []  # The declared inputs that it did read.
        self.changed_repository = self.wrote_outside = False
        self.in_project: Tokens = {}  # What it observed of the project.
        self.outside: Tokens = {}  # What it observed elsewhere, which many tasks have in common.


def sort_files(view: View, trace: Trace, start: Start) -> SortedFiles:
    """Sort what one execution touched. This looks at the disk and at history, and changes neither."""
    return _Sorter(view, trace, start).sorted()


class OutsideWrite(Enum):
    """What came of opening a file outside the project for writing."""

    UNCHANGED = auto()
    TEMPORARY = auto()
    REMOVED_INPUT = auto()
    COUNTS_AS_LEFT = auto()
    DOES_NOT_COUNT = auto()

    @property
    def changed_the_disk(self) -> bool:
        return self not in (OutsideWrite.UNCHANGED, OutsideWrite.TEMPORARY)


def sort_outside_write(path: str, before: Any, tokens: Tokens, only_appended: bool) -> OutsideWrite:
    """A file there counts only if the task read it or looked for it, and then as the task left it."""
    signed, was_read = signature.of_path(path), READ + path in tokens
    if before == signed:
        return OutsideWrite.UNCHANGED
    if before == MISSING and signed == signature.ABSENT and not database_of(path):
        return OutsideWrite.TEMPORARY
    if was_read and signed == signature.ABSENT and not database_of(path):
        return OutsideWrite.REMOVED_INPUT
    if database_of(path) or was_read or (EXAMINED + path in tokens and not only_appended):
        return OutsideWrite.COUNTS_AS_LEFT
    return OutsideWrite.DOES_NOT_COUNT


def _is_folder_for_tools(path: str) -> bool:
    """In a fresh home, as in CI, a tool first makes the folders above its cache. They are no part of a result."""
    home = os.path.expanduser("~")
    if not paths.under(path, home) or not os.path.isdir(path):
        return False
    own = [*tool_caches(os.environ), f"{home}/.config/matplotlib"]
    return any(paths.under(folder, path) for folder in own)


class _Sorter:
    def __init__(self, view: View, trace: Trace, start: Start) -> None:
        assert view.task and view.project
        self._view, self._files, self._task, self._project = view, view.files, view.task, view.project
        self._start, self._ownership = start, view.project.ownership
        outputs = self._task.spec.outputs
        self._declared = {output.path for output in outputs}
        self._folders = [output.path for output in outputs if output.is_folder]
        unseen = [(one.path, one.is_folder) for one in outputs if one.is_folder or one.path not in trace.written]
        self._aliases = Aliases([*unseen, *((path, True) for path in start.state)], self._project.root)
        self._trace = _with_declared_paths(trace, self._aliases) if self._aliases else trace
        self._tokens = dict(self._trace.phases.get("task", {}))
        self._found = SortedFiles(self._trace)
        self._found.state.update(start.state)
        self._own = {*self._declared, *start.kept}  # The paths that are the task's doing, and so not its inputs.
        self._tool_folders: set[str] = set()
        self._marked = MarkedFolders()
        source = view.machine.places.source
        self._sources = (source + "/",) if source else ()  # How the paths of a Ninja build's sources start.
        self._written_in_outside = {os.path.dirname(path) for path in self._trace.written if path[0] == "/"}

    def sorted(self) -> SortedFiles:
        found = self._found
        found.made += self._start.kept
        for path, before in self._trace.written.items():
            self._files.forget(path)
            if path not in self._own:
                self._sort_write(path, before)
        self._share_folders()
        self._sort_reads()
        for path in found.made:
            # A name that it used for a while, such as a lock's, had to be free.
            is_new = self._trace.written.get(path) == MISSING and os.path.dirname(path) not in self._own
            if is_new and paths.inside(path) and not os.path.lexists(path):
                found.in_project[EXAMINED + path] = signature.ABSENT
        return found

    def _in_output_folder(self, path: str) -> bool:
        return any(paths.under(path, folder) for folder in self._folders)

    def _state_around(self, path: str) -> str:
        """Return the state in which a path lies. An output folder in that state is no part of it."""
        folder = next((one for one in self._found.state if paths.under(path, one)), "")
        inner = any(paths.under(path, one) and paths.under(one, folder) for one in self._folders) if folder else False
        return "" if inner else folder

    def _sort_write(self, path: str, before: Any) -> None:
        found, in_folder = self._found, self._in_output_folder(path)
        state_folder = self._state_around(path)
        if not in_folder and not state_folder:
            if path[0] == "/":
                return self._sort_write_outside(path, before)
            if tool_folder := paths.tool_folder(path, self._task.spec.options.cwd):
                self._tool_folders.add(tool_folder)
                return self._own.add(path)
            state_folder = self._marked.around(path)
        if is_in_a_repository(path) and not state_folder and not (in_folder and self._made_its_repository(path)):
            found.changed_repository |= not path.endswith("/index") and self._files.state(path) != before
            return self._own.add(path)
        facts = self._facts(path, before, in_folder and not state_folder, bool(state_folder))
        # Git is not asked about a new file. It is asked before that file is ever removed.
        kind = kind_of(path, facts, (lambda _: False) if before == MISSING else self._project.git.tracks)
        if kind is FileKind.STATE:
            found.state.add(state_folder)
            if before != MISSING:
                found.used_old_state.add(state_folder)
        elif kind is FileKind.LOG:
            found.logs.append(path)
        elif kind is FileKind.USERS:
            return self._sort_users_file(path, before, facts)
        else:
            self._note_made(path, before, kind)
        self._own.add(path)

    def _made_its_repository(self, path: str) -> bool:
        repository = path[: (path + "/").index(".git/") + len(".git")]
        return self._trace.written.get(repository) == MISSING or repository in self._start.kept

    def _facts(self, path: str, before: Any, in_folder: bool, in_state: bool) -> FileFacts:
        was_read = READ + path in self._tokens or path in self._trace.read_back
        database = database_of(path)
        is_own_database = database in self._own or self._trace.written.get(database) == MISSING
        created = self._is_created(path, before, in_folder) if not in_state else False
        return FileFacts(
            in_output_folder=in_folder,
            in_state=in_state,
            created=created,
            only_appended=path in self._trace.appended and not was_read and (before == MISSING or not created),
            beside_users_database=not is_own_database and self._ownership.is_beside_users_database(path),
        )

    def _is_created(self, path: str, before: Any, in_folder: bool) -> bool:
        """Tell whether all of a file's bytes come from tasks."""
        source = self._trace.moved.get(path)
        if source and source not in self._own and not os.path.lexists(source):
            if not self._ownership.producer(source):  # The task moved in the only copy of someone's file.
                return False
        if before == MISSING:
            return True
        now = self._files.state(path)
        is_replaced = READ + path not in self._tokens and path not in self._trace.appended
        if self._claimed_state(path) == before:
            return self._is_amendable(path) if now == MISSING else now != before or is_replaced
        return in_folder and now != MISSING and is_replaced

    def _claimed_state(self, path: str) -> str | None:
        """Return the state in which another task left a file that is not declared."""
        names = [name for name in (self._project.history.owners.get(path),) if name]
        if path in self._project.graph.producers.files or not names:
            return None
        claim = self._ownership.claim(names[0], path)
        return claim.state if claim else None

    def _is_amendable(self, path: str) -> bool:
        producer = self._ownership.producer(path)
        graph = self._project.graph
        return bool(producer and producer in graph and graph.is_upstream(producer, self._task))

    def _note_made(self, path: str, before: Any, kind: FileKind) -> None:
        found = self._found
        found.made.append(path)
        if before != MISSING and self._claimed_state(path) == before and self._is_amendable(path):
            found.amended[path] = before
        elif path in self._trace.probed and kind is FileKind.BY_PRODUCT:
            found.probed.append(path)

    def _sort_users_file(self, path: str, before: Any, facts: FileFacts) -> None:
        found, now = self._found, self._files.state(path)
        if facts.beside_users_database:  # Opening a database writes these, so they count as the task left them.
            self._count_as_left(path, now)
        elif before == MISSING and facts.created:  # A new lock file is stored like a by-product, but never removed.
            found.made.append(path)
            found.probed.append(path)
            self._own.add(path)
        elif now == before or before == signature.of_path(path):
            self._count_as_left(path, now)
        elif before == FOLDER or before == MISSING:
            self._own.add(path)
        elif now != MISSING and READ + path in self._tokens and is_lock_file(path):
            self._count_as_left(path, now)  # A tool brings its lock file up to date first, and then works from that.
        elif now != MISSING and READ + path not in self._tokens and not self._is_anothers_output(path):
            found.overwritten[path] = now
            self._count_as_left(path, now)
        else:
            found.edited.append(path)
            self._own.add(path)
            if not self._ownership.producer(path) and path not in self._trace.moved.values():
                found.consumed |= {before, MISSING} if now == MISSING else {before}

    def _is_anothers_output(self, path: str) -> bool:
        producer = self._ownership.producer(path)
        return bool(producer and producer != self._task.name and self._ownership.is_output_of(producer, path))

    def _count_as_left(self, path: str, state: str) -> None:
        self._tokens.pop(EXAMINED + path, None)
        self._tokens.pop(READ + path, None)
        self._tokens[(EXAMINED if state == FOLDER else READ) + path] = state

    def _sort_write_outside(self, path: str, before: Any) -> None:
        found, kind = self._found, sort_outside_write(path, before, self._tokens, path in self._trace.appended)
        found.wrote_outside |= kind.changed_the_disk
        if kind is OutsideWrite.UNCHANGED:
            self._tokens[READ + path] = before
        elif kind is OutsideWrite.REMOVED_INPUT:
            found.changed.append(path)
            if path not in self._trace.moved.values():  # It may have been copied in from another disk, or packed.
                found.consumed.add(MISSING)
        elif before == MISSING and _is_folder_for_tools(path):
            self._own.add(path)
        elif kind is OutsideWrite.COUNTS_AS_LEFT:
            self._count_as_left(path, self._files.state(path))
        else:
            self._own.add(path)
            state = self._files.state(path)
            is_made = state == FOLDER or states.is_file(state) or states.is_link(state)
            if is_made and path not in self._trace.appended:
                for key in spellings_of(self._view, READ + path, observations.FROM_PROJECT + path in self._tokens):
                    found.left_outside[key[1:]] = state

    def _share_folders(self) -> None:
        """A folder that some task made belongs to all that write in it, or its rerun would leave it to the user."""
        owners, graph = self._project.history.owners, self._project.graph
        above = {folder for path in self._found.made for folder in paths.parents(path)} - self._own
        for folder in sorted(above):
            owner = owners.get(folder)
            if owner and not (owner in graph and graph.is_upstream(owner, self._task)):
                self._found.made.append(folder)
                self._own.add(folder)

    def _sort_reads(self) -> None:
        found, given, options = self._found, self._start.given, self._task.spec.options
        self._note_orphans_and_bytecode()
        self._above_outputs = {folder for path in (*self._declared, *found.state) for folder in paths.parents(path)}
        searches_own_path = options.cwd != "." or "PATH" in options.set_variables
        # Where no path outside the project is special to this task or made by another, most tokens need no look.
        special = (*self._own, *given, *found.state)
        outside_is_plain = not self._project.graph.producers.has_absolute_paths and all(p[0] != "/" for p in special)
        for key, token in self._tokens.items():
            if outside_is_plain and key[1] == "/" and not key.startswith(self._sources, 1):
                found.outside[key] = token
            elif key[0] in observations.OF_PATHS or key[0] == observations.FROM_PROJECT:
                self._sort_path(key, token)
            elif key[0] in _CONCERN_THE_PROJECT or (key[0] == observations.PROGRAM and searches_own_path):
                found.in_project[key] = token
            elif key[0] != observations.VARIABLE or not self._view.ignores_variable(key[1:]):
                found.outside[key] = token

    def _sort_path(self, key: str, token: Any) -> None:
        kind, path, found = key[0], observations.path_in(key), self._found
        if self._is_own_doing(kind, path, token) or self._is_covered_by_manifest(kind, path, token):
            return
        if kind == LISTED and token:
            if path in self._written_in_outside:  # Its listing was taken while the task was changing it.
                return
            token = tuple(entry for entry in token if paths.child(path, entry.rstrip("/")) not in self._own)
        is_declared_elsewhere = kind == READ and path in self._project.graph.producers.files
        # The sources of a Ninja build differ from task to task and are edited often, so they suit no shared set.
        is_source = kind in observations.OF_FILES and path.startswith(self._sources)
        is_outside = path[0] == "/" and not is_declared_elsewhere and not is_source
        (found.outside if is_outside else found.in_project)[key] = token

    def _is_own_doing(self, kind: str, path: str, token: Any) -> bool:
        if self._found.state and (folder := self._state_around(path)) and path not in self._declared:
            return self._is_state(kind, path, token, folder)
        if any(paths.under(path, folder) for folder in self._tool_folders):
            return not (kind == READ and path not in self._own and _is_data_of_a_tracker(path))
        if kind in (MODULE, observations.FROM_PROJECT):
            return False
        if kind == LISTED and path in self._folders and self._trace.written.get(path) != MISSING:
            return False  # It may hold files of the user's.
        return path in self._own or (kind == EXAMINED and path in self._above_outputs)

    def _is_state(self, kind: str, path: str, token: Any, folder: str) -> bool:
        if kind not in observations.OF_FILES or path in self._own or token in (signature.ABSENT, signature.A_FOLDER):
            return True
        producer = self._project.graph.producers.files.get(path)
        if producer:  # Another task's output counts, unless the two merely share the state.
            return not self._project.graph.is_upstream(producer, self._task)
        if kind_of(path, FileFacts(in_state=True), self._project.git.tracks) is FileKind.USERS:
            return False
        self._found.used_old_state.add(folder)
        return True

    def _is_covered_by_manifest(self, kind: str, path: str, token: Any) -> bool:
        given = self._start.given
        if kind == LISTED:
            return listing_path(path) in given
        if kind not in observations.OF_FILES:
            return False
        if path not in given:
            folder = path.rpartition("/")[0] or "."
            return kind == EXAMINED and (listing_path(path) in given or listing_path(folder) in given)
        now = self._files.fresh(path)
        if token not in now and not (database_of(path) and side_file_state(path, now[1]) == MISSING):
            self._found.changed.append(path)
        if kind == READ:
            self._found.given_reads.append(path)
        return not states.is_link(now[1])  # The manifest has what is behind a link, but not where that lies.

    def _note_orphans_and_bytecode(self) -> None:
        """Count as read what the task has used without opening it.

        Listings leave out the files of tasks that are gone, but the task has seen them, which a clean run would not.
        And Python only examines a source whose bytecode it loads.
        """
        met = []
        for key, token in self._tokens.items():
            if key[1] == "/":
                continue
            if key[0] == LISTED:
                met += [paths.child(key[1:], entry.rstrip("/")) for entry in token or ()]
            elif key[0] == EXAMINED:
                met.append(key[1:])
        for path in met:
            if self._ownership.is_orphan(path, self._task) or self._is_imported_output(path):
                self._tokens.setdefault(READ + path, self._files.fresh(path)[1])

    def _is_imported_output(self, path: str) -> bool:
        if not path.endswith(".py") or not self._ownership.missing_dependency(path, self._task):
            return False
        folder, _, name = path.removesuffix(".py").rpartition("/")
        return f"{MODULE}{folder or '.'}/{name}" in self._tokens


def _is_data_of_a_tracker(path: str) -> bool:
    parts = path.split("/")
    if paths.RUN_FOLDERS.isdisjoint(parts):
        return False
    return "artifacts" in parts or not (path.endswith(_BOOKKEEPING_FILES) or _BOOKKEEPING_FOLDERS & set(parts))


def _with_declared_paths(trace: Trace, aliases: Aliases) -> Trace:
    """Return a trace in which outputs that lie behind links have the paths that the task declared."""
    name = aliases.declared_form

    def renamed(key: str) -> str:
        path = observations.path_in(key)
        return observations.with_path(key, name(path)) if path and key[0] in observations.OF_PATHS else key

    tokens = {}
    for key, token in trace.phases.get("task", {}).items():
        tokens[renamed(key)] = token
    return trace._replace(
        phases={**trace.phases, "task": tokens},
        written={name(path): before for path, before in trace.written.items()},
        appended=set(map(name, trace.appended)),
        probed=set(map(name, trace.probed)),
        read_back=set(map(name, trace.read_back)),
        moved={name(target): name(source) for target, source in trace.moved.items()},
    )
