"""Makes sense of a worker's report: what the task read, what it made, and what it should not have touched."""

from __future__ import annotations

import os
from typing import Any

from ensue import paths
from ensue.engine.graph import Node
from ensue.engine.world import World
from ensue.execute.job import Report
from ensue.fingerprint import signature
from ensue.fingerprint.files import FOLDER, MISSING, UNKNOWN
from ensue.records import Observed

Tokens = dict[str, Any]


class Reader:
    """Turns the tokens that a recorder took at first touch into observations."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._sets: dict[tuple[Any, ...], str] = {}
        parent = os.path.dirname(world.root)
        shared = parent in ("/", "/tmp", "/opt", "/usr", "/usr/local", "/home", os.path.expanduser("~"))
        self._beside = "\0" if shared else parent + "/"

    def observe(self, tokens: Tokens, moved: list[str]) -> Observed:
        """Names of what has changed since it was first touched are added to `moved`."""
        world, found = self._world, {}
        for key, token in tokens.items():
            kind, name = key[0], key[1:]
            if kind == "e" or (kind == "s" and "r" + name in tokens):
                continue
            if kind in "rs":
                signed, state = world.files.fresh(name)
                if token not in (signed, state) and (kind == "r" or not world.maker(name)):
                    if state != FOLDER or name not in world.graph.makers.above:
                        moved.append(name)
            elif kind in "dm":
                world.files.listing(name if kind == "d" else name.rpartition("/")[0] or "/", again=True)
            elif kind == "w":
                key = self._program(name, token, tokens, moved)
            for one in self._spellings(key, "e" + name in tokens) if name[:1] == "/" and kind in "rsdm" else (key,):
                found[one] = world.state(one)
            if kind == "d":
                then = world.entries_state(name, token)
            elif kind == "m":
                then = world.module_state(name.rpartition("/")[0] or "/", token)
            else:
                then = token if kind in "vgh" else found[one]
            if then != found[one] and kind != "v":
                moved.append(name.partition("\0")[0] if kind != "d" else f"the list of files in {name}")
        return found

    def _spellings(self, key: str, from_project: bool) -> list[str]:
        """A file beside the project may have been found from its path; then another checkout has its own."""
        portable = self._world.places.portable(key[1:])
        if portable.startswith(("//env", "//python")) or not (from_project or key[1:].startswith(self._beside)):
            return [key[0] + portable]
        relative = key[0] + os.path.relpath(key[1:], self._world.root)
        return [relative] if from_project else [relative, key[0] + portable]

    def _program(self, name: str, token: Any, tokens: Tokens, moved: list[str]) -> str:
        if token is None:
            return "w" + name
        folder, first = token
        local = paths.normal(f"{folder}/{name}", self._world.root)
        self._world.files.forget(local)
        if first not in self._world.files.fresh(paths.normal(os.path.realpath(local), self._world.root)):
            moved.append(local)
        # A program that reads files near itself, as a virtual environment's Python does, is not the same elsewhere.
        near = tuple({os.path.dirname(one).rstrip("/") + "/" for one in (folder, os.path.realpath(folder))})
        system = "/" in near or "/usr/" in near
        own = (f"{folder}/", os.path.realpath(folder) + "/") if system else near
        return ("W" if any(key[0] in "rsdm" and key[1:].startswith(own) for key in tokens) else "w") + name

    def shared(self, tokens: Tokens, moved: list[str]) -> list[str]:
        """The same for what many tasks have in common. Returns the digest of the set, if there is one."""
        if not tokens:
            return []
        world, memo = self._world, tuple(tokens.items())
        if memo not in self._sets or world.set_differences(self._sets[memo]):
            before = len(moved)
            with world.impersonal():
                digest = world.history.intern(self.observe(tokens, moved))
            world.rejudge(digest)
            world.set_differences(digest)
            if len(moved) > before:
                return [digest]
            self._sets[memo] = digest
        return [self._sets[memo]]


class Harvest:
    """The sorted-out report of one execution."""

    def __init__(
        self, node: Node, report: Report, kept: dict[str, str], given: Tokens, world: World, reader: Reader
    ) -> None:
        """`kept` is what the task made earlier and went on from; `given` are the files that its manifest covers."""
        self._node, self._world = node, world
        self.made: list[str] = []  # may include paths that are gone again
        self.edited: list[str] = []
        self.consumed: set[str] = set()  # the states of the edited sources before, and MISSING if one is gone
        self.moved: list[str] = []
        self.touched_git = self.wrote_outside = False
        self._folders = [path for _, path, is_folder, _ in node.spec.outputs if is_folder]
        self._declared = {path for _, path, _, _ in node.spec.outputs}
        tokens = dict(report.phases.get("task", {}))
        for path in report.rescued.keys() & report.moved.values():  # It was only moved out of the way.
            tokens.pop("r" + path, None)
        appended = report.appended & report.written.keys()
        tokens |= {"r" + path: report.written[path] for path in appended if report.written[path] != MISSING}
        aliases = self._aliases(report)
        written = (
            {_through(path, aliases): before for path, before in report.written.items()} if aliases else report.written
        )
        own = self._sort_writes(written, report.rescued, kept, tokens)
        _note_orphans(tokens, world)
        above = {folder for path in self._declared for folder in paths.parents(path)}
        project: Tokens = {}
        outside: Tokens = {}
        options = node.spec.options
        own_search = "cwd" in options or "PATH" in (options.get("env") or ())
        ignored = [pattern[1:] for pattern in world.ignores() if pattern[0] == "$"]
        makers = world.graph.makers
        # Where no path outside the project is special to this task or made by another, most tokens need no look.
        simple = not aliases and "/" not in {path[0] for path in (*own, *given)} and not makers.outside
        for key, token in tokens.items():
            if simple and key[1] == "/":
                outside[key] = token
                continue
            kind, name = key[0], key[1:]
            if kind in "rsd":
                path = _through(name, aliases) if aliases else name
                if path in own or (kind == "s" and path in above) or (kind == "d" and path in self._declared):
                    if kind != "d" or written.get(path) == MISSING or path not in self._folders:
                        continue
                if (
                    kind == "d"
                    and name + "/." in given
                    or (kind == "s" and name not in given and _covered(name, given))
                ):
                    continue
                if kind == "d" and token:
                    if name[0] == "/" and any(one.rpartition("/")[0] == name for one in own):
                        continue
                    token = tuple(entry for entry in token if paths.child(name, entry.rstrip("/")) not in own)
                elif name in given and kind != "d":
                    if token not in (now := world.files.fresh(name)):
                        self.moved.append(name)
                    if now[1][:2] != "l:":  # the manifest has what is behind a link, but not where that lies
                        continue
                elif kind == "r" and name[0] == "/" and name in world.graph.makers.files:
                    project[key] = token
                    continue
            elif kind == "v" and ignored and _matches(name, ignored):
                continue
            if kind in "rsdme":
                (outside if name[0] == "/" else project)[key] = token
            else:
                (project if kind in "cgh" or (kind == "w" and own_search) else outside)[key] = token
        # A name that it used for a while, such as a lock's, had to be free.
        for path in self.made:
            if written.get(path) == MISSING and os.path.dirname(path) not in own and not os.path.lexists(path):
                if paths.inside(path):
                    project["s" + path] = signature.ABSENT
        self.tokens = project
        self._outside, self._reader = outside, reader

    def observe(self) -> tuple[Observed, list[str]]:
        """Call once history knows what the task made, since listings leave that out."""
        return self._reader.observe(self.tokens, self.moved), self._reader.shared(self._outside, self.moved)

    def _aliases(self, report: Report) -> dict[str, str]:
        """Map real paths to declared ones, for outputs that lie behind a link or outside the project."""
        found = {}
        for _, path, is_folder, _ in self._node.spec.outputs:
            if is_folder or path not in report.written:
                folder, name = (path, "") if is_folder else os.path.split(path)
                real = paths.normal(os.path.join(os.path.realpath(folder), name), self._world.root)
                if real != path:
                    found[real] = path
                    if not is_folder and paths.inside(path) and not paths.inside(real) and folder:
                        found[os.path.dirname(real)] = folder  # for what it writes beside the output
        return found

    def _sort_writes(self, written: Tokens, rescued: dict[str, str], kept: dict[str, str], tokens: Tokens) -> set[str]:
        """Return the paths that are the task's own doing, and so not its inputs."""
        files = self._world.files
        # A file that it went on from is an input if its bytes stayed, as after chmod; else no clean run would agree.
        rescued = {path: copy for path, copy in rescued.items() if copy or "r" + path not in tokens}
        self.moved += [path for path in rescued if "r" + path in tokens]
        own = {*self._declared, *kept, *rescued}
        self.made += [*kept, *rescued]
        for path, before in written.items():
            files.forget(path)
            if path in own:
                continue
            in_folder = any(paths.under(path, folder) for folder in self._folders)
            if not in_folder and path[0] == "/":
                if before != MISSING and before == signature.of_path(path):
                    tokens["r" + path] = before
                    continue
                self.wrote_outside |= before != MISSING or os.path.lexists(path)
            elif ".git" in path.split("/"):
                self.touched_git |= not path.endswith("/index") and files.state(path) != before
            elif before == MISSING or ("r" + path not in tokens and self._takes_over(path, before)):
                self.made.append(path)
            elif (now := files.state(path)) == before or before == signature.of_path(path):
                tokens.pop("s" + path, None)
                tokens[("s" if now == FOLDER else "r") + path] = now
                continue
            elif before != FOLDER:
                self.edited.append(path)
                if not self._world.maker(path):
                    self.consumed |= {before, MISSING} if now == MISSING else {before}
            own.add(path)
        # A folder that some task made belongs to all that write in it, or it would be the user's once that one reruns.
        owners = self._world.history.owners
        above = {folder for path in self.made for folder in paths.parents(path)} - own
        self.made += (shared := sorted(folder for folder in above if folder in owners))
        return own.union(shared)

    def _takes_over(self, path: str, before: str) -> bool:
        """Tell whether it overwrote an undeclared output of a task that is gone, or has yet to be decided."""
        history = self._world.history
        owner = history.owners.get(path)
        if not owner or self._world.is_claimed(path, owner):
            return False
        return os.path.lexists(path) and history.owned(owner, history.record(owner)).get(path) == before

    def unmet(self, observed: Observed) -> tuple[str, str] | None:
        """Return a file that the task read, or tried to, and the task that makes it, if that is not upstream."""
        for key, state in observed.items():
            if key[0] == "r" and state == UNKNOWN and (maker := self._world.stranger(key[1:])):
                return key[1:], maker
        return None


def _note_orphans(tokens: Tokens, world: World) -> None:
    """Listings leave orphans out, but the task has seen them, which a clean run would not. So they count as read."""
    met = []
    for key, token in tokens.items():
        if key[0] in "sd" and key[1] != "/":
            met += [key[1:]] if key[0] == "s" else [paths.child(key[1:], one.rstrip("/")) for one in token or ()]
    for path in filter(world.is_orphan, met):
        tokens.setdefault("r" + path, world.files.fresh(path)[1])


def _covered(path: str, given: Tokens) -> bool:
    return path + "/." in given or (path.rpartition("/")[0] or ".") + "/." in given


def _through(path: str, aliases: dict[str, str]) -> str:
    for real, declared in aliases.items():
        if paths.under(path, real):
            return declared + path[len(real) :]
    return path


def _matches(name: str, patterns: list[str]) -> bool:
    from fnmatch import fnmatchcase

    return any(fnmatchcase(name, pattern) for pattern in patterns)


def depfile_inputs(path: str, cwd: str, root: str) -> list[str]:
    """Return the prerequisites in a Make-style dependency file."""
    import re

    with open(path, "rb") as file:
        text = re.sub(r"\\\r?\n", " ", os.fsdecode(file.read()))
    rules = [re.split(r":(?:\s|$)", line, maxsplit=1) for line in text.splitlines()]
    words = [word for rule in rules if len(rule) == 2 for word in re.findall(r"(?:\\.|\S)+", rule[1])]
    return [
        paths.normal(os.path.join(cwd, re.sub(r"\\([ #:])", r"\1", word).replace("$$", "$")), root) for word in words
    ]
