"""Compression for shared caches, in bounded memory whatever the bytes claim."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import zstandard

from ensue.fingerprint.digest import blake3
from ensue.store.errors import Unusable

_WINDOW = 8 << 20  # four times what `deflate` needs


def deflate(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    packer = zstandard.ZstdCompressor(level=3, write_checksum=True).compressobj(size)
    yield from map(packer.compress, pieces)
    yield packer.flush()


class Inflater:
    """Hands the inflated bytes to `sink`, and raises Unusable rather than pass `most` of them."""

    def __init__(self, most: int, sink: Callable[[bytes], object]) -> None:
        self.size = 0
        self._most, self._sink, self._hasher = most, sink, blake3()
        self._intake = most + most // 100 + 1024  # else empty frames could go on for ever
        self._stream = zstandard.ZstdDecompressor(max_window_size=_WINDOW).stream_writer(cast(Any, self))

    def feed(self, data: bytes) -> None:
        self._intake -= len(data)
        if self._intake < 0:
            raise Unusable("it sent more bytes than were stated")
        try:
            self._stream.write(data)
        except zstandard.ZstdError:
            raise Unusable("it sent damaged bytes") from None

    def write(self, data: bytes) -> int:
        self.size += len(data)
        if self.size > self._most:
            raise Unusable("it sent bytes that inflate past their stated size")
        self._hasher.update(data)
        self._sink(data)
        return len(data)

    def digest(self) -> str:
        return self._hasher.hexdigest()


def inflate(pieces: Iterable[bytes], most: int, sink: Callable[[bytes], object]) -> str:
    """Return the digest of the inflated bytes."""
    inflater = Inflater(most, sink)
    for data in pieces:
        inflater.feed(data)
    return inflater.digest()
