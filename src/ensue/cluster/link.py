"""The connection to Dask, on a thread of its own. It knows which workers there are, and carries requests to them.

Everything goes through the scheduler: a caller often cannot reach the workers themselves.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import marshal
import os
import platform
import threading
import time
import warnings
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import distributed

from ensue import __version__
from ensue.cluster import address as addresses
from ensue.cluster import agent
from ensue.cluster.terms import OPERATION, Facts, Stay
from ensue.errors import EnsueError, Mistake

T = TypeVar("T")

_CONNECT = 5  # seconds
_LOOK = 0.5
_BEAT = 15.0
_LAST_WORD = 5.0  # how long workers have to answer a second Ctrl-C, or a goodbye
# Sent as text, since neither a pickled function nor a reference to Ensue can be trusted to load over there.
_VERSIONS = """(
    __import__("platform").python_version(),
    __import__("importlib.util").util.find_spec("ensue") and getattr(__import__("ensue"), "__version__", "?"),
    getattr(next((w for w in __import__("distributed").Worker._instances if w.address == {!r}), None), "name", ""),
)"""


class Lost(EnsueError):
    """A worker has gone, or has stopped answering."""


class Worker:
    facts: Facts

    def __init__(self, address: str, stay: Stay) -> None:
        self.address, self.title = address, address
        self.stay: tuple[Any, ...] = tuple(stay._replace(visit=os.urandom(8).hex()))
        self.gone = False
        self.has: set[str] = set()  # digests
        self.sending = asyncio.Lock()
        self.states: dict[tuple[str, str], str] = {}  # its answers about its tools, by observation and PATH


class Link:
    def __init__(self, address: str, stay: Stay, say: Callable[[str], None]) -> None:
        self.address, self._stay, self._say = address, stay, say
        self.workers: list[Worker] = []  # those in use; replaced, never changed, so that any thread may read it
        self.broken = ""  # why the scheduler can no longer be used
        self.order = ""
        self._known: dict[str, Worker] = {}
        self._first: Facts | None = None
        self._refusals: dict[str, str] = {}
        self._patience = float("inf")
        self._count = 0
        self._client: Any = None
        # Dask spaces its messages 10 ms apart, so to let go of a finished task at once would hold up the next.
        self._spent: list[Any] = []
        self._wish: Any = None
        self._chores: set[asyncio.Task[Any]] = set()
        for name in ("distributed", "tornado", "asyncio"):  # what goes wrong is told in Ensue's words
            logging.getLogger(name).setLevel(logging.CRITICAL + 1)
        warnings.filterwarnings("ignore", module=r"distributed(\.|$)")
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def do(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        self._chores.add(task := self._loop.create_task(work))
        task.add_done_callback(self._chores.discard)

    async def connect(self) -> None:
        try:
            self._client = await distributed.Client(  # type: ignore[no-untyped-call]
                self.address, asynchronous=True, timeout=_CONNECT, set_as_default=False, name="ensue"
            )
        except Exception as error:
            way = "check that it is running, and its address"
            if self.address.startswith("tls"):
                way += ", and the certificates in Dask's settings (distributed.comm.tls)"
            cause = str(error.__cause__ or error).rpartition(">: ")[2] or type(error).__name__
            raise Mistake(f"cannot reach the Dask scheduler at {self.address} ({cause}); {way}") from None
        await asyncio.gather(*map(self._greet, await self._newcomers()))
        if self._refusals and not self.workers:
            raise Mistake("no worker can be used: " + "; ".join(self._refusals.values()))
        self._in_background(self._watch())

    async def _newcomers(self) -> list[Worker]:
        """Drop the workers that have left, and return those that have come."""
        present = await self._patiently(self._client.nthreads(), None)
        for worker in [one for address, one in self._known.items() if address not in present]:
            self._drop(worker)
        new = [Worker(address, self._stay) for address in sorted(present) if address not in self._known]
        self._known |= {worker.address: worker for worker in new}
        return new

    def _drop(self, worker: Worker) -> None:
        """If the scheduler still has it, it is greeted anew."""
        worker.gone = True
        if self._known.get(worker.address) is worker:
            del self._known[worker.address]
        self.workers = [one for one in self.workers if one is not worker]

    async def _watch(self) -> None:
        beat = time.monotonic()
        try:
            while True:
                for address in list(self._refusals):
                    self._say(self._refusals.pop(address) + "; it is left out")
                await asyncio.sleep(_LOOK)
                for worker in await self._newcomers():
                    self._in_background(self._greet(worker))
                if time.monotonic() - beat > _BEAT:
                    beat = time.monotonic()
                    self._in_background(self._tell_all("order", self.order))
        except Exception:
            self.broken = f"the Dask scheduler at {self.address} has gone; start it again"
            self.workers = []

    async def _greet(self, worker: Worker) -> None:
        try:
            refusal = await self._examine(worker)
        except Lost:
            return
        except Exception as error:
            refusal = f"cannot start Ensue ({error})"
        if refusal:
            self._refusals[worker.address] = f"the worker {worker.title} {refusal}"
        elif not worker.gone:
            self.workers = sorted([*self.workers, worker], key=lambda one: one.address)  # the same first each run

    async def _examine(self, worker: Worker) -> str:
        """Return why a worker cannot be used, if it cannot."""

        async def run(*call: Any) -> Any:
            return (await self._patiently(self._client.run(*call, workers=[worker.address]), worker))[worker.address]

        if not addresses.is_private(worker.address):
            return "is not on loopback and does not use TLS; start it with TLS"
        python, ensue, name = await run(eval, _VERSIONS.format(worker.address))
        if name not in ("", worker.address):
            worker.title = f"'{name}' ({worker.address})"
        if (python, ensue) != (own := platform.python_version(), __version__):
            theirs = f"Ensue {ensue}" if ensue else "no Ensue"
            return f"has {theirs} on Python {python}, but this is Ensue {__version__} on Python {own}; install the same"
        facts = await self.call(worker, "ask", "facts", str(name), *await run(agent.install))
        if facts is None:
            return "cannot start Ensue's process; see its log"
        worker.facts = facts = Facts._make(facts)
        if self._stay.shared and not facts.sees_project:
            return f"does not see this project at {self._stay.root}; mount it there, or turn shared_disk off"
        first = self._first = self._first or facts
        if facts.platform != first.platform:
            return f"runs {facts.platform}, but the others run {first.platform}"
        if facts.untraced_because and not first.untraced_because:
            return f"cannot trace tasks ({facts.untraced_because}), as the others can"
        return ""

    async def _patiently(self, work: Awaitable[T], worker: Worker | None) -> T:
        """Dask goes on trying to reach what has gone for half a minute, and waits for a hung worker for ever."""
        task = asyncio.ensure_future(work)
        try:
            while not (worker and worker.gone) and self._client.status == "running":
                if (await asyncio.wait([task], timeout=_LOOK / 2))[0]:
                    return task.result()
                if time.monotonic() > self._patience:
                    break
            raise OSError
        except OSError:
            if worker:
                self._drop(worker)
            raise Lost(f"the worker {worker.title} was lost" if worker else f"{self.address} has gone") from None
        finally:
            task.cancel()

    async def call(self, worker: Worker, verb: str, *arguments: Any) -> Any:
        """Ask a worker's agent."""
        message = {"op": OPERATION, "data": marshal.dumps((worker.stay, verb, arguments))}
        asked = self._client.scheduler.broadcast(msg=message, workers=[worker.address])
        answer, error = marshal.loads((await self._patiently(asked, worker))[worker.address])
        if error:
            raise EnsueError(f"on the worker {worker.title}: {error}")
        return answer

    async def execute(self, worker: Worker, lane: int, name: str, request: Any, log: Callable[[bytes], None]) -> Any:
        """Run a request as a Dask task, and return the lane's answer."""
        self._count += 1
        key = f"ensue-{ascii(name)[1:-1][:60]}-{self._stay.run}-{self._count}"
        data = marshal.dumps((worker.stay, lane, request))
        task = self._client.submit(agent.execute, data, key=key, workers=[worker.address])
        self._spent.clear()
        offset, done = 0, False
        while not done:
            if task.status == "error":
                raise EnsueError(f"Dask could not run it: {await task.exception()!r}")
            over = task.done()
            text, done, answer = await self.call(worker, "follow", lane, offset)
            if over and not (text or done):
                self._drop(worker)
                raise Lost(f"the worker {worker.title} gave it up")
            offset += len(text)
            log(text)
        self._spent.append(task)
        if answer is None:
            raise Lost(f"its process on the worker {worker.title} was killed")
        return answer

    async def ask_for_a_worker(self) -> None:
        """An adaptive cluster starts workers only when a task is waiting."""
        self._wish = self._client.submit(time.time, pure=False)

    def stop(self, at_once: bool) -> None:
        self.order = "kill" if at_once else "stop"
        if at_once:
            self._patience = min(self._patience, time.monotonic() + _LAST_WORD)
        self.do(self._tell_all("order", self.order))

    async def _tell_all(self, verb: str, *arguments: Any) -> None:
        await asyncio.gather(*(self.call(one, verb, *arguments) for one in self.workers), return_exceptions=True)

    def close(self, private: list[str]) -> None:
        """`private` are the digests that no worker may keep."""

        async def leave() -> None:
            for chore in self._chores:
                chore.cancel()
            await self._tell_all("leave", private)
            await self._client.close()

        if self._client and not self.broken:
            with contextlib.suppress(Exception):
                self.do(leave()).result(_LAST_WORD)
        self._loop.call_soon_threadsafe(self._loop.stop)
