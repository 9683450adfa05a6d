"""Reads the setting `remote`: which backend it names, and how to show it without its credentials."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from ensue.errors import Mistake
from ensue.settings import Settings
from ensue.store.backends.base import Backend

_DIGEST = re.compile("[0-9a-f]{64}")
_LONGEST_MESSAGE = 400


def connector(settings: Settings) -> Callable[[], Backend]:
    """Load the libraries for this kind of shared cache, and return what connects to it, which may block."""
    address = settings.remote
    scheme = address.partition("://")[0].lower() if "://" in address else ""
    if address.startswith("prog:"):
        from ensue.store.backends.prog import Prog

        return lambda: Prog(address.removeprefix("prog:"))
    if scheme in ("http", "https"):
        from ensue.store.backends.http import Http

        return lambda: Http(address, settings.token or settings.read_token, settings.remote_timeout)
    if scheme in ("s3", "gs", "az"):
        from ensue.store.backends.cloud import Cloud

        return lambda: Cloud(address, settings.remote_timeout)
    if scheme == "file":
        path = address[len("file://") :]
    elif scheme or ":" in address.partition("/")[0]:
        # This also refuses `host:8080` and `s3:/bucket`, which would otherwise make a folder of that name.
        raise Mistake("its address must be a folder, or start with http://, https://, s3://, gs://, az:// or prog:")
    else:
        path = os.path.expanduser(address)
    from ensue.store.backends.folder import Folder

    return lambda: Folder(path, may_create=settings.push)


def describe(settings: Settings) -> str:
    """Return the address without the parts that can hold a credential."""
    if settings.remote.startswith("prog:"):
        return scrub(settings.remote.split()[0], settings)
    scheme, slashes, rest = settings.remote.rpartition("://")
    without_login = rest.rpartition("@")[2]
    without_query = without_login.partition("?")[0]
    return scrub(scheme + slashes + without_query, settings)


def scrub(message: str, settings: Settings) -> str:
    """Make one short line, free of secrets, of text that a library or a server had a hand in."""
    login = settings.remote.partition("://")[2].rpartition("@")[0]
    password = login.partition(":")[2]
    query = settings.remote.partition("?")[2]
    secrets = [settings.token, settings.read_token, settings.cache_secret, login, password, query]
    # The longest goes first, in case one secret holds another.
    for secret in sorted(secrets, key=len, reverse=True):
        if secret:
            message = message.replace(secret, "***")
    first_line = message.strip().partition("\n")[0]
    # The names of files are so long that they would crowd out the cause.
    brief = " ".join("…" if _DIGEST.search(word) else word for word in first_line.split(" "))
    return "".join(filter(str.isprintable, brief))[:_LONGEST_MESSAGE]
