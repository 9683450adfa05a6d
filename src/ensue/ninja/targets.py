"""From the words on the command line to paths, and from paths to the edges that they need.

No walk here recurses, so a chain may be of any length.
"""

from __future__ import annotations

from ensue.graph.order import upstream
from ensue.ninja.errors import NinjaError
from ensue.ninja.manifest import Edge, Manifest
from ensue.ninja.text import canonical, did_you_mean

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

_HINTS = {"clean": ", did you mean 'ninja -t clean'?", "help": ", did you mean 'ninja -h'?"}


def resolve(manifest: Manifest, words: list[str], find_reader: Callable[[str], str | None] | None = None) -> list[str]:
    """Return the paths that the words name, or the default targets if there are none. Raises NinjaError.

    `file^` is the first output made from that file. For a file that no edge lists, such as a header, `find_reader` may
    give an output whose command is known to have read it.
    """
    if not words:
        return list(manifest.defaults) or roots(manifest)
    consumers = manifest.consumers() if any("^" in word for word in words) else {}
    paths = []
    for word in words:
        if not word:
            raise NinjaError("empty path")
        path = canonical(word)
        if not path.endswith("^"):
            _check_known(manifest, path)
            paths.append(path)
            continue
        source = path[:-1]
        if source in consumers:
            paths.append(consumers[source][0].name)
            continue
        reader = find_reader(source) if find_reader else None
        if reader is None:
            _check_known(manifest, source)
            raise NinjaError(f"'{source}' has no out edge")
        paths.append(reader)
    return paths


def _check_known(manifest: Manifest, path: str) -> None:
    if path not in manifest.paths:
        hint = _HINTS.get(path) or did_you_mean(path, manifest.paths)
        raise NinjaError(f"unknown target '{path}'{hint}")


def roots(manifest: Manifest) -> list[str]:
    """Return the outputs that are no edge's input. Raises NinjaError if there are edges, but no such outputs."""
    used = {path for edge in manifest.edges for path in edge.all_inputs()}
    found = [path for edge in manifest.edges for path in edge.all_outputs() if path not in used]
    if manifest.edges and not found:
        raise NinjaError("could not determine root nodes of build graph")
    return found


def needed_edges(manifest: Manifest, targets: Iterable[str]) -> list[Edge]:
    """Return the edges to consider for these targets, each after those that make its inputs.

    That includes phony edges, and what the validations of any of them need. Raises NinjaError for a cycle.
    """
    finished: dict[Edge, None] = {}
    for target in targets:
        # A validation may depend on the edge that names it, so each one starts a walk of its own.
        starts = [target]
        for start in starts:
            for edge in _walk_edges(manifest, start, finished):
                starts.extend(edge.validations)
    return list(finished)


def add_unless_cyclic(manifest: Manifest, path: str, finished: dict[Edge, None]) -> None:
    """Add the edges below a path to `finished`, inputs first, as far as no cycle is met."""
    try:
        for _ in _walk_edges(manifest, path, finished):
            pass
    except NinjaError:
        return


def _walk_edges(manifest: Manifest, start: str, finished: dict[Edge, None]) -> Iterator[Edge]:
    """Add the edges below one path to `finished`, inputs first, and yield each as the walk enters it."""
    entered: dict[Edge, str] = {}  # the edges that the walk is inside, outermost first, and the output that led to each
    stack = [iter([start])]
    while True:
        path = next(stack[-1], None)
        if path is None:
            if not entered:
                return
            stack.pop()
            finished[entered.popitem()[0]] = None
            continue
        edge = manifest.producers.get(path)
        if edge is None or edge in finished:
            continue
        if edge in entered:
            raise _cycle_error(entered, edge, path)
        entered[edge] = path
        inputs = edge.all_inputs()
        stack.append(iter([edge.dyndep, *inputs] if edge.dyndep else inputs))
        yield edge


def _cycle_error(entered: dict[Edge, str], edge: Edge, path: str) -> NinjaError:
    between = list(entered.values())[list(entered).index(edge) + 1 :]
    message = "dependency cycle: " + " -> ".join([path, *between, path])
    if not between and edge.may_be_phony_cycle():
        message += " [-w phonycycle=err]"
    return NinjaError(message)


def ready_dyndeps(manifest: Manifest, edges: list[Edge]) -> list[str]:
    """Return the pending dyndep files of some edges, given inputs first, that can be built without another's help."""
    if not manifest.pending_dyndeps:
        return []
    waiting: set[Edge] = set()
    ready: dict[str, None] = {}
    for edge in edges:
        is_pending = edge.dyndep in manifest.pending_dyndeps
        if is_pending and manifest.producers.get(edge.dyndep) not in waiting:
            ready[edge.dyndep] = None
        if is_pending or any(manifest.producers.get(path) in waiting for path in edge.all_inputs()):
            waiting.add(edge)
    return list(ready)


def files_behind(manifest: Manifest, edge: Edge) -> list[str]:
    """Return the files whose changes make an edge due. Phony edges are looked through, unless they have no inputs."""

    def stands_for(path: str) -> list[str]:
        producer = manifest.producers.get(path)
        return producer.inputs + producer.implicit_inputs if producer and producer.is_phony else []

    def is_alias(path: str) -> bool:
        producer = manifest.producers.get(path)
        return bool(producer and producer.is_phony and producer.all_inputs())

    return [path for path in upstream(edge.inputs + edge.implicit_inputs, stands_for, key=str) if not is_alias(path)]


def missing_source(path: str, needed_by: str | None) -> NinjaError:
    """Return the error for a path that does not exist, and that no edge makes."""
    if needed_by is None:
        return NinjaError(f"'{path}' missing and no known rule to make it")
    return NinjaError(f"'{path}', needed by '{needed_by}', missing and no known rule to make it")


def inputs_of(manifest: Manifest, path: str) -> list[str]:
    """Return all inputs of the edge that makes a path. A source has none."""
    edge = manifest.producers.get(path)
    return edge.all_inputs() if edge else []


def commands_for(manifest: Manifest, targets: Iterable[str]) -> list[Edge]:
    """Return the edges with a command that lead to these targets, inputs first. Validations are left out."""
    entered_by: dict[Edge, str] = {}

    def unvisited_inputs(path: str) -> list[str]:
        edge = manifest.producers.get(path)
        if edge is None or edge in entered_by:
            return []
        entered_by[edge] = path
        return edge.all_inputs()

    edges = []
    for path in upstream(targets, unvisited_inputs, key=str):
        edge = manifest.producers.get(path)
        if edge and entered_by[edge] == path and not edge.is_phony:
            edges.append(edge)
    return edges
