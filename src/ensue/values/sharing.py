"""Which parts of a value are one mutable object, and not equal copies.

That matters to code that changes one mention of a part and reads another. Plain data is stored without sharing, and
`separate` removes it from other values where it can. Whatever is left is kept, since objects such as a graph or a model
with its optimizer rely on it, and so it counts in the digest.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from enum import Enum
from types import BuiltinFunctionType, GenericAlias, UnionType
from typing import Any

from ensue.values.encode import Encoder
from ensue.values.primitives import SCALARS

_IMMUTABLE = (str, bytes, int, float, slice, Enum, re.Pattern, BuiltinFunctionType, GenericAlias, UnionType)
# The objects of these packages cannot be changed, or, like loggers, are the same wherever they are loaded.
_IMMUTABLE_PACKAGES = ("pyarrow", "jax", "jaxlib", "fractions", "typing", "dataclasses", "logging")


class Mentions:
    """Numbers each mention of a mutable object in some values, and lists those that repeat an earlier one."""

    def __init__(self) -> None:
        self.first: dict[int, int] = {}  # By id: the number of its first mention.
        self.objects: list[Any] = []
        self.repeats: list[tuple[int, ...]] = []
        self.repeated: set[int] = set()  # The ids of the mutable objects among those.
        self._count = 0
        # For an immutable container, by id: the numbers of the mentions inside it, and itself to keep its id taken.
        self._spans: dict[int, tuple[int, int, object]] = {}

    def add(self, value: object, encoder: Encoder) -> None:
        """`encoder` must have walked the value, since it knows what the objects in it are made of."""
        stack: list[tuple[Iterator[Any], object, int]] = [(iter((value,)), None, 0)]
        while stack:
            for item in stack[-1][0]:
                if type(item) in SCALARS or self._is_repeat(item):
                    continue
                mutable, members = _inspect(item, encoder)
                if mutable:
                    self.first[id(item)] = self._count
                    self.objects.append(item)
                    self._count += 1
                if not SCALARS.keys() >= set(map(type, members)):
                    stack.append((iter(members), None if mutable else item, self._count))
                    break
            else:
                _, immutable, start = stack.pop()
                if immutable is not None:
                    self._spans[id(immutable)] = (start, self._count, immutable)

    def _is_repeat(self, item: object) -> bool:
        if id(item) in self.first:
            earlier: tuple[int, ...] = (self.first[id(item)],)
            self.repeated.add(id(item))
        elif id(item) in self._spans:
            earlier = self._spans[id(item)][:2]
            if earlier[0] == earlier[1]:  # There is nothing mutable in it.
                return True
        else:
            return False
        self.repeats.append((self._count, *earlier))
        self._count += 1
        return True


def _inspect(item: Any, encoder: Encoder) -> tuple[bool, Sequence[Any]]:
    """Return whether an object can be changed, and the objects that it holds."""
    cls = type(item)
    if cls is list or cls is tuple:
        return cls is list, item
    if cls is dict:
        return True, [*item, *item.values()]
    if cls is set or cls is frozenset:
        return cls is set, encoder.orders.get(id(item), ())
    if id(item) not in encoder.parts or cls is object or issubclass(cls, _IMMUTABLE):
        return False, ()
    if str(cls.__module__).partition(".")[0] in _IMMUTABLE_PACKAGES:
        return False, ()
    is_data, parts = encoder.parts[id(item)]
    if is_data:  # Of these, only arrays and tables cannot be hashed.
        return (True, parts) if cls.__hash__ is None and not cls.__name__.endswith("Index") else (False, ())
    if issubclass(cls, tuple) and not getattr(item, "__dict__", None):
        return False, tuple(item)
    if getattr(getattr(cls, "__dataclass_params__", None), "frozen", False):
        return False, [getattr(item, name, None) for name in cls.__dataclass_fields__]
    return True, parts
