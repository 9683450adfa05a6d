"""`ensue log`: what a task printed."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import BinaryIO

from ensue.cli import escapes, services
from ensue.cli.display import Quiet
from ensue.cli.invocation import Invocation
from ensue.engine import targets
from ensue.engine.events import Mode
from ensue.errors import Mistake
from ensue.project.locks import Locks, log_path
from ensue.text import printable

_PIECE = 1 << 20
_PAUSE = 0.1  # Seconds between looks at the log of a running task.


def log(invocation: Invocation) -> int:
    if not invocation.targets:
        raise Mistake("name the task whose output you want, as in `ensue log train`")
    request = invocation.request(mode=Mode.DRY)
    keeps_escapes = escapes.are_wanted(sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
    with Quiet() as display, invocation.build(request, display) as build:
        names = []
        for target in request.targets:
            if target in build.project.history.recorded or os.path.exists(log_path(target)):
                names.append(target)
            else:
                names += targets.named(target, request.here, build.open().project)
        for name in names:
            if len(names) > 1:
                print(f"==> {printable(name)} <==", flush=True)
            pieces = _read(name, build.project.locks if "follow" in invocation.flags else None)
            for data in pieces if keeps_escapes else escapes.removed(pieces):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
    return 0


def _read(name: str, locks: Locks | None) -> Iterator[bytes]:
    """Yield a task's log in pieces. With `locks`, go on for as long as the task runs."""
    path = log_path(name)

    def is_running() -> bool:
        return locks is not None and (locks.is_held(name) or services.is_writing(path))

    while True:
        may_come = is_running()
        try:
            with open(path, "rb") as file:
                if (yield from _follow(file, is_running)):
                    return
        except FileNotFoundError:
            if not may_come:
                return
            time.sleep(_PAUSE)


def _follow(file: BinaryIO, is_running: Callable[[], bool]) -> Generator[bytes, None, bool]:
    """Return True once the task has ended, and False once it has started anew, which removes its old log."""
    while True:
        has_ended, status = not is_running(), os.fstat(file.fileno())
        while data := file.read(_PIECE):
            yield data
        if has_ended or not status.st_nlink:
            return has_ended
        time.sleep(_PAUSE)
