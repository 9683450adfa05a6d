"""Machines that share a cache, and servers for them, all on loopback."""

import contextlib
import http.client
import http.server
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

from ensue import values
from ensue.fingerprint.digest import of_bytes
from ensue.records import Entry, Origin, Value
from ensue.settings import Settings
from ensue.store.local import INLINE, Store, encode_set
from ensue.store.remote import Remote

KEY, TOKEN, READER = "ab" * 32, "open-sesame", "look-only"
ORIGIN = Origin("run", "host", "2030-01-01T00:00:00Z", 1.5)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


def example(word):
    """Return the example in the manual that has this word."""
    manual = (Path(__file__).parents[2] / "docs/sharing.md").read_text()
    (found,) = [block.partition("\n")[2] for block in manual.split("```")[1::2] if word in block]
    return found


def shell(project, text, **variables):
    done = subprocess.run(
        ["bash", "-ec", text], cwd=project.root, env=project.env | variables, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def use_s3(monkeypatch, endpoint):
    """Point the S3 client at a server of the test's own, with fixed keys so that it asks nowhere else for any."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "tester-secret")


class Machine:
    def __init__(self, folder, remote, push=True, **settings):
        self.store, self.warnings = Store(str(folder), 1 << 30), []
        self.remote = Remote(Settings(remote=str(remote), push=push, **settings), self.store, self.warnings.append)

    def make(self, files, seen="1", common=None, value=None):
        """Store what a task made, and return its entry."""
        inline = {of_bytes(data): data for data in files.values() if len(data) <= INLINE}
        outputs = {
            path: of_bytes(data) if len(data) <= INLINE else self.store.put([data]) for path, data in files.items()
        }
        sets = (self.store.put([encode_set(common)]),) if common else ()
        return Entry({"rinput": seen}, sets, outputs, value and self.keep(value), ORIGIN, inline=inline)

    def keep(self, value):
        packed = values.pack(value)
        data = b"".join(packed.chunks)
        return Value(
            packed.digest, self.store.put([data]), len(data), data if len(data) <= INLINE else None, packed.plain
        )

    def share(self, files, key=KEY, replace=False, **details):
        self.remote.push(key, entry := self.make(files, **details), replace)
        self.remote.close()
        return entry

    def entries(self, key=KEY):
        return self.remote.entries(key).result(60)

    def restore(self, key=KEY):
        """Return the files of the newest entry, or None for a miss."""
        for entry in self.entries(key)[:1]:
            if self.remote.fetch(entry).result(60):
                return {
                    path: entry.inline.get(state) or self.store.read(state) for path, state in entry.outputs.items()
                }
        return None


class Server:
    """`ensue serve`."""

    def __init__(self, project, *words, **variables):
        self.folder = project.root.parent / "served"
        variables = {"ENSUE_TOKEN": TOKEN, "ENSUE_READ_TOKEN": READER} | variables
        self.process = project.spawn("serve", "--dir", self.folder, "--port", 0, *words, **variables)
        assert self.process.stdout.readline().startswith("Serving"), self.process.stderr.read()
        self.url = self.process.stdout.readline().strip().removeprefix("ENSUE_REMOTE=")
        self.port = int(self.url.rpartition(":")[2])
        self.variables = {"ENSUE_REMOTE": self.url, "ENSUE_TOKEN": TOKEN}

    def ask(self, method, path, body=None, token=TOKEN, **headers):
        headers = {name.replace("_", "-"): text for name, text in headers.items()}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, ({"Authorization": f"Bearer {token}"} if token else {}) | headers)
            response = connection.getresponse()
            return response.status, response.read()

    def files(self):
        return list(self.folder.glob("served/v1/blobs/*/*"))

    def stop(self):
        self.process.terminate()
        return "".join(self.process.communicate(timeout=60))


class Plain(http.server.ThreadingHTTPServer):
    """A server that only keeps what it is given, which is also all that S3 needs for small files.

    `fault(request)` may answer instead, and then returns True. All bodies share one line of `rate` bytes a second.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.files, self.asked, self.fault, self.ended = {}, [], lambda request: False, threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rate, self.line = None, threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        """Clients hang up on faults."""

    def stop(self):
        self.ended.set()
        self.shutdown()
        self.server_close()


class _Request(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.body = self.receive(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append((self.command, self.path))
        if self.server.fault(self):
            return
        if self.command == "PUT":
            self.server.files[self.path] = self.body
            self.reply(201)
        else:
            self.reply(200 if self.path in self.server.files else 404, self.server.files.get(self.path, b""))

    do_PUT = do_HEAD = do_MKCOL = do_GET

    def receive(self, size):
        if not self.server.rate:
            return self.rfile.read(size)
        body = b""
        while piece := self.rfile.read(min(size - len(body), 16384)):
            body += piece
            with self.server.line:
                time.sleep(len(piece) / self.server.rate)
        return body

    def reply(self, status, body=b"", length=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body) if length is None else length)
        self.send_header("ETag", f'"{of_bytes(self.server.files.get(self.path, b""))}"')
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        self.close_connection = length is not None
        return True

    def log_message(self, *words):
        """Quiet."""
