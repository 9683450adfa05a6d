"""The connection to Dask, on a thread of its own. It knows which workers there are, and carries requests to them.

Everything goes through the scheduler, since a caller often cannot reach the workers themselves.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import threading
import time
import warnings
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import distributed

from ensue.cluster import agent, versions
from ensue.cluster.address import is_private
from ensue.cluster.protocol import OPERATION, Failure, Heartbeat, Leave, Order, Request, RunJob, Session, WorkerFacts
from ensue.errors import EnsueError, Mistake

T = TypeVar("T")

_CONNECT = 5  # Seconds, like the next three.
_LOOK = 0.5  # Between two looks at which workers there are.
_HEARTBEAT = 15.0
_LAST_WORD = 5.0  # How long workers have to answer a second Ctrl-C, or the end of the run.


class Lost(EnsueError):
    """A worker has gone, or has stopped answering."""


class Worker:
    """What the caller knows of one Dask worker."""

    facts: WorkerFacts

    def __init__(self, address: str, session: Session) -> None:
        self.address, self.title, self.name = address, address, ""
        self.session = session._replace(greeting=os.urandom(8).hex())
        self.is_gone = False
        self.is_draining = False  # It finishes its tasks, and gets no more.
        self.refusal = ""  # Why it cannot be used.
        self.digests: set[str] = set()  # What its store is known to have.
        self.uploading = asyncio.Lock()


class Connection:
    def __init__(self, session: Session, say: Callable[[str], None]) -> None:
        self._session, self._say = session, say
        self.address = ""
        self.workers: list[Worker] = []  # Those in use. It is replaced and never changed, so any thread may read it.
        self.broken = ""  # Why the cluster can no longer be used.
        self.order: Order | None = None
        self._known: dict[str, Worker] = {}  # By address, also those that were refused.
        self._first: WorkerFacts | None = None
        self._refusals: list[str] = []  # Those that the user has not been told of.
        self._deadline = float("inf")
        self._jobs = 0
        self._client: Any = None
        # Dask spaces its messages 10 ms apart, so to let go of a finished task at once would hold up the next.
        self._finished: list[Any] = []
        self._placeholder: Any = None
        self._background: set[asyncio.Task[Any]] = set()
        for name in ("distributed", "tornado", "asyncio"):  # What goes wrong is told in Ensue's words.
            logging.getLogger(name).setLevel(logging.CRITICAL + 1)
        warnings.filterwarnings("ignore", module=r"distributed(\.|$)")
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def do(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a coroutine on the connection's thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        task = self._loop.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def connect(self, address: str, security: Any = None) -> None:
        """Without `security`, certificates come from Dask's own settings."""
        self.address = address
        try:
            self._client = await distributed.Client(  # type: ignore[no-untyped-call]
                address, asynchronous=True, timeout=_CONNECT, set_as_default=False, name="ensue", security=security
            )
        except Exception as error:
            way = "check that it is running, its address, and that it has the same version of Dask"
            if address.startswith("tls"):
                way += ", and the certificates in Dask's settings (distributed.comm.tls)"
            cause = str(error.__cause__ or error).rpartition(">: ")[2] or type(error).__name__
            raise Mistake(f"cannot reach the Dask scheduler at {address} ({cause}); {way}") from None
        if mismatch := versions.dask_mismatch(await self._while_there(self._client.scheduler.versions(), None)):
            raise Mistake(f"the scheduler at {address} {mismatch}")
        await asyncio.gather(*map(self._greet, await self._newcomers()))
        if self._refusals and not self.workers:
            raise Mistake("no worker can be used: " + "; ".join(self._refusals))
        self._in_background(self._watch())

    async def _newcomers(self) -> list[Worker]:
        """Drop the workers that have left, and return those that have come."""
        present = await self._while_there(self._client.nthreads(), None)
        for worker in list(self._known.values()):
            if worker.address not in present:
                self.drop(worker)
        new = [Worker(address, self._session) for address in sorted(present) if address not in self._known]
        self._known |= {worker.address: worker for worker in new}
        return new

    def drop(self, worker: Worker) -> None:
        """Stop using a worker. If the scheduler still has it, it is greeted anew."""
        worker.is_gone = True
        if self._known.get(worker.address) is worker:
            del self._known[worker.address]
        self.workers = [one for one in self.workers if one is not worker]

    def worker_named(self, name: str) -> Worker | None:
        return next((worker for worker in self._known.values() if worker.name == name), None)

    async def dismiss(self, worker: Worker) -> None:
        """Have a worker that is about to be ended tidy up, and use it no more."""
        self.workers = [one for one in self.workers if one is not worker]
        with contextlib.suppress(EnsueError, TimeoutError):
            await asyncio.wait_for(self.call(worker, Leave()), _LAST_WORD)
        worker.is_gone = True

    async def _watch(self) -> None:
        last_heartbeat = time.monotonic()
        try:
            while True:
                while self._refusals:
                    self._say(self._refusals.pop(0) + "; it is left out")
                await asyncio.sleep(_LOOK)
                for worker in await self._newcomers():
                    self._in_background(self._greet(worker))
                if time.monotonic() - last_heartbeat > _HEARTBEAT:
                    last_heartbeat = time.monotonic()
                    self._in_background(self._tell_all(Heartbeat(self.order)))
                    gc.collect(1)  # A run turns the collector off, but Dask makes cycles for as long as it lasts.
        except Exception:
            self.broken = f"the Dask scheduler at {self.address} has gone; start it again"
            self.workers = []

    async def _greet(self, worker: Worker) -> None:
        try:
            refusal = await self._check_installation(worker) or await self._check_facts(worker)
        except Lost:
            return
        except Exception as error:
            refusal = f"cannot start Ensue ({error})"
        worker.refusal = refusal
        if refusal:
            self._refusals.append(f"the worker {worker.title} {refusal}")
        elif not worker.is_gone:
            # They are sorted so that each run has the same first worker.
            self.workers = sorted([*self.workers, worker], key=lambda one: one.address)

    async def _check_installation(self, worker: Worker) -> str:
        """Return why nothing of Ensue's may be sent to a worker, if so."""
        if not is_private(worker.address):
            return "is not on loopback and does not use TLS; start it with TLS"
        if mismatch := versions.dask_mismatch(await self._send(worker, {"op": "versions"})):
            return mismatch
        python, ensue, name = await self._run(worker, eval, versions.WORKER_QUESTION.format(address=worker.address))
        worker.name = str(name)
        if name not in ("", worker.address):
            worker.title = f"'{name}' ({worker.address})"
        return versions.ensue_mismatch(python, ensue)

    async def _check_facts(self, worker: Worker) -> str:
        """Start a worker's agent, and return why that worker cannot be used with the others, if so."""
        facts = await self.call(worker, await self._run(worker, agent.install))
        if not isinstance(facts, WorkerFacts):
            return "cannot start Ensue's process; see its log"
        worker.facts = facts
        if self._session.is_shared and not facts.sees_project:
            return f"does not see this project at {self._session.root}; mount it there, or turn shared_disk off"
        if facts.untraced_because and not self._session.is_shared:
            return f"cannot trace tasks ({facts.untraced_because}) to see which files they need; set shared_disk"
        first = self._first = self._first or facts
        if facts.platform != first.platform:
            return f"runs {facts.platform}, but the others run {first.platform}"
        if facts.untraced_because and not first.untraced_because:
            return f"cannot trace tasks ({facts.untraced_because}), as the others can"
        return ""

    async def _while_there(self, work: Awaitable[T], worker: Worker | None) -> T:
        """Dask goes on trying to reach what has gone for half a minute, and waits for a hung worker for ever."""
        task = asyncio.ensure_future(work)
        try:
            while self._client.status == "running" and not (worker and worker.is_gone):
                await asyncio.wait([task], timeout=_LOOK / 2)
                if task.done():
                    return task.result()
                if time.monotonic() > self._deadline:
                    break
        except OSError:
            pass
        finally:
            task.cancel()
        if worker is None:
            raise Lost(f"the Dask scheduler at {self.address} has gone")
        self.drop(worker)
        raise Lost(f"the worker {worker.title} was lost")

    async def _run(self, worker: Worker, *call: Any) -> Any:
        return (await self._while_there(self._client.run(*call, workers=[worker.address]), worker))[worker.address]

    async def _send(self, worker: Worker, message: dict[str, Any]) -> Any:
        answers = self._client.scheduler.broadcast(msg=message, workers=[worker.address])
        return (await self._while_there(answers, worker))[worker.address]

    async def call(self, worker: Worker, request: Request) -> Any:
        """Ask a worker's agent."""
        data = pickle.dumps((worker.session, request))
        answer = pickle.loads(await self._send(worker, {"op": OPERATION, "data": data}))
        if isinstance(answer, Failure):
            raise EnsueError(f"on the worker {worker.title}: {answer.why}")
        return answer

    def submit(self, worker: Worker, slot: int, name: str, request: RunJob) -> Any:
        """Start a job as a Dask task, which is cancelled once nothing refers to the future that this returns."""
        self._jobs += 1
        key = f"ensue-{ascii(name)[1:-1][:60]}-{self._session.run}-{self._jobs}"
        data = pickle.dumps((worker.session, slot, request))
        future = self._client.submit(agent.execute, data, key=key, workers=[worker.address])
        self._finished.clear()
        return future

    def release_later(self, future: Any) -> None:
        self._finished.append(future)

    async def ask_for_a_worker(self) -> None:
        """An adaptive cluster starts workers only when a task is waiting."""
        self._placeholder = self._client.submit(time.time, pure=False)

    def stop(self, at_once: bool) -> None:
        self.order = Order.KILL if at_once else Order.STOP
        if at_once:
            self._deadline = min(self._deadline, time.monotonic() + _LAST_WORD)
        self.do(self._tell_all(Heartbeat(self.order)))

    async def _tell_all(self, request: Request) -> None:
        await asyncio.gather(*(self.call(worker, request) for worker in self.workers), return_exceptions=True)

    async def _leave(self) -> None:
        for task in self._background:
            task.cancel()
        await self._tell_all(Leave())
        await self._client.close()

    def leave(self) -> None:
        if self._client and not self.broken:
            self.finish(self._leave())

    def finish(self, work: Coroutine[Any, Any, None]) -> None:
        """Give some tidying up a few seconds."""
        with contextlib.suppress(Exception):
            self.do(work).result(_LAST_WORD)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
