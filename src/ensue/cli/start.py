"""The first thing that `ensue` runs. A call with nothing to do ends here, having imported almost nothing."""

from __future__ import annotations

import os
import sys

from ensue import __version__, paths
from ensue.cli import words as grammar
from ensue.fingerprint import certificate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from ensue.fingerprint.certificate import Check


def main() -> NoReturn:
    status = answer(sys.argv[1:])
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except BrokenPipeError:
        status = status or 141
    os._exit(status)  # tearing the interpreter down would cost more than many whole runs


def answer(argv: list[str]) -> int:
    if argv == ["--version"]:
        print(f"ensue {__version__}")
        return 0
    here = os.getcwd()
    check = None
    root = paths.find_root(here)
    if root and (plain := grammar.plain(argv)):
        os.chdir(root)
        head = certificate.read_head(grammar.call_of(plain, here))
        check = certificate.Check(head) if head else None
        if check and is_idle(argv, check):
            return 0
        os.chdir(here)
    from ensue.cli.commands import dispatch

    return dispatch(argv, check)


def is_idle(argv: list[str], check: Check) -> bool:
    if check.idle and argv[0] == "run" and "--json" not in argv:
        count = check.head["tasks"]
        sys.stderr.write(f"{count:,} task{'s' * (count != 1)}: {count:,} up to date\n")
        return True
    return False
