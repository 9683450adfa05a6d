"""Who may ask what."""

from __future__ import annotations

import base64
import hmac
import os
from typing import NamedTuple

from ensue.serve.blobs import Refused


class Access(NamedTuple):
    token: str
    read_token: str
    hosts: frozenset[str]

    def check_host(self, header: str, own_address: str) -> None:
        """A web page can point its own name at this address. Its requests still carry that name."""
        if (name := host_name(header)) not in self.hosts and name != own_address:
            raise Refused(403, "This server does not go by that name; see --allow-host.")

    def check_token(self, header: str, writing: bool) -> None:
        offered = _offered(header)
        if hmac.compare_digest(offered, os.fsencode(self.token)):
            return
        if not (self.read_token and hmac.compare_digest(offered, os.fsencode(self.read_token))):
            raise Refused(401, "Send the token, as a bearer token or as the Basic password.")
        if writing:
            raise Refused(403, "This token may only read.")


def host_name(text: str) -> str:
    """Return the name in `host`, `host:port` or `[address]:port`."""
    name, colon, port = text.lower().rpartition(":")
    has_port = colon and port.isdecimal() and (":" not in name or name.endswith("]"))
    return (name if has_port else text.lower()).strip("[]").removesuffix(".")


def _offered(header: str) -> bytes:
    scheme, _, text = header.encode(errors="surrogateescape").strip().partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(text).partition(b":")[2]
        except ValueError:
            return b""
    return text.strip() if scheme.lower() == b"bearer" else b""
