"""How tasks fit together: who makes which path, and what must come first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ensue import paths
from ensue.errors import Mistake
from ensue.formats import frames
from ensue.formats.table import TableWriter
from ensue.records import Spec


class Makers:
    """The declared outputs."""

    def __init__(self, files: dict[str, str], folders: dict[str, list[str]], above: set[str]) -> None:
        self.files, self.folders = files, folders
        self.above = above  # the folders that outputs lie in

    @property
    def outside(self) -> bool:
        """Whether some output has an absolute path."""
        return "/" in self.above

    def claim(self, spec: Spec, where: Callable[[str], str]) -> None:
        for _, path, is_folder, _ in spec.outputs:
            other = self.files.get(path) or (None if is_folder else next(iter(self.folders.get(path, ())), None))
            clash = f"both write {path}"
            if not other and not is_folder and path in self.above:
                below = (*self.files.items(), *((at, names[0]) for at, names in self.folders.items()))
                inner, other = next(pair for pair in below if paths.under(pair[0], path))
                clash = f"write the file {path} and, inside it, {inner}"
            for folder in paths.parents(path):
                if folder in self.above:
                    break
                if folder in self.files:
                    other, clash = self.files[folder], f"write the file {folder} and, inside it, {path}"
                self.above.add(folder)
            if other and (other != spec.name or path not in self.files or is_folder):
                there = spec.where if other == spec.name else where(other)
                raise Mistake(f"'{other}' ({there}) and '{spec.name}' ({spec.where}) {clash}; give each its own path")
            if path[0] == "/":
                self.above.add("/")
            if not is_folder:
                self.files[path] = spec.name
            elif self.folders.setdefault(path, [spec.name])[-1] != spec.name:
                self.folders[path].append(spec.name)

    def of(self, path: str) -> Sequence[str]:
        """Return the tasks that declare a path, or a folder above it."""
        if path in self.files:
            return (self.files[path],)
        if not self.folders:
            return ()
        return [name for at in (path, *paths.parents(path)) for name in self.folders.get(at, ())]


def needs_of(spec: Spec, names: Mapping[str, str], makers: Makers) -> tuple[str, ...]:
    """Return the names of the tasks that must succeed first."""
    found = [names[ident] for _, ident in spec.needs] + [names[ident] for ident in spec.options.get("after", ())]
    for leaf, path in spec.inputs:
        others = makers.of(path)
        if spec.name in others:
            if path in makers.files:
                raise Mistake(
                    f"{spec.where}: '{spec.name}' has {path} both as its input {leaf} and as an output, which is a "
                    "cycle; write the result to another path"
                )
            continue  # a source in the task's own output folder
        found += others
    return tuple(dict.fromkeys(found))


def cycle(names: Iterable[str], needs: Callable[[str], Iterable[str]]) -> list[str]:
    """Return the names along a cycle, with the first again at the end; or nothing."""
    cleared: set[str] = set()
    for start in names:
        trail = {} if start in cleared else {start: iter(needs(start))}
        while trail:
            need = next(trail[last := next(reversed(trail))], None)
            if need is None:
                del trail[last]
                cleared.add(last)
            elif need in trail:
                return [*list(trail)[list(trail).index(need) :], need]
            elif need not in cleared:
                trail[need] = iter(needs(need))
    return []


def cycle_mistake(loop: list[str], where: Callable[[str], str]) -> Mistake:
    shown = [f"{name} ({where(name)})" for name in loop[:-1][:20]] + ["…"] * (len(loop) > 21)
    return Mistake(
        f"these tasks form a cycle, each needing the next: {' -> '.join([*shown, loop[0]])}; remove one link"
    )


def write_plan(path: str, specs: list[Spec], blobs: dict[str, bytes], more: dict[str, Any]) -> None:
    """Check a build file's tasks, and write its plan: a shelf of sections, each loaded only by those who need it."""
    by_name = {spec.name: spec for spec in specs}
    names = {spec.ident: spec.name for spec in specs}
    makers = Makers({}, {}, set())
    for spec in specs:
        makers.claim(spec, lambda name: by_name[name].where)
    needs = {spec.name: needs_of(spec, names, makers) for spec in specs}
    if loop := cycle(needs, needs.__getitem__):
        raise cycle_mistake(loop, lambda name: by_name[name].where)
    users: dict[str, list[str]] = {}
    for name, earlier in needs.items():
        for need in earlier:
            users.setdefault(need, []).append(name)
    writer = TableWriter()

    def shelve(data: object) -> int:
        return writer.add(frames.encode(data))

    sections = more | {
        "specs": {spec.name: shelve((tuple(spec), needs[spec.name], users.get(spec.name, []))) for spec in specs},
        "names": names,
        "defaults": [spec.name for spec in specs if spec.options.get("default", True)],
        "makers": (makers.files, makers.folders, makers.above),
        "hidden": {spec.name for spec in specs if spec.options.get("hidden")},
        "stand_ins": {name: spec.name for spec in specs for name in spec.options.get("reports", ())},
        "blobs": {digest: shelve(data) for digest, data in blobs.items()},
    }
    writer.save(path, {name: shelve(section) for name, section in sections.items()})
