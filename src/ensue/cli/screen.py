"""Chooses how a run is shown."""

from __future__ import annotations

import os
import sys

from ensue.cli.display import Display
from ensue.engine.events import Mode, Request


def display_for(request: Request) -> Display:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        return Display()
    from ensue.cli.terminal import Terminal

    return Terminal(colour=not os.environ.get("NO_COLOR"), shows_every_task=request.mode is not Mode.RUN)
