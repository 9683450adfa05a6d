"""Finds the command, and turns what goes wrong into a message and an exit status."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import os
import sys
from importlib import import_module

from ensue.cli import flags, github
from ensue.cli.table import COMMANDS
from ensue.errors import EnsueError, Mistake, suggestion

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ensue.certificate.check import Check
    from ensue.frontends.preloaded import Preloaded


def usage() -> str:
    lines = [f"  {name:<12} {command.about}" for name, command in COMMANDS.items()]
    return "\n".join(
        ["usage: ensue COMMAND [ARGUMENTS]", "", *lines, "", "`ensue COMMAND --help` says more; see also --version."]
    )


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def dispatch(argv: list[str], check: Check | None = None, preloaded: Preloaded | None = None) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(usage(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        return _call(argv, check, preloaded)
    except EnsueError as error:
        print(github.inert(f"ensue: {error}"), file=sys.stderr)
        return 2 if isinstance(error, Mistake) else 1
    except SystemExit as leaving:  # It comes from argparse.
        return leaving.code if isinstance(leaving.code, int) else 2
    except KeyboardInterrupt:
        print("ensue: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except OSError as error:
        print(f"ensue: {error.strerror or error}{f': {error.filename}' if error.filename else ''}", file=sys.stderr)
        return 1


def _call(argv: list[str], check: Check | None, preloaded: Preloaded | None) -> int:
    if argv[0] not in COMMANDS:
        raise Mistake(f"there is no command '{argv[0]}'.{suggestion(argv[0], COMMANDS) or ' See `ensue --help`.'}")
    command = COMMANDS[argv[0]]
    function = getattr(import_module(f"ensue.cli.{command.module}"), command.function)
    if not command.on_project:
        return int(function(argv[1:]))
    from ensue.cli.invocation import Invocation

    return int(function(Invocation(flags.read(argv, command.about), check, preloaded)))
