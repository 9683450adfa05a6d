"""NumPy and JAX arrays as data: each is one blob, a whole `.npy` file."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ensue.values.kinds import exactly
from ensue.values.primitives import Blob

if TYPE_CHECKING:
    from ensue.values.primitives import Parts


def split(value: Any) -> Parts | None:
    cls = type(value)
    if cls is np.ndarray or cls is np.memmap:
        return _split_array(np.asarray(value))
    if cls is np.str_ or cls is np.bytes_:
        return "text", str.__str__(value) if cls is np.str_ else bytes(memoryview(value))
    if isinstance(value, np.generic):
        layout = _layout(value.dtype) if value.itemsize else None
        return ("scalar", layout, _without_padding(np.asarray(value)).tobytes()) if layout else None
    if isinstance(value, np.dtype):
        layout = _layout(value)
        return ("dtype", layout) if layout else None
    masked, jax = sys.modules.get("numpy.ma"), sys.modules.get("jax")
    if masked and cls is masked.MaskedArray and value.baseclass is np.ndarray:
        mask = None if value.mask is masked.nomask else np.asarray(value.mask)
        # Reading `fill_value` sets it, so it is read from a view.
        return "masked", value.data, mask, value.view().fill_value, bool(value.hardmask)
    if jax and isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return None  # NumPy has no such type.
        return _split_array(np.asarray(value))
    return None


def _split_array(array: Any) -> Parts | None:
    fortran = bool(array.flags.f_contiguous and not array.flags.c_contiguous)
    if array.dtype == object and array.dtype.metadata is None:
        return "objects", array.shape, fortran, array.ravel("F" if fortran else "C").tolist()
    layout = _layout(array.dtype)
    if layout is None or not array.itemsize:
        return None
    flat = _without_padding(array.T if fortran else array).reshape(-1)
    content = memoryview(flat.view(np.uint8)) if flat.nbytes else b""
    return "array", layout, array.shape, fortran, Blob(_npy_header(array, fortran), content)


def _npy_header(array: Any, fortran: bool) -> bytes:
    text = repr({"descr": _npy_descr(array.dtype), "fortran_order": fortran, "shape": array.shape}).encode()
    version, width = (1, 2) if text.isascii() and len(text) < 65_000 else (3, 4)
    text += b" " * (-(9 + width + len(text)) % 64) + b"\n"
    return b"\x93NUMPY" + bytes((version, 0)) + len(text).to_bytes(width, "little") + text


def _npy_descr(dtype: Any) -> Any:
    """Describe a dtype for a `.npy` header, as raw bytes if the format has no name for it."""
    raw = f"|V{dtype.itemsize}"
    if dtype.isbuiltin == 2:  # Another package defines it.
        return raw
    try:
        return dtype.descr if dtype.names else dtype.str
    except ValueError:  # Its fields overlap, or are out of order.
        return raw


def _without_padding(array: Any) -> Any:
    """Return the array in C order, with zeros in the bytes that hold nothing and may differ from run to run."""
    if array.dtype.names is None and array.dtype.char not in "gG":
        return np.ascontiguousarray(array)
    used = _used_bytes(array.dtype)
    if used.all():
        return np.ascontiguousarray(array)
    copy = np.array(array, order="C", ndmin=1)
    copy.reshape(-1).view(np.uint8).reshape(-1, len(used))[:, ~used] = 0
    return copy


def _used_bytes(dtype: Any) -> Any:
    if dtype.subdtype:
        return np.tile(_used_bytes(dtype.base), math.prod(dtype.shape))
    used = np.full(dtype.itemsize, dtype.names is None)
    for name in dtype.names or ():
        field, offset = dtype.fields[name][:2]
        used[offset : offset + field.itemsize] |= _used_bytes(field)
    if dtype.char in "gG" and dtype.isnative and np.finfo(dtype).nmant == 63:  # x86 keeps ten bytes in sixteen.
        used.reshape(-1, np.dtype("g").itemsize)[:, 10:] = False
    return used


def _layout(dtype: Any) -> Any:
    """Describe a dtype as data, or return None if it holds pointers or more than its layout."""
    if dtype.hasobject or dtype.metadata is not None:
        return None
    if dtype.subdtype:
        base = _layout(dtype.base)
        return ("repeated", base, dtype.shape) if base else None
    if dtype.names is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        layouts = [_layout(field[0]) for field in fields]
        if None in layouts or dtype.type is not np.void or any(len(field) > 2 for field in fields):
            return None
        return "fields", [*dtype.names], layouts, [field[1] for field in fields], dtype.itemsize, dtype.isalignedstruct
    if dtype.type.__module__ == "ml_dtypes":
        return ("ml_dtypes", dtype.name) if dtype.isnative else None
    return dtype.str if dtype.type.__module__ == "numpy" and dtype.kind in "biufcmMSUV" else None


def _dtype(layout: Any) -> Any:
    match layout:
        case str() if layout[1] in "biufcmMSUV" and "," not in layout:
            dtype = np.dtype(layout)
        case ("repeated", base, shape):
            dtype = np.dtype((_dtype(base), exactly(tuple, shape)))
        case ("fields", list(names), list(layouts), list(offsets), int(size), bool(aligned)):
            formats = [_dtype(field) for field in layouts]
            dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size}, align=aligned)
        case ("ml_dtypes", str(name)):
            import ml_dtypes

            dtype = np.dtype(vars(ml_dtypes)[name])
        case _:
            raise ValueError("an array has an unknown dtype")
    if dtype.hasobject:
        raise ValueError("an array's bytes would be taken for pointers")
    return dtype


def _array(layout: Any, shape: tuple[int, ...], fortran: bool, blob: memoryview) -> Any:
    dtype = _dtype(layout)
    size = math.prod(exactly(int, length) for length in exactly(tuple, shape)) * dtype.itemsize
    if not dtype.itemsize or not 0 <= size <= len(exactly(memoryview, blob)):
        raise ValueError("an array is larger than its bytes")
    content = np.frombuffer(blob, np.uint8)[len(blob) - size :]
    return np.ndarray(shape, dtype, content.copy() if blob.readonly else content, order="F" if fortran else "C")


def _objects(shape: tuple[int, ...], fortran: bool, items: list[object]) -> Any:
    flat = np.fromiter(exactly(list, items), object, len(items))
    return flat.reshape(exactly(tuple, shape), order="F" if fortran else "C")


def _masked(data: Any, mask: Any, fill: Any, hard: bool) -> Any:
    mask = np.ma.nomask if mask is None else exactly(np.ndarray, mask)
    array = np.ma.MaskedArray(exactly(np.ndarray, data), mask, hard_mask=hard, shrink=False)
    # The default is not always of the array's own type (999999 for int8), and setting it would make it so.
    if np.asarray(fill).dtype == array.dtype or array.dtype == object:
        array.fill_value = fill
    return array


JOINS: dict[str, Callable[..., Any]] = {
    "array": _array,
    "objects": _objects,
    "masked": _masked,
    "dtype": _dtype,
    "scalar": lambda layout, data: _array(layout, (), False, memoryview(data))[()],
    "text": lambda text: np.str_(text) if type(text) is str else np.bytes_(exactly(bytes, text)),
}
