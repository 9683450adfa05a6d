"""What counts of a live function or class, apart from the code that it runs."""

from __future__ import annotations

import dis
import itertools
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
_ANNOTATIONS = ("__annotations__", "__annotations_cache__", "__annotate_func__")


def cells_of(function: FunctionType) -> dict[str, Any]:
    """The variables that it closes over, but for those not yet set."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            cells[name] = cell.cell_contents
        except ValueError:
            continue
    cells.pop("__classdict__", None)  # Annotations look names up in their class, which counts by itself.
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
    """The attributes that count. Merely asking a class for its annotations may add some, which do not."""
    entries = vars(cls)
    skipped = {name for name in _ANNOTATIONS if not entries.get(name)}
    if annotator_of(cls):  # It counts as code.
        skipped.update(("__annotate_func__", "__annotations_cache__"))
    return [name for name in entries if name not in _DERIVED and name not in skipped]


def data_of_class(cls: type) -> list[object]:
    """The attributes that the class's author has filled, and not its metaclass or a decorator."""
    return [value for name, value in vars(cls).items() if not name.startswith("_") and type(value) in (list, dict)]


def annotator_of(subject: FunctionType | type) -> FunctionType | None:
    """From Python 3.14, the function that computes the annotations. It may fail, so it is never called here."""
    found = (
        vars(subject).get("__annotate_func__") if isinstance(subject, type) else getattr(subject, "__annotate__", None)
    )
    return found if type(found) is FunctionType else None


def texts_in(annotator: FunctionType, parameters: tuple[str, ...]) -> list[str]:
    """The annotations in quotes. The other strings in this code are the names of parameters and fields."""
    pairs = itertools.pairwise(dis.get_instructions(annotator))
    texts = [one.argval for one, after in pairs if one.opname == "LOAD_CONST" and after.opname != "STORE_SUBSCR"]
    return [text for text in texts if isinstance(text, str) and text not in (*parameters, "return")]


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
        text, arguments = getattr(item, "__forward_arg__", item), getattr(item, "__args__", None)
        if isinstance(text, str):
            texts.append(text)
        elif isinstance(arguments, tuple):
            items += arguments
    return texts


def texts_of_class(cls: type) -> list[str]:
    annotator = annotator_of(cls)
    if annotator is not None:
        return texts_in(annotator, ())
    return texts_of(vars(cls).get("__annotations__") or vars(cls).get("__annotations_cache__"))


def _is_method(name: str, value: object) -> bool:
    return name.startswith("__") or issubclass(type(value), FunctionType | property | staticmethod | classmethod)
