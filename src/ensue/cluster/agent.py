"""Ensue's part of a Dask worker. It starts slots and passes messages, since a process with threads must not fork tasks.

Each job is a Dask task, so that it takes a thread, shows on the dashboard and keeps an adaptive cluster up. All else
(files, logs, orders to stop, questions about tools) must get through while every thread is busy, and so comes through a
handler of the worker's.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from distributed import get_worker

from ensue import paths
from ensue.cluster import chunks, protocol
from ensue.cluster.protocol import (
    OPERATION,
    DescribeWorker,
    Download,
    Failure,
    FindMissing,
    Follow,
    Heartbeat,
    Leave,
    Need,
    Order,
    Progress,
    Request,
    Resend,
    RunJob,
    Session,
    SlotLost,
    Upload,
)
from ensue.execute import channel as channels
from ensue.project.locks import stderr_path
from ensue.settings import Settings
from ensue.store.eviction import keep_bounded
from ensue.store.local import Store
from ensue.store.scanner import Scanner

_SLOT = [sys.executable, "-P", "-c", "from ensue.cluster.slot import main; main()"]
_FOR_QUESTIONS = -1  # The number of the slot that runs no jobs.
_LOOK_FOR_ORDERS = 0.05  # Seconds, like the next two.
_LONG_POLL = 0.3
_SILENCE = 600.0  # A caller that has sent nothing for so long is taken for dead.
_MOST_LOG = 4 << 20  # Bytes in one message.


class SlotProcess:
    """The agent's side of a slot. Any thread may use it."""

    def __init__(self, session: Session, home: str) -> None:
        self.folder = f"{home}/{session.run}-{os.urandom(3).hex()}"
        self._asking, self._sending = threading.Lock(), threading.Lock()
        self._channel, theirs = channels.pair()
        self.process = subprocess.Popen(
            [*_SLOT, str(theirs.fileno())], pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
        )
        theirs.close()
        self.send((session, self.folder, home))

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # `ask` notices a slot that has died.
            protocol.send(self._channel, message)

    def ask(self, request: object, order: Callable[[], Order | None], on_need: Callable[[object], object]) -> Any:
        """Return the slot's answer. Meanwhile, pass on each new order, and each of its requests for files."""
        with self._asking, contextlib.suppress(OSError, ValueError):
            self.send(request)
            told = None
            while True:
                if (now := order()) is not told:
                    self.send(told := now)
                if select.select([self._channel], [], [], _LOOK_FOR_ORDERS)[0]:
                    message = protocol.receive(self._channel)
                    if not isinstance(message, Need | Resend):
                        return SlotLost() if message is None else message
                    on_need(message)
        return SlotLost()

    def close(self) -> None:
        with self._asking:
            self._channel.close()
        self.process.wait()
        paths.remove_tree(self.folder)


class SessionState:
    """All that one run has on this worker."""

    def __init__(self, session: Session, home: str, store: Store) -> None:
        self.session, self._home, self._store = session, home, store
        self.last_heard = time.monotonic()
        self.order: Order | None = None
        self.busy: set[int] = set()
        self._slots: dict[int, SlotProcess] = {}
        self._slots_lock = threading.Lock()
        self._messages: dict[int, asyncio.Future[Any]] = {}  # The next one from each slot.
        self._receiver = chunks.Receiver(f"{store.folder}/tmp/")
        self._downloads: dict[int, Iterator[chunks.Batch]] = {}
        self._holding_secrets: list[str] = []  # Digests.

    def slot(self, number: int) -> SlotProcess:
        with self._slots_lock:
            old = self._slots.get(number)
            if old is None or old.process.poll() is not None:
                if old:
                    old.close()
                self._slots[number] = SlotProcess(self.session, self._home)
            return self._slots[number]

    def next_message(self, number: int) -> asyncio.Future[Any]:
        return self._messages.setdefault(number, asyncio.get_running_loop().create_future())

    def post(self, number: int, message: object) -> None:
        """Leave a slot's message for the caller. The end of a job replaces a question that has not been picked up."""
        if self.next_message(number).done():
            del self._messages[number]
        self.next_message(number).set_result(message)

    def abandon(self) -> None:
        """No caller is left. In a mirror, nothing that a task does from now on could come back."""
        self.order = (self.order or Order.STOP) if self.session.is_shared else Order.KILL

    async def answer(self, request: Request) -> object:
        match request:
            case Follow():
                return await self._follow(request)
            case Heartbeat():
                if request.order and self.order is not Order.KILL:
                    self.order = request.order
                return None
            case _:
                return await asyncio.to_thread(self._answer_slowly, request)

    def _answer_slowly(self, request: Request) -> object:
        match request:
            case FindMissing():
                return [digest for digest, path in request.files.items() if not self._has(digest, path)]
            case Upload():
                return self._upload(request)
            case Download():
                if request.digests:
                    blobs = {digest: self._store.blob_path(digest) for digest in request.digests}
                    self._downloads[request.slot] = chunks.batches(blobs)
                return next(self._downloads[request.slot], [])
            case _:
                return self.slot(_FOR_QUESTIONS).ask(request, lambda: None, lambda _: None)

    def _has(self, digest: str, path: str) -> bool:
        return self._store.has(digest) or (self.session.is_shared and os.path.isfile(path))

    def _upload(self, request: Upload) -> object:
        if request.is_first:
            self._receiver = chunks.Receiver(f"{self._store.folder}/tmp/")
        for digest, path in self._receiver.take(request.batch).items():
            if request.secrets and _holds_one_of(path, request.secrets):
                self._holding_secrets.append(digest)
            if self._store.holds(digest):
                os.unlink(path)
            else:
                self._store.adopt(path, digest)
        return None

    async def _follow(self, request: Follow) -> Progress:
        number = request.slot
        if request.reply is not None:
            await asyncio.to_thread(self._slots[number].send, request.reply)
        await asyncio.wait([self.next_message(number)], timeout=_LONG_POLL)
        waiting = self.next_message(number)
        if self.order and number not in self.busy and not waiting.done():  # The job still waits for a thread.
            return Progress((b"", b""), SlotLost())
        log = f"{self._slots[number].folder}/log" if number in self._slots else os.devnull
        printed = _read(log, request.offsets[0]), _read(stderr_path(log), request.offsets[1])
        if not waiting.done():
            return Progress(printed, None)
        if not isinstance(waiting.result(), Need | Resend):
            if _MOST_LOG in map(len, printed):  # The end of the job must wait for the rest of its log.
                return Progress(printed, None)
            if number in self._slots:
                for path in (log, stderr_path(log)):
                    with contextlib.suppress(OSError):
                        os.unlink(path)
        return Progress(printed, self._messages.pop(number).result())

    def close(self) -> None:
        self.abandon()
        for slot in list(self._slots.values()):
            slot.close()
        for digest in self._holding_secrets:
            self._store.discard(digest)
        keep_bounded(self._store)


def _read(log: str, offset: int) -> bytes:
    try:
        with open(log, "rb") as file:
            file.seek(offset)
            return file.read(_MOST_LOG)
    except OSError:
        return b""


def _holds_one_of(path: str, secrets: list[str]) -> bool:
    scanner = Scanner("/", secrets)
    return not scanner.scan_file(path) or scanner.found_secret


class Agent:
    def __init__(self, worker: Any) -> None:
        self._home = os.path.realpath(f"{worker.local_directory}/ensue")
        os.makedirs(self._home, 0o700, exist_ok=True)
        self._store = Store(f"{self._home}/cache", Settings().cache_size)
        self._worker = worker
        self._sessions: dict[str, SessionState] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.call_later(_SILENCE, self._end_silent_sessions)

    async def handle(self, data: bytes) -> bytes:
        session, request = pickle.loads(data)
        state = self._state_of(session)
        try:
            if isinstance(request, Leave):
                self._sessions.pop(session.greeting, None)
                return pickle.dumps(await asyncio.to_thread(state.close))
            return pickle.dumps(await state.answer(request))
        except OSError as error:
            return pickle.dumps(Failure(str(error)))

    def _state_of(self, session: Session) -> SessionState:
        state = self._sessions.setdefault(session.greeting, SessionState(session, self._home, self._store))
        state.last_heard = time.monotonic()
        return state

    def _end(self, state: SessionState) -> None:
        if self._sessions.pop(state.session.greeting, None):
            threading.Thread(target=state.close, daemon=True).start()

    def _end_silent_sessions(self) -> None:
        for state in list(self._sessions.values()):
            if time.monotonic() - state.last_heard > _SILENCE:
                self._end(state)
        self._loop.call_later(_SILENCE, self._end_silent_sessions)

    def execute(self, key: object, session: Session, number: int, request: RunJob) -> None:
        """Run a job, in one of Dask's threads."""
        state = self._state_of(session)

        def is_cancelled() -> bool:
            """Dask cancels the tasks of a client that has gone, but cannot end their threads."""
            return getattr(self._worker.state.tasks.get(key), "state", "cancelled") == "cancelled"

        def order() -> Order | None:
            if is_cancelled():
                state.abandon()
            return state.order

        def post(message: object) -> None:
            self._loop.call_soon_threadsafe(state.post, number, message)

        def conclude(answer: object, is_abandoned: bool) -> None:
            state.busy.discard(number)
            state.post(number, answer)
            if is_abandoned:
                self._end(state)

        state.busy.add(number)
        answer: object = SlotLost()
        try:
            with contextlib.suppress(OSError):  # Dask would log the job, with its secrets.
                if not state.order:
                    answer = state.slot(number).ask(request, order, post)
        finally:
            self._loop.call_soon_threadsafe(conclude, answer, is_cancelled())


async def install(dask_worker: Any) -> DescribeWorker:
    """Give a worker its agent, once. Returns the first question to ask it."""
    if OPERATION not in dask_worker.handlers:
        dask_worker.handlers[OPERATION] = Agent(dask_worker).handle
    return DescribeWorker(dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit or 0)


def execute(data: bytes) -> None:
    worker = get_worker()
    agent: Agent = worker.handlers[OPERATION].__self__  # type: ignore[attr-defined]
    agent.execute(worker.get_current_task(), *pickle.loads(data))
