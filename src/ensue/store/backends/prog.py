"""A shared cache behind any helper program that Go could use as its GOCACHEPROG."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from ensue.fingerprint.files import chunks
from ensue.store import go_protocol
from ensue.store.backends.base import PIECE, Download, Upload, Version
from ensue.store.go_protocol import Request, Response
from ensue.store.threads import MOST_BUFFERED

# If the helper is Ensue itself, it must not start a helper in turn.
_WITHHELD_VARIABLES = ("ENSUE_REMOTE", "ENSUE_CACHE_SECRET")


class Prog:
    """A running helper. The protocol has no conditional write, so the newest write always wins."""

    buffer_size = MOST_BUFFERED

    def __init__(self, command: str) -> None:
        words = shlex.split(command)
        if not words:
            raise OSError("prog: must be followed by a command")
        variables = {name: text for name, text in os.environ.items() if name not in _WITHHELD_VARIABLES}
        self._process = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._responses = self._process.stdout
        self._write_lock = threading.Lock()
        self._ids = itertools.count(1)

        self._greeting: Future[Response] = Future()  # The helper speaks first, under the ID 0.
        self._waiting = {0: self._greeting}
        self._failure = ""  # why no more responses will come
        self._waiting_lock = threading.Lock()
        threading.Thread(target=self._read_responses, daemon=True).start()

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[Download | None]:
        path = self._find(name)
        yield Download(chunks(path), None) if path else None

    def has(self, name: str) -> bool:
        return bool(self._find(name))

    def put(self, name: str, upload: Upload, expected: Version | None) -> bool:
        hasher = hashlib.sha256()
        while data := upload.file.read(PIECE):
            hasher.update(data)
        output_id = hasher.digest()
        self._ask(Request(next(self._ids), "put", _action_id(name), output_id, output_id, upload.size), upload)
        return True

    def close(self, timeout: float) -> None:
        # Helpers finish their uploads now. One that never greeted, or no longer reads, must not hold up the caller.
        threading.Thread(target=self._send_close, daemon=True).start()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout if self._greeting.done() else 0)
        finally:
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()

    def _find(self, name: str) -> str:
        """Return the path at which the helper has put the file, or nothing for a miss."""
        response = self._ask(Request(next(self._ids), "get", _action_id(name)))
        return "" if response.Miss else response.DiskPath

    def _ask(self, request: Request, upload: Upload | None = None) -> Response:
        if request.Command not in self._greeting.result().KnownCommands:
            raise OSError(f"the helper does not know the command '{request.Command}'")
        future: Future[Response] = Future()
        with self._waiting_lock:
            if self._failure:
                raise OSError(self._failure)
            self._waiting[request.ID] = future
        with self._write_lock:
            self._requests.write(go_protocol.line(request) + b"\n")
            if upload:
                self._requests.writelines(go_protocol.body_line(upload.pieces()))
            self._requests.flush()
        response = future.result()
        if response.Err:
            raise OSError(f"the helper said: {response.Err}")
        return response

    def _read_responses(self) -> None:
        failure = "the helper ended"
        with self._responses:
            try:
                for response in go_protocol.messages(self._responses, Response):
                    future = self._waiting.pop(response.ID, None)
                    if future:
                        future.set_result(response)
            except go_protocol.ProtocolError as error:
                failure = str(error)
        with self._waiting_lock:
            self._failure = failure
            for future in self._waiting.values():
                future.set_exception(OSError(failure))

    def _send_close(self) -> None:
        with contextlib.suppress(OSError), self._requests:
            if "close" in self._greeting.result().KnownCommands:
                with self._write_lock:
                    self._requests.write(go_protocol.line(Request(next(self._ids), "close")) + b"\n")


def _action_id(name: str) -> bytes:
    return hashlib.sha256(f"ensue {name}".encode()).digest()
