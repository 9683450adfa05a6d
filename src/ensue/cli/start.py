"""The first thing that `ensue` runs. A call with nothing to do ends here, having imported almost nothing."""

from __future__ import annotations

import os
import sys

from ensue import __version__, paths, variables
from ensue.daemon import client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from ensue.certificate.check import Check


def main() -> NoReturn:
    variables.undo_locale_coercion()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed, and the next file to be opened would take its number.
            setattr(sys, name, open(os.devnull, mode, errors="backslashreplace"))
    status = answer(sys.argv[1:])
    os._exit(client.flushed(status))  # Tearing the interpreter down would cost more than many whole runs.


def answer(argv: list[str]) -> int:
    if argv == ["--version"]:
        print(f"ensue {__version__}")
        return 0
    here, call, check = os.getcwd(), None, None
    root = None if argv[:1] == ["do"] else paths.find_top(here)
    if root:
        if _suits_the_daemon(argv) and (status := client.call(argv, root)) is not None:
            return status
        from ensue.certificate.check import Check, read_head
        from ensue.cli import idle

        os.chdir(root)
        if (call := idle.identify(argv, here)) and (head := read_head(call)):
            check = Check(head)
            if text := idle.idle_text(argv, check):
                sys.stderr.write(text)
                return 0
        os.chdir(here)
    from ensue.cli.commands import dispatch

    if not root or not _suits_the_daemon(argv):
        return dispatch(argv, check)
    return _without_a_daemon(argv, root, check, is_a_plain_run=bool(call))


def _without_a_daemon(argv: list[str], root: str, check: Check | None, is_a_plain_run: bool) -> int:
    import gc

    if is_a_plain_run:
        gc.disable()  # What the imports make lives to the end.
    from ensue import machine
    from ensue.cli.autostart import Autostart
    from ensue.cli.commands import dispatch
    from ensue.execute.spare import Spare

    # By now the modules that the engine and a worker have in common are loaded.
    spare = Spare() if is_a_plain_run and machine.cores() > 1 else None
    autostart = Autostart(root, spare)
    status = dispatch(argv, check, autostart)
    if spare:
        spare.close()
    if status != 130:  # Whoever has pressed Ctrl-C wants the prompt back.
        autostart.start_if_worthwhile()
    return status


def _suits_the_daemon(argv: list[str]) -> bool:
    """A word such as /dev/fd/63 means something only in this process."""
    from ensue.cli.table import COMMANDS

    is_private = any("/dev/fd/" in word or "/proc/self/" in word or "/dev/tty" in word for word in argv)
    return (
        bool(argv) and argv[0] in COMMANDS and COMMANDS[argv[0]].on_project and "--watch" not in argv and not is_private
    )
