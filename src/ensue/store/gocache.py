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
    def __init__(self, settings: Settings, store: Store, answers: int, warn: Callable[[str], None]) -> None:
        """Raises OSError if the store cannot be written."""
        self._settings, self._store, self._answers, self._warn = settings, store, answers, warn
        self._lease = Lease(store)
        self._remote: Remote | None = None
        self._lock = threading.Condition()  # for the lease and the answers, which the remote's threads use too
        self._unanswered = 0

    def serve(self, requests: IO[bytes]) -> None:
        """Answer until Go closes or goes away. Raises Garbled."""
        farewell, polite = None, False
        try:
            self._answer(Response(KnownCommands=["get", "put", "close"]))
            for request in go_protocol.messages(requests, Request):
                if request.Command == "close":
                    farewell = Response(request.ID)
                    break
                self._handle(request, requests)
            with self._lock:
                self._lock.wait_for(lambda: not self._unanswered)
            polite = True
            if farewell:
                with contextlib.suppress(BrokenPipeError):
                    self._answer(farewell)
        finally:
            if self._remote:
                self._remote.close(wait=polite)
            with self._lock:
                self._lease.close()

    def _handle(self, request: Request, requests: IO[bytes]) -> None:
        body = go_protocol.read_body(requests, request.BodySize)
        key = of_bytes(b"go action " + request.ActionID)
        response = None
        if request.Command not in ("get", "put") or not request.ActionID:
            response = Response(request.ID, Err="expected get or put with an ActionID, or close")
        elif request.Command == "put":
            try:
                response = self._put(request, key, self._keep(body))
            except OSError as error:
                response = Response(request.ID, Err=f"Ensue cannot write to {self._store.folder}: {error}")
        else:
            response = self._local(request, key) or self._ask_remote(request, key)
        for _ in body:  # The next request comes after it, whatever became of this one.
            pass
        if response:
            self._answer(response)

    def _answer(self, response: Response) -> None:
        with self._lock:
            frames.write_all(self._answers, go_protocol.line(response))

    def _hold(self, digest: str) -> None:
        with self._lock:
            self._lease.keep(digest)

    def _keep(self, body: Iterable[bytes]) -> str:
        hasher = blake3()

        def leased() -> Iterator[bytes]:
            for data in body:
                hasher.update(data)
                yield data
            self._hold(hasher.hexdigest())  # before the blob is in place, where a trim could take it

        return self._store.put(leased())

    def _put(self, request: Request, key: str, digest: str) -> Response:
        value = Value((request.OutputID or request.ObjectID).hex(), digest, request.BodySize, None, True)
        entry = Entry({}, (), {}, value, Origin("go", os.uname().nodename, _now(), 0.0))
        self._store.add(key, entry)
        stamps.vouch(path := self._store.blob_path(digest), os.stat(path))
        if self._settings.push and (remote := self._shared()):
            small = self._store.read(digest) if value.size <= INLINE else None
            remote.push(key, entry._replace(value=value._replace(data=small)), replace=False)
        return Response(request.ID, DiskPath=path)

    def _local(self, request: Request, key: str) -> Response | None:
        for entry in self._store.entries(key):
            if (value := entry.value) and not (entry.unsigned and self._settings.cache_secret):
                path = self._store.blob_path(value.blob)
                try:
                    self._hold(value.blob)
                    if stamps.sound(path, value.blob):  # Go checks only the size.
                        output, made = bytes.fromhex(value.digest), entry.origin.time
                        return Response(request.ID, OutputID=output, Size=value.size, Time=made, DiskPath=path)
                except OSError:
                    continue
                self._store.discard(value.blob)
        return None

    def _shared(self) -> Remote | None:
        if self._settings.remote and not self._remote:
            from ensue.store.remote import Remote

            self._remote = Remote(self._settings, self._store, self._warn)
        return self._remote

    def _ask_remote(self, request: Request, key: str) -> Response | None:
        """Return None if the answer will be given later."""
        miss = Response(request.ID, Miss=True)
        if not (remote := self._shared()):
            return miss

        def found(entries: list[Entry]) -> None:
            if entries and (value := entries[0].value):
                arrival = remote.fetch_value(value)
                arrival.add_done_callback(lambda done: finish(entries[0] if done.result() else None))
            else:
                finish(None)

        def finish(entry: Entry | None) -> None:
            try:
                hit = entry and self._take(key, entry) and self._local(request, key)
                with contextlib.suppress(OSError):  # Go has gone, which the reading side is about to learn.
                    self._answer(hit or miss)
            finally:
                with self._lock:
                    self._unanswered -= 1
                    self._lock.notify_all()

        with self._lock:
            self._unanswered += 1
        remote.entries(key).add_done_callback(lambda done: found(done.result()))
        return None

    def _take(self, key: str, entry: Entry) -> bool:
        """Record a shared entry here, if Go can rely on it. A time that Go cannot read would be fatal to it."""
        from datetime import UTC, datetime
        from hashlib import file_digest

        value = entry.value
        assert value
        try:
            if value.data is not None:
                self._store.put([value.data])
            with open(self._store.blob_path(value.blob), "rb") as file:
                if (file_digest(file, "sha256").hexdigest(), file.tell()) != (value.digest, value.size):
                    return False
            origin = entry.origin._replace(time=datetime.fromisoformat(entry.origin.time).astimezone(UTC).isoformat())
            self._store.add(key, Entry({}, (), {}, value._replace(data=None), origin, unsigned=entry.unsigned))
        except (OSError, ValueError, OverflowError):
            return False
        return True


def _now() -> str:
    seconds, rest = divmod(time.time_ns(), 10**9)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{rest // 1000:06}Z", time.gmtime(seconds))
