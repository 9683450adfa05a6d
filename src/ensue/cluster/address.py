"""Which addresses may be used. Code, files and secrets travel over them, so off loopback they need TLS."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit

from ensue.errors import Mistake


def checked(address: str) -> str:
    """Return a scheduler's address in full."""
    full = address if "://" in address else f"tcp://{address}"
    try:
        parts = urlsplit(full)
        plain = parts.hostname and parts.port and "@" not in parts.netloc and full.isprintable()
        plain = plain and full.removesuffix("/").lower() == f"{parts.scheme}://{parts.netloc}".lower()
    except ValueError:
        plain = False
    if not plain or parts.scheme not in ("tcp", "tls"):
        shown = address.rpartition("@")[2]
        raise Mistake(
            f"the cluster {shown!r} is not a scheduler's address; give tcp://127.0.0.1:PORT, tls://HOST:PORT or slurm"
        )
    if not is_private(full):
        raise Mistake(
            f"the cluster {full} is not on loopback, so code, files and secrets would travel in the clear; start Dask "
            "with TLS and give its tls:// address, or reach it through a tunnel to 127.0.0.1"
        )
    return f"{parts.scheme}://{parts.netloc}"


def is_private(address: str) -> bool:
    """No name but `localhost` passes for loopback: what a name leads to can change after it is checked."""
    parts = urlsplit(address)
    if parts.scheme in ("tls", "inproc") or parts.hostname == "localhost":
        return True
    try:
        return ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False
