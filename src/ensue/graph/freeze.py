"""Turns live handles into named specs."""

from __future__ import annotations

from typing import Any

from ensue import paths
from ensue.errors import Mistake
from ensue.fingerprint.digest import of_data
from ensue.graph.context import current
from ensue.graph.handle import Handle
from ensue.graph.options import IN_KEY
from ensue.graph.order import upstream
from ensue.records import Spec

_LONGEST_HINT = 60


def lowered(handles: list[Handle]) -> list[Handle]:
    for lower in list(current.lowerings):
        handles = lower(handles)
    return [handle for handle in upstream(handles, _new_edges) if "replaced" not in handle.settings]


def _new_edges(handle: Handle) -> list[Handle]:
    return [one for one in (*handle.needs, *handle.after) if not one.planned]


def reachable(goals: list[Handle], among: list[Handle]) -> list[Handle]:
    """Return the goals and what they need, through handles or through paths. The latest maker of a path counts."""
    makers = {path: handle for handle in among for _, path, _, _ in handle.arguments.outputs}

    def edges(handle: Handle) -> list[Handle]:
        wanted = [one for _, path in handle.arguments.inputs for one in (path, *paths.parents(path))] if makers else []
        return _new_edges(handle) + [makers[path] for path in wanted if path in makers]

    return upstream([goal for goal in goals if not goal.planned], edges)


def names_of(handles: list[Handle]) -> dict[str, str]:
    """Return a name for each ident."""
    names: dict[str, str] = {}
    taken: dict[str, Handle] = {}
    groups: dict[str, dict[str, Handle]] = {}
    for handle in handles:
        name = handle.settings.get("name")
        # A name given in the decorator is shared by all calls, like the function's own.
        if name is None or (not isinstance(handle.action, str) and name == handle.action.settings.get("name")):
            groups.setdefault(name or handle.label, {}).setdefault(handle.ident, handle)
        elif taken.setdefault(name, handle).ident != handle.ident:
            raise Mistake(f"{handle.where}: the name '{name}' is already used at {taken[name].where}; choose another")
        else:
            names[handle.ident] = name
    for label, group in groups.items():
        members = list(group.values())
        proposed = [label] if len(members) == 1 and label not in taken else _told_apart(label, members)
        for handle, name in zip(members, proposed, strict=True):
            name = f"{name}#{handle.ident[:8]}" if name in taken else name
            taken[name], names[handle.ident] = handle, name
    return names


def _told_apart(label: str, members: list[Handle]) -> list[str]:
    rows = [_hints(handle) for handle in members]
    chosen: list[str] = []
    distinct = min(1, len(rows) - 1)
    for column in dict.fromkeys(name for row in rows for name in row):
        count = len({tuple(row.get(name) for name in (*chosen, column)) for row in rows})
        if count > distinct:
            chosen.append(column)
            distinct = count
    hints = [",".join(row[name] for name in chosen if name in row) for row in rows]
    counts: dict[str, int] = {}
    for hint in hints:
        counts[hint] = counts.get(hint, 0) + 1
    return [_name(label, hint, handle, counts[hint] == 1) for hint, handle in zip(hints, members, strict=True)]


def _hints(handle: Handle) -> dict[str, str]:
    """Describe each argument, and each field of one that is a dict or a dataclass."""
    hints: dict[str, str] = {}
    for name, text in handle.arguments.described().items():
        node = handle.arguments.tree[name]
        if type(node) is tuple and node[0] in ("dict", "object") and type(node[-2]) is list:
            hints |= {f"{name}.{key}": handle.arguments.describe(one) for key, one in zip(*node[-2:], strict=True)}
        else:
            hints[name] = text
    if isinstance(handle.action, str):
        hints["the text"] = " ".join(handle.action.split()[1:])
    return hints


def _name(label: str, hint: str, handle: Handle, enough: bool) -> str:
    if enough and hint and len(hint) <= _LONGEST_HINT and hint.isprintable():
        return f"{label}[{hint}]"
    start = "".join(filter(str.isprintable, hint[:24]))
    return f"{label}[{start}{'#' * bool(start)}{handle.ident[:8]}]"


def full_name(handle: Handle) -> str:
    """Return a name that depends on no other task, for when the short one is taken."""
    hint = ",".join(handle.arguments.described().values())
    return _name(handle.settings.get("name", handle.label), hint, handle, not handle.needs)


def specs_of(handles: list[Handle]) -> tuple[list[Spec], dict[str, bytes]]:
    """Return one spec for each distinct declaration, and the packed values that they use."""
    names = names_of(handles)
    specs: dict[str, Spec] = {}
    blobs: dict[str, bytes] = {}
    for handle in handles:
        if handle.ident not in specs:
            specs[handle.ident] = _spec(handle, names[handle.ident])
            blobs.update(handle.arguments.blobs)
        if handle.after:
            specs[handle.ident].options.setdefault("after", []).extend(one.ident for one in handle.after)
    return list(specs.values()), blobs


def _spec(handle: Handle, name: str) -> Spec:
    given, options = handle.arguments, dict(handle.settings)
    fixed = dict(given.fixed)
    action: str | bytes
    if isinstance(handle.action, str):
        action = handle.action
        fixed["the command"] = of_data(action)[:32]
    elif handle.action.local:
        import cloudpickle  # type: ignore[import-untyped]

        action = cloudpickle.dumps(handle.action)
    else:
        action = handle.action.token
    for option in IN_KEY:
        if option in options and (option != "trace" or not options[option]):
            fixed[f"option {option}"] = of_data(options[option])[:32]
    _settle_effect(options, not given.outputs and (given.command or options.get("void", False)))
    needs = [(leaf, need.ident) for leaf, need in given.needs]
    refs = list(current.project_refs(tuple(given.refs))) if given.refs else []
    lists = given.inputs, given.outputs, given.variables, needs, list(given.blobs), refs
    return Spec(name, handle.ident, given.command, action, given.tree, fixed, *lists, options, handle.where)


def _settle_effect(options: dict[str, Any], makes_nothing: bool) -> None:
    if makes_nothing and options.get("always", True):
        options.update(effect=True, always=True, default=options.get("default", False))
