"""Hides secrets in a stream of bytes that arrives in pieces of any size."""

from __future__ import annotations

import os
import re
from functools import lru_cache

MASK = b"***"
# The lengths are bounded so that the work is in proportion to the stream, and little is ever held back.
_USER, _PASSWORD = rb'[^\s/:"<>]{0,256}', rb'[^\s/"<>]{1,4096}'
_URL_PASSWORD = re.compile(rb"(://%b:)%b@" % (_USER, _PASSWORD))
_UNFINISHED_URL = re.compile(rb":(?:/(?:/%b(?::(?:%b)?)?)?)?\Z" % (_USER, _PASSWORD))
_LONGEST_URL_START = 4400


class Masker:
    """Masks given secrets, and passwords in URLs. It holds back the end of a piece while that may begin one."""

    def __init__(self, secrets: tuple[str, ...]) -> None:
        self._secrets, self._pattern = _compile(secrets)
        self._held_for_secret = b""
        self._held_for_url = b""

    def feed(self, data: bytes, last: bool = False) -> bytes:
        """Return what may be shown now."""
        if self._pattern:
            data = self._mask_secrets(self._pattern, self._held_for_secret + data, last)
        data = self._held_for_url + data
        unfinished = None if last else _UNFINISHED_URL.search(data, max(0, len(data) - _LONGEST_URL_START))
        cut = unfinished.start() if unfinished else len(data)
        self._held_for_url = data[cut:]
        return _URL_PASSWORD.sub(rb"\1%b@" % MASK, data[:cut]) if b"://" in data else data[:cut]

    def _mask_secrets(self, pattern: re.Pattern[bytes], data: bytes, last: bool) -> bytes:
        pieces, done = [], 0
        cut = len(data) if last else self._unfinished_from(data, 0)
        for found in pattern.finditer(data):
            if found.start() >= cut:
                break
            pieces += [data[done : found.start()], MASK]
            done = found.end()
            if done > cut:
                cut = self._unfinished_from(data, done)
        self._held_for_secret = data[cut:]
        return b"".join([*pieces, data[done:cut]])

    def _unfinished_from(self, data: bytes, start: int) -> int:
        """Return the first place, from `start` on, at which the rest of the data is only the beginning of a secret."""
        first = len(data)
        for secret in self._secrets:
            at = data.find(secret[0], max(start, len(data) - len(secret) + 1))
            while 0 <= at < first and not secret.startswith(data[at:]):
                at = data.find(secret[0], at + 1)
            if at >= 0:
                first = min(first, at)
        return first


@lru_cache(maxsize=8)
def _compile(secrets: tuple[str, ...]) -> tuple[list[bytes], re.Pattern[bytes] | None]:
    longest_first = sorted({os.fsencode(secret) for secret in secrets if secret}, key=len, reverse=True)
    if not longest_first:
        return [], None
    return longest_first, re.compile(b"|".join(map(re.escape, longest_first)))
