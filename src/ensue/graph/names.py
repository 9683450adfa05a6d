"""The names of the tasks of a sweep, and the ways in which a user may write them.

Where several arguments vary, a name has their keys, as in `fit[rate=0.1,depth=3]`. It may be written without them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def is_pattern(target: str) -> bool:
    return "*" in target or "?" in target


def without_keys(name: str) -> str:
    if "=" not in name or "," not in name:
        return name
    import re

    return re.sub(r"(?<=[\[,])[^\[\],=]+=", "", name)


def matching(target: str, names: Iterable[str]) -> list[str]:
    """Return the names that a target stands for, if no task has just that name.

    Brackets are part of many names, so only * and ? are special. `fit` also means every `fit[...]`.
    """
    if not is_pattern(target):
        start = target.partition("[")[0] + "["
        family = [name for name in names if name.startswith(start)]
        return [name for name in family if name.startswith(target + "[") or without_keys(name) == target]
    import fnmatch
    import re

    fits = re.compile(fnmatch.translate(target.replace("[", "[[]"))).match
    # A sweep of one has no brackets in its name.
    return [name for name in names if fits(name) or fits(without_keys(name)) or name + "[*]" == target]


class _ByName(dict[str, Any]):
    def __missing__(self, short: str) -> Any:
        for name, item in self.items():
            if without_keys(name) == short:
                return item
        raise KeyError(short)


def by_name(results: dict[str, Any]) -> dict[str, Any]:
    """Return a dict in which a task's result may also be looked up without the keys in its name."""
    return _ByName(results) if any(name != without_keys(name) for name in results) else results
