"""Runs edges one by one and by file times, with no trace, cache or history.

That suits the generator, whose outputs must never be cleared; CMake's checks, which are built only once; and chores
such as `install` and `test`, which always run, and may need the terminal, `sudo` or a debugger.
"""

from __future__ import annotations

import os
import subprocess

from ensue.execute.job import exit_code
from ensue.ninja import response_file
from ensue.ninja.errors import BuildStopped
from ensue.ninja.manifest import CONSOLE_POOL, Edge, Manifest
from ensue.ninja.status import StatusPrinter


def final_chores(manifest: Manifest, edges: list[Edge]) -> list[Edge]:
    """Return those of CMake's and Meson's own console targets that no other kind of command among `edges` needs."""
    if not any(map(_is_chore, edges)):
        return []
    chores = []
    needed: set[Edge | None] = set()
    for edge in reversed(edges):
        if edge in needed or not (edge.is_phony or _is_chore(edge)):
            needed.update(manifest.producers.get(path) for path in edge.all_inputs())
        elif not edge.is_phony:
            chores.append(edge)
    return chores[::-1]


def _is_chore(edge: Edge) -> bool:
    if edge.pool != CONSOLE_POOL:
        return False
    name = edge.all_outputs()[0]
    return name.endswith(".util") or name.startswith("meson-internal__") or edge.rule == "REGENERATE_BUILD"


def is_due(manifest: Manifest, edge: Edge) -> bool:
    """Tell whether an output or an input is missing, or an input is newer than an output."""
    made = [_time_of(path) for path in edge.all_outputs()]
    given = [_time_of(path) for path in _files_behind(manifest, edge)]
    if 0 in made or 0 in given:
        return True
    return max(given, default=0) > min(made)


def _files_behind(manifest: Manifest, edge: Edge) -> list[str]:
    files, todo, seen = [], edge.inputs + edge.implicit_inputs, set()
    while todo:
        path = todo.pop()
        if path in seen:
            continue
        seen.add(path)
        producer = manifest.producers.get(path)
        if producer and producer.is_phony and producer.all_inputs():
            todo += producer.inputs + producer.implicit_inputs
        else:
            files.append(path)
    return files


def _time_of(path: str) -> int:
    """Return a file's time, or 0 if it is missing."""
    try:
        return max(1, os.stat(path).st_mtime_ns)
    except OSError:
        return 0


def build(manifest: Manifest, edges: list[Edge], status: StatusPrinter, dry_run: bool) -> bool:
    """Run those of the edges that are due, in order, and tell whether any was. Raises BuildStopped."""
    has_worked = False
    for edge in edges:
        status.edge_added(edge)
    status.build_started()
    try:
        for edge in edges:
            if not is_due(manifest, edge):
                status.edge_removed(edge)
                continue
            has_worked = True
            status.edge_started(edge)
            code, output = (0, b"") if dry_run else _run(edge, status)
            status.edge_finished(edge, code, [output])
            if code:
                raise BuildStopped("subcommand failed", code)
    finally:
        status.build_finished()
    return has_worked


def _run(edge: Edge, status: StatusPrinter) -> tuple[int, bytes]:
    for path in (*edge.all_outputs(), edge.depfile, edge.rspfile):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    if edge.rspfile:
        response_file.write(edge.rspfile, edge.rspfile_content, status.warning)
    argv = ["/bin/sh", "-c", edge.command]
    if edge.pool == CONSOLE_POOL:
        done = subprocess.run(argv)
    else:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if edge.rspfile and not done.returncode:
        response_file.remove(edge.rspfile, edge.rspfile_content)
    return exit_code(done.returncode), done.stdout or b""
