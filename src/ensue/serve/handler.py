"""Turns one HTTP request into its answer."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import re
import sys
from collections import Counter
from typing import NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ensue.serve.access import Access
from ensue.serve.blobs import PIECE, BlobReader, BlobWriter, Damaged, Refused, slot, too_large
from ensue.store import eviction
from ensue.store.local import Store
from ensue.store.schema import PREFIX

_SEGMENT = r"/[\w~-][\w.~-]*"
_PATH = re.compile(rf"(?:{_SEGMENT}){{2,32}}", re.ASCII)
_ENSUE = re.compile(rf".*/{PREFIX}/(blobs|keys)/[0-9a-f]{{2}}/([0-9a-f]{{64}})")
_METHODS = ("GET", "HEAD", "PUT", "DELETE")
_IDLE = 60  # seconds for which a client may stall a transfer


class Place(NamedTuple):
    namespace: str
    digest: str | None  # which the body must have


def place_of(path: str) -> Place:
    if _PATH.fullmatch(path):
        parts = path.split("/")
        if parts[1] in ("gradle", "bazel"):
            return Place(parts[1], parts[-1] if (parts[1], parts[-2]) == ("bazel", "cas") else None)
        if found := _ENSUE.fullmatch(path):
            return Place("ensue", found[2] if found[1] == "blobs" else None)
    raise Refused(404, "Nothing is kept under such a path.")


class Handler:
    def __init__(self, store: Store, access: Access, max_entry: int) -> None:
        self._store, self._access, self._max_entry = store, access, max_entry
        self._requests: Counter[tuple[str, str, int]] = Counter()
        self._bytes = {"received": 0, "sent": 0}
        self._damaged = 0
        self._room = 0  # what may be added before the limit is passed
        self._trimming = asyncio.Lock()

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        namespace, path = "none", request.rel_url.raw_path
        try:
            own = request.get_extra_info("sockname", ("",))[0]
            self._access.check_host(request.headers.get("Host", own), own)
            if path == "/health":
                return web.Response(text="ok\n")
            self._access.check_token(request.headers.get("Authorization", ""), request.method in ("PUT", "DELETE"))
            if path == "/metrics":
                return web.Response(text=self._metrics())
            namespace = (place := place_of(path)).namespace
            response = await self._act(request, path, place)
        except Refused as refusal:
            response = _refusal(refusal.status, str(refusal))
        except (ConnectionError, TimeoutError, HttpProcessingError, web.RequestPayloadError):
            response = _refusal(400, "The request was cut short.")
        except OSError as error:
            print(f"ensue serve: {error}", file=sys.stderr)
            response = _refusal(507 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 500, f"{error.strerror}.")
        if response.status >= 400 and not request.content.is_eof():
            response.force_close()  # The client may or may not go on to send its body.
        self._requests[namespace, request.method if request.method in _METHODS else "other", response.status] += 1
        return response

    async def _act(self, request: web.BaseRequest, path: str, place: Place) -> web.StreamResponse:
        if request.method == "PUT":
            await self._receive(request, path, place)
        elif request.method == "DELETE":
            self._store.discard(slot(path))
        elif request.method in _METHODS:
            try:
                with contextlib.closing(BlobReader(self._store, path)) as kept:
                    self._store.has(slot(path))
                    return await self._send(request, kept)
            except (FileNotFoundError, Damaged) as error:
                self._damaged += isinstance(error, Damaged)
                return web.Response(status=404)
        else:
            raise Refused(405, f"Use one of {', '.join(_METHODS)}.")
        return web.Response()

    async def _send(self, request: web.BaseRequest, kept: BlobReader) -> web.StreamResponse:
        headers = {"ETag": kept.tag, "Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
        pieces = kept.pieces()
        self._bytes["sent"] += max(0, kept.size) * (request.method == "GET")
        if kept.size <= PIECE:
            return web.Response(body=b"".join(pieces), headers=headers)
        response = web.StreamResponse(headers=headers)
        response.content_length = kept.size
        await response.prepare(request)
        try:
            for data in pieces if request.method == "GET" else ():
                async with asyncio.timeout(_IDLE):
                    await response.write(data)
                await asyncio.sleep(0)  # A quick reader never makes `write` wait, and would keep out all others.
        except (Damaged, OSError) as error:  # It is too late for a status, but every client notices a short body.
            self._damaged += isinstance(error, Damaged)
            if request.transport:
                request.transport.abort()
        return response

    async def _receive(self, request: web.BaseRequest, path: str, place: Place) -> None:
        if (request.content_length or 0) > self._max_entry:
            raise too_large(self._max_entry)
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise Refused(415, "Send the body without a Content-Encoding.")
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        packed = place.namespace == "ensue"
        with contextlib.closing(BlobWriter(self._store, self._max_entry, place.digest, packed)) as arrival:
            while True:
                async with asyncio.timeout(_IDLE):
                    data = await request.content.readany()
                if not data:
                    break
                if packed and place.digest:  # A few bytes may take long to inflate.
                    await asyncio.to_thread(arrival.write, data)
                else:
                    arrival.write(data)
            self._check_conditions(request, path)  # Nothing is awaited from here to the commit, so they are one step.
            arrival.commit(path)
        self._bytes["received"] += arrival.size
        if self._store.added > self._room:
            await self.tidy()

    def _check_conditions(self, request: web.BaseRequest, path: str) -> None:
        wanted, unwanted = request.headers.get("If-Match"), request.headers.get("If-None-Match")
        if wanted or unwanted:
            try:
                with contextlib.closing(BlobReader(self._store, path)) as kept:
                    tags = {"*", kept.tag}
            except FileNotFoundError:
                tags = set()
            if (wanted and wanted not in tags) or unwanted in tags:
                raise Refused(412, "Another client wrote this first.")

    async def tidy(self, recount: bool = False) -> None:
        async with self._trimming:
            if recount:
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(eviction.trim, self._store)
            elif self._store.added > self._room:
                await asyncio.to_thread(eviction.keep_bounded, self._store)
            self._room = self._store.limit - eviction.estimate(self._store) + self._store.added

    def _metrics(self) -> str:
        lines = ["# TYPE ensue_requests_total counter"]
        for (namespace, method, status), count in sorted(self._requests.items()):
            lines.append(f'ensue_requests_total{{namespace="{namespace}",method="{method}",status="{status}"}} {count}')
        figures = {f"{way}_bytes_total": count for way, count in self._bytes.items()} | {
            "damaged_total": self._damaged,
            "stored_bytes": eviction.estimate(self._store),
            "limit_bytes": self._store.limit,
        }
        for name, figure in figures.items():
            lines += [
                f"# TYPE ensue_{name} {'counter' if name.endswith('total') else 'gauge'}",
                f"ensue_{name} {figure}",
            ]
        return "\n".join(lines) + "\n"


def _refusal(status: int, message: str) -> web.StreamResponse:
    headers = {401: {"WWW-Authenticate": 'Basic realm="ensue"'}, 405: {"Allow": ", ".join(_METHODS)}}.get(status)
    return web.Response(status=status, text=message + "\n", headers=headers)
