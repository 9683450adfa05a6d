"""The one hash function. A digest is BLAKE3 in 64 hexadecimal digits."""

import marshal

from blake3 import blake3

__all__ = ["blake3", "of_bytes", "of_data"]


def of_bytes(data: bytes) -> str:
    return blake3(data).hexdigest()


def of_data(data: object) -> str:
    """Digest nested tuples, lists and dicts of exact builtin scalars."""
    # Version 2 is the last that writes no back-references, so equal data gives equal bytes.
    return blake3(marshal.dumps(data, 2)).hexdigest()  # type: ignore[arg-type]
