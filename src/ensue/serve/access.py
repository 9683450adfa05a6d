"""Who may ask what."""

from __future__ import annotations

import base64
import hmac
import os
from typing import NamedTuple

from ensue.serve.errors import Refused


class Access(NamedTuple):
    """The tokens that the server accepts, and the host names that it goes by. Its checks raise Refused."""

    token: str
    read_token: str
    hosts: frozenset[str]

    def check_host(self, header: str, own_address: str) -> None:
        """Refuse a web page that has pointed its own name at this address. Its requests still carry that name."""
        name = host_name(header)
        if name not in self.hosts and name != own_address:
            raise Refused(403, "This server does not go by that name; see --allow-host.")

    def check_token(self, header: str, writing: bool) -> None:
        offered = _token_in(header)
        if hmac.compare_digest(offered, os.fsencode(self.token)):
            return
        if not self.read_token or not hmac.compare_digest(offered, os.fsencode(self.read_token)):
            raise Refused(401, "Send the token, as a bearer token or as the Basic password.")
        if writing:
            raise Refused(403, "This token may only read.")


def host_name(text: str) -> str:
    """Return the name in `host`, `host:port` or `[address]:port`."""
    name = text.lower()
    before, colon, after = name.rpartition(":")
    is_bare_ipv6 = ":" in before and not before.endswith("]")
    if colon and after.isdecimal() and not is_bare_ipv6:
        name = before
    return name.strip("[]").removesuffix(".")


def _token_in(header: str) -> bytes:
    """Return the bearer token or the Basic password in an Authorization header, or nothing."""
    scheme, _, text = header.encode(errors="surrogateescape").strip().partition(b" ")
    if scheme.lower() == b"bearer":
        return text.strip()
    if scheme.lower() != b"basic":
        return b""
    try:
        return base64.b64decode(text).partition(b":")[2]
    except ValueError:
        return b""
