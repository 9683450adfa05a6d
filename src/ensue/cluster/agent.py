"""Ensue's part of a Dask worker. It starts lanes and passes messages: a process with threads must not fork tasks.

Each execution is a Dask task, so that it takes a thread, shows on the dashboard and keeps an adaptive cluster up. All
else (files, logs, orders to stop, questions about tools) must get through while every thread is busy, and so comes
through a handler of the worker's.
"""

from __future__ import annotations

import asyncio
import contextlib
import marshal
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from distributed import get_worker

from ensue import paths
from ensue.cluster import parcels
from ensue.cluster.terms import OPERATION, Stay
from ensue.execute import channel as channels
from ensue.settings import Settings
from ensue.store.eviction import keep_bounded
from ensue.store.local import Store

_LANE = [sys.executable, "-P", "-c", "from ensue.cluster.lane import main; main()"]
_PROBE = -1  # the lane that answers questions
_LOOK = 0.05
_LONG_POLL = 0.3
_SILENCE = 600.0  # seconds after which a caller is taken for dead
_MOST_LOG = 4 << 20


class Lane:
    def __init__(self, stay: Stay, home: str) -> None:
        self.folder = f"{home}/{stay.run}-{os.urandom(3).hex()}"
        self.lock = threading.Lock()
        self._channel, theirs = channels.pair()
        self.process = subprocess.Popen(
            [*_LANE, str(theirs.fileno())], pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
        )
        theirs.close()
        self._channel.send((tuple(stay), self.folder, home))

    def ask(self, request: tuple[Any, ...], order: Callable[[], str] = str) -> Any:
        """Return the lane's answer, or None if it has died. Meanwhile, pass on each new order."""
        with self.lock, contextlib.suppress(OSError, ValueError):
            self._channel.send(request)
            told = ""
            while not select.select([self._channel], [], [], _LOOK)[0]:
                if (now := order()) != told:
                    self._channel.send(told := now)
            return self._channel.receive()

    def close(self) -> None:
        with self.lock:
            self._channel.close()
        self.process.wait()
        paths.remove_tree(self.folder)


class Visit:
    """One run's affairs on this worker."""

    def __init__(self, stay: Stay, home: str, store: Store) -> None:
        self.stay, self._home, self._store = stay, home, store
        self.heard = time.monotonic()
        self.order = ""
        self.busy: set[int] = set()
        self._lanes: dict[int, Lane] = {}
        self._lanes_lock = threading.Lock()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._inbox = parcels.Inbox(f"{store.folder}/tmp/")
        self._outboxes: dict[int, Iterator[parcels.Batch]] = {}
        self.private: list[str] = []  # digests of what may hold a secret

    def lane(self, number: int) -> Lane:
        with self._lanes_lock:
            old = self._lanes.get(number)
            if old is None or old.process.poll() is not None:
                if old:
                    old.close()
                self._lanes[number] = Lane(self.stay, self._home)
            return self._lanes[number]

    def answer(self, number: int) -> asyncio.Future[Any]:
        return self._answers.setdefault(number, asyncio.get_running_loop().create_future())

    async def do_ask(self, *request: Any) -> Any:
        return await asyncio.to_thread(lambda: self.lane(_PROBE).ask(request))

    async def do_lacks(self, files: dict[str, str]) -> list[str]:
        def has(digest: str, path: str) -> bool:
            return self._store.has(digest) or (self.stay.shared and os.path.isfile(path))

        return await asyncio.to_thread(lambda: [digest for digest, path in files.items() if not has(digest, path)])

    async def do_put(self, batch: parcels.Batch, first: bool) -> None:
        def put() -> None:
            for digest, path in self._inbox.take(batch).items():
                self._store.adopt(path, digest)

        if first:
            self._inbox = parcels.Inbox(f"{self._store.folder}/tmp/")
        await asyncio.to_thread(put)

    async def do_get(self, number: int, digests: list[str]) -> parcels.Batch:
        """Start to send these files; with none, go on."""
        if digests:
            self._outboxes[number] = parcels.batches({digest: self._store.blob_path(digest) for digest in digests})
        return await asyncio.to_thread(next, self._outboxes[number], [])

    async def do_follow(self, number: int, offset: int) -> tuple[bytes, bool, Any]:
        """Return more of a job's log, whether that is all, and if so the lane's answer."""
        await asyncio.wait([answer := self.answer(number)], timeout=_LONG_POLL)
        if self.order and number not in self.busy and not answer.done():  # it still waits for a thread
            return b"", True, None
        done, data = answer.done(), b""
        with contextlib.suppress(OSError, KeyError), open(path := f"{self._lanes[number].folder}/log", "rb") as log:
            log.seek(offset)
            data = log.read(_MOST_LOG)
            if done and len(data) < _MOST_LOG:
                os.unlink(path)
        if not done or len(data) == _MOST_LOG:
            return data, False, None
        return data, True, self._answers.pop(number).result()

    async def do_order(self, order: str) -> None:
        self.order = self.order if self.order == "kill" else order or self.order

    def close(self) -> None:
        self.order = self.order or "stop"
        for lane in list(self._lanes.values()):
            lane.close()
        for digest in self.private:
            self._store.discard(digest)
        keep_bounded(self._store)


class Agent:
    def __init__(self, worker: Any) -> None:
        self._home = os.path.realpath(f"{worker.local_directory}/ensue")
        os.makedirs(self._home, 0o700, exist_ok=True)
        self._store = Store(f"{self._home}/cache", Settings().cache_size)
        self._worker = worker
        self._visits: dict[str, Visit] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.call_later(_SILENCE, self._sweep)

    async def handle(self, data: bytes) -> bytes:
        stay, verb, arguments = marshal.loads(data)
        visit = self._visit(Stay._make(stay))
        try:
            if verb == "leave":
                visit.private = arguments[0]
                self._end(visit)
                return marshal.dumps((None, ""))
            return marshal.dumps((await getattr(visit, f"do_{verb}")(*arguments), ""))
        except OSError as error:
            return marshal.dumps((None, str(error)))

    def _visit(self, stay: Stay) -> Visit:
        visit = self._visits.get(stay.visit) or self._visits.setdefault(
            stay.visit, Visit(stay, self._home, self._store)
        )
        visit.heard = time.monotonic()
        return visit

    def _end(self, visit: Visit) -> None:
        if self._visits.pop(visit.stay.visit, None):
            threading.Thread(target=visit.close, daemon=True).start()

    def _sweep(self) -> None:
        for visit in [one for one in self._visits.values() if time.monotonic() - one.heard > _SILENCE]:
            self._end(visit)
        self._loop.call_later(_SILENCE, self._sweep)

    def execute(self, key: object, data: bytes) -> None:
        """Run a job, in one of Dask's threads."""
        stay, number, request = marshal.loads(data)
        visit, answer = self._visit(Stay._make(stay)), None

        def abandoned() -> bool:
            # Dask cancels the tasks of a client that has gone, but cannot end their threads.
            return getattr(self._worker.state.tasks.get(key), "state", "cancelled") == "cancelled"

        def conclude(alone: bool) -> None:
            visit.busy.discard(number)
            visit.answer(number).set_result(answer)
            if alone:
                self._end(visit)

        visit.busy.add(number)
        try:
            with contextlib.suppress(OSError):  # Dask would log the job, with its secrets
                if not visit.order:
                    answer = visit.lane(number).ask(request, lambda: visit.order or "stop" * abandoned())
        finally:
            self._loop.call_soon_threadsafe(conclude, abandoned())


async def install(dask_worker: Any) -> tuple[int, int]:
    """Give a worker its agent, once. Returns its threads, and its limit of memory or 0."""
    if OPERATION not in dask_worker.handlers:
        dask_worker.handlers[OPERATION] = Agent(dask_worker).handle
    return dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit or 0


def execute(data: bytes) -> None:
    worker = get_worker()
    agent: Agent = worker.handlers[OPERATION].__self__  # type: ignore[attr-defined]
    agent.execute(worker.get_current_task(), data)
