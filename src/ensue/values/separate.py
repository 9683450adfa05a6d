"""Gives each mention of a shared part its own copy, so that `[a, a]` and `[a, copy]` are stored alike.

The *outer* parts of a value are the containers and records that are reached from its top through only their like. They
are copied at each mention. What they hold, the *members*, are copied whole or not at all.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from ensue.values.encode import Encoder
from ensue.values.primitives import SCALARS
from ensue.values.sharing import Mentions

_CONTAINERS = (list, tuple, dict)


def separated(value: Any, encoder: Encoder, mentions: Mentions) -> Any:
    """Return the value without sharing; or the value itself, if its members are tied to each other or to the rest."""
    if encoder.has_cycles:
        return value
    parts = _Parts(value, mentions)
    taken = set(parts.outer)
    copyable = set()
    for member in parts.members.values():
        inside = Mentions()
        inside.add(member, encoder)
        if not taken.isdisjoint(inside.first):
            return value
        taken.update(inside.first)
        # Records that point to one object form a graph, so only plain data is copied there.
        if id(member) in parts.held_by_records:
            can_copy = all(id(one) not in encoder.parts or encoder.parts[id(one)][0] for one in inside.objects)
        else:  # An object without `__eq__` is not equal to its copy.
            can_copy = all(map(_compares_by_value, inside.objects))
        if inside.objects and can_copy:
            copyable.add(id(member))
    try:
        return _rebuilt(value, parts.outer, copyable)
    except Exception:  # It is whatever an object's own `__deepcopy__` raises.
        return value


class _Parts:
    """Sorts the parts of a value into outer ones and members, each by id."""

    def __init__(self, value: Any, mentions: Mentions) -> None:
        self.outer: set[int] = set()
        self.members: dict[int, Any] = {}
        self.held_by_records: set[int] = set()
        seen = set()
        queue = [(value, False)]
        for item, in_record in queue:  # It grows.
            if type(item) in SCALARS or (id(item), in_record) in seen:
                continue
            seen.add((id(item), in_record))
            if type(item) in _CONTAINERS or (_is_record(item) and id(item) not in mentions.repeated):
                self.outer.add(id(item))
                queue += [(one, in_record or type(item) not in _CONTAINERS) for one in _contents(item)]
            else:
                self.members[id(item)] = item
                if in_record:
                    self.held_by_records.add(id(item))


def _compares_by_value(item: object) -> bool:
    return any("__eq__" in vars(cls) for cls in type(item).__mro__[:-1])


def _is_record(item: Any) -> bool:
    """Tell whether an object is a named tuple, or a dataclass that compares by its fields."""
    cls = type(item)
    if issubclass(cls, list | dict | set):
        return False
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields") and not hasattr(item, "__dict__")
    return bool(getattr(getattr(cls, "__dataclass_params__", None), "eq", False))


def _fields(record: Any) -> list[str]:
    if hasattr(record, "__dict__"):
        return list(vars(record))
    return [name for name in record.__dataclass_fields__ if hasattr(record, name)]


def _contents(item: Any) -> Sequence[Any]:
    if type(item) is dict:
        return list(item.values())
    return item if isinstance(item, list | tuple) else [getattr(item, name) for name in _fields(item)]


def _remade(item: Any, contents: list[Any]) -> Any:
    if type(item) is dict:
        return dict(zip(item, contents, strict=True))
    if type(item) is list:
        return contents
    if isinstance(item, tuple):
        return tuple.__new__(type(item), contents)
    made = copy.copy(item)
    if made is item:
        raise TypeError("it cannot be copied")
    for name, content in zip(_fields(item), contents, strict=True):
        object.__setattr__(made, name, content)
    return made


def _rebuilt(value: Any, outer: set[int], copyable: set[int]) -> Any:
    """Copy the outer parts, and each later mention of the `copyable` members. This does not recurse."""
    met: set[int] = set()
    stack: list[tuple[Any, Iterator[Any], list[Any]]] = [(None, iter((value,)), [])]
    while True:
        whole, items, made = stack[-1]
        for item in items:
            if id(item) in outer:
                stack.append((item, iter(_contents(item)), []))
                break
            made.append(copy.deepcopy(item) if id(item) in met else item)
            if id(item) in copyable:
                met.add(id(item))
        else:
            stack.pop()
            if not stack:
                return made[0]
            stack[-1][2].append(_remade(whole, made))
