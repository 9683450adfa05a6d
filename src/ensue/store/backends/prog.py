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
from ensue.store.backends import ANY, Found, Upload
from ensue.store.go_protocol import Request, Response


class Prog:
    """The protocol has no conditional write, so `expected` is ignored."""

    def __init__(self, command: str) -> None:
        if not (words := shlex.split(command)):
            raise OSError("prog: must be followed by a command")
        # If the helper is Ensue itself, it must not start a helper in turn.
        variables = {
            name: text for name, text in os.environ.items() if name not in ("ENSUE_REMOTE", "ENSUE_CACHE_SECRET")
        }
        self._process = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables, start_new_session=True
        )
        self._greeting: Future[Response] = Future()
        self._waiting = {0: self._greeting}
        self._ids, self._ended = itertools.count(1), ""
        self._writing, self._asking = threading.Lock(), threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        why = "the helper ended"
        with self._process.stdout as stream:
            try:
                for response in go_protocol.messages(stream, Response):
                    if future := self._waiting.pop(response.ID, None):
                        future.set_result(response)
            except go_protocol.Garbled as error:
                why = str(error)
        with self._asking:
            self._ended = why
            for future in self._waiting.values():
                future.set_exception(OSError(why))

    def _ask(self, request: Request, upload: Upload | None = None) -> Response:
        if request.Command not in self._greeting.result().KnownCommands:
            raise OSError(f"the helper does not know the command '{request.Command}'")
        with self._asking:
            if self._ended:
                raise OSError(self._ended)
            future = self._waiting[request.ID] = Future()
        assert self._process.stdin
        with self._writing:
            self._process.stdin.write(go_protocol.line(request) + b"\n")
            if upload:
                self._process.stdin.writelines(go_protocol.body_line(upload.pieces()))
            self._process.stdin.flush()
        if (response := future.result()).Err:
            raise OSError(f"the helper said: {response.Err}")
        return response

    def _path(self, name: str) -> str:
        response = self._ask(Request(next(self._ids), "get", _action(name)))
        return "" if response.Miss else response.DiskPath

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[Found | None]:
        path = self._path(name)
        yield Found(chunks(path), ANY) if path else None

    def has(self, name: str) -> bool:
        return bool(self._path(name))

    def put(self, name: str, upload: Upload, expected: object) -> bool:
        hasher = hashlib.sha256()
        for data in upload.pieces():
            hasher.update(data)
        self._ask(Request(next(self._ids), "put", _action(name), hasher.digest(), hasher.digest(), upload.size), upload)
        return True

    def close(self, patience: float) -> None:
        # Helpers finish their uploads now. One that never greeted, or no longer reads, must not hold up the caller.
        threading.Thread(target=self._part, daemon=True).start()
        try:
            self._process.wait(patience if self._greeting.done() else 0)
        except subprocess.TimeoutExpired:
            pass
        finally:
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()

    def _part(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as stream:
            if "close" in self._greeting.result().KnownCommands:
                with self._writing:
                    stream.write(go_protocol.line(Request(next(self._ids), "close")) + b"\n")


def _action(name: str) -> bytes:
    return hashlib.sha256(f"ensue {name}".encode()).digest()
