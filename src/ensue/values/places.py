"""Say where in a value the walk met an object that cannot be stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import length_hint
from reprlib import repr as short
from typing import Any

from ensue.errors import Unstorable

# An open value, its tag and its children; then its parent's iterator, encodings, expanded size and depth reached.
Frame = tuple[Any, bytes, Sequence[Any], Iterator[Any], list[bytes], int, int]


def refuse(item: object, stack: Sequence[Frame], items: Iterator[Any], cause: Exception) -> Unstorable:
    steps = []
    iterators = [frame[3] for frame in stack[1:]] + [items]
    above = b""
    for (_, tag, children, *_), iterator in zip(stack, iterators, strict=False):
        index = len(children) - length_hint(iterator) - 1
        half = len(children) // 2
        if tag == b"{" and index >= half:
            key = children[index - half]
            steps.append(f".{key}" if above == b"O" and isinstance(key, str) else f"[{short(key)}]")
        elif tag in b"{<>":
            steps.append("{…}")
        elif tag in b"[(" and above not in (b"O", b"K"):
            steps.append(f"[{index}]")
        above = tag
    if len(steps) > 20:
        steps[10:-10] = ["…"]
    cls = type(item)
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    return Unstorable(
        f"the {name} at value{''.join(steps)} cannot be fingerprinted or stored ({cause}); "
        "use the data that it is made from, and make it inside the task that needs it"
    )
