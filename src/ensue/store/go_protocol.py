"""The GOCACHEPROG protocol: lines of JSON, and after each `put` that has a body, a line of quoted base64.

This uses `json` and not msgspec, whose import takes a fifteenth of the time that Go needs for an idle build.
"""

from __future__ import annotations

import binascii
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

from ensue.errors import EnsueError

_LONGEST_LINE = 1 << 16
_BODY_PIECE = 3 << 16  # Base64 can be cut only after a multiple of three bytes.


class ProtocolError(EnsueError):
    """The other side does not speak the protocol."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"what was read is not the GOCACHEPROG protocol: {cause}")


class Request(NamedTuple):
    """What Go asks. The fields have the names that they have in the JSON."""

    ID: int = 0
    Command: str = ""
    ActionID: bytes = b""
    OutputID: bytes = b""
    ObjectID: bytes = b""  # the name of OutputID before Go 1.24
    BodySize: int = 0


class Response(NamedTuple):
    """What the helper answers. The fields have the names that they have in the JSON."""

    ID: int = 0
    Err: str = ""
    KnownCommands: list[str] = []
    Miss: bool = False
    OutputID: bytes = b""
    Size: int = 0
    Time: str = ""
    DiskPath: str = ""


Message = TypeVar("Message", Request, Response)


def _base64(data: bytes) -> bytes:
    return binascii.b2a_base64(data, newline=False)


_ENCODER = json.JSONEncoder(default=lambda data: _base64(data).decode())


def line(message: Request | Response) -> bytes:
    """Encode a message. Like Go, this leaves out empty fields."""
    fields = {name: value for name, value in message._asdict().items() if value or name == "ID"}
    return f"{_ENCODER.encode(fields)}\n".encode()


def messages(stream: IO[bytes], message_type: type[Message]) -> Iterator[Message]:
    """Yield messages until the stream ends. The caller reads each one's body before asking for the next."""
    field_types = {name: type(default) for name, default in message_type._field_defaults.items()}
    while text := stream.readline(_LONGEST_LINE):
        if text.isspace():
            continue
        fields = {}
        try:
            for name, value in json.loads(text.decode()).items():
                if name in field_types and value is not None:
                    fields[name] = _decode_field(value, field_types[name])
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise ProtocolError("a line is not a JSON object with fields of the right types") from None
        yield message_type(**fields)


def _decode_field(value: Any, field_type: type) -> Any:
    if field_type is bytes:
        return binascii.a2b_base64(value, strict_mode=True)
    if type(value) is not field_type:
        raise TypeError
    return value


def read_body(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield the decoded body of a request. An empty body has no line at all."""
    if size == 0:
        return
    first = stream.read(1)
    while first.isspace():
        first = stream.read(1)
    if first != b'"' or size < 0:
        raise ProtocolError("a body is missing")
    while size:
        wanted = min(size, _BODY_PIECE)
        encoded_size = (wanted + 2) // 3 * 4
        try:
            data = binascii.a2b_base64(stream.read(encoded_size), strict_mode=True)
        except binascii.Error:
            raise ProtocolError("a body is not base64 of its stated size") from None
        size -= wanted
        if len(data) != wanted or (size == 0 and stream.read(1) != b'"'):
            raise ProtocolError("a body does not have its stated size")
        yield data


def body_line(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Encode a body, piece by piece."""
    yield b'"'
    rest = b""
    for piece in pieces:
        data = rest + piece
        cut = len(data) - len(data) % 3
        rest = data[cut:]
        yield _base64(data[:cut])
    yield _base64(rest) + b'"\n'
