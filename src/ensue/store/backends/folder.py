"""A shared cache in a folder, such as on a network disk. New files and folders follow the umask."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ensue.fingerprint.files import chunks, digest_file
from ensue.formats import frames
from ensue.store.backends import ANY, Found, Upload
from ensue.store.leases import locked


class Folder:
    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[Found | None]:
        path = f"{self._path}/{name}"
        # The version is taken first, so at worst it is older than the bytes, and an update is tried again.
        version = _version(path) if "/keys/" in name else ANY if self.has(name) else None
        yield None if version is None else Found(chunks(path), version)

    def has(self, name: str) -> bool:
        return os.path.isfile(f"{self._path}/{name}")

    def put(self, name: str, upload: Upload, expected: object) -> bool:
        path = f"{self._path}/{name}"
        descriptor = frames.create(temporary := f"{path}.{os.urandom(6).hex()}.tmp")
        try:
            with open(descriptor, "wb") as file:
                file.writelines(upload.pieces())
            with contextlib.nullcontext() if expected is ANY else locked(f"{os.path.dirname(path)}/lock"):
                if agreed := expected is ANY or expected == _version(path):
                    os.replace(temporary, path)
                return agreed
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def close(self, patience: float) -> None:
        """Nothing is held open."""


def _version(path: str) -> str | None:
    try:
        return digest_file(path)
    except FileNotFoundError:
        return None
