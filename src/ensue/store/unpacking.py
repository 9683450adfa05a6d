"""Looks for secrets or paths inside compressed files and archives, a piece at a time and without writing anything.

Archives are not parsed. Each compressed stream in one is found by its first bytes, which serves tar, deb, zip, joined
gzip files and stored values alike. What a stream holds is searched in the same way.
"""

from __future__ import annotations

import bz2
import contextlib
import importlib.util
import lzma
import os
import struct
import zipfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any

from ensue.fingerprint.files import chunks
from ensue.secret_forms import Sought, with_seams
from ensue.store import elf, signs

_PIECE = 1 << 16
_PIECES_SEARCHED_AGAIN = 3  # A false gzip header can take in 64 KB before it fails.
_DEEPEST = 8
# A file may unpack to this much, and to so many times its own size on top.
_FREE_BYTES, _MOST_GROWTH = 256 << 20, 200
_COST_OF_A_STREAM = 1 << 16  # It counts as so many bytes, so that the number of streams is bounded too.
_COST_OF_A_ZIP_MEMBER = 1 << 13  # This is less than its own headers earn, so a zip file may have any number.
_GZIP_OR_ZLIB = 32
_LARGEST_ZSTD_WINDOW = 1 << 31  # As `zstd --long=31` makes. Only what is filled of it takes memory.
_ZSTD_PIECE = 1 << 10  # Its decompressor takes no limit, and makes at most 32 MB of so much.
_ZIP_HEADER = struct.Struct("<6xHH16xHH")  # Flags, method, and the lengths of the name and of the extra field.
_ZIP_IS_ENCRYPTED = 1
_OTHER_ZIP_METHODS = (9, 14, 98, 99)  # Deflate64, LZMA, PPMd and AES. The rest start with a sign of their own.


class Finding(Enum):
    NOTHING = auto()
    FOUND = auto()
    UNREADABLE = auto()  # Some of it is in a format that cannot be opened here, or is past the limits.


class _Ended(Exception):
    """There is a finding, or nothing more may be unpacked."""


def search_file(path: str, forms: Sought) -> Finding:
    """Search what a file holds in packed form. Its own bytes are left to the caller."""
    with open(path, "rb", buffering=0) as file, contextlib.suppress(_Ended):
        head, size = file.read(signs.HEAD), os.fstat(file.fileno()).st_size
        search = _Search(forms, size)
        if head.startswith(signs.TABLES):
            search.in_table(path, head)
        elif head.startswith(signs.ELF):
            for start, length in elf.compressed_sections(path, head):
                search.in_streams(_Reader(_part_of(file.fileno(), start, min(start + length, size))), 0)
        elif signs.is_packed(head) and not (head.startswith(signs.ZIP) and _packs_nothing(path)):
            search.in_streams(_Reader(chunks(path)), 0)
    return search.finding


def search_value(stored: str | bytes, forms: Sought) -> Finding:
    """Do the same for a value, given its file or its bytes."""
    from ensue.values.stored import parts_without_arrays

    return search_parts(parts_without_arrays(stored), forms)


def search_parts(parts: list[memoryview], forms: Sought) -> Finding:
    """Do the same for bytes in memory, in which a stream may start anywhere."""
    search = _Search(forms, sum(map(len, parts)))
    with contextlib.suppress(_Ended):
        for part in parts:
            search.in_streams(_Reader([part]), 0)
    return search.finding


def _part_of(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    for at in range(start, end, _PIECE):
        yield os.pread(descriptor, min(_PIECE, end - at), at)


def _packs_nothing(path: str) -> bool:
    """The checkpoints of PyTorch and NumPy are large zip files without compression."""
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                return False
            with archive.open(member) as file:
                if signs.is_packed(file.read(signs.HEAD)):
                    return False
        return True
    return False


class _Reader:
    """Gives bytes in small pieces, and takes back those that were not used."""

    def __init__(self, pieces: Iterable[bytes | memoryview]) -> None:
        self._pieces = (bytes(data[at : at + _PIECE]) for data in pieces for at in range(0, len(data), _PIECE))
        self._ahead = b""

    def take(self) -> bytes:
        """Return the next piece; nothing at the end."""
        data, self._ahead = self._ahead or next(self._pieces, b""), b""
        return data

    def give_back(self, data: bytes) -> None:
        self._ahead = data + self._ahead

    def peek(self, size: int) -> bytes:
        while len(self._ahead) < size and (data := next(self._pieces, b"")):
            self._ahead += data
        return self._ahead[:size]

    def skip(self, size: int) -> None:
        self.peek(size)
        self._ahead = self._ahead[size:]

    def skip_to_a_stream(self) -> bool:
        tail = b""
        while data := self.take():
            data = tail + data
            starts = [at for sign in signs.INSIDE_ARCHIVES if (at := data.find(sign)) >= 0]
            if starts:
                self.give_back(data[min(starts) :])
                return True
            tail = data[-signs.LONGEST :]
        return False


class _Search:
    """The search of one file or value."""

    def __init__(self, forms: Sought, size: int) -> None:
        self._forms = forms
        self._allowance = _FREE_BYTES + _MOST_GROWTH * size
        self.finding = Finding.NOTHING

    def in_table(self, path: str, head: bytes) -> None:
        from ensue.store import table_text

        try:
            with contextlib.closing(table_text.of_file(path, head)) as pieces:
                for _ in self._searched(pieces):
                    pass
        except table_text.Unreadable:
            self.finding = Finding.UNREADABLE

    def in_streams(self, reader: _Reader, depth: int) -> None:
        has_stream = reader.peek(signs.HEAD).startswith(signs.AT_THE_START) or reader.skip_to_a_stream()
        while has_stream:
            self._spend(_COST_OF_A_ZIP_MEMBER if reader.peek(len(signs.ZIP)) == signs.ZIP else _COST_OF_A_STREAM)
            if depth == _DEEPEST:
                self.finding = Finding.UNREADABLE
                return
            inner = _Reader(self._searched(self._unpacked(reader)))
            if signs.is_packed(inner.peek(signs.HEAD)):
                self.in_streams(inner, depth + 1)
            while inner.take():
                pass
            has_stream = reader.skip_to_a_stream()

    def _searched(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for seam, data in with_seams(pieces, self._forms.reach):
            self._spend(len(data))
            if self._forms.found_in(seam) or self._forms.found_in(data):
                self.finding = Finding.FOUND
                raise _Ended
            yield data

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            self.finding = Finding.UNREADABLE
            raise _Ended

    def _unpacked(self, reader: _Reader) -> Iterator[bytes]:
        """Yield what the stream at the reader's place holds. This always moves the reader on."""
        head = reader.peek(_ZIP_HEADER.size)
        if head.startswith(signs.ZIP) and len(head) == _ZIP_HEADER.size:
            flags, method, name, extra = _ZIP_HEADER.unpack(head)
            if flags & _ZIP_IS_ENCRYPTED or method in _OTHER_ZIP_METHODS:
                self.finding = Finding.UNREADABLE
            elif method == zipfile.ZIP_DEFLATED:
                reader.skip(len(head) + name + extra)
                return _decompressed(reader, zlib.decompressobj(-zlib.MAX_WBITS))
        elif head.startswith(signs.PDF_STREAMS):
            reader.skip(head.index(b"x"))
            return _decompressed(reader, zlib.decompressobj())
        elif head.startswith((signs.GZIP, *signs.ZLIB)):
            return _decompressed(reader, zlib.decompressobj(zlib.MAX_WBITS | _GZIP_OR_ZLIB))
        elif head.startswith(signs.BZIP2):
            return _decompressed(reader, bz2.BZ2Decompressor())
        elif head.startswith((signs.XZ, signs.LZMA)):
            return _decompressed(reader, lzma.LZMADecompressor())
        elif head.startswith(signs.ZSTD) and importlib.util.find_spec("zstandard"):
            return _from_zstd(reader)
        else:
            self.finding = Finding.UNREADABLE
        reader.skip(1)
        return iter(())


def _decompressed(reader: _Reader, decompressor: Any) -> Iterator[bytes]:
    """Stop quietly at damage. Most often some bytes have only looked like a stream's start, and hide a real one."""
    recent: deque[bytes] = deque(maxlen=_PIECES_SEARCHED_AGAIN)
    with contextlib.suppress(zlib.error, lzma.LZMAError, OSError):
        while not decompressor.eof and (data := reader.take()):
            recent.append(data)
            unpacked = decompressor.decompress(data, _PIECE)
            yield unpacked
            while unpacked and not decompressor.eof:
                # zlib hands back the input that it has not used, and the others keep it.
                unpacked = decompressor.decompress(getattr(decompressor, "unconsumed_tail", b""), _PIECE)
                yield unpacked
    reader.give_back(decompressor.unused_data if decompressor.eof else b"".join(recent)[1:])


def _from_zstd(reader: _Reader) -> Iterator[bytes]:
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_ZSTD_WINDOW).decompressobj()
    while data := reader.take():
        for at in range(0, len(data), _ZSTD_PIECE):
            try:
                yield decompressor.decompress(data[at : at + _ZSTD_PIECE])
            except zstandard.ZstdError:
                return reader.give_back(data[at + 1 :])
            if decompressor.eof:
                return reader.give_back(decompressor.unused_data + data[at + _ZSTD_PIECE :])
