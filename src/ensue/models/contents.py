"""The bytes of a model's file, whatever its format."""

from __future__ import annotations

from pathlib import Path

from ensue.errors import Mistake

LARGEST = 2**31 - 1  # A flatbuffer's offsets have 31 bits, and Protocol Buffers cannot hold more in one message.


def read_model(path: Path, if_too_large: str) -> bytes:
    """Return the whole file. `if_too_large` ends the sentence that refuses one above `LARGEST`."""
    try:
        if path.stat().st_size > LARGEST:
            raise Mistake(f"{path} is larger than 2 GiB, {if_too_large}")
        return path.read_bytes()
    except OSError as error:
        raise Mistake(f"Cannot read the model {path}: {error.strerror}.") from None
