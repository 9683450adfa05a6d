"""Rows of `.npy` and `.npz` files, read and written a few at a time."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ensue.errors import Mistake
from ensue.models.grid import Array

_BLOCK = 4 << 20
_UNREADABLE = (EOFError, ValueError, SyntaxError, RuntimeError, zipfile.BadZipFile, zlib.error, TokenError)


class Stored(NamedTuple):
    """An array that stays in its file. Mapping the file would do for `.npy` alone, and counts as memory in use."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"array '{self.member.removesuffix('.npy')}' of {self.path}" if self.member else str(self.path)

    def rows(self, count: int) -> Iterator[Array]:
        """Yield the array as `count` flat pieces: its rows, or the whole."""
        size = math.prod(self.shape) // count * self.dtype.itemsize
        with _opened(self.path, self.member) as file:
            if _header(file)[1]:
                yield from self._transposed(file, count)
                return
            for _ in range(count):
                if len(data := file.read(size)) < size:
                    raise EOFError("it ends early")
                yield np.frombuffer(data, self.dtype)

    def _transposed(self, file: IO[bytes], count: int) -> Iterator[Array]:
        """In Fortran order a row is spread over the whole file, so a block of rows is gathered from each column."""
        shape = self.shape[1:] if count > 1 else self.shape
        columns, item = math.prod(shape), self.dtype.itemsize
        step = max(64, _BLOCK // (columns * item))
        with tempfile.TemporaryFile() as seekable:
            shutil.copyfileobj(file, seekable)
            for first in range(0, count, step):
                block = bytearray()
                for column in range(columns):
                    seekable.seek((column * count + first) * item)
                    block += seekable.read(min(step, count - first) * item)
                rows = np.frombuffer(block, self.dtype).reshape((min(step, count - first), *shape), order="F")
                yield from (row.ravel() for row in rows)


class Held(NamedTuple):
    """An array that another task returned."""

    name: str
    values: Array
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"array '{self.name}'" if self.name else "the array of samples"

    def rows(self, count: int) -> Iterator[Array]:
        return iter(self.values.reshape(count, -1))


Rows = Stored | Held


def arrays_in(data: object) -> dict[str, Rows]:
    """Return the arrays of a file or a value by name; a lone one has the empty name."""
    if isinstance(data, str | Path):
        return _stored(Path(data))
    try:
        given = {str(name): np.asarray(one) for name, one in (data if isinstance(data, dict) else {"": data}).items()}
    except ValueError as error:
        raise Mistake(f"Samples must be a file, an array or a dict of arrays: {error}") from None
    return {name: Held(name, values, values.shape, values.dtype) for name, values in given.items()}


def _stored(path: Path) -> dict[str, Rows]:
    members: list[str | None] = [None]
    with _opened(path, None) as file:
        if file.read(2) == b"PK":
            members = [name for name in zipfile.ZipFile(file).namelist() if name.endswith(".npy")]
    found: dict[str, Rows] = {}
    for member in members:
        with _opened(path, member) as file:
            shape, _, dtype = _header(file)
        found[(member or "").removesuffix(".npy")] = Stored(path, member, shape, dtype)
    return found


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    try:
        if member is None:
            with path.open("rb") as file:
                yield file
        else:
            with zipfile.ZipFile(path) as archive, archive.open(member) as inner:
                yield inner
    except OSError as error:
        raise Mistake(f"Cannot read the samples {path}: {error.strerror}.") from None
    except _UNREADABLE as error:
        cause = "it is empty" if not path.stat().st_size else error
        raise Mistake(f"{path} is not a whole .npy or .npz file ({cause}). Save samples with numpy.savez.") from None


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


class Appender:
    """Writes a `.npy` file row by row. It holds no file open, since a dump has two for every layer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shape: tuple[int, ...] = ()

    def add(self, rows: Array) -> None:
        if self.shape and rows.shape[1:] != self.shape[1:]:
            raise Mistake(f"A tensor has shape {self.shape[1:]}, then {rows.shape[1:]}, so it makes no one array.")
        with self.path.open("r+b" if self.shape else "wb") as file:
            # NumPy pads the header so that the count of rows can grow in place.
            self.shape = (sum(self.shape[:1]) + len(rows), *rows.shape[1:])
            npy.write_array_header_1_0(file, {"descr": rows.dtype.str, "fortran_order": False, "shape": self.shape})
            file.seek(0, os.SEEK_END)
            file.write(rows.tobytes())
