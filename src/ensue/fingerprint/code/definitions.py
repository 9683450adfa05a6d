"""What counts of a live function or class, apart from the code that it runs."""

from __future__ import annotations

from enum import Enum
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

SLOTS = (MemberDescriptorType, GetSetDescriptorType)
# Documentation, positions, and what Python or pydantic derives from the rest, often lazily or with addresses in it.
_DERIVED = {
    *("__doc__", "__module__", "__qualname__", "__firstlineno__", "__static_attributes__", "__dict__", "__weakref__"),
    *("__slotnames__", "_abc_impl", "__signature__", "__protocol_attrs__", "__non_callable_proto_members__"),
    *("_value2member_map_", "_unhashable_values_", "_unhashable_values_map_", "_hashable_values_"),
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
    *("__pydantic_parent_namespace__", "__pydantic_setattr_handlers__"),
}


def cells_of(function: FunctionType) -> dict[str, Any]:
    """The variables that it closes over, but for those not yet set."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            cells[name] = cell.cell_contents
        except ValueError:
            continue
    return cells


def state_of_function(function: FunctionType) -> list[object]:
    attributes = {name: value for name, value in vars(function).items() if name not in _DERIVED}
    return [function.__name__, function.__qualname__, function.__defaults__, function.__kwdefaults__, attributes]


def state_of_wrapper(function: FunctionType) -> list[object]:
    """For a function that a library made, whose code counts by the library's files."""
    if function.__code__.co_qualname.startswith("singledispatch."):  # Its cells hold caches.
        return [vars(function).get("registry")]
    return [*state_of_function(function), cells_of(function)]


def names_of(cls: type) -> list[str]:
    # Merely asking a class for its annotations gives it an empty dict of them.
    return [name for name, value in vars(cls).items() if name not in _DERIVED and (name != "__annotations__" or value)]


def state_of_class(cls: type) -> list[object]:
    entries = {name: vars(cls)[name] for name in names_of(cls)}
    for meta in type.mro(type(cls))[:-2]:  # One written in C, as msgspec's is, keeps settings outside the dictionary.
        slots = (name for name, value in vars(meta).items() if type(value) in SLOTS and name not in _DERIVED)
        entries.update({name: getattr(cls, name, None) for name in slots})
    if issubclass(cls, Enum):
        entries["members"] = [
            (name, {key: value for key, value in vars(member).items() if key not in _DERIVED})
            for name, member in cls.__members__.items()
        ]
    # Moving a method changes nothing, but the order of other attributes may be that of fields.
    methods = sorted(name for name, value in entries.items() if _is_method(name, value))
    return [type(cls), cls.__bases__, {name: entries.pop(name) for name in methods}, entries]


def texts_of(annotations: object) -> list[str]:
    """The annotations that are still text, as under `from __future__ import annotations`, or hold some."""
    texts = []
    items = [*annotations.values()] if isinstance(annotations, dict) else []
    for item in items:
        if isinstance(text := getattr(item, "__forward_arg__", item), str):
            texts.append(text)
        elif isinstance(arguments := getattr(item, "__args__", None), tuple):
            items += arguments
    return texts


def _is_method(name: str, value: object) -> bool:
    return name.startswith("__") or issubclass(type(value), FunctionType | property | staticmethod | classmethod)
