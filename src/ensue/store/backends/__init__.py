"""The places where a shared cache can live. Each keeps bytes by name, and knows nothing of what they mean."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

from ensue.errors import Mistake
from ensue.settings import CREDENTIALS, Settings

ANY = object()  # the version to expect when any will do
PIECE = 1 << 16


class Found(NamedTuple):
    pieces: Iterable[bytes]
    version: object


class Upload(io.BufferedIOBase):
    """A file that reports how much of it has been read."""

    def __init__(self, file: IO[bytes], size: int, moved: Callable[[int], None]) -> None:
        self._file, self.size, self._moved = file, size, moved

    def read(self, size: int | None = -1) -> bytes:
        data = self._file.read(-1 if size is None else size)
        if data:
            self._moved(len(data))
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def pieces(self) -> Iterable[bytes]:
        self.seek(0)
        return iter(lambda: self.read(PIECE), b"")


class Backend(Protocol):
    """Many threads call these at once. Any exception is a failure."""

    def get(self, name: str) -> AbstractContextManager[Found | None]: ...

    def has(self, name: str) -> bool: ...

    def put(self, name: str, upload: Upload, expected: object) -> bool:
        """Write all or nothing. Return False if the version there, which is None for no file, is not as expected."""

    def close(self, patience: float) -> None: ...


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
    if scheme not in ("", "file") or (not scheme and _lacks_scheme(address)):
        raise Mistake("its address must be a folder, or start with http://, https://, s3://, gs://, az:// or prog:")
    from ensue.store.backends.folder import Folder

    return lambda: Folder(address[len("file://") :] if scheme else os.path.expanduser(address))


def _lacks_scheme(address: str) -> bool:
    """Tell `host:8080` or `s3:/bucket` from a folder, rather than make a folder of that name."""
    return ":" in address.partition("/")[0]


def describe(settings: Settings) -> str:
    """Return the address without the parts that can hold a credential."""
    if settings.remote.startswith("prog:"):
        return scrub(settings.remote.split()[0], settings)
    scheme, slashes, rest = settings.remote.rpartition("://")
    return scrub(scheme + slashes + rest.rpartition("@")[2].partition("?")[0], settings)


def scrub(message: str, settings: Settings) -> str:
    """Make one short line, free of secrets, of text that a library or a server had a hand in."""
    login = settings.remote.partition("://")[2].rpartition("@")[0]
    hidden = [getattr(settings, name) for name in CREDENTIALS]
    hidden += [login, login.partition(":")[2], settings.remote.partition("?")[2]]
    for secret in sorted(filter(None, hidden), key=len, reverse=True):
        message = message.replace(secret, "***")
    words = message.strip().partition("\n")[0].split(" ")
    brief = " ".join("…" if re.search("[0-9a-f]{64}", word) else word for word in words)  # Names crowd out the cause.
    return "".join(filter(str.isprintable, brief))[:400]
