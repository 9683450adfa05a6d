"""How tasks fit together: who makes which path, and what must come first. Mistakes in that are named here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ensue import paths
from ensue.errors import Mistake
from ensue.spec import Output, TaskSpec

_MOST_SHOWN = 20  # Tasks of a cycle.


class Producers:
    """The declared outputs and state, with the tasks that declare them."""

    def __init__(
        self,
        files: dict[str, str] | None = None,
        folders: dict[str, list[str]] | None = None,
        above: set[str] | None = None,
        state: dict[str, list[str]] | None = None,
    ) -> None:
        self.files, self.folders, self.state = files or {}, folders or {}, state or {}
        self.above = above or set()  # The folders that hold outputs or state, and "/" if one has an absolute path.

    def flat(self) -> tuple[Any, ...]:
        return self.files, self.folders, self.above, self.state

    @property
    def has_absolute_paths(self) -> bool:
        return "/" in self.above

    def add(self, spec: TaskSpec, where: Callable[[str], str]) -> None:
        """Take in what a task declares. `where` gives the file and line of another task, for messages."""
        for output in spec.outputs:
            other, clash = self._clash(output)
            repeats_own_file = other == spec.name and output.path in self.files and not output.is_folder
            if other and not repeats_own_file:
                there = spec.where if other == spec.name else where(other)
                raise Mistake(f"'{other}' ({there}) and '{spec.name}' ({spec.where}) {clash}; give each its own path")
            if output.path[0] == "/":
                self.above.add("/")
            if not output.is_folder:
                self.files[output.path] = spec.name
            elif spec.name not in self.folders.setdefault(output.path, [])[-1:]:
                self.folders[output.path].append(spec.name)
        for path in spec.options.state:
            if any(output.path == path for output in spec.outputs):
                raise Mistake(f"{spec.where}: {path} is both state and an output of '{spec.name}'; choose one")
            self.state.setdefault(path, []).append(spec.name)
            self.above.update(paths.parents(path))

    def _clash(self, output: Output) -> tuple[str, str]:
        """Return a task whose output is in the way of this one, and how. Notes the folders above it."""
        path = output.path
        for folder in paths.parents(path):
            if folder in self.above:
                break
            if folder in self.files:
                return self.files[folder], f"write the file {folder} and, inside it, {path}"
            self.above.add(folder)
        if path in self.files:
            return self.files[path], f"both write {path}"
        if not output.is_folder and path in self.folders:
            return self.folders[path][0], f"both write {path}"
        if not output.is_folder and path in self.above:
            inner, other = self.below(path)[0]
            return other, f"write the file {path} and, inside it, {inner}"
        return "", ""

    def of(self, path: str) -> Sequence[str]:
        """Return the tasks that declare a path, or a folder above it."""
        if path in self.files:
            return (self.files[path],)
        if not self.folders:
            return ()
        return [name for at in (path, *paths.parents(path)) for name in self.folders.get(at, ())]

    def below(self, folder: str) -> list[tuple[str, str]]:
        """Return each declared output at or below a folder, with its task."""
        found = [(path, name) for path, name in self.files.items() if paths.under(path, folder)]
        return found + [(at, name) for at, names in self.folders.items() if paths.under(at, folder) for name in names]


class Layout(NamedTuple):
    names: dict[str, str]  # By ident.
    producers: Producers
    needs: dict[str, tuple[str, ...]]
    users: dict[str, list[str]]


def checked(specs: list[TaskSpec]) -> Layout:
    """Link tasks to each other. Raises Mistake if two write one path, or if they form a cycle."""
    places = {spec.name: spec.where for spec in specs}
    names = {spec.ident: spec.name for spec in specs}
    producers = Producers()
    for spec in specs:
        producers.add(spec, places.__getitem__)
    needs = {spec.name: needs_of(spec, names, producers) for spec in specs}
    if loop := cycle(needs, needs.__getitem__):
        raise cycle_mistake(loop, places.__getitem__)
    users: dict[str, list[str]] = {}
    for name, earlier in needs.items():
        for need in earlier:
            users.setdefault(need, []).append(name)
    return Layout(names, producers, needs, users)


def needs_of(spec: TaskSpec, names: Mapping[str, str], producers: Producers) -> tuple[str, ...]:
    """Return the names of the tasks that must succeed first."""
    found = [names[ident] for _, ident in spec.needs] + [names[ident] for ident in spec.options.after]
    for leaf, path in spec.inputs:
        others = producers.of(path)
        if spec.name not in others:  # Otherwise it is a source in the task's own output folder.
            found += others
        elif path in producers.files:
            raise Mistake(
                f"{spec.where}: '{spec.name}' has {path} both as its input {leaf} and as an output, which is a "
                "cycle; write the result to another path"
            )
    return tuple(dict.fromkeys(found))


def cycle(names: Iterable[str], needs: Callable[[str], Iterable[str]]) -> list[str]:
    """Return the names along a cycle, with the first again at the end; or nothing."""
    cleared: set[str] = set()
    for start in names:
        if start in cleared:
            continue
        trail = {start: iter(needs(start))}
        while trail:
            last = next(reversed(trail))
            need = next(trail[last], None)
            if need is None:
                del trail[last]
                cleared.add(last)
            elif need in trail:
                return [*list(trail)[list(trail).index(need) :], need]
            elif need not in cleared:
                trail[need] = iter(needs(need))
    return []


def cycle_mistake(loop: list[str], where: Callable[[str], str]) -> Mistake:
    shown = [f"{name} ({where(name)})" for name in loop[:-1][:_MOST_SHOWN]]
    if len(loop) - 1 > _MOST_SHOWN:
        shown.append("…")
    chain = " -> ".join([*shown, loop[0]])
    return Mistake(f"these tasks form a cycle, each needing the next: {chain}; remove one link")
