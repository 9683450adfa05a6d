"""The bytes that stand for scalars and blobs, and the limits that the writer and the reader share."""

from __future__ import annotations

from struct import Struct

from ensue.fingerprint.digest import blake3

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    # The name of a kind, then the simpler values that it is made of.
    Parts = tuple[Any, ...]

MAX_DEPTH = 10_000
# A longer encoding is kept apart and named by its digest, so that a shared part is hashed and stored once.
INLINE = 256
# From this many scalars of one type, a loop in C encodes them together.
RUN = 16

COUNT = Struct("<cQ")
SHORT = Struct("<cH")
INT = Struct("<cq")
FLOAT = Struct("<cd")


class Blob:
    """Bytes that are stored as they are, at a multiple of 64, and reach a kind's `join` as one memoryview."""

    __slots__ = ("chunks", "digest", "size")

    def __init__(self, *chunks: bytes | memoryview) -> None:
        hasher = blake3(b"#")
        for chunk in chunks:
            hasher.update(chunk)
        self.chunks = chunks
        self.digest = hasher.digest()
        self.size = sum(map(len, chunks))


def size_of(piece: bytes | Blob) -> int:
    return piece.size if isinstance(piece, Blob) else len(piece)


def allowance(stored: int) -> int:
    """Return how far `stored` bytes may grow when each mention of a part gets a copy of its own."""
    return (8 << 20) + 16 * stored


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def text_of(data: bytes | memoryview) -> str:
    return str(data, "utf-8", "surrogatepass")


def _str(value: str) -> bytes | None:
    if len(value) > INLINE:
        return None
    data = value.encode("utf-8", "surrogatepass")
    return SHORT.pack(b"s", len(data)) + data


# None means that the value is too large to be written in line.
SCALARS: dict[type, Callable[[Any], bytes | None]] = {
    type(None): lambda value: b"N",
    bool: lambda value: b"T" if value else b"F",
    int: lambda value: INT.pack(b"i", value) if value.bit_length() < 64 else None,
    float: lambda value: FLOAT.pack(b"f", value),
    str: _str,
    bytes: lambda value: SHORT.pack(b"b", len(value)) + value if len(value) <= INLINE else None,
}


def run_of(items: Sequence[Any]) -> bytes | None:
    """Encode many floats, integers or short strings at once; None if the items are anything else."""
    count = len(items)
    kind = type(items[0])
    if kind not in (float, int, str) or len(set(map(type, items))) > 1:
        return None
    if kind is float:
        return COUNT.pack(b"D", count) + Struct(f"<{count}d").pack(*items)
    if kind is int:
        reach = max(max(items), ~min(items)).bit_length()
        for code, bits in ("b", 8), ("h", 16), ("i", 32), ("q", 64):
            if reach < bits:
                return COUNT.pack(b"I", count) + code.encode() + Struct(f"<{count}{code}").pack(*items)
        return None
    if sum(map(len, items)) > INLINE * count:
        return None  # It may be one long text many times over.
    data = utf8("\0".join(items))
    return COUNT.pack(b"S", len(data)) + data if data.count(0) == count - 1 else None
