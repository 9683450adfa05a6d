"""A CSV file as samples: one line for each, with the values of the model's inputs in its columns."""

from __future__ import annotations

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ensue.errors import Mistake, suggestion
from ensue.models.grid import Array
from ensue.models.model import FREE, Model
from ensue.models.samples.source import Source

_DELIMITERS = "\t;|, "
_LINES_INSPECTED = 100
_NAMES_SHOWN = 12
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class _Line(NamedTuple):
    number: int
    cells: list[str]


class Table:
    """The layout of a CSV file: its delimiter, its header, and where its values start."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.delimiter = max(_DELIMITERS, key=self._count_numbers)
        lines = list(islice(self._lines(self.delimiter), _LINES_INSPECTED))
        if not any(map(_has_numbers, lines)):
            raise Mistake(f"There are no samples in {path}: no line of it holds numbers.")
        self.width = Counter(len(line.cells) for line in lines if _has_numbers(line)).most_common(1)[0][0]
        self.header: list[str] = []
        self.warnings: list[str] = []
        self.first_line = self._find_header(lines)

    def lines(self) -> Iterator[_Line]:
        """Yield the lines that hold samples."""
        return (line for line in self._lines(self.delimiter) if line.number >= self.first_line)

    def _lines(self, delimiter: str) -> Iterator[_Line]:
        """Yield the lines that are neither blank nor comments, without empty cells at their ends."""
        try:
            with self.path.open("rb") as raw:
                encoding = json.detect_encoding(raw.read(4))
            with self.path.open(encoding=encoding, errors="replace", newline="") as file:
                reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
                for row in reader:
                    cells = [cell.strip() for cell in row]
                    while cells and not cells[-1]:
                        cells.pop()
                    if cells and not cells[0].startswith("# "):
                        yield _Line(reader.line_num, cells)
        except OSError as error:
            raise Mistake(f"Cannot read the samples {self.path}: {error.strerror}.") from None
        except csv.Error as error:
            raise Mistake(f"{self.path} is not a CSV file: {error}.") from None

    def _count_numbers(self, delimiter: str) -> tuple[bool, int]:
        """Score a delimiter: the right one splits the file into whole numbers, and leaves no other between them."""
        try:
            cells = [cell for line in islice(self._lines(delimiter), _LINES_INSPECTED) for cell in line.cells]
        except Mistake:
            return False, 0
        numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
        joined = [cell for cell in cells if re.search(r"\d\s*[\t;|]\s*[-+]?\d", cell)]
        # "1,5" is one number beside semicolons or tabs. In a file with nothing else it is two.
        return not joined, len(numbers)

    def _find_header(self, lines: list[_Line]) -> int:
        """Set the header, if there is one, and return the number of the first line of values."""
        for place, line in enumerate(lines):
            names = line.cells[1:] if line.cells[0] == "" else line.cells
            if len(names) > 2 and names == [str(number) for number in range(len(names))] and not self.header:
                self.header = line.cells
                self.warnings.append(f"Line {line.number} of {self.path} counts up from 0, and is taken as the header.")
            elif _has_numbers(line) and (self.header or not self._is_title(line, lines[place + 1 :])):
                return line.number
            elif len(line.cells) >= self.width:
                self.header = line.cells
        raise Mistake(f"There are no samples in {self.path}: it has only a header.")

    def _is_title(self, line: _Line, following: list[_Line]) -> bool:
        """A line above the header may hold a number too, such as a year."""
        has_text = not all(map(_NUMBER.fullmatch, filter(None, line.cells)))
        return has_text and any(len(one.cells) >= self.width and not _has_numbers(one) for one in following[:5])

    def column_name(self, place: int) -> str:
        if place < len(self.header) and self.header[place]:
            return self.header[place]
        return str(place + 1)

    def find(self, name: str) -> list[int]:
        """Return the places of a column given by name or by number from 1, or of a range FIRST:LAST of columns."""
        places = [place for place, own in enumerate(self.header) if own.casefold() == name.casefold()]
        if len(places) > 1:
            raise Mistake(f"{self.path} has {len(places)} columns named '{name}'. Give the number of one.")
        if places:
            return places
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return [int(name) - 1]
        first, colon, last = name.partition(":")
        if colon:
            return list(range(self.find(first)[0], self.find(last)[-1] + 1))
        raise Mistake(f"{self.path} has no column '{name}'.{suggestion(name, self.header)}")

    def value_columns(self) -> list[int]:
        """Return all columns but the unnamed first one, in which pandas and R write the row's number."""
        start = 1 if self.header[:1] == [""] else 0
        return list(range(start, self.width))


class Columns(Source):
    """Some columns of a table, as the values of one input."""

    def __init__(self, table: Table, places: list[int], shape: tuple[int, ...]) -> None:
        self.table = table
        self.places = places
        count, self.has_decimal_commas = self._survey()
        super().__init__(str(table.path), (count, *shape), np.dtype(np.float64))

    def rows(self, count: int) -> Iterator[Array]:
        for line in self.table.lines():
            yield np.array([self._number(line, place) for place in self.places])

    def place(self, number: int) -> str:
        return f"In {self}, line {next(islice(self.table.lines(), number, None)).number}"

    def _survey(self) -> tuple[int, bool]:
        """Count the samples, and say whether some value shows that commas are decimal marks, not thousands."""
        count, has_decimal_commas = 0, False
        for line in self.table.lines():
            count += 1
            if len(line.cells) > max(self.table.width, len(self.table.header)):
                raise Mistake(
                    f"In {self.table.path}, line {line.number} has {len(line.cells)} values, and most have "
                    f"{self.table.width}. Mend or drop that line."
                )
            for place in self.places:
                cell = _cell(line, place)
                if "," in cell and _NUMBER.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell):
                    has_decimal_commas = True
        if _TOTAL.fullmatch(line.cells[0]):
            raise Mistake(f"In {self.table.path}, line {line.number} is a total, and not a sample. Drop that line.")
        return count, has_decimal_commas

    def _number(self, line: _Line, place: int) -> float:
        cell = _cell(line, place).replace("\N{MINUS SIGN}", "-")
        if cell.lower() in ("true", "false"):
            return float(cell.lower() == "true")
        if not cell:
            fault = "is empty"
        elif not _NUMBER.fullmatch(cell):
            fault = f"holds '{cell}', which is not a plain number"
        elif ("." if self.has_decimal_commas else ",") in cell:
            fault = f"holds '{cell}', where it is unclear whether the mark is for decimals or for thousands"
        else:
            return float(cell.replace(",", "."))
        raise Mistake(
            f"In {self.table.path}, line {line.number}, column {self.table.column_name(place)} {fault}. "
            "Write numbers like 1234.5, or choose other columns with --columns."
        )


def sources(table: Table, model: Model, chosen: tuple[str, ...]) -> list[Source]:
    """Share the columns out among the inputs. Several inputs each take the column of their name."""
    if len(model.inputs) > 1 and not chosen:
        return [Columns(table, table.find(_name_in(table, model, index)), ()) for index in model.inputs]
    places = [place for name in chosen for place in table.find(name)] or table.value_columns()
    shapes = [_sample_shape(model, index) for index in model.inputs]
    if len(shapes) == 1 and shapes[0] is None:
        return [Columns(table, places, (len(places),))]
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        raise Mistake(
            f"{model.title} has several inputs and free axes, so {table.path} cannot be shared out among them."
        )
    sizes = [int(np.prod(shape)) for shape in known]
    if sum(sizes) != len(places):
        names = ", ".join(map(table.column_name, places[:_NAMES_SHOWN])) + (", …" if len(places) > _NAMES_SHOWN else "")
        raise Mistake(
            f"{model.title} takes {sum(sizes)} values for each sample, but {table.path} gives {len(places)} columns "
            f"({names}). Choose them with --columns, by name or as a range such as 2:{sum(sizes) + 1}."
        )
    starts = np.cumsum([0, *sizes])
    return [Columns(table, places[starts[place] : starts[place + 1]], shape) for place, shape in enumerate(known)]


def _name_in(table: Table, model: Model, index: int) -> str:
    header = [name.casefold() for name in table.header]
    for name in model.aliases(index):
        if name.casefold() in header:
            return name
    raise Mistake(
        f"{table.path} has no column for input '{model.label(index)}' of {model.title}. "
        "Name a column after each input, or give --columns in the order of the inputs."
    )


def _sample_shape(model: Model, index: int) -> tuple[int, ...] | None:
    """Return the shape of one sample, or None if an axis of it is free."""
    shape = model.tensors[index].shape
    if shape is None:
        return None
    if len(shape) > 1 or shape == (FREE,):
        shape = shape[1:]
    return None if FREE in shape else shape


def _cell(line: _Line, place: int) -> str:
    return line.cells[place] if place < len(line.cells) else ""


def _has_numbers(line: _Line) -> bool:
    return any(map(_NUMBER.fullmatch, line.cells))
