"""One job on one slot: starts it, answers its requests for files, and copies its log as it grows."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ensue.cluster import transfer
from ensue.cluster.connection import Connection, Lost
from ensue.cluster.inputs import Selection, Sender
from ensue.cluster.protocol import Follow, Inputs, JobResult, Need, Progress, Refusal, Resend, RunJob, SlotLost
from ensue.cluster.resources import Placement
from ensue.engine.waits import Steps
from ensue.errors import EnsueError
from ensue.execute.output import Log
from ensue.project.locks import stderr_path

_MOST_RESENDS = 5


class RemoteLog:
    """The caller's copy of a job's log and standard error. The secrets that the worker was not told are masked here."""

    def __init__(self, path: str, secrets: list[str]) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._files = Log(path, secrets), Log(stderr_path(path), secrets)
        self.offsets = (0, 0)

    def add(self, printed: tuple[bytes, bytes]) -> None:
        for file, data in zip(self._files, printed, strict=True):
            file.write(data)
        self.offsets = self.offsets[0] + len(printed[0]), self.offsets[1] + len(printed[1])

    def close(self) -> None:
        for file in self._files:
            file.close()

    @property
    def is_used(self) -> bool:
        return self.offsets[0] > 0


class Exchange:
    """Its steps run on the engine's thread, and its coroutines on the connection's."""

    def __init__(self, connection: Connection, placement: Placement, name: str, sender: Sender, log: RemoteLog) -> None:
        self._connection, self._worker, self._slot = connection, placement.worker, placement.slot
        self._name, self._sender, self._log = name, sender, log
        self._future: Any = None  # Dask's.

    def run(self, request: RunJob, ahead: Selection) -> Steps[JobResult]:
        """`ahead` are the files to send before it starts. Raises Lost if the worker or the slot goes away."""
        job, connection = request.job, self._connection
        values = {os.path.basename(item): item for tag, item in job.results if tag == "file"}
        inputs, blobs = self._sender.pack(ahead, is_ahead=True)
        yield connection.do(transfer.upload(connection, self._worker, blobs | values, job.secrets))
        message = yield connection.do(self._start(request._replace(inputs=inputs)))
        selection, resends = ahead, 0
        while not isinstance(message, JobResult):
            if isinstance(message, Need):
                selection, resends = self._sender.selection_for(message), 0
            else:
                self._worker.digests.clear()
                resends += 1
            if resends > _MOST_RESENDS:
                message = yield connection.do(self._follow(self._refusal()))
            else:
                inputs, blobs = self._sender.pack(selection, is_ahead=selection is ahead)
                message = yield connection.do(self._supply(inputs, blobs, job.secrets))
        if message.report.ending == "stopped" and not connection.order:
            raise Lost(f"the worker {self._worker.title} stopped it")
        return message

    def _refusal(self) -> Refusal:
        if self._connection.order:
            return Refusal("stopped")
        return Refusal(f"its files keep changing, or the worker {self._worker.title} keeps losing them")

    async def _start(self, request: RunJob) -> Need | Resend | JobResult:
        self._future = self._connection.submit(self._worker, self._slot, self._name, request)
        return await self._follow(None)

    async def _supply(self, inputs: Inputs, blobs: dict[str, str], secrets: list[str]) -> Need | Resend | JobResult:
        try:
            await transfer.upload(self._connection, self._worker, blobs, secrets)
        except Lost:
            raise
        except EnsueError as error:
            return await self._follow(Refusal(str(error)))
        return await self._follow(inputs)

    async def _follow(self, reply: Inputs | Refusal | None) -> Need | Resend | JobResult:
        """Pass on a reply, and return the slot's next message."""
        connection, worker = self._connection, self._worker
        while True:
            if self._future.status == "error":
                raise EnsueError(
                    f"Dask could not run it on the worker {worker.title}: {await self._future.exception()!r}"
                )
            had_ended = self._future.done()
            progress: Progress = await connection.call(worker, Follow(self._slot, self._log.offsets, reply))
            reply = None
            self._log.add(progress.printed)
            if isinstance(progress.message, SlotLost):
                connection.release_later(self._future)
                raise Lost(f"its process on the worker {worker.title} was killed")
            if isinstance(progress.message, JobResult):
                connection.release_later(self._future)
            if progress.message is not None:
                return progress.message
            if had_ended and not any(progress.printed):
                connection.drop(worker)
                raise Lost(f"the worker {worker.title} gave it up")
