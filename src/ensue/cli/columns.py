"""The table of `ensue history`: filtering, sorting, and printing for a terminal or a spreadsheet."""

from __future__ import annotations

import csv
import sys
from typing import Any, NamedTuple

from ensue.errors import Mistake, suggestion
from ensue.provenance.answers import Row, flattened
from ensue.provenance.contents import word_of
from ensue.text import printable

_GROUPS = ("result", "arguments", "params")  # A short name is sought in these, in this order.
_ORDER = ("task", "run", "time", "commit", "params", "arguments", "result", "seconds")
_WIDEST_CELL = 60
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Line(NamedTuple):
    nested: Row
    flat: Row


class Table:
    def __init__(self, rows: list[Row]) -> None:
        self.rows = [Line(row, flattened(row)) for row in rows]
        names = dict.fromkeys(name for row in self.rows for name in row.flat)
        self.names = sorted(names, key=lambda name: _ORDER.index(name.partition(".")[0]))

    def column(self, word: str) -> str:
        """Return the column that a full or a short name means, such as `result.loss` or `loss`."""
        for name in (word, *(f"{group}.{word}" for group in _GROUPS)):
            if name in self.names:
                return name
        listed = f" It has: {', '.join(self.names)}."
        raise Mistake(f"this history has no column '{word}'.{suggestion(word, self.names) or listed}")

    def keep(self, word: str, wanted: str) -> None:
        name = self.column(word)
        self.rows = [row for row in self.rows if name in row.flat and _is_equal(row.flat[name], wanted)]

    def sort(self, word: str) -> None:
        name = self.column(word)
        self.rows.sort(key=lambda row: _rank(row.flat.get(name)))

    def flat(self, names: list[str]) -> list[Row]:
        return [{name: row.flat.get(name) for name in names or self.names} for row in self.rows]

    def telling(self) -> list[str]:
        """Return the columns worth a terminal's width: the run, the results, and whatever else varies, once."""
        chosen, seen = [], []
        for name in self.names if self.rows else ():
            cells = [row.flat.get(name) for row in self.rows]
            group, _, leaf = name.partition(".")
            varies = cells.count(cells[0]) < len(cells) or (len(cells) == 1 and group in _GROUPS)
            is_wanted = group in ("run", "result", "seconds") or (varies and group != "time")
            if is_wanted and (not leaf or (leaf, cells) not in seen):
                chosen.append(name)
                seen.append((leaf, cells))
        return chosen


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


def aligned(rows: list[Row]) -> list[str]:
    """Return the lines of a table, without its empty columns."""
    columns = []
    for name in rows[0] if rows else ():
        cells = [_cell(name, row[name]) for row in rows]
        if any(cells):
            width = max(map(len, [name, *cells]))
            columns.append([cell.ljust(width) for cell in (name, *cells)])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def write_csv(rows: list[Row], names: list[str]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_inert, names))
    writer.writerows(map(_inert, row.values()) for row in rows)


def _inert(item: Any) -> str:
    """A spreadsheet would take some texts for formulas. An apostrophe keeps them text."""
    if isinstance(item, str) and item.lstrip(" ").startswith(_FORMULA_STARTS):
        return "'" + item
    return "" if item is None else word_of(item)
