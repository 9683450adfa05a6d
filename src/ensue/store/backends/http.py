"""A shared cache on any HTTP server that takes GET, HEAD and PUT."""

from __future__ import annotations

import contextlib
import ssl
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3

from ensue.store.backends import ANY, PIECE, Found, Upload
from ensue.store.errors import Unusable
from ensue.store.sizes import readable
from ensue.store.threads import LARGE_THREADS, SMALL_THREADS

_MEANINGS = {
    401: "it refused the token; check ENSUE_TOKEN",
    403: "the token or the host name is not allowed to do this",
    507: "it is full",
}
# Only what fails at once is tried again. A wait is for the pool to end.
_RETRY = urllib3.Retry(
    total=3, connect=1, other=0, backoff_factor=0.1, status_forcelist=(429, 502, 503, 504),
    raise_on_status=False, raise_on_redirect=False, respect_retry_after_header=False,
)  # fmt: skip


class Http:
    def __init__(self, address: str, token: str, timeout: float) -> None:
        try:
            url = urllib3.util.parse_url(address)
        except urllib3.exceptions.LocationParseError:
            raise OSError("its address is not a valid URL") from None
        if not token.isprintable():
            raise OSError("ENSUE_TOKEN holds a line break or another control character")
        self._base = f"{url.scheme}://{url.netloc}{(url.path or '').rstrip('/')}/"
        self._query = f"?{url.query}" if url.query else ""
        self._headers = _login(url.auth, "basic_auth")
        if token and not url.auth:
            self._headers["authorization"] = "Bearer " + token.encode().decode("latin-1")
        options: dict[str, Any] = {"maxsize": 2 * (SMALL_THREADS + LARGE_THREADS), "timeout": 2 * timeout + 1}
        if url.scheme == "https":  # One context for all connections: loading the certificates takes 20 ms.
            options["ssl_context"] = ssl.create_default_context()
        if proxy := _proxy(url):
            headers = _login(urllib3.util.parse_url(proxy).auth, "proxy_basic_auth")
            self._pool: urllib3.PoolManager = urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
        else:
            self._pool = urllib3.PoolManager(**options)

    @contextlib.contextmanager
    def _ask(
        self, method: str, name: str, headers: dict[str, str], body: Any = None
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        try:
            response = self._pool.urlopen(
                method, self._base + name + self._query, body=body, headers=self._headers | headers, retries=_RETRY,
                redirect=method != "PUT", preload_content=False, decode_content=False,
            )  # fmt: skip
            try:
                yield response
                response.read(PIECE)  # Reading to the end frees the connection for the next request.
            finally:
                response.close()
                response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise OSError(_cause(error)) from None

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[Found | None]:
        with self._ask("GET", name, {}) as response:
            if _status(response, 200, 204, 404) != 200:
                yield None
            else:
                tag = response.headers.get("etag", "")
                yield Found(iter(lambda: response.read1(PIECE), b""), tag if tag.startswith('"') else ANY)

    def has(self, name: str) -> bool:
        with self._ask("HEAD", name, {}) as response:
            return _status(response, 200, 204, 404, 405, 501) == 200

    def put(self, name: str, upload: Upload, expected: object) -> bool:
        headers = {"content-length": str(upload.size), "content-type": "application/octet-stream"}
        if expected is not ANY:
            headers |= {"if-none-match": "*"} if expected is None else {"if-match": str(expected)}
        with self._ask("PUT", name, headers, upload.read() if upload.size <= PIECE else upload) as response:
            if response.status == 413:
                raise Unusable(f"it refused a file of {readable(upload.size)} as too large")
            return _status(response, 200, 201, 202, 204, *(() if expected is ANY else (412,))) != 412

    def close(self, patience: float) -> None:
        self._pool.clear()


def _status(response: urllib3.BaseHTTPResponse, *expected: int) -> int:
    if (status := response.status) not in expected:
        raise OSError(f"HTTP status {status}" + (f": {_MEANINGS[status]}" if status in _MEANINGS else ""))
    return status


def _login(auth: str | None, kind: str) -> dict[str, str]:
    arguments: dict[str, Any] = {kind: unquote(auth, "latin-1")} if auth else {}
    return urllib3.make_headers(**arguments)


def _proxy(url: urllib3.util.Url) -> str | None:
    if url.host in ("localhost", "127.0.0.1", "[::1]"):
        return None
    return None if proxy_bypass(url.netloc or "") else getproxies().get(url.scheme or "")


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}; name its authority in SSL_CERT_FILE"
    return str(error) if isinstance(error, OSError) else "its answer was cut short or is not HTTP"
