"""Turns live handles into named specs."""

from __future__ import annotations

import sys

from ensue import paths
from ensue.errors import Mistake
from ensue.fingerprint.digest import of_data
from ensue.formats import codec, labels
from ensue.graph.context import current
from ensue.graph.handle import Handle, TaskFunction
from ensue.graph.names import without_keys
from ensue.graph.options import IN_KEY
from ensue.graph.order import upstream
from ensue.spec import Action, Command, Function, TaskSpec
from ensue.text import one_result_notice

_LONGEST_HINT = 60
_TEXT = "the text"  # Among the hints of a command.


def lowered(handles: list[Handle]) -> list[Handle]:
    for lower in list(current.lowerings):
        handles = lower(handles)
    return [handle for handle in upstream(handles, _new_edges) if "replaced" not in handle.settings]


def _new_edges(handle: Handle) -> list[Handle]:
    return [one for one in (*handle.needs, *handle.after) if not one.planned]


def reachable(goals: list[Handle], among: list[Handle]) -> list[Handle]:
    """Return the goals and what they need, through handles or through paths. The latest producer of a path counts."""
    producers = {output.path: handle for handle in among for output in handle.arguments.outputs}

    def edges(handle: Handle) -> list[Handle]:
        wanted = (
            [one for _, path in handle.arguments.inputs for one in (path, *paths.parents(path))] if producers else []
        )
        return _new_edges(handle) + [producers[path] for path in wanted if path in producers]

    return upstream([goal for goal in goals if not goal.planned], edges)


def names_of(handles: list[Handle]) -> dict[str, str]:
    """Return a name for each ident."""
    names: dict[str, str] = {}
    taken: dict[str, Handle] = {}
    groups: dict[str, dict[str, Handle]] = {}
    for handle in handles:
        name = handle.settings.get("name")
        # A name given in the decorator is shared by all calls, like the function's own.
        is_shared = not isinstance(handle.action, str) and name == handle.action.settings.get("name")
        name = name and handle.qualified(name)
        if name is None or is_shared:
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
    names = [_name(label, hint, handle, counts[hint] == 1) for hint, handle in zip(hints, members, strict=True)]
    if len(chosen) < 2:
        return names
    return [_with_keys(name, label, row, chosen) for name, row in zip(names, rows, strict=True)]


def _with_keys(name: str, label: str, row: dict[str, str], chosen: list[str]) -> str:
    """Put each argument's key before its value, if the name can then still be found without them."""
    parts = [row[key] if key == _TEXT else f"{key}={row[key]}" for key in chosen if key in row]
    longer = f"{label}[{','.join(parts)}]"
    return longer if longer.isprintable() and without_keys(longer) == name else name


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
        hints[_TEXT] = " ".join(handle.action.split()[1:])
    return hints


def _name(label: str, hint: str, handle: Handle, enough: bool) -> str:
    if enough and hint and len(hint) <= _LONGEST_HINT and hint.isprintable():
        return f"{label}[{hint}]"
    start = "".join(filter(str.isprintable, hint[:24]))
    return f"{label}[{start}#{handle.ident[:8]}]" if start else f"{label}[{handle.ident[:8]}]"


def full_name(handle: Handle) -> str:
    """Return a name that depends on no other task, for when the short one is taken."""
    hint = ",".join(handle.arguments.described().values())
    label = handle.qualified(handle.settings["name"]) if "name" in handle.settings else handle.label
    return _name(label, hint, handle, not handle.needs)


def specs_of(handles: list[Handle]) -> tuple[list[TaskSpec], dict[str, bytes]]:
    """Return one spec for each distinct declaration, and the packed values that they use."""
    names = names_of(handles)
    distinct: dict[str, Handle] = {}
    after: dict[str, list[str]] = {}  # Equal declarations may each name tasks to run after.
    blobs: dict[str, bytes] = {}
    repeated: Handle | None = None
    for handle in handles:
        if distinct.setdefault(handle.ident, handle) is handle:
            blobs.update(handle.arguments.blobs)
        elif _looks_like_repeated_draws(distinct[handle.ident], handle):
            repeated = handle
        if handle.after:
            after.setdefault(handle.ident, []).extend(one.ident for one in handle.after)
    if repeated is not None:
        print(f"ensue: {repeated.where}: {one_result_notice(names[repeated.ident])}", file=sys.stderr)
    return [_spec(handle, names[ident], after.get(ident)) for ident, handle in distinct.items()], blobs


def _looks_like_repeated_draws(first: Handle, again: Handle) -> bool:
    """Tell whether one line has made the same call twice, as a loop does, or the function asks for random numbers."""
    if again is first or first.arguments.outputs or first.settings.get("hidden"):
        return False
    code = getattr(getattr(first.action, "__wrapped__", None), "__code__", None)
    text = first.action if isinstance(first.action, str) else " ".join(code.co_names if code else ())
    return first.where == again.where or "rand" in text.lower() or "rng" in text


def _spec(handle: Handle, name: str, after: list[str] | None) -> TaskSpec:
    given, settings = handle.arguments, dict(handle.settings)
    action, fixed = _action(handle), dict(given.fixed)
    if isinstance(action, Command):
        fixed[labels.COMMAND] = of_data(action.text)[:32]
    for option in IN_KEY:
        if option in settings and (option != "trace" or not settings[option]):
            fixed[f"option {option}"] = of_data(settings[option])[:32]
    makes_nothing = not given.outputs and (given.command or settings.get("void", False))
    if makes_nothing and settings.get("always", True):
        settings.update(effect=True, always=True, default=settings.get("default", False))
    if settings.get("interactive") or settings.get("service"):
        _check_attended(handle, name)
        settings.update(effect=True, always=True, trace=False, default=settings.get("default", False))
    if after:
        settings["after"] = tuple(after)
    if given.state:
        settings["state"] = sorted(set(given.state))
    if not isinstance(handle.action, str) and not current.running:  # Tasks that others add are stored as results.
        if about := _first_line_of_docstring(handle.action):
            settings["about"] = about
    if isinstance(settings.get("memory"), list):
        settings["memory"], *settings["later_memory"] = settings["memory"]
        settings.setdefault("retries", len(settings["later_memory"]))
    options, traits = codec.options_from(settings)
    return TaskSpec(
        name=name,
        ident=handle.ident,
        action=action,
        tree=given.tree,
        fixed=fixed,
        inputs=given.inputs,
        outputs=given.outputs,
        variables=given.variables,
        needs=[(leaf, need.ident) for leaf, need in given.needs],
        blobs=list(given.blobs),
        refs=list(current.project_refs(tuple(given.refs))) if given.refs else [],
        options=options,
        traits=traits,
        where=handle.where,
    )


def _first_line_of_docstring(task: TaskFunction) -> str:
    function = getattr(task, "__wrapped__", None)
    if not hasattr(function, "__code__") or task.token.startswith("ensue."):
        return ""
    return str(function.__doc__ or "").strip().partition("\n")[0]


def _check_attended(handle: Handle, name: str) -> None:
    """An interactive task or a service is not traced, so nothing that it makes could be trusted."""
    if handle.settings.get("interactive") and handle.settings.get("service"):
        raise Mistake(f"{handle.where}: '{name}' is both interactive and a service; choose one")
    if handle.arguments.outputs:
        kind = "a service" if handle.settings.get("service") else "interactive"
        raise Mistake(f"{handle.where}: '{name}' is {kind}, so it can have no outputs; make them in another task")


def _action(handle: Handle) -> Action:
    if isinstance(handle.action, str):
        return Command(handle.action)
    if handle.action.local:
        import cloudpickle  # type: ignore[import-untyped]

        return Function(cloudpickle.dumps(handle.action))
    return Function(handle.action.token)
