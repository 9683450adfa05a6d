"""Where the values of one input come from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ensue.models.grid import Array, Shape


class Source(ABC):
    """An array that is read a row at a time, so that memory does not grow with the samples."""

    # With one file for each sample, rows keep their own shapes, and `shape` has that of the first.
    shapes_may_differ = False

    def __init__(self, description: str, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.description = description
        self.shape = shape
        self.dtype = dtype

    def __str__(self) -> str:
        return self.description

    @abstractmethod
    def rows(self, count: int) -> Iterator[Array]:
        """Yield the array in `count` pieces: its rows, or the whole. They may be flat unless `shapes_may_differ`."""

    def place(self, number: int) -> str:
        """Say where a sample is, for a message."""
        return f"In {self}, sample {number} (counted from 0)"


class FileSource(Source):
    """One file for each sample."""

    shapes_may_differ = True

    def __init__(self, description: str, files: list[Path]) -> None:
        self.files = files
        first = self._read(files[0])
        super().__init__(description, (len(files), *first.shape), first.dtype)

    def rows(self, count: int) -> Iterator[Array]:
        return map(self._read, self.files)

    def place(self, number: int) -> str:
        return str(self.files[number])

    @abstractmethod
    def _read(self, file: Path) -> Array:
        """Decode one file."""
