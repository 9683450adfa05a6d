"""The tools `clean` and `cleandead`: which files they select, and what they print. The caller removes the files."""

from __future__ import annotations

from ensue.graph.order import upstream
from ensue.ninja import dyndep
from ensue.ninja.errors import NinjaError, NinjaExit, diagnostic
from ensue.ninja.flags import tool_flags
from ensue.ninja.manifest import Edge, Manifest
from ensue.ninja.targets import inputs_of
from ensue.ninja.text import canonical

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

_USAGE = """\
usage: ninja -t clean [options] [targets]

options:
  -g     remove the outputs of generator edges too
  -r     take the words as names of rules, and not of targets
"""


class Selection:
    """The files to remove, whether or not they exist."""

    def __init__(self) -> None:
        self.groups: list[tuple[str, list[str]]] = []  # a heading such as "Target all", or none, and its files
        self.errors: list[str] = []  # about unknown names; the other names are cleaned all the same

    def files(self) -> list[str]:
        """Return each file once."""
        return list(dict.fromkeys(path for _, paths in self.groups for path in paths))


def select(manifest: Manifest, words: list[str]) -> Selection:
    """Select what `-t clean` removes when it is given these words. Raises NinjaExit."""
    flags, names = tool_flags("clean", words, _USAGE, "gr")
    if "r" in flags and not names:
        raise NinjaError("expected a rule to clean")
    _load_dyndeps(manifest)
    if "r" in flags:
        return _select_rules(manifest, names)
    if names:
        return _select_targets(manifest, names)
    selection = Selection()
    edges = [edge for edge in manifest.edges if "g" in flags or not edge.generator]
    selection.groups.append(("", _files_of(edges)))
    return selection


def select_dead(manifest: Manifest, built_before: Iterable[str]) -> Selection:
    """Select what `-t cleandead` removes: the outputs of earlier builds that no edge names any more."""
    _load_dyndeps(manifest)
    selection = Selection()
    selection.groups.append(("", [path for path in built_before if path not in manifest.paths]))
    return selection


def carry_out(selection: Selection, remove: Callable[[str], bool], verbose: bool) -> Iterator[str]:
    """Pass each file to `remove`, and yield the tool's output. Raises NinjaExit at the end if anything went wrong.

    `remove` tells whether the file was there, and may raise OSError. Ninja is verbose under both `-v` and `-n`.
    """
    errors = list(selection.errors)
    seen = set()
    count = 0
    yield "Cleaning...\n" if verbose else "Cleaning... "
    for heading, paths in selection.groups:
        if verbose and heading:
            yield heading + "\n"
        for path in paths:
            if path in seen:
                continue
            seen.add(path)
            try:
                existed = remove(path)
            except OSError as error:
                errors.append(f"remove({path}): {error.strerror}")
                continue
            if existed:
                count += 1
                if verbose:
                    yield f"Remove {path}\n"
    yield f"{count} files.\n"
    if errors:
        raise NinjaExit(1, stderr="".join(diagnostic("error", message) for message in errors))


def _load_dyndeps(manifest: Manifest) -> None:
    for path in list(manifest.pending_dyndeps):
        try:
            dyndep.load(manifest, path)
        except NinjaError:
            continue  # The file may not have been built yet. What is known without it is still cleaned.


def _select_rules(manifest: Manifest, names: list[str]) -> Selection:
    selection = Selection()
    for name in names:
        if name in manifest.rules:
            selection.groups.append((f"Rule {name}", _files_of(edge for edge in manifest.edges if edge.rule == name)))
        else:
            selection.errors.append(f"unknown rule '{name}'")
    return selection


def _select_targets(manifest: Manifest, names: list[str]) -> Selection:
    selection = Selection()
    for name in names:
        if not name:
            selection.errors.append("failed to canonicalize '': empty path")
            continue
        target = canonical(name)
        if target in manifest.paths:
            selection.groups.append((f"Target {target}", _files_below(manifest, target)))
        else:
            selection.errors.append(f"unknown target '{target}'")
    return selection


def _files_below(manifest: Manifest, target: str) -> list[str]:
    """Return a target and the built files that it needs, from the top down. The other outputs of their edges stay."""
    files = []

    def visit(path: str) -> list[str]:
        edge = manifest.producers.get(path)
        if edge and not edge.is_phony:
            files.extend([path, *_side_files(edge)])
        return inputs_of(manifest, path)

    upstream([target], visit, key=str)
    return files


def _files_of(edges: Iterable[Edge]) -> list[str]:
    files = []
    for edge in edges:
        # The output of a phony edge is often a source, so it stays even under `-r phony`, where Ninja removes it.
        if not edge.is_phony:
            files += edge.all_outputs() + _side_files(edge)
    return files


def _side_files(edge: Edge) -> list[str]:
    return [path for path in (edge.depfile, edge.rspfile) if path]
