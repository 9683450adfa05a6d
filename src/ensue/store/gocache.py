"""Answers Go's cache requests from the local and the shared cache.

An action is an entry without outputs. Its value's blob is the body, and its value's digest is Go's output ID.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING

from ensue.fingerprint.digest import blake3, of_bytes
from ensue.formats import frames
from ensue.records import Entry, Origin, Value
from ensue.settings import Settings
from ensue.store import go_protocol, stamps
from ensue.store.go_protocol import Request, Response
from ensue.store.leases import Lease
from ensue.store.local import INLINE, Store

if TYPE_CHECKING:
    from ensue.store.remote import Remote


class GoCache:
    """The helper's side of one `go` command. It writes its responses to the descriptor `output`."""

    def __init__(self, settings: Settings, store: Store, output: int, warn: Callable[[str], None]) -> None:
        """Raises OSError if the store cannot be written."""
        self._settings = settings
        self._store = store
        self._output = output
        self._warn = warn
        self._lease = Lease(store)
        self._remote: Remote | None = None
        self._unanswered = 0  # requests that are waiting for the shared cache
        self._lock = threading.Condition()  # The shared cache's threads use the lease, the output and the count too.

    def serve(self, requests: IO[bytes]) -> None:
        """Answer until Go closes or goes away. Raises ProtocolError."""
        ended_normally = False
        try:
            self._respond(Response(KnownCommands=["get", "put", "close"]))
            close_request = self._handle_until_close(requests)
            with self._lock:
                self._lock.wait_for(lambda: self._unanswered == 0)
            ended_normally = True
            if close_request:
                with contextlib.suppress(BrokenPipeError):
                    self._respond(Response(close_request.ID))
        finally:
            if self._remote:
                self._remote.close(wait=ended_normally)
            with self._lock:
                self._lease.close()

    def _handle_until_close(self, requests: IO[bytes]) -> Request | None:
        for request in go_protocol.messages(requests, Request):
            if request.Command == "close":
                return request
            body = go_protocol.read_body(requests, request.BodySize)
            response = self._handle(request, body)
            for _ in body:  # The next request comes after the body, whatever became of this one.
                pass
            if response:
                self._respond(response)
        return None

    def _handle(self, request: Request, body: Iterable[bytes]) -> Response | None:
        """Return the response, or None if it will be given once the shared cache has answered."""
        if request.Command not in ("get", "put") or not request.ActionID:
            return Response(request.ID, Err="expected get or put with an ActionID, or close")
        key = of_bytes(b"go action " + request.ActionID)
        if request.Command == "put":
            try:
                return self._put(request, key, body)
            except OSError as error:
                return Response(request.ID, Err=f"Ensue cannot write to {self._store.folder}: {error}")
        hit = self._get_local(request, key)
        if hit:
            return hit
        if not self._settings.remote:
            return Response(request.ID, Miss=True)
        self._get_shared(request, key)
        return None

    def _respond(self, response: Response) -> None:
        with self._lock:
            frames.write_all(self._output, go_protocol.line(response))

    def _protect(self, digest: str) -> None:
        """Keep a blob from being trimmed until Go has finished."""
        with self._lock:
            self._lease.keep(digest)

    def _store_body(self, body: Iterable[bytes]) -> str:
        hasher = blake3()

        def pieces() -> Iterator[bytes]:
            for data in body:
                hasher.update(data)
                yield data
            self._protect(hasher.hexdigest())  # This comes before the blob is in place, where a trim could take it.

        return self._store.put(pieces())

    def _put(self, request: Request, key: str, body: Iterable[bytes]) -> Response:
        digest = self._store_body(body)
        output_id = request.OutputID or request.ObjectID
        value = Value(digest=output_id.hex(), blob=digest, size=request.BodySize, data=None, plain=True)
        origin = Origin(run="go", host=os.uname().nodename, time=_now(), seconds=0.0)
        self._store.add(key, _entry(value, origin))
        path = self._store.blob_path(digest)
        stamps.mark_verified(path, os.stat(path))
        if self._settings.push and self._settings.remote:
            if value.size <= INLINE:
                value = value._replace(data=self._store.read(digest))
            self._shared_cache().push(key, _entry(value, origin), replace=False)
        return Response(request.ID, DiskPath=path)

    def _get_local(self, request: Request, key: str) -> Response | None:
        for entry in self._store.entries(key):
            value = entry.value
            if value is None or (entry.unsigned and self._settings.cache_secret):
                continue
            path = self._store.blob_path(value.blob)
            try:
                self._protect(value.blob)
                is_whole = stamps.verify(path, value.blob)  # Go itself checks only the size.
            except OSError:
                continue
            if is_whole:
                output_id = bytes.fromhex(value.digest)
                return Response(request.ID, OutputID=output_id, Size=value.size, Time=entry.origin.time, DiskPath=path)
            self._store.discard(value.blob)
        return None

    def _shared_cache(self) -> Remote:
        if self._remote is None:
            from ensue.store.remote import Remote

            self._remote = Remote(self._settings, self._store, self._warn)
        return self._remote

    def _get_shared(self, request: Request, key: str) -> None:
        """Look in the shared cache, and respond from the thread that gets its answer."""
        remote = self._shared_cache()

        def fetch_newest(entries: list[Entry]) -> None:
            if entries and entries[0].value:
                download = remote.fetch_value(entries[0].value)
                download.add_done_callback(lambda done: finish(entries[0] if done.result() else None))
            else:
                finish(None)

        def finish(entry: Entry | None) -> None:
            try:
                hit = None
                if entry and self._adopt(key, entry):
                    hit = self._get_local(request, key)
                with contextlib.suppress(OSError):  # Go has gone, which the reading side is about to learn.
                    self._respond(hit or Response(request.ID, Miss=True))
            finally:
                with self._lock:
                    self._unanswered -= 1
                    self._lock.notify_all()

        with self._lock:
            self._unanswered += 1
        remote.entries(key).add_done_callback(lambda done: fetch_newest(done.result()))

    def _adopt(self, key: str, entry: Entry) -> bool:
        """Record a shared entry here, if Go can rely on it. A time that Go cannot read would be fatal to it."""
        # The shared cache has loaded both modules already. A build that never asks it need not wait for them.
        from datetime import UTC, datetime
        from hashlib import file_digest

        value = entry.value
        assert value
        try:
            if value.data is not None:
                self._store.put([value.data])
            with open(self._store.blob_path(value.blob), "rb") as file:
                if file_digest(file, "sha256").hexdigest() != value.digest or file.tell() != value.size:
                    return False
            made = datetime.fromisoformat(entry.origin.time).astimezone(UTC)
            origin = entry.origin._replace(time=made.isoformat())
            self._store.add(key, _entry(value._replace(data=None), origin, entry.unsigned))
        except (OSError, ValueError, OverflowError):
            return False
        return True


def _entry(value: Value, origin: Origin, unsigned: bool = False) -> Entry:
    return Entry(observed={}, sets=(), outputs={}, value=value, origin=origin, unsigned=unsigned)


def _now() -> str:
    """Return the time in the form of RFC 3339, to the microsecond."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{nanoseconds // 1000:06}Z", time.gmtime(seconds))
