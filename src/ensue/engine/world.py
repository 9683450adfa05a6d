"""What each kind of observation finds now, as one task is allowed to see it.

Everything that is consulted goes into `deps`, from which the certificate is made: a path gives its signature, NUL and a
variable's name give its state, and SET and a digest stand for all that a shared set rests on.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ensue import paths
from ensue.engine import machine
from ensue.engine.graph import Graph, Node
from ensue.engine.history import History
from ensue.execute import environment
from ensue.fingerprint.certificate import variable_state
from ensue.fingerprint.files import FOLDER, MISSING, UNKNOWN, Files, module_entries, names_state
from ensue.fingerprint.signature import of_names, of_path
from ensue.records import Observed
from ensue.store.local import Store

SET = "\1"
_MAX_LINKS = 40


class World:
    graph: Graph
    code: Callable[[str], str]  # the digest of the project code that a "c" observation names

    def __init__(self, root: str, files: Files, history: History, store: Store, ignore: tuple[str, ...]) -> None:
        self._ignore = ignore
        self._matchers: dict[tuple[str, ...], Callable[[str], bool]] = {}
        self.root, self.files, self.history, self._store = root, files, history, store
        self.places = paths.Places(root)
        self.epoch = 0
        self.viewer: Node | None = None
        self.deps: dict[str, Any] = {}
        self.set_deps: dict[str, dict[str, Any]] = {}
        self._verdicts: dict[str, tuple[list[str], list[tuple[str, int]]]] = {}

    def view(self, node: Node | None) -> None:
        """Begin a decision."""
        self.viewer, self.deps = node, {}
        if node:
            node.deps = self.deps

    @contextmanager
    def impersonal(self) -> Iterator[None]:
        """Step out of the current decision, to judge what is the same for every task."""
        viewer, deps = self.viewer, self.deps
        self.view(None)
        try:
            yield
        finally:
            self.viewer, self.deps = viewer, deps

    def forget(self) -> None:
        """Anything may have changed."""
        self.epoch += 1
        self.files.forget_all()
        self._verdicts.clear()

    def look(self, path: str) -> str:
        self.deps[path], state = self.files.look(path)
        return state

    def content(self, path: str) -> str:
        """Return the state of what a path leads to."""
        for _ in range(_MAX_LINKS):
            state = self.look(path)
            if state[:2] != "l:":
                return state
            path = os.path.join(os.path.dirname(path), state[2:])
        return MISSING

    def variable(self, name: str) -> str | None:
        self.deps["\0" + name] = variable_state(value := os.environ.get(name))
        return value

    def listing(self, folder: str) -> tuple[str, ...] | None:
        self.deps[folder + "/."], entries = self.files.listing(folder)
        return entries

    def maker(self, path: str) -> str | None:
        return self.graph.makers.files.get(path) or self.history.owners.get(path)

    def is_claimed(self, path: str, maker: str) -> bool:
        """Tell whether a file can no longer pass to another task: it is declared, or its maker is done in this run."""
        return path in self.graph.makers.files or (maker in self.graph.nodes and self.graph[maker].done)

    def stranger(self, path: str) -> str | None:
        """Return the task that makes a file, if the viewer does not depend on it."""
        name, node = self.maker(path), self.viewer
        if name and node and name != node.name and name in self.graph and not self.graph.is_upstream(name, node):
            return name
        return None

    def hidden(self, path: str, is_folder: bool) -> bool:
        """What the viewer, or a task not upstream of it, makes is left out; and so is a folder with only that in it."""
        makers, node = self.graph.makers, self.viewer
        maker = self.maker(path)
        if not is_folder:
            return maker is not None and not (node and self.graph.is_upstream(maker, node))
        names = [*makers.folders.get(path, ()), *([maker] if maker else ())]
        if not (names or path in makers.above) or (node and any(self.graph.is_upstream(one, node) for one in names)):
            return False
        return next(self.visible(path, self.listing(path) or ()), None) is None

    def is_orphan(self, path: str) -> bool:
        """Tell whether a path's maker is surely gone: the plan lacks it, and so does whatever task once added it."""
        if not (name := self.maker(path)):
            return False
        ancestor, seen = name, set()
        while ancestor and ancestor not in self.graph and ancestor not in seen:
            seen.add(ancestor)
            ancestor = record.parent if (record := self.history.record(ancestor)) else ""
        if ancestor == name or ancestor not in self.graph:
            return ancestor != name
        return bool(self.viewer and self.graph.is_upstream(ancestor, self.viewer))

    def visible(self, folder: str, entries: tuple[str, ...]) -> Iterator[str]:
        ignored = self.ignored()
        if entries:
            self.history.catch_up()
        for entry in entries:
            path = paths.child(folder, name := entry.rstrip("/"))
            by_name = paths.ignored_by_name("/" + name if path[0] == "/" else name)  # a declared `mlruns` counts
            if not (by_name or ignored(path) or self.hidden(path, entry[-1] == "/")):
                yield entry

    def ignores(self) -> tuple[str, ...]:
        """Return the viewer's `ignore` patterns and `$NAMES`, with those of the settings."""
        return (*self._ignore, *self.viewer.spec.options.get("ignore", ())) if self.viewer else self._ignore

    def ignored(self) -> Callable[[str], bool]:
        patterns = self.ignores()
        if patterns not in self._matchers:
            self._matchers[patterns] = paths.matcher(patterns)
        return self._matchers[patterns]

    def is_made(self, path: str) -> bool:
        """Tell `glob` what to leave out. The output of a task that is gone is a source again once it is edited."""
        if path in self.graph.makers.files:
            return True
        owner = self.history.owners.get(path)
        if owner is None or owner in self.graph.plan["specs"]:
            return owner is not None
        record = self.history.record(owner)
        dynamic = bool(record and record.parent)
        return dynamic or self.history.owned(owner, record).get(path) in (UNKNOWN, self.look(path))

    def tree(self, folder: str) -> dict[str, str]:
        """Return the state of everything visible below a folder."""
        found, todo = {}, [folder]
        for at in todo:
            for entry in self.visible(at, self.listing(at) or ()):
                path = paths.child(at, entry.rstrip("/"))
                state = found[path] = FOLDER if entry[-1] == "/" else self.look(path)
                if state == FOLDER:
                    todo.append(path)
                elif state[:2] == "l:":
                    found[path] += " " + self.content(path)
        return found

    def entries_state(self, folder: str, entries: tuple[str, ...] | None) -> str:
        shown = tuple(self.visible(folder, entries or ()))
        made_for_outputs = folder in self.graph.makers.above or folder in self.graph.makers.folders
        return names_state(None if entries is None or (not shown and made_for_outputs) else shown)

    def search_path(self) -> list[str]:
        options = self.viewer.spec.options if self.viewer else {}
        own = options["env"].get("PATH") if isinstance(options.get("env"), dict) else None
        cwd = os.path.join(self.root, options["cwd"]) if "cwd" in options else self.root
        return environment.search_path(own or self.variable("PATH") or os.defpath, cwd)

    def which(self, name: str) -> tuple[str, str]:
        """Return the folder in which PATH has a program, and the program's state."""
        for folder in self.search_path():
            state = self.content(paths.normal(f"{folder}/{name}", self.root))
            if state[-1] == "x" or state[:2] == "t:":
                return folder, state
        return "", MISSING

    def state(self, key: str) -> str:
        kind, name = key[0], key[1:]
        if kind in "rs":
            state = self.look(path := self.places.local(name))
            if kind == "r":
                return UNKNOWN if self.viewer and name[0] != "/" and self.stranger(path) else state
            if state != MISSING and name[0] != "/" and self.hidden(path, state == FOLDER):
                return MISSING
            return state
        if kind == "d":
            return self.entries_state(path := self.places.local(name), self.listing(path))
        if kind == "m":
            folder, _, module = self.places.local(name).rpartition("/")
            return self.module_state(folder or "/", module_entries(self.listing(folder or "/"), module))
        if kind == "v":
            return variable_state(self.variable(name))
        if kind in "wW":
            folder, state = self.which(name)
            return f"{state} {self.places.portable(os.path.realpath(folder))}" if kind == "W" and folder else state
        if kind == "p":
            return self._python_path_state(name)
        if kind == "g":
            from ensue.graph import sources

            return names_state(sources.find(key, self.listing, self.is_made))
        if kind == "h":
            return self._head_state(*name.split(":", 1))
        return self.code(name) if kind == "c" else machine.features() if kind == "f" else UNKNOWN

    def module_state(self, folder: str, entries: tuple[str, ...]) -> str:
        return " ".join(entries if folder[0] == "/" else self.visible(folder, entries))

    def _python_path_state(self, name: str) -> str:
        if not (text := self.variable("PYTHONPATH")):
            return ""
        found = []
        for entry in text.split(os.pathsep):
            folder = paths.normal(entry, self.root)
            entries = self.listing(folder)
            if self.module_state(folder, module_entries(entries, name)) or (
                entries is None and len(self.look(folder)) > 1
            ):
                found.append(self.places.portable(os.path.realpath(folder)))
        return os.pathsep.join(dict.fromkeys(found))

    def _head_state(self, size: str, path: str) -> str:
        for one in {path, os.path.realpath(path)}:
            self.deps[one] = of_path(one)
        try:
            if not os.path.isfile(path):  # Opening a pipe would wait for ever.
                return MISSING
            with open(path, "rb") as file:
                return names_state((file.read(int(size)).hex(),))
        except OSError:
            return MISSING

    def differences(self, observed: Observed, enough: int = 1) -> list[str]:
        """Return the first few observations that no longer hold."""
        found = []
        for key, state in observed.items():
            if self.state(key) != state:
                found.append(key)
                if len(found) >= enough:
                    break
        return found

    def find_set(self, digest: str) -> Observed | None:
        found = self.history.find_set(digest)
        if found is None and (found := self._store.observations(digest)) is not None:
            self.history.intern(found)
        return found

    def set_differences(self, digest: str) -> list[str]:
        """The same for a shared set. It is judged once, and again only if a project path that it rests on changes."""
        self.deps[SET + digest] = None
        verdict = self._verdicts.get(digest)
        if verdict is None or any(self._signature(path) != signed for path, signed in verdict[1]):
            with self.impersonal():
                observed = self.find_set(digest)
                found = ["?"] if observed is None else self.differences(observed, 3)
                deps = self.set_deps[digest] = self.deps
            verdict = self._verdicts[digest] = found, [pair for pair in deps.items() if pair[0][0] not in "/\0\1"]
        return verdict[0]

    def has_moved(self, deps: dict[str, Any]) -> bool:
        """Look again at the project's paths among some `deps`."""
        own = [path for path in deps if path[0] not in "/\0\1"]
        moved = [path for path, now in zip(own, of_names(own), strict=True) if now != deps[path]]
        self.files.expire(moved)
        return bool(moved)

    def rejudge(self, digest: str) -> None:
        self._verdicts.pop(digest, None)

    def _signature(self, path: str) -> int:
        return self.files.listing(path[:-2])[0] if path.endswith("/.") else self.files.look(path)[0]
