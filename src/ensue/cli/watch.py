"""`ensue run --watch`: runs again whenever something changes that the last run looked at."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable

from ensue.cli import project
from ensue.cli.display import printable
from ensue.daemon.followed import Follower
from ensue.daemon.footprint import Footprint
from ensue.daemon.vigil import Vigil
from ensue.daemon.watches import Watches
from ensue.engine.events import Request
from ensue.errors import EnsueError
from ensue.fingerprint import certificate
from ensue.fingerprint.certificate import Check

_PAUSE = 0.05  # seconds between looks; also the time that an editor gets to finish saving
_MOST_PAUSES = 20  # to wait for a burst of changes to end


def watch(request: Request, perform: Callable[[bytes, Check | None], int]) -> int:
    call = certificate.identity(("watch", request.targets, request.params, request.here))
    follower, vigil, check = Follower(), Vigil(Watches(_say)), None
    project.new_session = follower.session
    while True:
        try:
            if perform(call, check) == 130:
                return 130
        except BrokenPipeError:
            raise
        except (EnsueError, OSError) as error:
            _say(str(error))
        sys.stdout.flush()
        _tidy()
        changed = _wait(follower.footprint, vigil)
        os.getcwd()  # fails once the project is deleted
        _say(f"{printable(changed[0])}{f' and {len(changed) - 1:,} more' * (len(changed) > 1)} changed")
        head = certificate.read_head(call) if request.mode == "run" and not request.force else None
        check = Check(head) if head else None


def _say(text: str) -> None:
    print(f"ensue: {text}", file=sys.stderr, flush=True)


def _tidy() -> None:
    """A run expects its process to end soon after it."""
    gc.unfreeze()
    gc.collect()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _wait(footprint: Footprint, vigil: Vigil) -> list[str]:
    """Return what has changed, once something has."""
    changed = footprint.absorb(vigil.changed(footprint.folders()))
    folders = footprint.folders()
    if not changed:
        for _ in vigil.tend(folders):
            pass
        _say("watching for changes; Ctrl-C ends this")
    pause, pauses = _PAUSE, 0
    while pauses < _MOST_PAUSES:
        time.sleep(pause)
        began, more = time.monotonic(), []
        if differing := vigil.changed(folders):
            more, folders = footprint.absorb(differing), footprint.folders()
        if changed and not more:
            break
        changed += more
        pauses += bool(changed)
        pause = _PAUSE if changed else min(max(_PAUSE, 20 * (time.monotonic() - began)), 2.0)  # to spare the processor
    return list(dict.fromkeys(changed))
