"""Hides secrets in a stream of bytes that arrives in pieces of any size."""

from __future__ import annotations

import re

from ensue.secret_forms import forms_of, without_line_breaks

MASK = b"***"
# The lengths are bounded so that the work is in proportion to the stream, and little is ever held back.
_USER, _PASSWORD = rb'[^\s/:"<>]{0,256}', rb'[^\s/"<>]{1,4096}'
_URL_PASSWORD = re.compile(rb"(://%b:)%b@" % (_USER, _PASSWORD))
_UNFINISHED_URL = re.compile(rb":(?:/(?:/%b(?::(?:%b)?)?)?)?\Z" % (_USER, _PASSWORD))
_LONGEST_URL_START = 4400
_SHORTEST_LINE = 60  # As `xxd -p` writes; base64 comes in lines of 64 or 76.
_RECENT = _SHORTEST_LINE + 2
_FULL_LINE_OF_DIGITS = re.compile(rb"[\w+/-]{%d}\r?\n\Z" % _SHORTEST_LINE)


class Masker:
    """Masks secrets in all their forms, and passwords in URLs. It holds back the end of a piece that may begin one."""

    def __init__(self, secrets: tuple[str, ...]) -> None:
        self._forms = forms_of(secrets)
        self._held_for_secret = b""
        self._held_for_url = b""
        self._recent = b""  # The end of the stream so far.

    def feed(self, data: bytes, last: bool = False) -> bytes:
        """Return what may be shown now."""
        if self._forms.exact:
            self._recent = (self._recent + data[-_RECENT:])[-_RECENT:]
            data = self._mask_secrets(self._held_for_secret + data, last)
        data = self._held_for_url + data
        unfinished = None if last else _UNFINISHED_URL.search(data, max(0, len(data) - _LONGEST_URL_START))
        cut = unfinished.start() if unfinished else len(data)
        self._held_for_url = data[cut:]
        return _URL_PASSWORD.sub(rb"\1%b@" % MASK, data[:cut]) if b"://" in data else data[:cut]

    def _mask_secrets(self, data: bytes, last: bool) -> bytes:
        pieces, done = [], 0
        cut = len(data) if last else self._unfinished_from(data, 0)
        present = self._forms.found_in(data)
        for found in re.finditer(self._forms.pattern(present), data) if present else ():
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
        for form in self._forms.exact:
            at = data.find(form[0], max(start, len(data) - len(form) + 1))
            while 0 <= at < first and not form.startswith(data[at:]):
                at = data.find(form[0], at + 1)
            if at >= 0:
                first = min(first, at)
        # A finished line of ordinary text is shown at once, even if its last letter could begin a form.
        if data.endswith(b"\n") and not _FULL_LINE_OF_DIGITS.search(self._recent):
            return first
        for form in self._forms.wrapped:
            at = data.find(form[0], max(start, len(data) - 2 * len(form)))
            while 0 <= at < first and not form[:-1].startswith(without_line_breaks(data[at:])):
                at = data.find(form[0], at + 1)
            if at >= 0:
                first = min(first, at)
        return first
