"""Finds a secret that was encoded more than once, or compressed and then encoded, by undoing the outer layers.

This is slow on text that is full of digits, so it is kept for the tasks that name a secret.
"""

from __future__ import annotations

import binascii
import re
from collections.abc import Iterator
from typing import NamedTuple

from ensue.secret_forms import Forms, without_line_breaks
from ensue.store import signs, unpacking

_SHORTEST_RUN = 12  # Eight bytes take at least so many digits, once they have been encoded twice.
_BASE64_DIGITS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/-_"
_OTHERS = bytes(set(range(256)).difference(_BASE64_DIGITS))
_MARK_DIGITS = bytes(byte in _BASE64_DIGITS + b"\\%" for byte in range(256))
_RUN_OF_MARKS = b"\1" * _SHORTEST_RUN
_HEX_RUN = re.compile(rb"[0-9a-fA-F]{%d,}" % _SHORTEST_RUN)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# What JSON and URLs make of base64's line breaks and signs.
_ESCAPES = {rb"\n": b"", rb"\r": b"", rb"\/": b"/", b"%0A": b"", b"%2B": b"+", b"%2F": b"/"}


class Peeling(NamedTuple):
    """Stands in for `Forms`, and also finds them below so many layers of base64 or hex."""

    forms: Forms
    layers: int = 3

    @property
    def reach(self) -> int:
        return self.forms.reach << self.layers

    def found_in(self, data: bytes) -> list[bytes]:
        if (found := self.forms.found_in(data)) or not self.layers:
            return found
        inner = Peeling(self.forms, self.layers - 1)
        for decoded in _decodings(data):
            if found := inner.found_in(decoded):
                return found
            if signs.are_inside(decoded):
                if unpacking.search_parts([memoryview(decoded)], inner) is unpacking.Finding.FOUND:
                    return list(self.forms.exact)
        return []


def _decodings(data: bytes) -> Iterator[bytes]:
    """Decode all the runs of digits at once. Each is in step with one of the starts, and gives noise for the others."""
    runs = b" ".join(_runs(without_line_breaks(data)))
    if not runs:
        return
    for escape, plain in _ESCAPES.items():
        runs = runs.replace(escape, plain)
    digits = runs.translate(_FROM_URL_SAFE, _OTHERS)
    for start in range(4):
        yield binascii.a2b_base64(digits[start:] + b"A" * (-(len(digits) - start) % 4))
    digits = b"".join(_HEX_RUN.findall(runs))
    for start in range(2) if digits else ():
        yield binascii.a2b_hex(digits[start:] + b"0" * ((len(digits) - start) % 2))


def _runs(data: bytes) -> Iterator[bytes]:
    """On binary data this is many times quicker than a regular expression."""
    marks, end = data.translate(_MARK_DIGITS) + b"\0", 0
    while (start := marks.find(_RUN_OF_MARKS, end)) >= 0:
        end = marks.index(b"\0", start)
        yield data[start:end]
