"""Stores what a command prints as a text value while it arrives, so that it never has to fit in memory."""

from __future__ import annotations

import codecs
import os
import sys

from ensue.errors import EnsueError
from ensue.fingerprint.digest import blake3
from ensue.fingerprint.files import digest_file
from ensue.formats import frames
from ensue.records import Value
from ensue.values.primitives import utf8
from ensue.values.stored import long_text_header


class LargeText:
    """Writes the same file as `values.pack` would for the whole text, less one final newline."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._decoder = codecs.getincrementaldecoder(sys.getfilesystemencoding())("surrogateescape")
        self._hasher = blake3(b"#")
        self._size = 0
        self._newline = ""  # held back, since it may be the last
        self._descriptor = -1
        self._error: OSError | None = None

    def write(self, data: bytes, last: bool = False) -> None:
        text = self._newline + self._decoder.decode(data, last)
        self._newline = "\n" if text.endswith("\n") else ""
        encoded = utf8(text.removesuffix("\n"))
        self._hasher.update(encoded)
        self._size += len(encoded)
        try:
            if self._descriptor < 0:
                self._descriptor = frames.create(self._path)
                frames.write_all(self._descriptor, long_text_header(bytes(32), 0)[1])  # It has the final one's size.
            frames.write_all(self._descriptor, encoded)
        except OSError as error:  # A full disk must not block the task.
            self._error = error

    def finish(self) -> Value:
        self.write(b"", last=True)
        digest, header = long_text_header(self._hasher.digest(), self._size)
        if self._descriptor >= 0:
            if not self._error:
                os.pwrite(self._descriptor, header, 0)
            os.close(self._descriptor)
        if self._error:
            raise EnsueError(f"what it printed is its result, which could not be saved: {self._error.strerror}")
        return Value(digest, digest_file(self._path), len(header) + self._size, None, True)
