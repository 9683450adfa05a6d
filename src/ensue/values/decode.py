"""Rebuild plain data. Nothing here, or in any kind's `join`, calls or imports what the bytes name."""

from __future__ import annotations

from struct import Struct

from ensue.values import kinds
from ensue.values.primitives import COUNT, FLOAT, INT, MAX_DEPTH, SHORT, text_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CONSTANTS = {ord("N"): None, ord("T"): True, ord("F"): False}
_STR, _BYTES, _INT, _FLOAT, _BLOB, _PIECE, _KIND = b"sbif#@K"
_BUILDERS: dict[int, Callable[[list[Any]], Any]] = {
    ord("["): lambda items: items,
    ord("("): tuple,
    ord("{"): lambda items: dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True)),
    ord("<"): set,
    ord(">"): frozenset,
}


def decode(data: bytes, piece: Callable[[bytes], memoryview], join: Callable[..., Any] = kinds.join) -> Any:
    """Each mention of a piece is decoded afresh, so what arrives depends on the digest alone, not on sharing."""
    # An open value's tag, its parent's items and their due number, and for a piece where to read on.
    stack: list[tuple[int, list[Any], int, bytes, int]] = []
    items: list[Any] = []
    due, at, depth = 1, 0, 0
    while True:
        tag = data[at]
        if tag == _STR or tag == _BYTES:
            start = at + 3
            at = start + SHORT.unpack_from(data, at)[1]
            items.append(text_of(data[start:at]) if tag == _STR else data[start:at])
        elif tag == _INT or tag == _FLOAT:
            items.append((INT if tag == _INT else FLOAT).unpack_from(data, at)[1])
            at += 9
        elif tag in _CONSTANTS:
            items.append(_CONSTANTS[tag])
            at += 1
        elif tag in _BUILDERS or tag == _KIND:
            stack.append((tag, items, due, data, 0))
            items, due = [], COUNT.unpack_from(data, at)[1]
            at += 9
            depth += 1
            if depth > MAX_DEPTH:
                raise ValueError("it is nested too deeply")
        elif tag == _PIECE:
            stack.append((tag, items, due, data, at + 33))
            items, due, data, at = [], 1, bytes(piece(data[at + 1 : at + 33])), 0
            if data[0] == _PIECE:
                raise ValueError("a piece is only the name of another")
        elif tag == _BLOB:
            items.append(piece(data[at + 1 : at + 33]))
            at += 33
        else:
            at = _read_run(data, at, items)
        while len(items) >= due:
            if len(items) > due or (at != len(data) and (not stack or stack[-1][0] == _PIECE)):
                raise ValueError("its lengths do not add up")
            if not stack:
                return items[0]
            tag, outer, due, data, resume = stack.pop()
            if tag == _PIECE:
                outer.append(items[0])
                at = resume
            else:
                outer.append(join(*items) if tag == _KIND else _BUILDERS[tag](items))
                depth -= 1
            items = outer


def _read_run(data: bytes, at: int, items: list[Any]) -> int:
    tag, count = COUNT.unpack_from(data, at)
    at += 9
    if tag == b"S":
        items += text_of(memoryview(data)[at : at + count]).split("\0")
        return at + int(count)
    if tag == b"D":
        layout = Struct(f"<{count}d")
    elif tag == b"I" and data[at] in b"bhiq":
        layout = Struct(f"<{count}{chr(data[at])}")
        at += 1
    else:
        raise ValueError(f"it has the unknown tag {tag!r}")
    items += layout.unpack_from(data, at)
    return at + layout.size
