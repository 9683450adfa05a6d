"""The GOCACHEPROG protocol: lines of JSON, and after each `put` that has a body, a line of quoted base64."""

from __future__ import annotations

import binascii
from collections.abc import Iterable, Iterator
from typing import IO, TypeVar

import msgspec

from ensue.errors import EnsueError

_LINE = 1 << 16
_BODY_PIECE = 3 << 16


class Garbled(EnsueError):
    def __init__(self, why: str) -> None:
        super().__init__(f"what was read is not the GOCACHEPROG protocol: {why}")


class Request(msgspec.Struct, omit_defaults=True):
    ID: int
    Command: str
    ActionID: bytes | None = None
    OutputID: bytes | None = None
    ObjectID: bytes | None = None  # OutputID, before Go 1.24
    BodySize: int = 0


class Response(msgspec.Struct, omit_defaults=True):
    ID: int = 0
    Err: str = ""
    KnownCommands: list[str] | None = None
    Miss: bool = False
    OutputID: bytes | None = None
    Size: int = 0
    Time: str | None = None
    DiskPath: str = ""


Message = TypeVar("Message", Request, Response)


def line(message: Request | Response) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def messages(stream: IO[bytes], shape: type[Message]) -> Iterator[Message]:
    """Yield messages until the stream ends. The caller reads each one's body before asking for the next."""
    decode = msgspec.json.Decoder(shape).decode
    while text := stream.readline(_LINE):
        if not text.isspace():
            try:
                message = decode(text)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise Garbled(str(error)) from None
            yield message


def read_body(stream: IO[bytes], size: int) -> Iterator[bytes]:
    if size == 0:
        return
    while (first := stream.read(1)).isspace():
        pass
    if first != b'"' or size < 0:
        raise Garbled("a body is missing")
    while size:
        wanted = min(size, _BODY_PIECE)
        try:
            data = binascii.a2b_base64(stream.read(-(-wanted // 3) * 4), strict_mode=True)
        except binascii.Error:
            raise Garbled("a body is not base64 of its stated size") from None
        size -= wanted
        if len(data) != wanted or (not size and stream.read(1) != b'"'):
            raise Garbled("a body does not have its stated size")
        yield data


def body_line(pieces: Iterable[bytes]) -> Iterator[bytes]:
    yield b'"'
    rest = b""
    for piece in pieces:
        data = rest + piece
        whole = len(data) - len(data) % 3
        rest = data[whole:]
        yield binascii.b2a_base64(data[:whole], newline=False)
    yield binascii.b2a_base64(rest, newline=False) + b'"\n'
