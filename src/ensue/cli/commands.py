"""Finds the command, and turns what goes wrong into a message and an exit status."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import os
import sys
from importlib import import_module

from ensue.cli import words
from ensue.errors import EnsueError, Mistake, suggestion
from ensue.fingerprint.certificate import Check

# name: its module in this package, its function, what it does
COMMANDS = {
    "run": ("run", "run", "bring tasks up to date"),
    "get": ("run", "get", "bring a task up to date and print its result"),
    "why": ("ask", "why", "say why a task last ran, and what a run would do now"),
    "list": ("ask", "list_tasks", "list the tasks and parameters"),
    "log": ("ask", "log", "print what a task printed"),
    "graph": ("show", "graph", "print the graph as Mermaid or DOT"),
    "report": ("show", "report", "write one HTML page about the last run"),
    "accept": ("run", "accept", "keep today's outputs as current"),
    "verify": ("run", "verify", "run tasks again and compare their outputs"),
    "clean": ("tidy", "clean", "remove what tasks made"),
    "init": ("tidy", "init", "write a starter build file"),
    "cache": ("cache", "main", "inspect, trim or check the cache"),
    "daemon": ("daemon", "main", "start or stop the resident process"),
    "serve": ("serve", "main", "serve a shared cache over HTTP"),
    "gocacheprog": ("gocacheprog", "main", "be Go's build cache"),
    "model": ("model", "main", "inspect, run, cut, quantize and compare .onnx and .tflite files"),
    "completion": ("completion", "main", "print a shell's completion script"),
}


def usage() -> str:
    lines = [f"  {name:<12} {about}" for name, (_, _, about) in COMMANDS.items()]
    return "\n".join(
        ["usage: ensue COMMAND [ARGUMENTS]", "", *lines, "", "`ensue COMMAND --help` says more; see also --version."]
    )


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def dispatch(argv: list[str], check: Check | None = None) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(usage(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        if argv[0] not in COMMANDS:
            raise Mistake(f"there is no command '{argv[0]}'.{suggestion(argv[0], COMMANDS) or ' See `ensue --help`.'}")
        if plain := words.plain(argv):
            from ensue.cli.run import plainly

            return plainly(plain, check)
        module, function, _ = COMMANDS[argv[0]]
        return int(getattr(import_module(f"ensue.cli.{module}"), function)(argv[1:]))
    except EnsueError as error:
        print(f"ensue: {error}", file=sys.stderr)
        return 2 if isinstance(error, Mistake) else 1
    except SystemExit as leaving:  # from argparse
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
