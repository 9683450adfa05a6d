"""`ensue run --watch`: runs again whenever something changes that the last run looked at."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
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
    stop = _Stop()
    while True:
        try:
            stop.at_once = True
            if perform(call, check) == 130:
                return 130
        except BrokenPipeError:
            raise
        except (EnsueError, OSError) as error:
            if follower.planned and not follower.begun:  # a mistake in the call, which no edit is expected to cure
                raise
            _say(str(error))
        stop.at_once = False
        sys.stdout.flush()
        _tidy()
        changed = _wait(follower.footprint, vigil, stop)
        os.getcwd()  # fails once the project is deleted
        _say(f"{printable(changed[0])}{f' and {len(changed) - 1:,} more' * (len(changed) > 1)} changed")
        head = certificate.read_head(call) if request.mode == "run" and not request.force else None
        check = Check(head) if head else None


class _Stop:
    """Remembers a request to stop. An exception alone would be lost if it were raised inside a finaliser."""

    def __init__(self) -> None:
        self.at_once = self._asked = False
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._ask)

    def _ask(self, *_: object) -> None:
        self._asked = True
        if self.at_once:
            self.heed()

    def heed(self) -> None:
        if self._asked:
            raise KeyboardInterrupt


def _say(text: str) -> None:
    print(f"ensue: {text}", file=sys.stderr, flush=True)


def _tidy() -> None:
    """A run expects its process to end soon after it."""
    gc.unfreeze()
    gc.collect()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _wait(footprint: Footprint, vigil: Vigil, stop: _Stop) -> list[str]:
    """Return what has changed, once something has."""
    changed = footprint.absorb(vigil.changed(footprint.folders()), at_rest=False)
    folders = footprint.folders()
    if not changed:
        for _ in vigil.tend(folders):
            stop.heed()
        _say("watching for changes; Ctrl-C ends this")
    pause, pauses = _PAUSE, 0
    while pauses < _MOST_PAUSES:
        time.sleep(pause)
        stop.heed()
        began, more = time.monotonic(), []
        if differing := vigil.changed(folders):
            more, folders = footprint.absorb(differing), footprint.folders()
        if changed and not more:
            break
        changed += more
        pauses += bool(changed)
        pause = _PAUSE if changed else min(max(_PAUSE, 20 * (time.monotonic() - began)), 1.0)  # to spare the processor
    return list(dict.fromkeys(changed))
