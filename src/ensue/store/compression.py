"""Compression for shared caches, in bounded memory whatever the bytes claim."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import zstandard

from ensue.fingerprint.digest import blake3
from ensue.store.errors import TooLarge, Unusable

_LARGEST_WINDOW = 8 << 20  # four times what `compress` needs


def compress(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Compress pieces that have `size` bytes in all."""
    compressor = zstandard.ZstdCompressor(level=3, write_checksum=True).compressobj(size)
    for data in pieces:
        yield compressor.compress(data)
    yield compressor.flush()


def decompress(pieces: Iterable[bytes], limit: int, sink: Callable[[bytes], object]) -> str:
    """Hand the decompressed bytes to `sink`, and return their digest. Raises Unusable."""
    decompressor = Decompressor(limit, sink)
    for data in pieces:
        decompressor.feed(data)
    return decompressor.digest()


class Decompressor:
    """Hands decompressed bytes to `sink`, and raises TooLarge rather than hand it more than `limit` of them."""

    def __init__(self, limit: int, sink: Callable[[bytes], object]) -> None:
        self._sink = sink
        self._hasher = blake3()
        self._output_left = limit
        self._input_left = limit + limit // 100 + 1024  # Without this, empty frames could go on for ever.
        self._stream = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW).stream_writer(cast(Any, self))

    def feed(self, data: bytes) -> None:
        """Take compressed bytes. Raises Unusable."""
        self._input_left -= len(data)
        if self._input_left < 0:
            raise TooLarge("it sent more bytes than were stated")
        try:
            self._stream.write(data)
        except zstandard.ZstdError:
            raise Unusable("it sent damaged bytes") from None

    def write(self, data: bytes) -> int:
        """Take decompressed bytes. Only the Zstandard stream calls this."""
        self._output_left -= len(data)
        if self._output_left < 0:
            raise TooLarge("it sent bytes that inflate past their stated size")
        self._hasher.update(data)
        self._sink(data)
        return len(data)

    def digest(self) -> str:
        """Return the digest of the decompressed bytes so far."""
        return self._hasher.hexdigest()
