"""Starts the server, and stops it on SIGINT or SIGTERM."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import shutil
import signal
import socket
import ssl
from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web

from ensue.errors import Mistake
from ensue.serve.access import Access, host_name
from ensue.serve.handler import Handler
from ensue.serve.idle import IdleTimeout
from ensue.store.leases import locked
from ensue.store.local import Store

_BACKLOG = 1024


class Options(NamedTuple):
    """The flags of `ensue serve`."""

    dir: str
    host: str
    port: int
    cert: str | None
    key: str | None
    allow_host: list[str]
    max_size: int
    max_entry: int
    timeout: float


def serve(options: Options, token: str, read_token: str, announce: Callable[[str], None]) -> None:
    """Run until told to stop. `announce` gets the URL once requests are answered."""
    names = ["localhost", "127.0.0.1", "::1", socket.gethostname(), options.host, *options.allow_host]
    access = Access(token, read_token, frozenset(map(host_name, names)))
    store = Store(f"{options.dir}/served", options.max_size)
    tls = _tls(options)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(options))
        try:
            stack.enter_context(locked(f"{store.folder}/server", timeout=1))
        except BlockingIOError:
            raise Mistake(f"another server is using {options.dir}; stop it, or choose another --dir") from None
        except OSError as error:
            raise Mistake(f"cannot write to {options.dir} ({error.strerror}); choose another --dir") from None
        shutil.rmtree(f"{store.folder}/tmp", ignore_errors=True)  # what a killed server left
        host = f"[{options.host}]" if ":" in options.host else options.host
        scheme = "https" if tls else "http"
        url = f"{scheme}://{host}:{listener.getsockname()[1]}"
        handler = Handler(store, access, min(options.max_entry, options.max_size), options.timeout)
        asyncio.run(_run(handler, listener, tls, options.timeout, lambda: announce(url)))


def _tls(options: Options) -> ssl.SSLContext | None:
    if not options.cert:
        if options.key:
            raise Mistake("--key needs --cert, the certificate that goes with it")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.cert, options.key)
    except OSError as error:
        raise Mistake(
            f"cannot use the certificate {options.cert} with the key in {options.key or options.cert} "
            f"({error.strerror}); --cert and --key take matching PEM files"
        ) from None
    return context


def _listen(options: Options) -> socket.socket:
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        # `localhost` often has addresses of both families, and IPv4 has the lower number.
        family, _, _, _, address = min(found, key=lambda candidate: candidate[0])
        if not options.cert and not ipaddress.ip_address(address[0]).is_loopback:
            raise Mistake(
                f"{options.host} is not loopback, so the token would travel in the clear; give --cert and --key"
            )
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise Mistake(
            f"cannot listen on {options.host} port {options.port} ({error}); change --host or --port"
        ) from None


async def _run(
    handler: Handler, listener: socket.socket, tls: ssl.SSLContext | None, timeout: float, on_ready: Callable[[], None]
) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    idle = IdleTimeout(handler.handle, timeout)
    server = web.Server(idle.handle, logger=_logger(), access_log=None, auto_decompress=False)
    accepting = await loop.create_server(
        server, sock=listener, backlog=_BACKLOG, ssl=tls, ssl_handshake_timeout=timeout if tls else None
    )
    watching = asyncio.create_task(idle.watch(server))
    counting = asyncio.create_task(handler.trim(recount=True))  # The last server left no note of what it had added.
    on_ready()
    await stop.wait()
    accepting.close()
    server.pre_shutdown()
    await server.shutdown(timeout=5)
    watching.cancel()
    await counting


def _logger() -> logging.Logger:
    output = logging.StreamHandler()
    output.setFormatter(_KindOnlyFormatter())
    logger = logging.Logger("ensue.serve", logging.ERROR)
    logger.addHandler(output)
    return logger


class _KindOnlyFormatter(logging.Formatter):
    """Names only the kind of an error. aiohttp's own report quotes the request's headers, and with them the token."""

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        return f"ensue serve: a request failed ({type(error).__name__})"
