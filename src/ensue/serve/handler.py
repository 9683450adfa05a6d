"""Turns one HTTP request into its answer."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import sys

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ensue.serve import bazel
from ensue.serve.access import Access
from ensue.serve.blobs import PIECE, BlobReader, BlobWriter, Damaged, name_in_store
from ensue.serve.errors import Refused, too_large
from ensue.serve.metrics import Metrics
from ensue.serve.routes import Kind, Route, route_of
from ensue.store import eviction
from ensue.store.local import Store

_METHODS = ("GET", "HEAD", "PUT", "DELETE")


class Handler:
    """Answers requests from one store. A client may stall a body for `timeout` seconds."""

    def __init__(self, store: Store, access: Access, max_entry: int, timeout: float) -> None:
        self._store = store
        self._access = access
        self._max_entry = max_entry
        self._timeout = timeout
        self._metrics = Metrics()
        self._room = 0  # how far `store.added` may grow before the store is over its limit
        self._trimming = asyncio.Lock()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        namespace = "none"
        try:
            own_address = request.get_extra_info("sockname", ("",))[0]
            self._access.check_host(request.headers.get("Host", own_address), own_address)
            if path == "/health":
                return web.Response(text="ok\n")
            self._access.check_token(request.headers.get("Authorization", ""), request.method in ("PUT", "DELETE"))
            if path == "/metrics":
                return web.Response(text=self._metrics.render(self._store))
            route = route_of(path)
            namespace = route.namespace
            response = await self._dispatch(request, route)
        except Refused as refusal:
            response = _error_response(refusal.status, str(refusal))
        except (ConnectionError, TimeoutError, HttpProcessingError, web.RequestPayloadError):
            response = _error_response(400, "The request was cut short.")
        except OSError as error:
            print(f"ensue serve: {error}", file=sys.stderr)
            status = 507 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 500
            response = _error_response(status, f"{error.strerror}.")
        if response.status >= 400 and not request.content.is_eof():
            response.force_close()  # The client may or may not go on to send its body.
        method = request.method if request.method in _METHODS else "other"
        self._metrics.requests[namespace, method, response.status] += 1
        return response

    async def trim(self, recount: bool = False) -> None:
        """Bring the store under its limit. `recount` counts every file, and does not trust the estimate."""
        async with self._trimming:
            if recount:
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(eviction.trim, self._store)
            elif self._store.added > self._room:
                await asyncio.to_thread(eviction.keep_bounded, self._store)
            self._room = self._store.limit - eviction.estimate(self._store) + self._store.added

    async def _dispatch(self, request: web.BaseRequest, route: Route) -> web.StreamResponse:
        if request.method in ("GET", "HEAD"):
            return await self._get(request, route)
        if request.method == "PUT":
            await self._put(request, route)
        elif request.method == "DELETE":
            self._store.discard(name_in_store(route.path))
        else:
            raise Refused(405, f"Use one of {', '.join(_METHODS)}.")
        return web.Response()

    async def _get(self, request: web.BaseRequest, route: Route) -> web.StreamResponse:
        try:
            with contextlib.closing(BlobReader(self._store, route.path)) as reader:
                if route.kind is Kind.BAZEL_RESULT:
                    # A result may name a hundred thousand files.
                    if not await asyncio.to_thread(bazel.refresh_blobs, self._store, route.path, reader.view()):
                        return web.Response(status=404)
                self._store.has(name_in_store(route.path))  # This counts as a use.
                return await self._send(request, reader)
        except FileNotFoundError:
            return web.Response(status=404)
        except Damaged:
            self._metrics.damaged_files += 1
            return web.Response(status=404)

    async def _send(self, request: web.BaseRequest, reader: BlobReader) -> web.StreamResponse:
        headers = {"ETag": reader.etag, "Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
        if request.method == "GET":
            self._metrics.sent_bytes += reader.size
        if reader.size <= PIECE:
            return web.Response(body=b"".join(reader.pieces()), headers=headers)
        response = web.StreamResponse(headers=headers)
        response.content_length = reader.size
        await response.prepare(request)
        if request.method == "HEAD":
            return response
        try:
            for data in reader.pieces():
                async with asyncio.timeout(self._timeout):
                    await response.write(data)
                await asyncio.sleep(0)  # A quick reader never makes `write` wait, and would keep out all others.
        except (Damaged, OSError) as error:
            if isinstance(error, Damaged):
                self._metrics.damaged_files += 1
            # It is too late for a status, but every client notices a short body.
            if request.transport:
                request.transport.abort()
        return response

    async def _put(self, request: web.BaseRequest, route: Route) -> None:
        if (request.content_length or 0) > self._max_entry:
            raise too_large(self._max_entry)
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise Refused(415, "Send the body without a Content-Encoding.")
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # Otherwise aiohttp believes that the final answer has begun.
        with contextlib.closing(BlobWriter(self._store, route, self._max_entry)) as writer:
            while data := await self._receive(request):
                if route.kind is Kind.ENSUE_BLOB:  # A few bytes may take long to decompress.
                    await asyncio.to_thread(writer.write, data)
                else:
                    writer.write(data)
            # Nothing is awaited between the check and the commit, so no other request comes between them.
            self._check_conditions(request, route)
            writer.commit()
        self._metrics.received_bytes += writer.size
        if self._store.added > self._room:
            await self.trim()

    async def _receive(self, request: web.BaseRequest) -> bytes:
        """Return the next piece of the body, or nothing at its end."""
        try:
            async with asyncio.timeout(self._timeout):
                return await request.content.readany()
        except TimeoutError:
            if request.transport:
                request.transport.abort()  # After an answer, aiohttp would go on waiting for the rest of the body.
            raise

    def _check_conditions(self, request: web.BaseRequest, route: Route) -> None:
        wanted = request.headers.get("If-Match")
        unwanted = request.headers.get("If-None-Match")
        if not wanted and not unwanted:
            return
        try:
            with contextlib.closing(BlobReader(self._store, route.path)) as reader:
                matching = {"*", reader.etag}
        except FileNotFoundError:
            matching = set()
        if (wanted and wanted not in matching) or unwanted in matching:
            raise Refused(412, "Another client wrote this first.")


def _error_response(status: int, message: str) -> web.StreamResponse:
    headers = {}
    if status == 401:
        headers["WWW-Authenticate"] = 'Basic realm="ensue"'
    elif status == 405:
        headers["Allow"] = ", ".join(_METHODS)
    return web.Response(status=status, text=message + "\n", headers=headers)
