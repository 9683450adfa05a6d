"""The graph of things that code reaches, and the fingerprint of all that lies behind one of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from ensue.fingerprint.digest import of_data


class Code(NamedTuple):
    """The fingerprint of a function."""

    parts: dict[str, str]  # "function helpers.scale" -> digest
    covered: frozenset[str]  # Source files that `parts` accounts for even if the task imports them late.
    sees_import: bool  # Files and variables read at import may matter in ways that `parts` does not show.
    sees_params: bool = False  # So may the values of `param`. Implies `sees_import`.


class Node:
    """A function, class, global or module. Its digest is its own: what it uses is named, and has a node too."""

    def __init__(self, name: str, fill: Callable[[Node], None]) -> None:
        self.name = name
        self.fill: Callable[[Node], None] | None = fill
        self.digest = ""
        self.notes: list[object] = []
        self.edges: list[Node] = []
        # Reached only if some code in reach mentions one of the names, as a docstring is by `__doc__`.
        self.extras: list[tuple[frozenset[str], Node]] = []
        self.names: frozenset[str] = frozenset()
        self.covers: str | None = None  # The source file of a late module, which this node accounts for.
        self.mutables: dict[int, int] = {}  # The mutable objects in its value, by id, numbered in their order.
        self.keeps: list[object] = []  # Those objects, so that their ids stay taken.
        self.imports_anything = self.sees_import = self.sees_params = False

    def note(self, *facts: object) -> None:
        self.notes.append(facts)

    def link(self, other: Node) -> None:
        self.edges.append(other)
        self.notes.append(other.name)

    def complete(self) -> None:
        if self.fill is not None:
            self.fill(self)
            self.digest, self.fill, self.notes = of_data(self.notes), None, []


class Graph:
    """All nodes that have been made."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self._subjects: list[object] = []  # They are kept so that their ids stay taken.

    def node(self, key: Hashable, name: str, fill: Callable[[Node], None], subject: object = None) -> Node:
        """Return the one node for `key` and `subject`. It is filled when first visited, so no walk recurses."""
        key = (key, id(subject))
        if key not in self._nodes:
            self._nodes[key] = Node(name, fill)
            self._subjects.append(subject)
        return self._nodes[key]


def gather(entry: Node, others: list[Node]) -> Code:
    """Return the fingerprint of all that these nodes reach."""
    nodes = _behind([entry, *others])
    # Closures and lambdas share names. They share a part, in which their order and who uses which both count.
    namesakes: dict[str, list[Node]] = {}
    rank: dict[Node, int] = {}
    for node in nodes:
        group = namesakes.setdefault(node.name, [])
        if group:
            rank[node] = len(group)
        group.append(node)

    def digest(node: Node) -> str:
        wiring = [(at, rank[edge]) for at, edge in enumerate(node.edges) if edge in rank] if rank else []
        # The entry is marked because two functions that call each other reach the same things.
        return of_data((node.digest, wiring, node is entry)) if wiring or node is entry else node.digest

    parts = {
        name: digest(group[0]) if len(group) == 1 else of_data([*map(digest, group)])
        for name, group in namesakes.items()
    }
    shared = _shared_objects(nodes)
    if shared:
        parts["which globals are one object"] = of_data(shared)
    covered = [] if any(node.imports_anything for node in nodes) else [node.covers for node in nodes if node.covers]
    sees_params = any(node.sees_params for node in nodes)
    return Code(parts, frozenset(covered), sees_params or any(node.sees_import for node in nodes), sees_params)


def _shared_objects(nodes: list[Node]) -> list[tuple[str, int, str, int]]:
    """List the mutable objects that two nodes hold, as after `B = A`. Changing one then changes the other."""
    holders = sorted((node for node in nodes if node.mutables), key=lambda node: (len(node.mutables), node.name))
    first_holders: dict[int, Node] = {}
    shared = []
    for node in holders:
        for key in first_holders.keys() & node.mutables.keys():
            shared.append((first_holders[key].name, first_holders[key].mutables[key], node.name, node.mutables[key]))
        if node is not holders[-1]:  # The last is the largest, and nothing is compared with it.
            first_holders.update({key: node for key in node.mutables if key not in first_holders})
    return sorted(shared)


def _behind(starts: list[Node]) -> list[Node]:
    """List what `starts` reach, in an order that depends only on what they hold."""
    found: list[Node] = []
    seen: set[Node] = set()
    names: set[str] = set()
    waiting: list[tuple[frozenset[str], Node]] = []
    while starts:
        for node in starts:  # It grows.
            if node not in seen:
                seen.add(node)
                found.append(node)
                node.complete()
                starts += node.edges
                waiting += node.extras
                names |= node.names
        starts = [node for triggers, node in waiting if not triggers.isdisjoint(names)]
        waiting = [extra for extra in waiting if extra[0].isdisjoint(names)]
    return found
