"""Files of checksummed frames, which many processes may append to and which survive a cut at any byte.

A frame is the mark, the length and the CRC-32 of its body, then the body in `marshal` format 4. A frame that is torn or
damaged is skipped. These files never cross a trust boundary: `marshal` is not safe on hostile input.
"""

from __future__ import annotations

import marshal
import os
from zlib import crc32 as crc32

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

MARK = b"\xe5ns1"
APPEND = os.O_RDWR | os.O_CREAT | os.O_APPEND


def encode(data: Any) -> bytes:
    return marshal.dumps(data, 4)


def _header(size: int, check: int) -> bytes:
    return MARK + size.to_bytes(4, "little") + check.to_bytes(4, "little")


def header_for(body: Iterable[bytes]) -> bytes:
    """Return the header of a frame whose body comes in pieces."""
    size = check = 0
    for piece in body:
        size, check = size + len(piece), crc32(piece, check)
    return _header(size, check)


def size_of_body(header: bytes) -> int:
    return int.from_bytes(header[4:8], "little")


def frame(data: object) -> bytes:
    body = encode(data)
    return _header(len(body), crc32(body)) + body


def parse(data: bytes) -> tuple[list[Any], int]:
    """Return the whole frames, and the offset at which the last of them ends."""
    view, found, start, done = memoryview(data), [], 0, 0
    while (start := data.find(MARK, start)) >= 0:
        end = start + 12 + int.from_bytes(view[start + 4 : start + 8], "little")
        body = view[start + 12 : end]
        if end <= len(data) and body and crc32(body) == int.from_bytes(view[start + 8 : start + 12], "little"):
            found.append(marshal.loads(body))
            start = done = end
        else:
            start += 1
    return found, done


def read(path: str, skip: int = 0) -> list[Any]:
    """Return the frames of a file, apart from the first few. One that cannot be read has none."""
    try:
        with open(path, "rb", buffering=0) as file:
            for _ in range(skip):
                file.seek(size_of_body(file.read(12)), os.SEEK_CUR)
            return parse(file.read())[0]
    except OSError:
        return []


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def create(path: str, flags: int = os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode: int = 0o666) -> int:
    """Open a file for writing, and make its folder if that is missing."""
    try:
        return os.open(path, flags, mode)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, mode)


def temporary_beside(path: str) -> str:
    return f"{path}.{os.urandom(6).hex()}.tmp"


def replace(path: str, first: bytes, rest: Iterable[bytes] = ()) -> None:
    """Write a whole file, so that readers see the old one or the new one."""
    temporary = temporary_beside(path)
    descriptor = create(temporary)
    try:
        write_all(descriptor, first)
        for data in rest:
            write_all(descriptor, data)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
    finally:
        os.close(descriptor)
