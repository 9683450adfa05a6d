"""The stored form: a header, the root, a table of pieces, then the pieces."""

from __future__ import annotations

import os
from collections import namedtuple
from struct import Struct
from struct import error as StructError

from ensue.errors import EnsueError, Unstorable
from ensue.values import kinds
from ensue.values.canonical import Canonical, digest_of_root
from ensue.values.decode import decode
from ensue.values.primitives import COUNT, SCALARS, Blob, allowance, size_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any, NamedTuple

    class Packed(NamedTuple):
        digest: str
        chunks: list[bytes | memoryview]  # They may be views of the value: write them before it changes.
        plain: bool
        paths: tuple[str, ...]
        refs: tuple[str, ...]  # "module:qualname", or "module:" for a module itself.

else:  # Importing `typing` takes several times as long as all of this package.
    Packed = namedtuple("Packed", "digest chunks plain paths refs")

MAGIC, VERSION = b"ENSUEVAL", 1
_HEADER = Struct("<8sBcQQ")  # Magic, version, D for data or P for a pickle, size of the root, number of pieces.
_ENTRY = Struct("<32sQQ")  # Digest, offset, size.
_MAP_FROM = 1 << 20


def pack(value: object) -> Packed:
    """Return a value's digest and stored form."""
    canonical = Canonical(value)
    encoder = canonical.encoder
    if canonical.plain:
        chunks = _chunks(b"D", canonical.root, encoder.pieces)
    else:
        from ensue.values.pickles import dump

        chunks = _chunks(b"P", *dump(canonical.value, encoder))
    return Packed(canonical.digest, chunks, canonical.plain, tuple(sorted(encoder.paths)), tuple(sorted(encoder.refs)))


def _chunks(mode: bytes, root: bytes, pieces: Mapping[bytes, bytes | Blob]) -> list[bytes | memoryview]:
    table = []
    body: list[bytes | memoryview] = []
    at = _HEADER.size + len(root) + _ENTRY.size * len(pieces)
    for digest, piece in sorted(pieces.items()):
        if isinstance(piece, Blob):
            body += (bytes(-at % 64), *piece.chunks)
            at += -at % 64
        else:
            body.append(piece)
        table.append(_ENTRY.pack(digest, at, size_of(piece)))
        at += size_of(piece)
    header = _HEADER.pack(MAGIC, VERSION, mode, len(root), len(pieces))
    return [chunk for chunk in (header, root, b"".join(table), *body) if len(chunk)]


def long_text_header(blob_digest: bytes, size: int) -> tuple[str, bytes]:
    """Return the digest of a long text and what `pack` puts before its bytes, for a writer that streams them."""
    root = COUNT.pack(b"K", 2) + (SCALARS[str]("str") or b"") + b"#" + blob_digest
    start = _HEADER.size + len(root) + _ENTRY.size
    padding = -start % 64
    entry = _ENTRY.pack(blob_digest, start + padding, size)
    return digest_of_root(root), _HEADER.pack(MAGIC, VERSION, b"D", len(root), 1) + root + entry + bytes(padding)


def unpack(data: bytes) -> Any:
    """Rebuild a value. This runs code unless `is_plain(data)`."""
    return _read(memoryview(data).toreadonly())


def load(path: str) -> Any:
    """Rebuild a value from a file. Large arrays are private maps of it: writing to them leaves the file alone."""
    return _read(_view(path))


def is_plain(source: str | bytes) -> bool:
    """Tell whether a file (by its path) or bytes hold a sound value that loads without running what it names."""
    try:
        stored = _Stored(_view(source) if isinstance(source, str) else memoryview(source).toreadonly())
        if not stored.plain:
            return False
        decode(bytes(stored.root), stored.piece, kinds.vet)
    except Exception:
        return False
    return True


def parts_without_arrays(source: str | bytes) -> list[memoryview]:
    """Return the root and the pieces of a stored value, but for its NumPy arrays, which hold nothing compressed.

    Other bytes are one part: the description of the tasks that a task has returned, or a value that is damaged.
    """
    view = _view(source) if isinstance(source, str) else memoryview(source)
    try:
        stored = _Stored(view)
    except (ValueError, StructError):
        return [view]
    return [stored.root, *(piece for piece in stored.pieces.values() if bytes(piece[:6]) != b"\x93NUMPY")]


def unpack_builtin(data: bytes) -> Any:
    """Rebuild a value that has only Python's own scalars and containers, in one pass. Raises for any other."""

    def refuse(*_: object) -> None:
        raise ValueError("it is not of a built-in type")

    stored = _Stored(memoryview(data).toreadonly())
    if not stored.plain:
        refuse()
    return decode(bytes(stored.root), stored.piece, refuse)


def _view(path: str) -> memoryview:
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < _MAP_FROM or not _has_spare_descriptors(file.fileno()):
            return memoryview(file.readall())
        import mmap

        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _has_spare_descriptors(any_open: int) -> bool:
    """A map holds one for as long as it lives, and a task may have thousands of arguments. macOS allows 256."""
    lowest_free = os.dup(any_open)
    os.close(lowest_free)
    return lowest_free < 200


def _read(view: memoryview) -> Any:
    try:
        stored = _Stored(view)
        if stored.plain:
            return decode(bytes(stored.root), stored.piece)
        from ensue.values.pickles import restore

        return restore(stored.root, stored.piece)
    except (EnsueError, MemoryError):
        raise
    except Exception as error:
        raise Unstorable(
            f"a stored value cannot be loaded ({type(error).__name__}: {error}); "
            "run the task that made it again, with --force"
        ) from error


class _Stored:
    """A stored value's root and pieces, checked to lie within its bytes."""

    def __init__(self, view: memoryview) -> None:
        if view[: len(MAGIC)] != MAGIC:
            raise ValueError("it is not in Ensue's format")
        _, version, mode, size, count = _HEADER.unpack_from(view)
        if version != VERSION or mode not in (b"D", b"P"):
            raise ValueError(f"its format has version {version}, and this Ensue reads version {VERSION}")
        self.plain = mode == b"D"
        start = _HEADER.size + size
        end = start + count * _ENTRY.size
        self.root = view[_HEADER.size : start]
        self.pieces: dict[bytes, memoryview] = {}
        for digest, offset, length in _ENTRY.iter_unpack(view[start:end]):
            if offset < end:
                raise ValueError("its pieces overlap")
            end = offset + length
            self.pieces[digest] = view[offset:end]
        if end != len(view):
            raise ValueError(f"it has {len(view)} bytes, not {end}")
        self._left = allowance(len(view))

    def piece(self, digest: bytes) -> memoryview:
        view = self.pieces[digest]
        # Only the first array to use these bytes may have them for its own; read-only ones are copied.
        self.pieces[digest] = view.toreadonly()
        self._left -= len(view)
        if self._left < 0 and self.plain:
            raise ValueError("it repeats its pieces too often")
        return view
