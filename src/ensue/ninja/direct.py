"""Runs edges one by one, with no trace, cache or history.

Nothing here is ever skipped, so nothing can be stale. That suits CMake's checks, which are built only once, and edges
that run every time in any case, such as `install` and `test`, which may need `sudo` or a debugger.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import os

from ensue.ninja import dyndep, parser, response_file, targets
from ensue.ninja.errors import BuildStopped
from ensue.ninja.manifest import CONSOLE_POOL, Edge
from ensue.ninja.options import Options
from ensue.ninja.status import StatusPrinter

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def build_check(options: Options, status: StatusPrinter) -> None:
    """Build all that the targets of a `try_compile` need. Raises NinjaError and BuildStopped."""
    manifest = parser.load(options.build_file, status.warning, options.phony_cycle_is_error)
    wanted = targets.resolve(manifest, options.targets)
    done: set[Edge] = set()
    while True:
        edges = targets.needed_edges(manifest, wanted)
        ready = [] if options.dry_run else targets.ready_dyndeps(manifest, edges)
        if ready:
            edges = targets.needed_edges(manifest, ready)
        build([edge for edge in edges if not edge.is_phony and edge not in done], options, status)
        if not ready:
            return
        done.update(edges)
        for path in ready:
            dyndep.load(manifest, path)


def build(edges: list[Edge], options: Options, status: StatusPrinter) -> None:
    """Run the edges in order. Raises BuildStopped."""
    for edge in edges:
        status.edge_added(edge)
    status.build_started()
    try:
        for edge in edges:
            status.edge_started(edge)
            code, output = (0, b"") if options.dry_run else _run(edge, options, status)
            status.edge_finished(edge, code, [output])
            if code:
                raise BuildStopped("subcommand failed", code)
    finally:
        status.build_finished()


def _run(edge: Edge, options: Options, status: StatusPrinter) -> tuple[int, bytes]:
    for path in (*edge.all_outputs(), edge.depfile, edge.rspfile):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    if edge.rspfile:
        response_file.write(edge.rspfile, edge.rspfile_content, status.warning)
    code, output = _shell(edge.command, on_console=edge.pool == CONSOLE_POOL)
    if edge.rspfile and not code and not options.keep_rspfiles:
        response_file.remove(edge.rspfile, edge.rspfile_content)
    return code, output


def _shell(command: str, on_console: bool) -> tuple[int, bytes]:
    """Return a command's exit code and output. Importing `subprocess` would add a tenth to each of CMake's checks."""
    reader, writer = os.pipe()
    actions: list[tuple[int | str, ...]] = []
    if not on_console:
        actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        actions += [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_DUP2, writer, 2)]
    argv = ["/bin/sh", "-c", command]
    process = os.posix_spawn(argv[0], argv, os.environ, file_actions=actions, setsigdef=_IGNORED_BY_PYTHON)
    os.close(writer)
    try:
        with open(reader, "rb") as pipe:
            output = pipe.read()
        status = os.waitpid(process, 0)[1]
    except KeyboardInterrupt:  # It may have been sent to this process alone.
        os.kill(process, signal.SIGINT)
        os.waitpid(process, 0)
        raise
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status), output
