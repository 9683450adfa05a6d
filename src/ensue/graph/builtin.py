"""The small tasks that Ensue adds by itself. They stay out of reports unless they fail."""

from __future__ import annotations

from typing import Any

from ensue.errors import EnsueError, suggestion
from ensue.graph.function import Task


def _part(whole: Any, key: Any) -> Any:
    try:
        return whole[key]
    except (LookupError, TypeError):
        near = suggestion(str(key), map(str, whole)) if isinstance(whole, dict) else ""
        raise EnsueError(f"the result, a {type(whole).__name__}, has no part {key!r}.{near}") from None


def _optional_part(whole: Any, key: Any) -> Any:
    """The result of an optional task that has failed is None, and so is each part of it."""
    return None if whole is None else _part(whole, key)


def _gather(value: Any) -> Any:
    return value


part = Task(_part, {"hidden": True, "default": False, "label": "part"})
optional_part = Task(_optional_part, {"hidden": True, "default": False, "label": "part"})
gather = Task(_gather, {"hidden": True, "default": False, "label": "gather"})
