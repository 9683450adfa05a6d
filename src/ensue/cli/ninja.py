"""The program `ensue-ninja`. Generators call it often for small things, so each kind of call imports only its part."""

from __future__ import annotations

import os
import sys
import time

from ensue import paths, variables
from ensue.daemon import client
from ensue.errors import EnsueError
from ensue.ninja import options as command_line
from ensue.ninja.errors import BuildStopped, NinjaError, NinjaExit, diagnostic
from ensue.ninja.options import Options
from ensue.ninja.status import StatusPrinter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from ensue.certificate.check import Check
    from ensue.frontends.preloaded import Preloaded

FOR_THE_DAEMON = "ensue-ninja"  # It comes before the words of a call that the daemon is to carry out.
_CMAKE_CHECKS = ("/CMakeFiles/CMakeScratch/", "/CMakeFiles/CMakeTmp/")


def main() -> NoReturn:
    variables.undo_locale_coercion()
    os._exit(client.flushed(_guarded(lambda: _call(sys.argv[1:]))))


def _guarded(work: Callable[[], int]) -> int:
    """Turn what goes wrong into Ninja's message and exit status."""
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    try:
        return work()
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


def _printer(options: Options) -> StatusPrinter:
    return StatusPrinter(options, sys.stdout.buffer, sys.stderr.buffer, os.environ, time.monotonic)


def _call(words: list[str]) -> int:
    options = command_line.parse(words, _warn)
    status = _printer(options)
    if options.directory is not None:
        status.entering_directory(options.directory)
        try:
            os.chdir(options.directory)
        except OSError as error:
            raise NinjaError(f"chdir to '{options.directory}' - {error.strerror}", fatal=True) from None
    if options.tool:
        _run_tool(options.tool, options, status)
        return 0
    if any(part in os.getcwd() + "/" for part in _CMAKE_CHECKS):  # CMake will remove this folder at once.
        from ensue.ninja import direct

        return _exit_status(status, lambda: direct.build_check(options, status))
    answer = client.call([FOR_THE_DAEMON, *words], os.getcwd())
    if answer is not None:
        return answer
    from ensue.certificate.check import Check, read_head

    head = read_head(_identity(options))
    return _build(options, status, Check(head) if head else None, None)


def _run_tool(tool: str, options: Options, status: StatusPrinter) -> None:
    if tool in ("restat", "recompact"):  # Ensue goes by contents, and compacts its history by itself.
        return
    from ensue.ninja import parser, tools

    if tool in tools.NEED_HISTORY:
        from ensue.ninja import history_tools
        from ensue.ninja.buildfile import BuildFile

        sys.stdout.writelines(history_tools.run(options, BuildFile(options, _warn), status))
    else:
        manifest = parser.load(options.build_file, _warn, options.phony_cycle_is_error)
        sys.stdout.writelines(tools.run(tool, manifest, options.tool_arguments, _warn) or ())


def _identity(options: Options) -> bytes:
    """Return what names a call's certificate."""
    from ensue.certificate.check import identity

    flags = options.phony_cycle_is_error, options.keep_depfiles, options.keep_rspfiles, options.cluster
    return identity(("ninja", options.build_file, options.targets, flags))


def _build(options: Options, status: StatusPrinter, check: Check | None, preloaded: Preloaded | None) -> int:
    from ensue.ninja import stamps

    if check and check.idle and stamps.are_current(options.build_file):
        paths.note_no_work()
        status.no_work()
        status.statistics(executed=0, restored=0)
        return 0
    import gc

    gc.disable()  # A run makes many objects that live to its end.
    from ensue.cli.invocation import build_for
    from ensue.engine.build import Parts
    from ensue.ninja.driver import Driver
    from ensue.ninja.runner import Runner

    parts = Parts(preloaded=preloaded) if preloaded else Parts()
    driver = Driver(Runner(options, status, build_for, parts))
    return _exit_status(status, lambda: driver.run(_identity(options), check))


def _exit_status(status: StatusPrinter, build: Callable[[], None]) -> int:
    try:
        build()
    except BuildStopped as stopped:
        status.build_stopped(str(stopped))
        return stopped.status
    return 0


def identify(words: list[str]) -> bytes:
    """For the daemon: return what names the certificate of a call. The caller has found its words sound."""
    return _identity(command_line.parse(words, lambda _: None))


def carry_out(words: list[str], check: Check | None, preloaded: Preloaded) -> int:
    """For the daemon: build in the current folder, which the caller has entered and announced."""
    options = command_line.parse(words, lambda _: None)
    return _guarded(lambda: _build(options, _printer(options), check, preloaded))
