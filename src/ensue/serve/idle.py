"""Closes the connections on which no request is being handled, which aiohttp would keep open for ever.

That covers a client that sends nothing, one that never finishes its headers, one that does not read its answer, and one
that has gone away without a word. While a body is on its way, the handler has a timeout of its own.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

_CHECKS_PER_TIMEOUT = 20


class IdleTimeout:
    """Stands between the server and its handler, and so knows which connections are busy."""

    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], timeout: float) -> None:
        self._handler = handler
        self._timeout = timeout
        self._busy: set[object] = set()
        self._idle_since: dict[object, float] = {}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.protocol
        self._busy.add(connection)
        self._idle_since.pop(connection, None)
        try:
            return await self._handler(request)
        finally:
            self._busy.discard(connection)

    async def watch(self, server: web.Server) -> None:
        """Close idle connections, until cancelled."""
        while True:
            await asyncio.sleep(self._timeout / _CHECKS_PER_TIMEOUT)
            now = time.monotonic()
            idle = [connection for connection in server.connections if connection not in self._busy]
            self._idle_since = {connection: self._idle_since.get(connection, now) for connection in idle}
            for connection in idle:
                if now - self._idle_since[connection] >= self._timeout and connection.transport:
                    connection.transport.abort()  # `close` would wait for the client to read what is buffered.
