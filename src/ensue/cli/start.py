"""The first thing that `ensue` runs. A call with nothing to do ends here, having imported almost nothing."""

from __future__ import annotations

import os
import sys
import time

from ensue import __version__, paths
from ensue.daemon import client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from ensue.fingerprint.certificate import Check

BEGAN = time.time_ns()
_FOR_THE_DAEMON = ("run", "get", "why", "list", "log", "graph", "report", "accept", "verify", "clean", "cache")


def main() -> NoReturn:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # it was closed, and the next file to be opened would take its number
            setattr(sys, name, open(os.devnull, mode, errors="backslashreplace"))
    os._exit(flushed(answer(sys.argv[1:])))  # tearing the interpreter down would cost more than many whole runs


def flushed(status: int) -> int:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except BrokenPipeError:
        return status or 141
    return status


def answer(argv: list[str]) -> int:
    if argv == ["--version"]:
        print(f"ensue {__version__}")
        return 0
    here, check = os.getcwd(), None
    if root := paths.find_root(here):
        if _suits_the_daemon(argv) and (status := client.call(argv, root)) is not None:
            return status
        from ensue.cli import words
        from ensue.fingerprint import certificate

        os.chdir(root)
        if (call := words.identify(argv, here)) and (head := certificate.read_head(call)):
            check = certificate.Check(head)
    return carry_out(argv, here, check)


def _suits_the_daemon(argv: list[str]) -> bool:
    """A word such as /dev/fd/63 means something only in this process."""
    private = any("/dev/fd/" in word or "/proc/self/" in word or "/dev/tty" in word for word in argv)
    return bool(argv) and argv[0] in _FOR_THE_DAEMON and "--watch" not in argv and not private


def carry_out(argv: list[str], here: str, check: Check | None) -> int:
    if check and (text := idle_text(argv, check)):
        sys.stderr.write(text)
        return 0
    from ensue.cli.commands import dispatch

    os.chdir(here)
    return dispatch(argv, check)


def idle_text(argv: list[str], check: Check) -> str:
    """Return all that a call has to say, if it has nothing to do."""
    if check.idle and argv[0] == "run" and "--json" not in argv:
        count = check.head["tasks"]
        return f"{count:,} task{'s' * (count != 1)}: {count:,} up to date\n"
    return ""
