"""Moves files by digest between the caller and a worker's store. These run on the link's thread."""

from __future__ import annotations

import asyncio

from ensue.cluster import parcels
from ensue.cluster.link import Link, Worker
from ensue.errors import EnsueError


async def send(link: Link, worker: Worker, files: dict[str, str]) -> None:
    """See that a worker has these digests, whose bytes are at these paths."""
    if files.keys() <= worker.has:
        return
    async with worker.sending:  # so that what two tasks need goes once
        unknown = {digest: path for digest, path in files.items() if digest not in worker.has}
        lacking = await link.call(worker, "lacks", unknown) if unknown else []
        source, first = parcels.batches({digest: files[digest] for digest in lacking}), True
        while not link.order and (batch := await asyncio.to_thread(next, source, None)):
            await link.call(worker, "put", batch, first)
            first = False
        worker.has.update(unknown)


async def fetch(link: Link, worker: Worker, lane: int, digests: set[str], prefix: str) -> dict[str, str]:
    """Bring files back, to scratch names that start with `prefix`. Returns the name for each digest."""
    inbox, asked = parcels.Inbox(prefix), sorted(digests)
    found: dict[str, str] = {}
    while len(found) < len(digests):
        if not (batch := await link.call(worker, "get", lane, asked)):
            raise EnsueError(f"what it made came back damaged from the worker {worker.title}; check that one's disk")
        whole = await asyncio.to_thread(inbox.take, batch)
        found |= {digest: path for digest, path in whole.items() if digest in digests}
        asked = []
    return found
