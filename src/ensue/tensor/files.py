"""Arrays in files: `.npy`, `.npz` and safetensors."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from ensue.errors import EnsueError, Mistake
from ensue.tensor import trees
from ensue.tensor.trees import Shape

SUFFIXES = (".npy", ".npz", ".safetensors")
SOLE_NAME = "arr_0"  # of an array that is saved by itself, as NumPy names it
_MAX_HEADER = 100_000_000  # safetensors' own limit
_SAFETENSORS_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "C64": np.dtype("c8"),
    **{f"{kind}{8 * size}": np.dtype(f"{kind.lower()}{size}") for kind in "IUF" for size in (2, 4, 8)},
    **{f"{kind}8": np.dtype(f"{kind.lower()}1") for kind in "IU"},
}

Head = Callable[[int], bytes]  # gives that many of a file's first bytes


def suffix_of(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise Mistake(
            f"{os.fspath(path)} is not a .npy, .npz or .safetensors file; read or write other formats in a task"
        )
    return suffix


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[str]:
    suffix = suffix_of(path)
    try:
        yield suffix
    except (ValueError, KeyError, TypeError, EOFError, SyntaxError, IsADirectoryError, zipfile.BadZipFile) as error:
        raise EnsueError(f"{path} cannot be read as {suffix} ({error}); write the file again") from None


def numeric(value: Any, what: str) -> Any:
    """Return an array, or anything that converts to one, in the machine's byte order."""
    array = np.asarray(value)
    return array.astype(_checked(array.dtype, what), copy=False)


def _checked(dtype: np.dtype[Any], what: str) -> np.dtype[Any]:
    if dtype.kind == "V" and not dtype.names and dtype.isbuiltin != 2:
        raise EnsueError(f"{what} holds raw bytes, as NumPy saves bfloat16; save such arrays as .safetensors")
    if not (dtype.kind == "b" or jnp.issubdtype(dtype, np.number)) or dtype.char in "gGm":
        raise EnsueError(f"{what} has the dtype {dtype}, which XLA lacks; turn it into plain numbers in a task")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def shapes(path: Path, head: Head) -> Any:
    """Return the outline of what `read` would give, without touching the data."""
    with _reading(path) as suffix:
        if suffix == ".npy":
            start = head(12)
            width = 2 if start[6:7] == b"\x01" else 4
            size = 8 + width + int.from_bytes(start[8 : 8 + width], "little")
            return _npy_shape(io.BytesIO(head(min(size, _MAX_HEADER))), str(path))
        if suffix == ".safetensors":
            return {name: shape for name, (shape, _) in _safetensors_index(head).items()}
        # A zip file's index is at its end, so all of this file counts for the plan.
        return _members(path, _npy_shape)


def read(path: Path) -> Any:
    """Return an array, or a dict of them. Except for `.npz` they are private maps of the file."""
    with _reading(path) as suffix:
        if suffix == ".npz":
            return _members(path, lambda file, what: numeric(npy.read_array(file, allow_pickle=False), what))
        if suffix == ".npy":
            with open(path, "rb") as file:
                _npy_shape(file, str(path))
            return numeric(npy.open_memmap(path, "c"), str(path))
        content = np.asarray(np.memmap(path, np.uint8, "c"))
        index = _safetensors_index(lambda size: content[:size].tobytes())
        return {name: content[span].view(one.dtype).reshape(one.shape) for name, (one, span) in index.items()}


def _npy_shape(file: IO[bytes], what: str) -> Shape:
    reader = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = reader(file)
    return Shape(shape, _checked(dtype, what))


def _members(path: Path, reader: Callable[[IO[bytes], str], Any]) -> dict[str, Any]:
    found = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                found[name.removesuffix(".npy")] = reader(file, f"{name} in {path}")
    return found


def _safetensors_index(head: Head) -> dict[str, tuple[Shape, slice]]:
    # The library cannot say what a file holds from its first bytes alone, and copies what it loads into NumPy.
    start = 8 + int.from_bytes(head(8), "little")
    if start > _MAX_HEADER:
        raise ValueError("its header is too long")
    index = {}
    for name, entry in sorted(dict(json.loads(head(start)[8:])).items()):
        if name != "__metadata__":
            shape = Shape(tuple(entry["shape"]), _SAFETENSORS_DTYPES[entry["dtype"]])
            first, last = entry["data_offsets"]
            if first < 0 or last - first != math.prod(shape.shape) * shape.dtype.itemsize:
                raise ValueError(f"the size of {name} does not fit its shape")
            index[name] = shape, slice(start + first, start + last)
    return index


def name_of(place: trees.Place) -> str:
    """Return the name under which a file holds the leaf at a place."""
    return trees.dotted(place) or SOLE_NAME


def stored_shape(array: Any) -> Shape:
    """Return the shape that a file holds an array in. Random keys are stored as their numbers."""
    if trees.is_key(array):
        array = jax.eval_shape(jax.random.key_data, *trees.abstract(array))
    return Shape(tuple(array.shape), array.dtype)


def contents(value: Any, path: Path) -> dict[str, Any]:
    """Return the arrays, or shapes, to write by name. Raises if this kind of file cannot hold them."""
    suffix = suffix_of(path)
    if isinstance(value, list) and suffix == ".npy" and not trees.arrays(value):
        value = np.asarray(value)
    found = trees.leaves(value, _is_data)
    if not found and trees.leaves(value, lambda leaf: leaf is not None):
        raise EnsueError(f"the value for {path} holds no arrays or numbers; write other things in a task")
    if suffix == ".npy" and list(found) != [()]:
        raise EnsueError(f"{path} holds one array, but the value has {len(found)} parts; save one, or use .npz")
    named = {}
    for place, leaf in found.items():
        name = name_of(place)
        if name in named or name == "__metadata__":
            raise EnsueError(f"two things in {path} would be named {name}; change a key of the value")
        named[name] = _stored_form(leaf, f"{trees.dotted(place) or 'the value'} for {path}")
        dtype = named[name].dtype
        if dtype not in _SAFETENSORS_DTYPES.values() and (suffix == ".safetensors" or dtype != np.complex128):
            raise EnsueError(f"{path} cannot hold the dtype {dtype}; convert the array in an op")
        if suffix != ".safetensors" and dtype.isbuiltin == 2:
            raise EnsueError(f"{path} would not keep the dtype {dtype}; save it as .safetensors")
    return named


def _is_data(leaf: Any) -> bool:
    """A model's activations and names are part of its code, and are not written. Anything else is, or is refused."""
    if isinstance(leaf, str | type | np.dtype | None):
        return False
    return not callable(leaf) or trees.hides_arrays(leaf)


def _stored_form(leaf: Any, what: str) -> Any:
    if type(leaf) is Shape:
        return stored_shape(leaf)
    if isinstance(leaf, jax.Array) and trees.is_key(leaf):
        leaf = jax.random.key_data(leaf)
    if not hasattr(type(leaf), "__array__") and trees.hides_arrays(leaf):
        raise EnsueError(f"{what} is a {type(leaf).__name__}, which hides its arrays; make it a dataclass or a pytree")
    return numeric(leaf, what)


def write(value: Any, path: Path) -> None:
    """Write a value so that equal values give equal bytes."""
    named, suffix = contents(value, path), suffix_of(path)
    with open(path, "wb") as file:
        if suffix == ".npy":
            npy.write_array(file, named[SOLE_NAME], allow_pickle=False)
        elif suffix == ".safetensors":
            _write_safetensors(named, file)
        else:
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in named.items():
                    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                        npy.write_array(member, array, allow_pickle=False)


def _write_safetensors(named: dict[str, Any], file: IO[bytes]) -> None:
    codes = {dtype: code for code, dtype in _SAFETENSORS_DTYPES.items()}
    ordered = sorted(named.items(), key=lambda pair: -pair[1].itemsize)  # so that each array is aligned
    index, at = {}, 0
    for name, array in ordered:
        index[name] = {"dtype": codes[array.dtype], "shape": array.shape, "data_offsets": [at, at + array.nbytes]}
        at += array.nbytes
    header = json.dumps(index, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % 64)  # XLA uses a map in place only at a multiple of 64
    file.write(len(header).to_bytes(8, "little") + header)
    for _, array in ordered:
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def as_input(value: Any) -> Any:
    """Return a task's result as ops see it: files of arrays are opened, and tables become arrays."""

    def convert(place: trees.Place, leaf: Any) -> Any:
        if isinstance(leaf, Path) and leaf.suffix.lower() in SUFFIXES:
            return read(leaf)
        if hasattr(type(leaf), "__array__") and not isinstance(leaf, str | bytes | jnp.ndarray):
            what = f"the {type(leaf).__name__} given to an op"
            return numeric(leaf, f"{what} as {trees.dotted(place)}" if place else what)
        return leaf

    return trees.mapped(convert, value)
