"""GitHub Actions takes some lines of a log for commands. Text that a user or a task wrote must not pass for one."""

from __future__ import annotations

import os


def is_listening() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def fence() -> tuple[str, str]:
    """Return the lines between which no command is heeded."""
    word = os.urandom(8).hex()
    return f"::stop-commands::{word}\n", f"::{word}::\n"


def inert(text: str) -> str:
    if not is_listening() or ("::" not in text and "##[" not in text):
        return text
    before, after = fence()
    return f"{before}{text}\n{after[:-1]}"
