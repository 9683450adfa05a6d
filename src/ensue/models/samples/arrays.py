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
from ensue.models.grid import Array, Shape
from ensue.models.samples.source import Source

_BLOCK_BYTES = 4 << 20
_UNREADABLE = (EOFError, ValueError, SyntaxError, RuntimeError, zipfile.BadZipFile, zlib.error, TokenError)


class _Header(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: np.dtype[Any]


class StoredArray(Source):
    """An array that stays in its file. Mapping the file would do for `.npy` alone, and counts as memory in use."""

    def __init__(self, path: Path, member: str | None) -> None:
        self.path = path
        self.member = member
        with _opened(path, member) as file:
            header = _read_header(file)
        description = f"array '{member.removesuffix('.npy')}' of {path}" if member else str(path)
        super().__init__(description, header.shape, header.dtype)

    def rows(self, count: int) -> Iterator[Array]:
        size = math.prod(self.shape) // count * self.dtype.itemsize
        with _opened(self.path, self.member) as file:
            if _read_header(file).fortran_order:
                yield from self._transposed(file, count)
                return
            for _ in range(count):
                data = file.read(size)
                if len(data) < size:
                    raise EOFError("it ends early")
                yield np.frombuffer(data, self.dtype)

    def _transposed(self, file: IO[bytes], count: int) -> Iterator[Array]:
        """In Fortran order a row is spread over the whole file, so a block of rows is gathered from each column."""
        shape = self.shape[1:] if count > 1 else self.shape
        columns, item = math.prod(shape), self.dtype.itemsize
        step = max(64, _BLOCK_BYTES // (columns * item))
        with tempfile.TemporaryFile() as seekable:
            shutil.copyfileobj(file, seekable)
            for first in range(0, count, step):
                length = min(step, count - first)
                block = bytearray()
                for column in range(columns):
                    seekable.seek((column * count + first) * item)
                    block += seekable.read(length * item)
                for row in np.frombuffer(block, self.dtype).reshape((length, *shape), order="F"):
                    yield row.ravel()


class HeldArray(Source):
    """An array that another task returned."""

    def __init__(self, name: str, values: Array) -> None:
        super().__init__(f"array '{name}'" if name else "the array of samples", values.shape, values.dtype)
        self.values = values

    def rows(self, count: int) -> Iterator[Array]:
        return iter(self.values.reshape(count, -1))


class ArrayPerFile(Source):
    """One array from each of many files. This is how samples of different lengths are saved."""

    shapes_may_differ = True

    def __init__(self, folder: Path, files: list[Path], name: str) -> None:
        self.files = files
        self.name = name
        first = self._array(files[0])
        description = f"array '{name}' of the files in {folder}" if name else f"the arrays in {folder}"
        super().__init__(description, (len(files), *first.shape), first.dtype)

    def _array(self, file: Path) -> Source:
        found = in_file(file).get(self.name)
        if found is None:
            raise Mistake(f"{file} does not hold the same arrays as {self.files[0]}. Save every sample alike.")
        return found

    def rows(self, count: int) -> Iterator[Array]:
        for file in self.files:
            array = self._array(file)
            if array.dtype.kind not in "biuf" or 0 in array.shape:
                raise Mistake(f"{array} is empty or does not hold plain numbers. Mend or drop that file.")
            (whole,) = array.rows(1)
            yield whole.reshape(array.shape)

    def place(self, number: int) -> str:
        return str(self.files[number])


def in_value(data: object) -> dict[str, Source]:
    """Return the arrays of a value by name. A lone one has the empty name."""
    named = data if isinstance(data, dict) else {"": data}
    try:
        return {str(name): HeldArray(str(name), np.asarray(values)) for name, values in named.items()}
    except ValueError as error:
        raise Mistake(f"Samples must be a file, an array or a dict of arrays: {error}") from None


def in_file(path: Path) -> dict[str, Source]:
    """Return the arrays of a file by name. A lone one has the empty name."""
    with _opened(path, None) as file:
        if file.read(2) != b"PK":
            return {"": StoredArray(path, None)}
        members = [name for name in zipfile.ZipFile(file).namelist() if name.endswith(".npy")]
    return {member.removesuffix(".npy"): StoredArray(path, member) for member in members}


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
        raise Mistake(
            f"{path} is not a whole .npy or .npz file ({cause}). Save samples with numpy.savez, "
            "or give a .csv file, or a folder of images or WAV files."
        ) from None


def _read_header(file: IO[bytes]) -> _Header:
    if npy.read_magic(file) == (1, 0):
        return _Header(*npy.read_array_header_1_0(file))
    return _Header(*npy.read_array_header_2_0(file))


def check_row_shape(name: str, expected: Shape, rows: Array) -> None:
    if rows.shape[1:] != expected:
        raise Mistake(
            f"{name} has shape {expected} for one sample and {rows.shape[1:]} for another, so they make no one array. "
            "Give samples of one size."
        )


class Appender:
    """Writes a `.npy` file row by row. It holds no file open, since a dump has two for every layer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self.row_shape: Shape = ()

    def add(self, rows: Array) -> None:
        if self.count:
            check_row_shape(self.path.stem, self.row_shape, rows)
        with self.path.open("r+b" if self.count else "wb") as file:
            self.count += len(rows)
            self.row_shape = rows.shape[1:]
            # NumPy pads the header so that the count of rows can grow in place.
            header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (self.count, *self.row_shape)}
            npy.write_array_header_1_0(file, header)
            file.seek(0, os.SEEK_END)
            file.write(rows.tobytes())
