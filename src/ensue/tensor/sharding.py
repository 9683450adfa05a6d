"""The option `shard`: how a value is laid out over the devices at hand."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ensue.errors import EnsueError, Mistake
from ensue.tensor import trees

Shard = int | str | tuple[int, ...]


def checked(shard: Any) -> Shard:
    if type(shard) is int or (isinstance(shard, str) and shard == "replicate"):
        return shard
    if isinstance(shard, list | tuple) and shard and all(type(count) is int and count > 0 for count in shard):
        return tuple(shard)
    raise Mistake(
        f"the option shard is {shard!r}, but must be an axis to split such as 0, "
        "a number of pieces for each axis such as (2, 1), or 'replicate'"
    )


def layout(devices: Any, pieces: tuple[int, ...] = ()) -> NamedSharding:
    """Split each axis into that many pieces; with none, give every device all of it."""
    names = tuple(f"axis{number}" for number in range(len(pieces)))
    return NamedSharding(Mesh(np.reshape(devices, pieces or -1), names or ("all",)), PartitionSpec(*names))  # type: ignore[no-untyped-call]


def spread(value: Any, shard: Shard) -> Any:
    """Constrain each array of a traced value. XLA works out the layout of its neighbours."""
    devices = jax.devices()
    layouts = [layout(devices, _pieces(array.shape, shard, len(devices))) for array in trees.arrays(value)]
    return trees.filled(value, map(jax.lax.with_sharding_constraint, trees.arrays(value), layouts))


def _pieces(shape: tuple[int, ...], shard: Shard, count: int) -> tuple[int, ...]:
    if isinstance(shard, str) or not shape:
        return ()
    if isinstance(shard, int):
        if not -len(shape) <= shard < len(shape):
            raise EnsueError(f"shard={shard} names an axis that an array of shape {shape} lacks; choose another")
        pieces = (1,) * (shard % len(shape)) + (count,)
    elif len(shard) > len(shape):
        raise EnsueError(f"shard={shard} has more axes than an array of shape {shape}; give one count for each")
    elif math.prod(shard) != count:
        raise EnsueError(
            f"shard={shard} needs {math.prod(shard)} devices, but this machine has {count}; change the counts, "
            "or name an axis, as in shard=0, to use however many there are"
        )
    else:
        pieces = shard
    for axis, (length, parts) in enumerate(zip(shape, pieces, strict=False)):
        if length % parts:
            raise EnsueError(
                f"shard={shard} cannot split axis {axis} of shape {shape} evenly over {parts} devices; "
                f"pad it to a multiple of {parts}, or use shard='replicate'"
            )
    return pieces
