"""Which variables a task can have read: those whose name, or a prefix of it, is in a file that it read or ran.

Searching is slow, so it is done only for a variable that differs, and the cache remembers answers by digest.
"""

from __future__ import annotations

import contextlib
import io
import marshal
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import IO

from ensue import paths
from ensue.fingerprint.digest import of_data
from ensue.fingerprint.files import CHUNK
from ensue.store.local import Store

_OVERLAP = 1024  # How much of one piece of a file is searched again with the next, for a name that lies across both.
_MANY_NAMES = 8
_WORTH_REMEMBERING = 256 << 10
_SHORT_NAME = 4  # In a program's bytes, a name shorter than this must stand by itself.
_CODE_ARCHIVES = (".jar", ".pyz", ".pex", ".whl", ".egg")
_SIGNS_OF_GO_OR_RUST = (b"Go buildinf:", b"/rustc/", b"RUST_BACKTRACE")
# The C library and Python are in nearly every task, and hold many words such as DEBUG and NAME.
_RUNTIME = re.compile(r"/(libc\.so|ld-linux|(lib)?python3)[^/]*$|/lib/python3[^/]*/(?!.*(-packages|distutils)/)")
# The variables that they read, other than those with an underscore or PYTHON in their name.
_READ_BY_RUNTIME = frozenset(
    "DATEMSK HOSTALIASES LOCALDOMAIN LOCPATH MAILCAPS MSGVERB NETRC NLSPATH SSLKEYLOGFILE TZDIR".split()
)
_WORD = frozenset(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_")
_NOT_CAPITALS = bytes(set(range(256)) - set(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ_"))
_AFTER_A_PREFIX = frozenset(b"\0%\"'{")


@lru_cache(maxsize=4096)
def _prefixes(name: str) -> list[bytes]:
    """Return VITE_ and VITE_API_ for VITE_API_URL."""
    return [os.fsencode(name[: found.end()]) for found in re.finditer("_", name) if 2 < found.end() < len(name)]


def named_in(data: bytes, names: Iterable[str]) -> set[str]:
    """Return the variables that some bytes name."""
    return _named_in_stream(partial(io.BytesIO, data), names)


def _named_in_stream(opener: Callable[[], IO[bytes]], names: Iterable[str]) -> set[str]:
    """Search a file of any size, one piece at a time."""
    sought = set(names)
    found: set[str] = set()
    inside_words: set[str] = set()
    is_binary = None
    for piece in _pieces(opener):
        if is_binary is None:
            is_binary = b"\0" in piece[:8192]
        for name in _candidates(piece, sought - found):
            whole = os.fsencode(name)
            if any(_has_word(piece, prefix, is_binary) for prefix in _prefixes(name)):
                found.add(name)
            elif whole not in piece:
                continue
            elif _has_word(piece, whole, False):
                found.add(name)
            elif is_binary and len(whole) >= _SHORT_NAME:
                # A linker may keep a C string as the end of a longer one.
                (found if whole + b"\0" in piece else inside_words).add(name)
    # Go and Rust store their texts end to end.
    if inside_words - found and any(sign in piece for piece in _pieces(opener) for sign in _SIGNS_OF_GO_OR_RUST):
        return found | inside_words
    return found


def _pieces(opener: Callable[[], IO[bytes]]) -> Iterator[bytes]:
    with opener() as file:
        tail = b""
        while data := file.read(CHUNK):
            yield tail + data
            tail = data[-_OVERLAP:]


def _candidates(data: bytes, names: set[str]) -> list[str]:
    """Return the names that may be in the data, by a test that is quick for many names."""
    starts = {name: next(iter(_prefixes(name)), os.fsencode(name)) for name in names}
    possible = set(starts.values())
    if len(possible) >= _MANY_NAMES:  # Few bytes are capitals, so this leaves little to search.
        capitals = data.translate(None, _NOT_CAPITALS)
        possible = {start for start in possible if start.translate(None, _NOT_CAPITALS) in capitals}
    present = {start for start in possible if start in data}
    return [name for name, start in starts.items() if start in present]


def _has_word(data: bytes, word: bytes, is_binary_prefix: bool) -> bool:
    at = data.find(word)
    while at >= 0:
        end = at + len(word)
        after = data[end] if end < len(data) else 0
        starts = at == 0 or data[at - 1] not in _WORD
        if starts and (after in _AFTER_A_PREFIX if is_binary_prefix else after not in _WORD):
            return True
        at = data.find(word, end)
    return False


def named_after(program: str, names: Iterable[str]) -> set[str]:
    """Return the variables that start with a program's name. Cargo, Git and pip put such names together as they run."""
    prefix = os.path.basename(program).upper() + "_"
    return {name for name in names if name.upper().startswith(prefix)}


def readable_by(path: str, names: frozenset[str]) -> frozenset[str]:
    """Return the names that are worth seeking in a file."""
    if path.startswith(paths.PACKAGE + "/") or "/blake3/" in path:  # Ensue and its hash read none on a task's behalf.
        return frozenset()
    if _RUNTIME.search(path):
        return frozenset(name for name in names if "_" in name or "PYTHON" in name or name in _READ_BY_RUNTIME)
    return names


def named_in_file(path: str, names: frozenset[str]) -> set[str]:
    try:
        if path.endswith(_CODE_ARCHIVES):
            with open(path, "rb") as file:
                if file.read(4) == b"PK\3\4":
                    return _named_in_archive(path, names)
        return _named_in_stream(lambda: open(path, "rb"), names)
    except OSError:
        return set()


def _named_in_archive(path: str, names: frozenset[str]) -> set[str]:
    import zipfile
    import zlib

    found: set[str] = set()
    with contextlib.suppress(zipfile.BadZipFile, zlib.error, RuntimeError), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            found |= _named_in_stream(partial(archive.open, member), names)
    return found


class NameIndex:
    """Remembers, for the digest of a file or of a set of files, which names were sought in it and which were found."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, tuple[frozenset[str], frozenset[str]]] = {}

    def unsought(self, digest: str, names: frozenset[str]) -> frozenset[str]:
        if digest not in self._known:
            data = self._store.recall(_key(digest))
            self._known[digest] = marshal.loads(data) if data else (frozenset(), frozenset())
        return names - self._known[digest][0]

    def add(self, digest: str, sought: frozenset[str], found: set[str]) -> None:
        was_sought, was_found = self._known[digest]
        self._known[digest] = was_sought | sought, was_found | found
        self._store.remember(_key(digest), marshal.dumps(self._known[digest]))

    def found(self, digest: str, names: frozenset[str]) -> frozenset[str]:
        return self._known[digest][1] & names

    def in_file(self, path: str, digest: str, names: frozenset[str]) -> frozenset[str]:
        """Return the names that are in a file, whose digest is given."""
        try:
            is_small = digest not in self._known and os.path.getsize(path) < _WORTH_REMEMBERING
        except OSError:
            return frozenset()
        if is_small:
            return frozenset(named_in_file(path, names))
        if unsought := self.unsought(digest, names):
            self.add(digest, unsought, named_in_file(path, unsought))
        return self.found(digest, names)


def _key(digest: str) -> str:
    return of_data(("names/2", digest))
