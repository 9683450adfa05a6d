"""Each kind of observation: what it finds now, and how to say that it has changed. `observations` has their keys."""

from __future__ import annotations

import os

from ensue import machine, observations, paths, variables
from ensue.fingerprint import signature
from ensue.fingerprint.files import Entries, module_entries, names_state
from ensue.fingerprint.states import FOLDER, MISSING, UNKNOWN
from ensue.observe.view import View, side_file_state
from ensue.project.file_kinds import SIDE_FILES, database_of
from ensue.reasons import Reason, Why


class Kind:
    """This base class serves keys of an unknown kind, which never hold."""

    def state(self, view: View, subject: str) -> str:
        return UNKNOWN

    def reason(self, view: View, subject: str, before: str) -> Reason:
        return Reason(Why.NOT_ON_RECORD)


class _OfPath(Kind):
    def shown(self, view: View, subject: str) -> tuple[str, bool]:
        """Return the path as users know it, and whether it lies outside the project."""
        path = view.machine.places.local(subject)
        if path.startswith("../"):  # It may be on record in both spellings.
            path = os.path.normpath(f"{view.machine.root}/{path}")
        source = view.machine.places.source
        return path, not paths.inside(path) and not (source and paths.under(path, source))


class FileRead(_OfPath):
    def state(self, view: View, subject: str) -> str:
        path = view.machine.places.local(subject)
        state = view.look(path)
        if path.endswith(SIDE_FILES) and database_of(path):
            state = side_file_state(path, state)
        if subject[0] == "/" or not view.task or not view.project:
            return state
        return self.as_seen_by_task(view, path, state)

    def as_seen_by_task(self, view: View, path: str, state: str) -> str:
        assert view.project and view.task
        ownership = view.project.ownership
        if ownership.producer(path) is None:
            return state
        if ownership.missing_dependency(path, view.task):
            return UNKNOWN
        return MISSING if ownership.is_superseded(path, view.task) else state

    def reason(self, view: View, subject: str, before: str) -> Reason:
        path, outside = self.shown(view, subject)
        now = self.state(view, subject)
        if now == UNKNOWN and view.project and view.task:
            return Reason(Why.MADE_BY_ANOTHER, path, view.project.ownership.producer(path) or "")
        what = "folder" if FOLDER in (now, before) else "file"
        return Reason(change_between(before, now), f"{what} {path}", outside=outside)


class FileExamined(FileRead):
    def as_seen_by_task(self, view: View, path: str, state: str) -> str:
        return MISSING if state != MISSING and view.is_hidden(path, state == FOLDER) else state


class FolderListed(_OfPath):
    def state(self, view: View, subject: str) -> str:
        folder = view.machine.places.local(subject)
        return self.state_of(view, folder, view.listing(folder))

    def state_of(self, view: View, folder: str, entries: Entries) -> str:
        if entries is None:
            return MISSING
        shown = tuple(view.visible(folder, entries))
        if not shown and view.project and view.task:
            producers = view.project.graph.producers
            if folder in producers.above or folder in producers.folders:  # It may have been made only for outputs.
                return MISSING
        return names_state(shown)

    def reason(self, view: View, subject: str, before: str) -> Reason:
        path, outside = self.shown(view, subject)
        return Reason(Why.CHANGED, f"the files in {path}", outside=outside)


class ModuleSought(_OfPath):
    def state(self, view: View, subject: str) -> str:
        folder, _, module = view.machine.places.local(subject).rpartition("/")
        return self.state_of(view, folder or "/", module_entries(view.listing(folder or "/"), module))

    def state_of(self, view: View, folder: str, entries: tuple[str, ...]) -> str:
        return " ".join(entries if folder[0] == "/" else view.visible(folder, entries))

    def reason(self, view: View, subject: str, before: str) -> Reason:
        path, outside = self.shown(view, subject)
        folder, name = os.path.split(path)
        return Reason(Why.CAME_OR_WENT, f"the module {name} in {folder}", outside=outside)


class PythonPathSearched(Kind):
    def state(self, view: View, subject: str) -> str:
        found = []
        text = view.variable("PYTHONPATH")
        for entry in text.split(os.pathsep) if text else ():
            folder = paths.normal(entry, view.machine.root)
            entries = view.listing(folder)
            is_archive = entries is None and len(view.look(folder)) > 1
            if is_archive or MODULE_SOUGHT.state_of(view, folder, module_entries(entries, subject)):
                found.append(view.machine.places.portable(os.path.realpath(folder)))
        return os.pathsep.join(dict.fromkeys(found))

    def reason(self, view: View, subject: str, before: str) -> Reason:
        return Reason(Why.OTHER_MODULE, subject)


class VariableRead(Kind):
    def state(self, view: View, subject: str) -> str:
        if observations.VARIABLE + subject == observations.ALL_VARIABLES:  # `observe.names` takes care of those.
            return variables.UNSET
        return variables.state_of(view.variable(subject))

    def reason(self, view: View, subject: str, before: str) -> Reason:
        return Reason(Why.CHANGED, f"variable {subject}")


class ProgramSought(Kind):
    def state(self, view: View, subject: str) -> str:
        return view.which(subject)[1]

    def reason(self, view: View, subject: str, before: str) -> Reason:
        return Reason(Why.CHANGED, f"the program {subject} on PATH", outside=True)


class PlacedProgramSought(ProgramSought):
    def state(self, view: View, subject: str) -> str:
        folder, state = view.which(subject)
        return f"{state} {view.machine.places.portable(os.path.realpath(folder))}" if folder else state


class Globbed(Kind):
    def state(self, view: View, subject: str) -> str:
        from ensue.graph import sources

        return names_state(sources.find(observations.GLOB + subject, view.listing, view.is_made))

    def reason(self, view: View, subject: str, before: str) -> Reason:
        first_pattern = subject.partition("\0")[0]
        return Reason(Why.CHANGED, f"the files that match {first_pattern}")


class CodeMet(Kind):
    def state(self, view: View, subject: str) -> str:
        return view.machine.code_digest(subject)

    def reason(self, view: View, subject: str, before: str) -> Reason:
        return Reason(Why.CHANGED, f"the code of {subject[1:].replace(':', '.')}")


class HeadRead(Kind):
    def state(self, view: View, subject: str) -> str:
        size, _, path = subject.partition(":")
        for one in {path, os.path.realpath(path)}:
            view.consulted.paths[one] = signature.of_path(one)
        try:
            if not os.path.isfile(path):  # Opening a pipe would wait for ever.
                return MISSING
            with open(path, "rb") as file:
                return names_state((file.read(int(size)).hex(),))
        except OSError:
            return MISSING

    def reason(self, view: View, subject: str, before: str) -> Reason:
        return Reason(Why.CHANGED, f"the start of {subject.partition(':')[2]}")


class ProcessorUsed(Kind):
    def state(self, view: View, subject: str) -> str:
        return machine.features()

    def reason(self, view: View, subject: str, before: str) -> Reason:
        return Reason(Why.CHANGED, "the processor")


FOLDER_LISTED, MODULE_SOUGHT, _UNKNOWN_KIND = FolderListed(), ModuleSought(), Kind()
_KINDS: dict[str, Kind] = {
    observations.READ: FileRead(),
    observations.EXAMINED: FileExamined(),
    observations.LISTED: FOLDER_LISTED,
    observations.MODULE: MODULE_SOUGHT,
    observations.PYTHON_PATH: PythonPathSearched(),
    observations.VARIABLE: VariableRead(),
    observations.PROGRAM: ProgramSought(),
    observations.PLACED_PROGRAM: PlacedProgramSought(),
    observations.GLOB: Globbed(),
    observations.CODE: CodeMet(),
    observations.HEAD: HeadRead(),
    observations.PROCESSOR: ProcessorUsed(),
}


def state_now(view: View, key: str) -> str:
    return _KINDS.get(key[0], _UNKNOWN_KIND).state(view, key[1:])


def reason_for(view: View, key: str, before: str) -> Reason:
    """Describe an observation that no longer holds."""
    return _KINDS.get(key[0], _UNKNOWN_KIND).reason(view, key[1:], before)


def change_between(before: str, now: str) -> Why:
    if before == MISSING:
        return Why.APPEARED
    return Why.REMOVED if now == MISSING else Why.CHANGED
