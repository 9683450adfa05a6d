"""Keeps Bazel's action results consistent with the blobs that they name.

Bazel often downloads a blob long after it got the result, or never, and fails the build if the blob has gone by then.
So a result is a hit only while all its blobs are there, and a hit counts as a use of each of them.

The messages are protocol buffers, which `remote_execution.proto` of the Remote Execution API defines.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ensue.serve.blobs import BlobReader, name_in_store
from ensue.store.local import Store

# The numbers of the fields that are read here, each named by its message and its field.
_RESULT_FILES = 2
_RESULT_DIRECTORIES = 3
_RESULT_STDOUT_DIGEST = 6
_RESULT_STDERR_DIGEST = 8
_OUTPUT_FILE_DIGEST = 2
_OUTPUT_FILE_CONTENTS = 5
_OUTPUT_DIRECTORY_TREE_DIGEST = 3
_OUTPUT_DIRECTORY_ROOT_DIGEST = 5
_TREE_ROOT = 1
_TREE_CHILDREN = 2
_DIRECTORY_FILES = 1
_DIRECTORY_DIRECTORIES = 2
_NODE_DIGEST = 2
_DIGEST_HASH = 1
_DIGEST_SIZE = 2

# The types of a field's encoding.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}


class _Malformed(Exception):
    """The bytes are not a protocol buffer."""


class _References(NamedTuple):
    """The hashes of the blobs that a result names, by what those hold."""

    files: list[str]
    trees: list[str]  # A tree describes a whole output folder.
    directories: list[str]  # A directory describes one level of it, and names the blobs of the levels below.


def refresh_blobs(store: Store, result_path: str, result: memoryview) -> bool:
    """Count a use of every blob that the result names, and tell whether all of them are there."""
    try:
        references = _references(result)
    except _Malformed:
        return True  # Other clients, such as ccache, keep formats of their own at these paths.
    blobs = _Blobs(store, result_path.rsplit("/", 2)[0] + "/cas/")
    files = set(references.files)
    try:
        for tree in references.trees:
            for directory in _values(blobs.read(tree), _TREE_ROOT, _TREE_CHILDREN):
                files.update(_node_hashes(directory, _DIRECTORY_FILES))
        unread = references.directories
        seen = set(unread)
        while unread:
            directory = blobs.read(unread.pop())
            files.update(_node_hashes(directory, _DIRECTORY_FILES))
            below = set(_node_hashes(directory, _DIRECTORY_DIRECTORIES)) - seen
            seen.update(below)
            unread.extend(below)
    except (FileNotFoundError, _Malformed):
        return False
    return all(blobs.refresh(name) for name in files)


class _Blobs:
    """The blobs under one URL prefix. Each access counts as a use."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix

    def refresh(self, name: str) -> bool:
        return self._store.has(name_in_store(self._prefix + name))

    def read(self, name: str) -> memoryview:
        self.refresh(name)
        with contextlib.closing(BlobReader(self._store, self._prefix + name)) as reader:
            return reader.view()


def _references(result: memoryview) -> _References:
    references = _References(_hashes(result, _RESULT_STDOUT_DIGEST, _RESULT_STDERR_DIGEST), [], [])
    for file in _values(result, _RESULT_FILES):
        is_inline = any(_values(file, _OUTPUT_FILE_CONTENTS))
        if not is_inline:
            references.files.extend(_hashes(file, _OUTPUT_FILE_DIGEST))
    for folder in _values(result, _RESULT_DIRECTORIES):
        trees = _hashes(folder, _OUTPUT_DIRECTORY_TREE_DIGEST)
        if trees:
            references.trees.extend(trees)
        else:
            references.directories.extend(_hashes(folder, _OUTPUT_DIRECTORY_ROOT_DIGEST))
    return references


def _node_hashes(directory: memoryview, field: int) -> Iterator[str]:
    for node in _values(directory, field):
        yield from _hashes(node, _NODE_DIGEST)


def _hashes(message: memoryview, *numbers: int) -> list[str]:
    """Return the hashes of the digests in these fields. The empty blob is left out, since clients never fetch it."""
    hashes = []
    for digest in _values(message, *numbers):
        fields = dict(_fields(digest))
        text = fields.get(_DIGEST_HASH)
        if isinstance(text, memoryview) and fields.get(_DIGEST_SIZE):
            hashes.append(str(text, "latin-1"))
    return hashes


def _values(message: memoryview, *numbers: int) -> Iterator[memoryview]:
    """Yield the nested messages, or the bytes, in these fields."""
    for number, value in _fields(message):
        if number in numbers and isinstance(value, memoryview):
            yield value


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Yield the number and the value of each field. Raises _Malformed."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, encoding = divmod(tag, 8)
        if number == 0:
            raise _Malformed
        if encoding == _VARINT:
            value, position = _varint(message, position)
            yield number, value
        elif encoding == _LENGTH_DELIMITED:
            size, start = _varint(message, position)
            position = start + size
            yield number, message[start:position]
        elif encoding in _FIXED_SIZES:
            position += _FIXED_SIZES[encoding]
        else:
            raise _Malformed
    if position > len(message):
        raise _Malformed


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """Return the number that starts there, and the position after it. Each byte holds seven of its bits."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise _Malformed
