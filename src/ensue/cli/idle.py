"""Answers a call from its certificate alone."""

from __future__ import annotations

from ensue import paths
from ensue.certificate.check import Check
from ensue.cli import flags


def identify(argv: list[str], here: str) -> bytes | None:
    """Return what names a call's certificate, if one can answer for it. The current folder must be the root."""
    call = flags.read_plain(argv)
    return call.identity(here) if call else None


def idle_text(argv: list[str], check: Check) -> str:
    """Return all that a call has to say, if it has nothing to do."""
    if not check.idle or argv[0] != "run" or "--json" in argv:
        return ""
    paths.note_no_work()
    count = check.head.task_count
    return f"{count:,} {'task' if count == 1 else 'tasks'}: {count:,} up to date\n"
