"""The table of `ensue history`: filtering, sorting, and printing for a terminal or a spreadsheet."""

from __future__ import annotations

import csv
import itertools
import math
import sys
from functools import cached_property
from types import NoneType
from typing import Any

from ensue.errors import Mistake, suggestion
from ensue.provenance.answers import Row, flattened
from ensue.provenance.contents import word_of
from ensue.text import printable

_GROUPS = ("result", "arguments", "params")  # A short name is sought in these, in this order.
_ORDER = ("task", "run", "time", "commit", "params", "arguments", "result", "seconds")
_WIDEST_CELL = 60
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Columns = dict[str, list[Any]]  # The cells under each name. None is an empty cell.


class Table:
    """It works a column at a time, which is several times as quick as a row at a time."""

    def __init__(self, rows: list[Row]) -> None:
        self._all = rows
        self._places = list(range(len(rows)))  # The rows that are shown, in their order.

    @property
    def rows(self) -> list[Row]:
        return [self._all[at] for at in self._places]

    @cached_property
    def _flat(self) -> list[Row]:
        return [flattened(row) for row in self._all]

    @cached_property
    def names(self) -> list[str]:
        names = dict.fromkeys(itertools.chain.from_iterable(self._flat))
        return sorted(names, key=lambda name: _ORDER.index(name.partition(".")[0]))

    def column(self, word: str) -> str:
        """Return the column that a full or a short name means, such as `result.loss` or `loss`."""
        for name in (word, *(f"{group}.{word}" for group in _GROUPS)):
            if name in self.names:
                return name
        listed = f" It has: {', '.join(self.names)}."
        raise Mistake(f"this history has no column '{word}'.{suggestion(word, self.names) or listed}")

    def keep(self, word: str, wanted: str) -> None:
        name, flat = self.column(word), self._flat
        self._places = [at for at in self._places if name in flat[at] and _is_equal(flat[at][name], wanted)]

    def sort(self, word: str) -> None:
        name, flat = self.column(word), self._flat
        self._places.sort(key=lambda at: _rank(flat[at].get(name)))

    def reverse(self) -> None:
        self._places.reverse()

    def _cells(self, name: str) -> list[Any]:
        flat = self._flat
        return [flat[at].get(name) for at in self._places]

    def columns(self, names: list[str]) -> Columns:
        return {name: self._cells(name) for name in names}

    def telling(self) -> Columns:
        """Return the columns worth a terminal's width: the run, the results, and whatever else varies, once."""
        chosen, seen = {}, []
        for name in self.names if self._places else ():
            cells = self._cells(name)
            group, _, leaf = name.partition(".")
            varies = cells.count(cells[0]) < len(cells) or (len(cells) == 1 and group in _GROUPS)
            is_wanted = group in ("run", "result", "seconds") or (varies and group != "time")
            if is_wanted and (not leaf or (leaf, cells) not in seen):
                chosen[name] = cells
                seen.append((leaf, cells))
        return chosen


def columns_of(rows: list[Row]) -> Columns:
    """There must be a row, and all must have the same names."""
    return {name: [row[name] for row in rows] for name in rows[0]}


def rows_of(columns: Columns) -> list[Row]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _is_equal(cell: Any, wanted: str) -> bool:
    if type(cell) in (int, float):
        try:
            return bool(cell == float(wanted)) or word_of(cell) == wanted
        except ValueError:
            return False
    return word_of(cell) == wanted


def _rank(cell: Any) -> tuple[int, Any]:
    """Numbers come first, then texts, then what is missing or NaN."""
    if cell is None or cell != cell:
        return 2, 0
    return (0, cell) if isinstance(cell, int | float) else (1, word_of(cell))


def _cell(name: str, item: Any) -> str:
    if item is None:
        return ""
    text = f"{item:.6g}" if isinstance(item, float) else printable(word_of(item))
    if name == "commit":
        return text[:8]
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 1] + "…"


def aligned(columns: Columns) -> list[str]:
    """Return the lines of a table, without its empty columns."""
    padded = []
    for name, items in columns.items():
        cells = [_cell(name, item) for item in items]
        if any(cells):
            width = max(map(len, [name, *cells]))
            padded.append([cell.ljust(width) for cell in (name, *cells)])
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]


def write_csv(columns: Columns) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_inert, columns))
    writer.writerows(zip(*map(_inert_column, columns.values()), strict=True))


def _inert_column(cells: list[Any]) -> list[Any]:
    """The writer of CSV needs no help with a column of finite numbers, or an empty one."""
    kinds = set(map(type, cells))
    if kinds <= {int, NoneType} or (kinds == {float} and all(map(math.isfinite, cells))):
        return cells
    return [_inert(cell) for cell in cells]


def _inert(item: Any) -> str:
    """A spreadsheet would take some texts for formulas. An apostrophe keeps them text."""
    if isinstance(item, str):
        return "'" + item if item.lstrip(" ").startswith(_FORMULA_STARTS) else item
    return "" if item is None else word_of(item)
