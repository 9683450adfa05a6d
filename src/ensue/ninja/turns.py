"""Edges that write one undeclared file, in no order that the build file gives. Once found out, they take turns."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from ensue import paths
from ensue.formats import frames
from ensue.plan.task import TaskResult
from ensue.project.context import Project

_LEARNED = f"{paths.STATE}/turns"


class Clash(NamedTuple):
    path: str
    writers: list[str]


class Learned(NamedTuple):
    writers: dict[str, list[str]]  # Of each such file.
    suspects: list[str]  # The edges whose last results may be wrong, because they ran at the same time.


def learned() -> Learned:
    found = frames.read(_LEARNED)
    return Learned(*found[0]) if found else Learned({}, [])


def clear_suspects(names: list[str]) -> None:
    writers, suspects = learned()
    frames.replace(_LEARNED, frames.frame((writers, sorted(set(suspects).difference(names)))))


def learn(project: Project, results: dict[str, TaskResult]) -> list[Clash]:
    """Find the clashes among the edges that one run has executed, and note them for later plans."""
    executed: dict[str, list[str]] = {}
    for name in sorted(results, key=lambda name: results[name].started):
        for path in results[name].undeclared:
            executed.setdefault(path, []).append(name)
    graph, known, clashes = project.graph, learned(), []
    for path, names in executed.items():
        earlier = [name for name in project.history.all_owners(path) if name in graph and name not in names]
        writers = earlier + names
        is_ordered = all(_are_ordered(project, first, second) for first, second in pairwise(writers))
        known_writers = set(known.writers.get(path, ()))
        if not is_ordered and not known_writers.issuperset(writers):
            clashes.append(Clash(path, writers))
            known.writers[path] = sorted(known_writers.union(writers))
            if _overlap([results[name] for name in names]):
                known.suspects.extend(names)
    if clashes:
        frames.replace(_LEARNED, frames.frame(tuple(known)))
    return clashes


def _are_ordered(project: Project, first: str, second: str) -> bool:
    graph = project.graph
    return graph.is_upstream(first, graph[second]) or graph.is_upstream(second, graph[first])


def _overlap(results: list[TaskResult]) -> bool:
    """The results are in the order of their starts. If any two ran at the same time, then so did two neighbours."""
    return any(first.started + first.seconds > second.started for first, second in pairwise(results))
