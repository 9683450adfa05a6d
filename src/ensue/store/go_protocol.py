"""The GOCACHEPROG protocol: lines of JSON, and after each `put` that has a body, a line of quoted base64."""

from __future__ import annotations

import binascii
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

from ensue.errors import EnsueError

_LINE = 1 << 16
_BODY_PIECE = 3 << 16


class Garbled(EnsueError):
    def __init__(self, why: str) -> None:
        super().__init__(f"what was read is not the GOCACHEPROG protocol: {why}")


class Request(NamedTuple):
    ID: int = 0
    Command: str = ""
    ActionID: bytes = b""
    OutputID: bytes = b""
    ObjectID: bytes = b""  # OutputID, before Go 1.24
    BodySize: int = 0


class Response(NamedTuple):
    ID: int = 0
    Err: str = ""
    KnownCommands: list[str] = []
    Miss: bool = False
    OutputID: bytes = b""
    Size: int = 0
    Time: str = ""
    DiskPath: str = ""


Message = TypeVar("Message", Request, Response)
# Not msgspec: importing it takes a fifteenth of the time that Go needs to find all of its library up to date.
_encode = json.JSONEncoder(default=lambda raw: binascii.b2a_base64(raw, newline=False).decode()).encode


def line(message: Request | Response) -> bytes:
    fields = {name: one for name, one in zip(message._fields, message, strict=True) if one or name == "ID"}
    return f"{_encode(fields)}\n".encode()


def messages(stream: IO[bytes], shape: type[Message]) -> Iterator[Message]:
    """Yield messages until the stream ends. The caller reads each one's body before asking for the next."""
    kinds = {name: type(default) for name, default in shape._field_defaults.items()}
    while text := stream.readline(_LINE):
        if not text.isspace():
            try:
                found = json.loads(text.decode()).items()
                fields = {name: _field(one, kinds[name]) for name, one in found if name in kinds and one is not None}
            except (ValueError, TypeError, AttributeError, RecursionError):
                raise Garbled("a line is not a JSON object with fields of the right types") from None
            yield shape(**fields)


def _field(found: Any, kind: type) -> Any:
    if kind is bytes:
        return binascii.a2b_base64(found, strict_mode=True)
    if type(found) is not kind:
        raise TypeError
    return found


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
