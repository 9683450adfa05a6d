"""The program `ensue-ninja`. Generators call it often for small things, so each kind of call imports only its part."""

from __future__ import annotations

import os
import sys
import time

from ensue import paths
from ensue.daemon import client
from ensue.errors import EnsueError
from ensue.ninja import options as command_line
from ensue.ninja.errors import BuildStopped, NinjaError, NinjaExit, diagnostic
from ensue.ninja.options import Options
from ensue.ninja.status import StatusPrinter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main() -> NoReturn:
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    os._exit(client.flushed(answer(sys.argv[1:])))


def answer(words: list[str]) -> int:
    try:
        return _call(command_line.parse(words, _warn))
    except NinjaExit as leaving:
        sys.stdout.flush()
        sys.stderr.buffer.write(os.fsencode(leaving.stderr))
        sys.stderr.flush()
        sys.stdout.write(leaving.stdout)
        return leaving.status
    except KeyboardInterrupt:
        print("ninja: build stopped: interrupted by user.")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except (EnsueError, OSError) as error:
        sys.stderr.write(diagnostic("error", str(error)))
        return 1


def _warn(message: str) -> None:
    sys.stderr.write(diagnostic("warning", message))


def _call(options: Options) -> int:
    status = StatusPrinter(options, sys.stdout.buffer, sys.stderr.buffer, os.environ, time.monotonic)
    if options.directory is not None:
        status.entering_directory(options.directory)
        try:
            os.chdir(options.directory)
        except OSError as error:
            raise NinjaError(f"chdir to '{options.directory}' - {error.strerror}", fatal=True) from None
    if options.tool:
        _run_tool(options.tool, options, status)
        return 0
    try:
        _build(options, status)
    except BuildStopped as stopped:
        status.build_stopped(str(stopped))
        return stopped.status
    return 0


def _run_tool(tool: str, options: Options, status: StatusPrinter) -> None:
    if tool in ("restat", "recompact"):  # Ensue goes by contents, and compacts its history by itself.
        return
    from ensue.ninja import parser, tools

    if tool in tools.NEED_HISTORY:
        from ensue.ninja import history_tools
        from ensue.ninja.frontend import BuildFile

        build_file = BuildFile(options.build_file, _warn, options.phony_cycle_is_error)
        sys.stdout.writelines(history_tools.run(options, build_file, status))
    else:
        manifest = parser.load(options.build_file, _warn, options.phony_cycle_is_error)
        sys.stdout.writelines(tools.run(tool, manifest, options.tool_arguments, _warn) or ())


def _build(options: Options, status: StatusPrinter) -> None:
    from ensue.certificate.check import Check, identity, read_head

    call = identity(("ninja", options.build_file, options.targets, options.phony_cycle_is_error))
    head = read_head(call)
    check = Check(head) if head else None
    if check and check.idle:
        paths.note_no_work()
        status.no_work()
        return
    import gc

    from ensue.cli.invocation import build_for
    from ensue.ninja.driver import Driver

    gc.disable()  # A run makes many objects that live to its end.
    Driver(options, status, build_for).run(call, check)
