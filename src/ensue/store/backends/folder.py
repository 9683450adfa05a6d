"""A shared cache in a folder, such as on a network disk. New files and folders follow the umask."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ensue.fingerprint.files import chunks, digest_file
from ensue.formats import frames
from ensue.store.backends.base import ABSENT, Download, Upload, Version
from ensue.store.leases import locked


class Folder:
    """A folder that holds each file under its name. An index's version is its digest."""

    buffer_size = 8 << 20

    def __init__(self, path: str, may_create: bool) -> None:
        self._path = os.path.abspath(path)
        if not may_create and not os.path.exists(self._path):
            raise OSError("the folder does not exist; mount or create it, or correct its name in the setting remote")

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[Download | None]:
        path = f"{self._path}/{name}"
        if "/keys/" in name:
            # The version is taken first, so at worst it is older than the bytes, and an update is tried again.
            version = _version(path)
            yield None if version == ABSENT else Download(chunks(path), version)
        elif self.has(name):
            yield Download(chunks(path), None)
        else:
            yield None

    def has(self, name: str) -> bool:
        return os.path.isfile(f"{self._path}/{name}")

    def put(self, name: str, upload: Upload, expected: Version | None) -> bool:
        path = f"{self._path}/{name}"
        temporary = f"{path}.{os.urandom(6).hex()}.tmp"
        try:
            self._write(temporary, upload)
            if expected is None:
                os.replace(temporary, path)
                return True
            with locked(f"{os.path.dirname(path)}/lock"):
                if _version(path) != expected:
                    return False
                os.replace(temporary, path)
                return True
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def _write(self, path: str, upload: Upload) -> None:
        # A network disk would take a whole file into memory and send it on `close`, which looks like a stall.
        with open(frames.create(path), "wb") as file:
            buffered = 0
            for data in upload.pieces():
                buffered += file.write(data)
                if buffered >= self.buffer_size:
                    os.fsync(file)
                    buffered = 0

    def close(self, timeout: float) -> None:
        """Do nothing: no file is held open."""


def _version(path: str) -> Version:
    try:
        return Version(digest_file(path))
    except FileNotFoundError:
        return ABSENT
