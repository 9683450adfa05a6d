"""Store a value that is not plain data. Its arrays and tables stay outside the pickle, and its sets are ordered."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ensue.errors import EnsueError, Unstorable
from ensue.values.encode import Encoder
from ensue.values.primitives import Blob


def dump(value: object, encoder: Encoder) -> tuple[bytes, dict[bytes, Blob]]:
    """Pickle a value that `encoder` has walked."""
    import cloudpickle  # type: ignore[import-untyped]

    blobs: dict[bytes, Blob] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> object:
            cls = type(item)
            if cls is Blob:
                blobs[item.digest] = item
                return item.digest
            if cls is set or cls is frozenset:  # The only hook that pickle calls for these.
                if id(item) not in encoder.orders:
                    encoder.encode(item)
                return sets.setdefault(id(item), len(sets)), cls is set, encoder.orders[id(item)]
            return None

        def reducer_override(self, item: Any) -> Any:
            known = encoder.reductions.get(id(item))
            if known is None:
                return super().reducer_override(item)
            return tuple(iter(part) if i in (3, 4) and part is not None else part for i, part in enumerate(known))

    sets: dict[int, int] = {}
    file = io.BytesIO()
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 4 * encoder.depth)
    try:
        Pickler(file, protocol=5).dump(value)
    except (EnsueError, MemoryError):
        raise
    except Exception as error:
        raise Unstorable(
            f"the {type(value).__qualname__} cannot be stored ({error}); use plain data, or write a file instead"
        ) from None
    finally:
        sys.setrecursionlimit(limit)
    return file.getvalue(), blobs


def restore(data: memoryview, piece: Callable[[bytes], memoryview]) -> Any:
    sets: dict[int, Any] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            if type(name) is bytes:
                return piece(name)
            number, mutable, members = name
            if number not in sets:
                sets[number] = (set if mutable else frozenset)(members)
            elif mutable and len(sets[number]) < len(members):  # It was first met from inside one of its members.
                sets[number].update(members)
            return sets[number]

    return Unpickler(io.BytesIO(data)).load()
