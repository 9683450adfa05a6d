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
from ensue.store.leases import locked
from ensue.store.local import Store


class Options(NamedTuple):
    dir: str
    host: str
    port: int
    cert: str | None
    key: str | None
    allow_host: list[str]
    max_size: int
    max_entry: int


def serve(options: Options, token: str, read_token: str, announce: Callable[[str], None]) -> None:
    """Run until told to stop. `announce` gets the URL once requests are answered."""
    names = ["localhost", "127.0.0.1", "::1", socket.gethostname(), options.host, *options.allow_host]
    access = Access(token, read_token, frozenset(map(host_name, names)))
    store, context = Store(f"{options.dir}/served", options.max_size), _tls(options)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(options))
        try:
            stack.enter_context(locked(f"{store.folder}/server", patience=1))
        except BlockingIOError:
            raise Mistake(f"another server is using {options.dir}; stop it, or choose another --dir") from None
        except OSError as error:
            raise Mistake(f"cannot write to {options.dir} ({error.strerror}); choose another --dir") from None
        shutil.rmtree(f"{store.folder}/tmp", ignore_errors=True)  # what a killed server left
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = f"{'https' if context else 'http'}://{host}:{listener.getsockname()[1]}"
        handler = Handler(store, access, min(options.max_entry, options.max_size))
        asyncio.run(_run(handler, listener, context, lambda: announce(url)))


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
        family, *_, address = min(found, key=lambda one: one[0])  # IPv4 first: `localhost` often has both
        if not options.cert and not ipaddress.ip_address(address[0]).is_loopback:
            raise Mistake(
                f"{options.host} is not loopback, so the token would travel in the clear; give --cert and --key"
            )
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise Mistake(
            f"cannot listen on {options.host} port {options.port} ({error}); change --host or --port"
        ) from None


async def _run(
    handler: Handler, listener: socket.socket, tls: ssl.SSLContext | None, ready: Callable[[], None]
) -> None:
    stop, log = asyncio.Event(), logging.Logger("ensue.serve")
    log.addHandler(_Terse())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.ServerRunner(
        web.Server(handler, logger=log, access_log=None, auto_decompress=False), shutdown_timeout=5
    )
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=tls, backlog=1024).start()
    counting = asyncio.create_task(handler.tidy(recount=True))  # The last server left no note of what it had added.
    ready()
    await stop.wait()
    await runner.cleanup()
    await counting


class _Terse(logging.StreamHandler):  # type: ignore[type-arg]
    """aiohttp's report of a malformed request quotes its headers, and with them the token."""

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    def format(self, record: logging.LogRecord) -> str:
        return f"ensue serve: a request failed ({type(record.exc_info and record.exc_info[1]).__name__})"
