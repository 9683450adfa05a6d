"""The bytes that a secret becomes when a tool escapes or encodes it."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, Protocol

from ensue.variables import SHORTEST_PASSWORD


class Sought(Protocol):
    """What a search looks for: `Forms`, or `store.peeling.Peeling`."""

    @property
    def reach(self) -> int: ...

    def found_in(self, data: bytes) -> list[bytes]: ...


class Forms(NamedTuple):
    """The forms of some secrets, the longest first."""

    exact: tuple[bytes, ...] = ()
    wrapped: tuple[bytes, ...] = ()  # Base64 and hex, which tools break into lines at any place.

    @property
    def reach(self) -> int:
        """The most bytes over which one form can be spread."""
        return 2 * max(map(len, self.exact + self.wrapped), default=0)

    def found_in(self, data: bytes) -> list[bytes]:
        # The test of one byte is much quicker than the search for UTF-16 in a run of zeros.
        found = [form for form in self.exact if form[0] in data and form in data]
        if self.wrapped:
            joined = without_line_breaks(data)
            found += [form for form in self.wrapped if form in joined]
        return found

    def pattern(self, forms: list[bytes]) -> bytes:
        """Return a regular expression for some of these forms."""
        import re

        choices = []
        for form in sorted(forms, key=len, reverse=True):
            between = rb"[\r\n]{0,2}" if form in self.wrapped else b""
            choices.append(between.join(re.escape(bytes([byte])) for byte in form))
        return b"|".join(choices)


def with_seams(pieces: Iterable[bytes], reach: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield each piece after its seam: the bytes around its start, for a form that begins in an earlier piece."""
    tail = b""
    for data in pieces:
        yield tail + data[:reach] if tail else b"", data
        tail = (tail + data[-reach:])[-reach:]


def without_line_breaks(data: bytes) -> bytes:
    return data.replace(b"\n", b"").replace(b"\r", b"")


@lru_cache(maxsize=32)
def forms_of(secrets: tuple[str, ...]) -> Forms:
    exact = {os.fsencode(secret) for secret in secrets if secret}
    wrapped: set[bytes] = set()
    for secret in secrets:
        if len(secret) >= SHORTEST_PASSWORD:  # In base64, a shorter one has fewer digits of its own than letters.
            exact |= _escaped(secret) | _wide(secret)
            for form in _escaped(secret, commonest=True):  # JSON may lie inside JSON, or inside a URL.
                exact |= _escaped(form.decode(), commonest=True)
            wrapped |= _in_digits(os.fsencode(secret))
    return Forms(tuple(sorted(exact, key=len, reverse=True)), tuple(sorted(wrapped, key=len, reverse=True)))


def _escaped(secret: str, commonest: bool = False) -> set[bytes]:
    """Return it as it stands in URLs, JSON and XML. Languages differ in which characters they leave alone."""
    if secret.isascii() and secret.replace("_", "").replace("-", "").isalnum():
        return set()
    import html
    import json
    import re
    from urllib.parse import quote

    if commonest:
        return {quote(os.fsencode(secret), "").encode(), json.dumps(secret)[1:-1].encode()}
    in_urls = {quote(os.fsencode(secret), safe) for safe in ("", "/", "*", "!*'()")}
    in_urls |= {form.replace("%20", "+") for form in in_urls}
    in_urls |= {re.sub("%..", lambda escape: escape[0].lower(), form) for form in in_urls}
    in_json = {json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
    by_php = {form.replace("/", r"\/") for form in in_json}
    by_go = {re.sub("[<>&]", lambda letter: rf"\u{ord(letter[0]):04x}", form) for form in in_json}
    in_xml = {html.escape(secret), html.escape(secret, quote=False)}
    return set(map(os.fsencode, in_urls | in_json | by_php | by_go | in_xml))


def _wide(secret: str) -> set[bytes]:
    """Return it in UTF-16, and in UTF-32 as NumPy stores text. For ASCII, both byte orders give the same."""
    encodings = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    return {secret.encode(encoding, "surrogatepass").strip(b"\0") for encoding in encodings}


def _in_digits(secret: bytes) -> set[bytes]:
    from binascii import b2a_base64

    found = {secret.hex().encode(), secret.hex().upper().encode()}
    for before in range(3):
        # A digit has six bits. Those at either end that share bits with the neighbouring bytes are left out.
        first, end = (8 * before + 5) // 6, 8 * (before + len(secret)) // 6
        digits = b2a_base64(bytes(before) + secret)[first:end]
        found |= {digits, digits.replace(b"+", b"-").replace(b"/", b"_")}
    return found
