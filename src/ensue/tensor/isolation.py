"""Runs a function in a fork, so that whatever it does to the interpreter is thrown away."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_STALL_SECONDS = 3
_POLL_SECONDS = 0.5
_LEAST_WORK = 0.002  # CPU seconds between two polls; the polling itself takes far less


def in_fork(function: Callable[[], T]) -> T | None:
    """Return the function's result, or None if it raised, crashed or stalled."""
    _flush()
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python and JAX warn that a fork may deadlock, which is handled below.
        pid = os.fork()
    if pid == 0:
        try:
            os.close(reader)
            _die_if_stalled()
            data = pickle.dumps(function())
            _flush()
            with open(writer, "wb") as pipe:
                pipe.write(data)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as pipe:
        data = pipe.read()
    _, status = os.waitpid(pid, 0)
    result: T | None = pickle.loads(data) if status == 0 else None
    return result


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _die_if_stalled() -> None:
    """A fork has none of its parent's threads, so code that hands work to one of them would wait for ever.

    An alarm ends this process, unless a thread sees it use the processor and puts the alarm off.
    """

    def put_off_alarm() -> None:
        while True:
            before = time.process_time()
            time.sleep(_POLL_SECONDS)
            if time.process_time() - before > _LEAST_WORK:
                signal.alarm(_STALL_SECONDS)

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_STALL_SECONDS)
    threading.Thread(target=put_off_alarm, daemon=True).start()
