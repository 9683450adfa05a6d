"""Stored values as JSON data, for tables and for the report."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from ensue import values
from ensue.store.sizes import readable
from ensue.values.stored import unpack_builtin


def data_of(source: bytes | str, size: int) -> Any:
    """Return a stored value as JSON data, or else a few words about it. A pickle could run code, so none is loaded."""
    if isinstance(source, bytes):
        with contextlib.suppress(Exception):  # Most results need no check before they are loaded.
            value = unpack_builtin(source)
            return value if _is_flat_data(value) else as_data(value)
    if not values.is_plain(source):
        return f"<an object of {readable(size)}>"
    return as_data(load(source))


def _is_flat_data(value: object) -> bool:
    """Tell whether a value is a float, or floats by name. Most results are, and JSON leaves those as they are."""
    if type(value) is dict:
        return {str}.issuperset(map(type, value)) and {float}.issuperset(map(type, value.values()))
    return type(value) is float


def as_data(value: object) -> Any:
    """Return a value as JSON data, or else as a short text."""
    try:  # Unlike `to_json`, this keeps NaN apart from None.
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        text = values.to_json(value)
        return values.preview(value) if text is None else json.loads(text)


def load(source: bytes | str) -> Any:
    return values.unpack(source) if isinstance(source, bytes) else values.load(source)
