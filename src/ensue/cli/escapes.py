"""Escape sequences in a log. A task that ran for a terminal left them there, and a pipe or a file wants none."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from ensue.text import without_escapes

_LONGEST = 4096  # Bytes. A sequence may hold the address of a link.


def are_wanted(shows_colour: bool) -> bool:
    return shows_colour or any(os.environ.get(name, "") not in ("", "0") for name in ("FORCE_COLOR", "CLICOLOR_FORCE"))


def removed(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Pass on a log without escape sequences. The end of a piece waits for the next while it may be part of one."""
    held = b""
    for piece in pieces:
        data = without_escapes(held + piece)
        cut = data.find(b"\x1b", max(data.rfind(b"\n") + 1, len(data) - _LONGEST))
        if cut < 0:
            cut = len(data)
        held = data[cut:]
        yield data[:cut]
    yield held
