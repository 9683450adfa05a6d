"""The small tasks that Ensue adds by itself. They stay out of reports unless they fail."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ensue.errors import EnsueError, Mistake, suggestion
from ensue.graph.function import Task
from ensue.graph.handle import Handle


def _part(whole: Any, key: Any) -> Any:
    try:
        return whole[key]
    except (LookupError, TypeError):
        near = suggestion(str(key), map(str, whole)) if isinstance(whole, dict) else ""
        raise EnsueError(f"the result, a {type(whole).__name__}, has no part {key!r}.{near}") from None


def _gather(value: Any) -> Any:
    return value


part = Task(_part, {"hidden": True, "default": False, "label": "part"})
gather = Task(_gather, {"hidden": True, "default": False, "label": "gather"})


def part_of(handle: Handle, key: Any) -> Handle:
    outputs = {leaf: path for leaf, path, _, _ in handle.arguments.outputs}
    if isinstance(handle.action, str) and len(outputs) > 1:
        if key not in outputs:
            raise Mistake(f"'{handle.label}' has no output {key!r}.{suggestion(str(key), outputs)}")
        return gather(Path(outputs[key]))
    made = part(handle, key)
    made.settings["label"] = f"{handle.label[:60]}[{key!r}]"
    return made
