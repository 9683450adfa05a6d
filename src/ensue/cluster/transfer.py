"""Moves files by digest between the caller and a worker's store. This runs on the connection's thread."""

from __future__ import annotations

import asyncio

from ensue.cluster import chunks
from ensue.cluster.connection import Connection, Worker
from ensue.cluster.protocol import Download, FindMissing, Upload
from ensue.errors import EnsueError


async def upload(connection: Connection, worker: Worker, files: dict[str, str], secrets: list[str]) -> None:
    """See that a worker has these digests, whose bytes are at these paths."""
    if files.keys() <= worker.digests:
        return
    async with worker.uploading:  # What two tasks need goes only once.
        new = {digest: path for digest, path in files.items() if digest not in worker.digests}
        missing = new
        if not chunks.are_small(new):
            missing = {digest: new[digest] for digest in await connection.call(worker, FindMissing(new))}
        source, is_first = chunks.batches(missing), True
        while batch := await asyncio.to_thread(next, source, None):
            if connection.order and not is_first:  # Ctrl-C does not wait for a large file.
                return
            await connection.call(worker, Upload(batch, is_first, secrets))
            is_first = False
        worker.digests.update(new)


async def download(connection: Connection, worker: Worker, slot: int, digests: set[str], prefix: str) -> dict[str, str]:
    """Bring files back, to scratch paths that start with `prefix`. Returns the path for each digest."""
    receiver, request = chunks.Receiver(prefix), Download(slot, sorted(digests))
    found: dict[str, str] = {}
    while len(found) < len(digests):
        batch = await connection.call(worker, request)
        if not batch:
            raise EnsueError(f"what it made came back damaged from the worker {worker.title}; check that one's disk")
        found |= await asyncio.to_thread(receiver.take, batch)
        request = Download(slot, [])
    return found
