"""The only code that removes, moves or writes files in the project.

Bytes are deleted only if the cache holds them. What a task made and the cache lacks waits in .ensue/aside until it
succeeds again. What is in the way and is not Ensue's goes to .ensue/rescued, for good.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Collection, Iterable

from ensue import paths
from ensue.engine.graph import Node
from ensue.engine.locks import log_path, tag
from ensue.engine.world import World
from ensue.errors import EnsueError
from ensue.fingerprint.digest import of_bytes
from ensue.fingerprint.files import FOLDER, MISSING, SPECIAL
from ensue.formats import frames
from ensue.records import Entry, Record, is_file
from ensue.store.local import Store

ASIDE = f"{paths.STATE}/aside"


class Workspace:
    def __init__(self, world: World, store: Store, run: str, say: Callable[[str], None]) -> None:
        self._world, self._files, self._history = world, world.files, world.history
        self._store, self._run, self._say = store, run, say
        self._waiting = set(os.listdir(ASIDE)) if os.path.isdir(ASIDE) else set()
        self._folders: set[str] = set()  # known to exist
        self._moves = 0

    def clear(
        self, name: str, record: Record | None, spare: Collection[str] = (), take_edits: bool = True
    ) -> dict[str, str]:
        """Remove what a task made. Returns what was left because someone has edited it, unless that is rescued."""
        owned, edited, held = self._history.owned(name, record), {}, None
        graph = self._world.graph
        declared = [path for _, path, _, _ in graph[name].spec.outputs] if name in graph else []
        inputs = {path for _, path in graph[name].spec.inputs} if name in graph else set()  # once made, now given
        for path in sorted(owned.keys() - inputs, reverse=True):
            now = MISSING if path in spare else self._files.fresh(path)[1]
            if now == MISSING or (
                now != FOLDER and path not in declared and self._world.maker(path) not in (name, None)
            ):
                continue
            if now == FOLDER:
                if name not in graph or graph.makers.folders.get(path, [name]) == [name]:
                    with contextlib.suppress(OSError):
                        self._change(path, os.rmdir)
                        self._folders.discard(path)
            elif now != owned[path] and not take_edits:
                edited[path] = owned[path]
            elif now != owned[path]:
                self._make_way(name, path)
            else:
                held = self._held(record) if held is None else held
                self._discard(name, path, now, held)
        return edited

    def _held(self, record: Record | None) -> set[str]:
        return (
            {digest for entry in self._store.entries(record.key) for digest in entry.inline}
            if record and record.key
            else set()
        )

    def _discard(self, name: str, path: str, state: str, inline: set[str]) -> None:
        if state[:2] in ("l:", SPECIAL) or (is_file(state) and (state[:64] in inline or self._store.holds(state[:64]))):
            self._change(path, os.unlink)
        else:
            self.set_aside(name, path)

    def set_aside(self, name: str, path: str) -> str:
        self._moves += 1
        self._waiting.add(tag(name))
        target = f"{ASIDE}/{tag(name)}/{self._run}-{self._moves}-{os.path.basename(path)[:150]}"
        self._move(path, target)
        return target

    def waiting(self, name: str) -> str:
        return f"{ASIDE}/{tag(name)}" if self._waiting and tag(name) in self._waiting else ""

    def succeeded(self, name: str) -> None:
        if folder := self.waiting(name):
            paths.remove_tree(folder)
            self._waiting.discard(tag(name))

    def rescue(self, path: str) -> None:
        self._move(path, target := paths.rescue_place(path, self._run))
        self._say(f"{path} was in the way, and not as Ensue left it: rescued to {os.path.abspath(target)}")

    def _move(self, path: str, target: str) -> None:
        import shutil

        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(f"{paths.STATE}/moves.log", "ab") as journal:
            journal.write(os.fsencode(f"{self._run}\t{path!r}\t{target!r}\n"))
        self._change(path, lambda source: shutil.move(source, target))
        self._folders.clear()

    def put_back(self, source: str, path: str) -> None:
        self._make_folder(os.path.dirname(path))
        self._change(path, lambda target: _rename(source, target))

    def _change(self, path: str, action: Callable[[str], object]) -> None:
        try:
            action(path)
        except PermissionError:  # a task may leave a folder read-only
            folder = os.path.dirname(path)
            if not folder or self._world.maker(folder) is None and not self._world.graph.makers.of(folder):
                raise
            os.chmod(folder, os.stat(folder).st_mode | 0o700)
            action(path)
        finally:
            self._files.forget(path)

    def _make_way(self, name: str, path: str) -> None:
        state = self._files.fresh(path)[1]
        if state == MISSING:
            return
        if state == SPECIAL and not paths.inside(path):
            raise EnsueError(f"the output {path} is a device or a pipe; name a file")
        owner = self._history.owners.get(path)
        if state == FOLDER:
            for other in {who for at, who in self._history.owners.items() if paths.under(at, path)}:
                record = self._history.record(other)
                self.clear(
                    other, record, {at for at in self._history.owned(other, record) if not paths.under(at, path)}
                )
            with contextlib.suppress(OSError):
                self._change(path, os.rmdir)
            if os.path.lexists(path):
                self.rescue(path)
        elif owner and self._history.owned(owner, record := self._history.record(owner)).get(path) == state:
            self._discard(name, path, state, self._held(record))
        else:
            self.rescue(path)

    def _make_folder(self, folder: str, name: str = "") -> None:
        if not folder or (folder in self._folders and os.access(folder, os.W_OK)):
            return
        if not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder), name)
            if self._files.fresh(folder)[1][:2] == "l:" and not os.path.exists(folder):
                raise EnsueError(
                    f"{folder} is a link to {os.readlink(folder)}, which does not exist; create that, or remove it"
                )
            self._make_way(name, folder)
            with contextlib.suppress(FileExistsError):
                self._change(folder, os.mkdir)
        elif not os.access(folder, os.W_OK) and (self._world.maker(folder) or self._world.graph.makers.of(folder)):
            os.chmod(folder, os.stat(folder).st_mode | 0o700)
        self._folders.add(folder)

    def prepare(self, node: Node, spare: Collection[str] = ()) -> None:
        """Make the folders of the declared outputs, with nothing where a file is to go."""
        for _, path, is_folder, _ in node.spec.outputs:
            self._make_folder(path if is_folder else os.path.dirname(path), node.name)
            if not is_folder and path not in spare:
                self._make_way(node.name, path)

    def restore(self, node: Node, entry: Entry) -> bool:
        """Put an entry's outputs in place. If any of its bytes cannot be had, touch nothing and return False."""
        now = {path: self._files.fresh(path)[1] for path in entry.outputs}
        right = {path for path, state in entry.outputs.items() if now[path] in (state, MISSING)}  # nothing to clear
        wanted = {path: state for path, state in sorted(entry.outputs.items()) if now[path] != state}
        if any(of_bytes(data) != digest for digest, data in entry.inline.items()):
            return False
        staged: dict[str, str] = {}
        try:
            for path, state in wanted.items():
                if is_file(state) and state[:64] not in entry.inline:
                    staged[path] = f"{paths.STATE}/tmp/{self._run}-restore-{len(staged)}"
                    if not self._write(staged[path], state, entry):
                        return False
            self.clear(node.name, node.record, right)
            declared = {path for _, path, _, _ in node.spec.outputs}
            if undeclared := {path: state for path, state in wanted.items() if path not in declared}:
                self._history.journal(node.name, undeclared)
            self._place(node.name, wanted, staged, entry)
        finally:
            for path in staged.values():
                with contextlib.suppress(OSError):
                    os.unlink(path)
        for path, mode in sorted(entry.modes.items(), reverse=True):
            if path in wanted or entry.outputs.get(path) == FOLDER:  # a folder may have been opened up on the way
                os.chmod(path, mode & 0o777)
        self._restore_log(node, entry)
        return True

    def _place(self, name: str, wanted: dict[str, str], staged: dict[str, str], entry: Entry) -> None:
        for path, state in wanted.items():
            self._make_folder(path if state == FOLDER else os.path.dirname(path), name)
            if state == FOLDER:
                continue
            if state[:64] in entry.inline:
                with contextlib.suppress(FileExistsError):
                    self._note(path, state, self._write(path, state, entry))
                    continue
            self._make_way(name, path)
            if path in staged:
                _rename(staged.pop(path), path)
            elif is_file(state):
                self._write(path, state, entry)
            else:
                os.symlink(state[2:], path)
            self._note(path, state, is_file(state))

    def _note(self, path: str, state: str, is_written: bool) -> None:
        self._files.forget(path)
        if is_written:
            self._files.vouch(path, state)

    def _write(self, path: str, state: str, entry: Entry) -> bool:
        descriptor = frames.create(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if state[-1] == "x" else 0o666)
        try:
            if state[:64] not in entry.inline:
                return self._store.copy_out(state[:64], descriptor)
            frames.write_all(descriptor, entry.inline[state[:64]])
            return True
        finally:
            os.close(descriptor)

    def _restore_log(self, node: Node, entry: Entry) -> None:
        with contextlib.suppress(OSError):
            os.unlink(log_path(node.name))
        if entry.log:
            self._write(log_path(node.name), entry.log, entry)

    def pass_log(self, old: str, new: str) -> None:
        with contextlib.suppress(OSError):
            os.replace(log_path(old), log_path(new))

    def prune(self, folders: Iterable[str]) -> None:
        """Remove those of the folders that are empty."""
        for folder in sorted(filter(paths.inside, folders), reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def _rename(source: str, target: str) -> None:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        import shutil

        shutil.move(source, target)
