"""The URL paths that the server keeps files under, and what each kind of path says about its file."""

from __future__ import annotations

import enum
import re
from typing import NamedTuple

from ensue.serve.errors import Refused
from ensue.store.schema import PREFIX

_PATH = re.compile(r"(?:/[\w~-][\w.~-]*){2,32}", re.ASCII)
_ENSUE_PATH = re.compile(rf".*/{PREFIX}/(?P<area>blobs|keys)/[0-9a-f]{{2}}/[0-9a-f]{{64}}")


class Kind(enum.Enum):
    """What a file holds, as far as the server needs to know."""

    OPAQUE = enum.auto()
    ENSUE_BLOB = enum.auto()  # compressed bytes, named by their digest before compression
    BAZEL_BLOB = enum.auto()  # bytes named by their digest
    BAZEL_RESULT = enum.auto()  # an action's result, which names blobs


class Route(NamedTuple):
    """A path at which a file may be kept."""

    path: str
    namespace: str  # "ensue", "gradle" or "bazel"
    kind: Kind

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def route_of(path: str) -> Route:
    """Raises Refused for a path at which nothing may be kept."""
    if _PATH.fullmatch(path):
        parts = path.split("/")
        if parts[1] == "gradle":
            return Route(path, "gradle", Kind.OPAQUE)
        if parts[1] == "bazel":
            kinds = {"cas": Kind.BAZEL_BLOB, "ac": Kind.BAZEL_RESULT}
            return Route(path, "bazel", kinds.get(parts[-2], Kind.OPAQUE))
        match = _ENSUE_PATH.fullmatch(path)
        if match:
            return Route(path, "ensue", Kind.ENSUE_BLOB if match["area"] == "blobs" else Kind.OPAQUE)
    raise Refused(404, "Nothing is kept under such a path.")
