"""`ensue daemon`: start, stop and status."""

from __future__ import annotations

import contextlib
import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ensue.certificate.check import Check
from ensue.cli import idle, ninja
from ensue.cli.commands import dispatch
from ensue.cli.invocation import enter_project
from ensue.cli.table import COMMANDS
from ensue.daemon import client
from ensue.errors import EnsueError, Mistake
from ensue.frontends.preloaded import Preloaded
from ensue.text import duration

# What runs import only once they need it.
_LATE = """json fnmatch shutil tomllib _blake2 wcmatch.glob ensue.cli.run ensue.cli.query ensue.observe.names
    ensue.frontends.prelude ensue.graph.payload ensue.cli.terminal ensue.execute.worker
    ensue.engine.answers ensue.engine.archive ensue.execute.shell ensue.graph.sources
    ensue.ninja.driver ensue.store.eviction ensue.values.show""".split()
_PATIENCE = 120.0  # seconds; before it reports, the daemon finishes loading


def main(argv: list[str]) -> int:
    parser = ArgumentParser("ensue daemon", description=COMMANDS["daemon"].about.capitalize() + ".", allow_abbrev=False)
    verbs = parser.add_subparsers(dest="verb", required=True)
    starting = verbs.add_parser("start", help="start it, unless it is running")
    starting.add_argument(
        "--idle", type=float, default=7200, metavar="SECONDS", help="exit after so long without a call"
    )
    verbs.add_parser("stop", help="stop it; commands that are running go on")
    verbs.add_parser("status", help="say whether it is running, and what it holds")
    given = parser.parse_args(argv)
    enter_project()
    if given.verb == "start":
        return _start(given.idle)
    facts = _ask(given.verb)
    if facts is None:
        print("the daemon is not running")
    else:
        print("stopped the daemon" if given.verb == "stop" else _described(facts))
    return 0


def _ask(verb: str) -> dict[str, Any] | None:
    if not (channel := client.connect(root := os.getcwd())):
        return None
    with contextlib.closing(channel):
        channel.socket.settimeout(_PATIENCE)
        try:
            return client.ask(channel, ["daemon", verb], root)  # type: ignore[no-any-return]
        except ConnectionError:
            return None
        except TimeoutError:
            raise EnsueError(f"the daemon does not answer; remove {client.address(root)} to be rid of it") from None


def _described(facts: dict[str, Any]) -> str:
    lines = [
        f"the daemon is running as process {facts['pid']}",
        f"  up for {duration(facts['seconds'])}; calls served: {facts['calls']:,}",
        f"  files watched: {facts['watched']:,}; other paths, polled at each call: {facts['polled']:,}",
    ]
    if facts["libraries"]:
        lines.append("  the libraries are loaded, and kept across edits")
    if facts["imported"]:
        lines.append("  the build file is imported, and kept for functions")
    lines += [f"  {notice}" for notice in facts["notices"]]
    if facts["objection"]:
        lines.append(f"  commands from here do not use it, since {facts['objection']}; stop it and start it from here")
    return "\n".join(lines)


def _start(most_idle: float) -> int:
    if not most_idle > 0:
        raise Mistake(f"--idle takes a number of seconds above 0, not {most_idle:g}")
    if sys.platform != "linux":
        raise Mistake("the daemon needs Linux; every command works without it")
    if client.in_task():
        raise Mistake("a daemon that a task starts would end with the task; start it from a shell")
    if not (facts := _ask("status")):
        from ensue.daemon.launch import CRASH, launch
        from ensue.daemon.server import Commands, Server

        load_late_modules()
        commands = Commands(_identify, idle.idle_text, _carry_out)
        launch(lambda listener: Server(listener, commands, most_idle, client.BEGAN).serve())
        if not (facts := _ask("status")):
            raise EnsueError(f"the daemon ended as it started; {CRASH} may say why. Every command works without it")
    print(_described(facts))
    return 0


def load_late_modules() -> None:
    for name in _LATE:
        import_module(name)


def _identify(argv: list[str], here: str) -> bytes | None:
    return ninja.identify(argv[1:]) if argv[0] == ninja.FOR_THE_DAEMON else idle.identify(argv, here)


def _carry_out(argv: list[str], here: str, find_check: Callable[[], Check | None], preloaded: Preloaded) -> int:
    check = find_check()
    if argv[0] == ninja.FOR_THE_DAEMON:
        return client.flushed(ninja.carry_out(argv[1:], check, preloaded))
    if check and (text := idle.idle_text(argv, check)):
        sys.stderr.write(text)
        return client.flushed(0)
    os.chdir(here)
    return client.flushed(dispatch(argv, check, preloaded))
