"""Which variables a task can have read: those whose name, or a prefix of it, is in a file that it read or ran.

Searching is slow, so it is done only for a variable that differs, and the cache remembers answers by digest.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import re
from collections.abc import Iterable
from functools import lru_cache

from ensue import paths
from ensue.fingerprint.digest import of_data
from ensue.store.local import Store

LARGEST_DATA_FILE = 64 << 20  # A larger file that is neither a program nor an archive of code is not searched.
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
_AFTER_A_PREFIX = frozenset(b"\0%\"'{")


@lru_cache(maxsize=4096)
def _prefixes(name: str) -> list[bytes]:
    """Return VITE_ and VITE_API_ for VITE_API_URL."""
    return [os.fsencode(name[: found.end()]) for found in re.finditer("_", name) if 2 < found.end() < len(name)]


def named_in(data: bytes, names: Iterable[str]) -> set[str]:
    """Return the variables that some bytes name."""
    is_binary = b"\0" in data[:8192]
    has: dict[bytes, bool] = {}
    found = set()
    for name in names:
        prefixes = _prefixes(name)
        if prefixes and not has.setdefault(prefixes[0], has.get(prefixes[0]) or prefixes[0] in data):
            continue
        whole = os.fsencode(name)
        if _has_name(data, whole, is_binary) or any(_has_word(data, prefix, is_binary) for prefix in prefixes):
            found.add(name)
    return found


def _has_name(data: bytes, name: bytes, is_binary: bool) -> bool:
    if name not in data:
        return False
    if is_binary and len(name) >= _SHORT_NAME:
        # A linker may keep a C string as the end of a longer one. Go and Rust store their texts end to end.
        if name + b"\0" in data or any(sign in data for sign in _SIGNS_OF_GO_OR_RUST):
            return True
    return _has_word(data, name, False)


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
        with open(path, "rb") as file:
            start = file.read(4)
            is_archive = start == b"PK\3\4" and path.endswith(_CODE_ARCHIVES)
            if os.fstat(file.fileno()).st_size > LARGEST_DATA_FILE and start != b"\x7fELF" and not is_archive:
                return set()
            if is_archive:
                return _named_in_archive(path, names)
            found, tail = set(), start
            while piece := file.read(LARGEST_DATA_FILE):
                found |= named_in(tail + piece, names)
                tail = b"\0" + piece[-1024:]
            return found | named_in(start, names) if tail is start else found
    except OSError:
        return set()


def _named_in_archive(path: str, names: frozenset[str]) -> set[str]:
    import zipfile
    import zlib

    found: set[str] = set()
    with contextlib.suppress(zipfile.BadZipFile, zlib.error, RuntimeError), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.file_size <= LARGEST_DATA_FILE:
                found |= named_in(archive.read(member), names)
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
    return of_data(("names/1", digest))
