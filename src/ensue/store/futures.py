"""Futures that many callers share, and that are chained without a thread waiting for them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def pending() -> Future[Any]:
    """Return a future that cannot be cancelled, since other callers may be waiting for it too."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def resolve(future: Future[T], result: T) -> None:
    """Give a future its result, unless it already has one."""
    with contextlib.suppress(InvalidStateError):
        future.set_result(result)


def ready(result: T) -> Future[T]:
    """Return a future that already has its result."""
    future = pending()
    future.set_result(result)
    return future


def after(futures: Sequence[Future[T]], step: Callable[[list[T]], U | Future[U]]) -> Future[U]:
    """Call `step` with the results once all are there. It runs on the thread that delivers the last of them."""
    result = pending()
    lock = threading.Lock()
    missing = len(futures)

    def run_step() -> None:
        outcome = step([future.result() for future in futures])
        if isinstance(outcome, Future):
            outcome.add_done_callback(lambda done: resolve(result, done.result()))
        else:
            resolve(result, outcome)

    def count_arrival(_: Future[T]) -> None:
        nonlocal missing
        with lock:
            missing -= 1
            is_last = missing == 0
        if is_last:
            run_step()

    if not futures:
        run_step()
    for future in futures:
        future.add_done_callback(count_arrival)
    return result
