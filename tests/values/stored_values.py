"""What the tests of values have in common. Its classes can be imported, as a project's can."""

import dataclasses
import enum
from typing import NamedTuple

import pydantic

from ensue.values import digest_of, is_plain, pack, unpack


def stored(value):
    return b"".join(pack(value).chunks)


def round_trip(value, plain=True):
    """Store and restore a value, checking the laws that hold for every one."""
    packed = pack(value)
    data = b"".join(packed.chunks)
    assert packed.plain == is_plain(data) == plain
    back = unpack(data)
    assert packed.digest == digest_of(value) == digest_of(back)
    return back


@dataclasses.dataclass
class Box:
    content: object


@dataclasses.dataclass(frozen=True, slots=True)
class Tag:
    text: object


class Point(NamedTuple):
    x: object
    y: object


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Order(pydantic.BaseModel):
    number: int
    tags: set[str] = set()


class Node:
    def __init__(self, parent=None):
        self.parent = parent
        self.children = []
        if parent:
            parent.children.append(self)


class Bag(set):
    pass


def double(x):
    return 2 * x
