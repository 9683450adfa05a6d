"""A shared cache on any HTTP server that takes GET and PUT, WebDAV servers included."""

from __future__ import annotations

import contextlib
import posixpath
import socket
import ssl
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3

from ensue.store.backends.base import ABSENT, PIECE, Download, Upload, Version
from ensue.store.errors import ConditionRefused, TooLarge
from ensue.store.sizes import readable
from ensue.store.threads import LARGE_THREADS, SMALL_THREADS

_MEANINGS = {
    401: "it refused the token; check ENSUE_TOKEN",
    403: "the token or the host name is not allowed to do this",
    507: "it is full",
}
_STORED = (200, 201, 202, 204)
# How servers answer a PUT into a folder that does not exist. WebDAV prescribes 409, but nginx says 500.
_FOLDER_MAY_BE_MISSING = (403, 404, 409, 500)
_CONDITION_MAY_BE_UNKNOWN = (400, 501)
# Only what fails at once is tried again. 423 is a WebDAV server's answer while another client writes the same file.
_RETRY = urllib3.Retry(
    total=3,
    connect=1,
    other=0,
    allowed_methods=None,
    backoff_factor=0.1,
    status_forcelist=(423, 429, 502, 503, 504),
    raise_on_status=False,
    raise_on_redirect=False,
    respect_retry_after_header=False,
)
# The watchdog decides what a stall is. A socket's own timeout only frees, in the end, the thread that it left behind.
_EXTRA_SOCKET_TIMEOUT = 600
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    # Otherwise the kernel queues megabytes for each upload, and a stalled server looks like a slow one for that long.
    (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 256 << 10),
]


class Http:
    """A base URL, and a pool of connections to it."""

    buffer_size = 1 << 20

    def __init__(self, address: str, token: str, timeout: float) -> None:
        try:
            url = urllib3.util.parse_url(address)
        except urllib3.exceptions.LocationParseError:
            raise OSError("its address is not a valid URL") from None
        if not token.isprintable():
            raise OSError("ENSUE_TOKEN holds a line break or another control character")
        self._origin = f"{url.scheme}://{url.netloc}"
        self._base_path = (url.path or "").rstrip("/")
        self._query = f"?{url.query}" if url.query else ""
        self._headers = urllib3.make_headers(basic_auth=_login(url))
        if token and not url.auth:
            self._headers["authorization"] = "Bearer " + token.encode().decode("latin-1")
        self._pool = _connection_pool(url, timeout + _EXTRA_SOCKET_TIMEOUT)
        self._folders: set[str] = set()  # those known to exist, once the server has asked for any

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[Download | None]:
        with self._request("GET", f"{self._base_path}/{name}") as response:
            _check_status(response.status, 200, 204, 404)
            if response.status == 200:
                tag = response.headers.get("etag", "")
                is_strong = tag.startswith('"')  # If-Match never matches a weak tag.
                yield Download(_body(response), Version(tag) if is_strong else None)
            else:
                yield None

    def has(self, name: str) -> bool:
        with self._request("HEAD", f"{self._base_path}/{name}") as response:
            _check_status(response.status, 200, 204, 404, 405, 501)
            return response.status == 200

    def put(self, name: str, upload: Upload, expected: Version | None) -> bool:
        path = f"{self._base_path}/{name}"
        folder = posixpath.dirname(path)
        if self._folders and folder not in self._folders:
            self._make_folder(folder)  # This server wants folders, so do not send the file twice.
        status = self._send(path, upload, expected)
        if status in _FOLDER_MAY_BE_MISSING and self._make_folder(folder):
            status = self._send(path, upload, expected)
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            raise TooLarge(f"it refused a file of {readable(upload.size)} as too large")
        if expected is not None and status == HTTPStatus.PRECONDITION_FAILED:
            return False
        if expected is not None and status in _CONDITION_MAY_BE_UNKNOWN:
            raise ConditionRefused
        _check_status(status, *_STORED)
        return True

    def close(self, timeout: float) -> None:
        self._pool.clear()

    def _send(self, path: str, upload: Upload, expected: Version | None) -> int:
        headers = {"content-length": str(upload.size), "content-type": "application/octet-stream"}
        if expected == ABSENT:
            headers["if-none-match"] = "*"
        elif expected is not None and expected.tag:
            headers["if-match"] = expected.tag
        upload.seek(0)
        body = upload.read() if upload.size <= PIECE else upload
        with self._request("PUT", path, headers, body) as response:
            return response.status

    def _make_folder(self, path: str) -> bool:
        """Make a WebDAV folder and those above it. Return False if the server clearly would not."""
        status = self._mkcol(path)
        parent = posixpath.dirname(path)
        if status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND) and parent.strip("/") and self._make_folder(parent):
            status = self._mkcol(path)
        if status in _STORED:
            self._folders.add(path)
            return True
        # This is the answer for a folder that exists, but also from a server that does not speak WebDAV.
        if status == HTTPStatus.METHOD_NOT_ALLOWED:
            if self._folders:
                self._folders.add(path)
            return True
        return False

    def _mkcol(self, path: str) -> int:
        with self._request("MKCOL", path + "/") as response:  # nginx insists on the slash.
            return response.status

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, headers: dict[str, str] | None = None, body: Any = None
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        try:
            response = self._pool.urlopen(
                method,
                self._origin + path + self._query,
                body=body,
                headers=self._headers | (headers or {}),
                retries=_RETRY,
                redirect=method in ("GET", "HEAD"),  # A redirected write may become a GET, and seem to succeed.
                preload_content=False,
                decode_content=False,
            )
            try:
                yield response
                response.read(PIECE)  # Reading to the end frees the connection for the next request.
            finally:
                response.close()
                response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise OSError(_cause(error)) from None


def _connection_pool(url: urllib3.util.Url, timeout: float) -> urllib3.PoolManager:
    options: dict[str, Any] = {
        "maxsize": 2 * (SMALL_THREADS + LARGE_THREADS),
        "timeout": timeout,
        "socket_options": _SOCKET_OPTIONS,
    }
    if url.scheme == "https":
        # All connections share one context, because loading the certificates takes 20 ms.
        options["ssl_context"] = ssl.create_default_context()
    proxy = _proxy(url)
    if not proxy:
        return urllib3.PoolManager(**options)
    headers = urllib3.make_headers(proxy_basic_auth=_login(urllib3.util.parse_url(proxy)))
    return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)


def _proxy(url: urllib3.util.Url) -> str | None:
    if url.host in ("localhost", "127.0.0.1", "[::1]") or proxy_bypass(url.netloc or ""):
        return None
    return getproxies().get(url.scheme or "")


def _login(url: urllib3.util.Url) -> str | None:
    return unquote(url.auth, "latin-1") if url.auth else None


def _body(response: urllib3.BaseHTTPResponse) -> Iterator[bytes]:
    while data := response.read1(PIECE):
        yield data


def _check_status(status: int, *expected: int) -> None:
    if status in expected:
        return
    if status in _MEANINGS:
        raise OSError(f"HTTP status {status}: {_MEANINGS[status]}")
    raise OSError(f"HTTP status {status}")


def _cause(error: BaseException) -> str:
    """Describe the innermost of a chain of exceptions."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}; name its authority in SSL_CERT_FILE"
    if isinstance(error, OSError):
        return str(error)
    return "its answer was cut short or is not HTTP"
