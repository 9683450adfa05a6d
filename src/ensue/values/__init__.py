"""Digests of values, by type and content, and their stored form. docs/values.md describes both."""

from __future__ import annotations

from ensue.values.canonical import digest_of
from ensue.values.stored import Packed, is_plain, load, pack, unpack

__all__ = ["Packed", "digest_of", "is_plain", "load", "pack", "preview", "to_json", "unpack"]


def to_json(value: object) -> str | None:
    """Return valid JSON text, or None if the value has no such form."""
    from ensue.values.show import json_text

    return json_text(value)


def preview(value: object) -> str:
    """Return a short readable text. Never fails."""
    from ensue.values.show import short_text

    return short_text(value)
