"""Finds the tasks that the user means."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ensue import paths
from ensue.engine.world import World
from ensue.errors import Mistake, suggestion


def is_pattern(target: str) -> bool:
    return "*" in target or "?" in target


def _by_name(target: str, names: Iterable[str]) -> list[str]:
    """Brackets are part of many names, so only * and ? are special. `fit` also means every `fit[...]`."""
    if not is_pattern(target):
        return [name for name in names if name.startswith(target + "[")]
    from fnmatch import filter

    return filter(names, target.replace("[", "[[]"))


def _by_path(target: str, here: str, world: World) -> list[str]:
    makers = world.graph.makers
    for path in (paths.normal(os.path.join(start, target), world.root) for start in (here, ".")):
        if is_pattern(target):
            found = [makers.files[one] for one in _by_name(path, makers.files)]
        elif path in makers.files:
            found = [makers.files[path]]
        else:
            found = [*filter(None, [world.history.owners.get(path)])] or [*makers.of(path)]
            found += [name for at, name in makers.files.items() if paths.under(at, path)]
            found += [name for at, names in makers.folders.items() if paths.under(at, path) for name in names]
        if found := [name for name in found if planned_ancestor(name, world)]:
            return found
    return []


def planned_ancestor(name: str, world: World) -> str:
    """Return the task of the plan that led to this one when it last ran; or nothing."""
    specs, seen = world.graph.plan["specs"], set()
    while name and name not in specs and name not in seen:
        seen.add(name)
        record = world.history.record(name)
        name = record.parent if record else ""
    return name if name in specs else ""


def named(target: str, here: str, world: World) -> list[str]:
    """Return the tasks that a name, a pattern or an output path stands for. Some may be tasks that others add."""
    plan, past = world.graph.plan, world.history.tables["task"]
    if target in plan["specs"] or (target in past and planned_ancestor(target, world)):
        return [target]
    if target in plan["stand_ins"]:
        return [plan["stand_ins"][target]]
    hidden = plan["hidden"]
    found = [name for name in _by_name(target, plan["specs"]) if name not in hidden]
    found += [name for name in _by_name(target, past) if name not in plan["specs"] and planned_ancestor(name, world)]
    if found := found or _by_path(target, here, world):
        return list(dict.fromkeys(found))
    known = [name for name in plan["specs"] if name not in hidden][:20_000]
    near = suggestion(target, dict.fromkeys([*known, *list(world.graph.makers.files)[:20_000]]))
    raise Mistake(f"there is no task or output '{target}'.{near or ' `ensue list` shows the tasks.'}")
