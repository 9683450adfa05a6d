"""Which of a task's variables are the worker's. Its tools are the worker's, and so are the variables that find them."""

from __future__ import annotations

from collections.abc import Mapping

from ensue.execute.environment import COUNTED, WHERE_OR_WHO

_CALLERS = frozenset(
    """TERM COLORTERM NO_COLOR AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_PROFILE HF_TOKEN
    WANDB_API_KEY LANG LANGUAGE TZ SOURCE_DATE_EPOCH""".split()
)
WORKERS = frozenset(name for name in WHERE_OR_WHO | COUNTED if name not in _CALLERS and name[:3] != "LC_")


def replaced(variables: Mapping[str, str], names: frozenset[str], by: Mapping[str, str]) -> dict[str, str]:
    """Return `variables`, with the named ones as they are in `by`, set or not."""
    kept = {name: value for name, value in variables.items() if name not in names}
    return kept | {name: value for name, value in by.items() if name in names}
