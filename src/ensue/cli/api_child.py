"""The process behind `ensue.run`. It answers the questions that come over the socket that its argument numbers."""

from __future__ import annotations

import os
import sys

from ensue import variables
from ensue.daemon.session import Session
from ensue.execute.channel import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ensue.daemon.session import Perform


def main() -> None:
    variables.undo_locale_coercion()
    os.set_inheritable(end := int(sys.argv[1]), False)
    os.dup2(1, 2)  # Each call brings its own. Whoever reads the script's must not wait for this process.
    try:
        Session(Channel(end), _load).serve()
    finally:
        os._exit(0)


def _load() -> Perform:
    from ensue.cli.api_run import perform
    from ensue.cli.daemon import load_late_modules

    load_late_modules()
    return perform
