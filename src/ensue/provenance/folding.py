"""Moves the runs in the journal into the database. A fold that is killed is simply done again."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator

from ensue.provenance import database, journal
from ensue.provenance.journal import Ending, Journal
from ensue.provenance.writer import Writer


def fold(root: str, say: Callable[[str], None]) -> None:
    with Journal(root) as opened:
        endings = opened.endings()
        try:
            has_gap = _store(root, endings)
        except database.Damaged:
            say(f"the record of runs was damaged, and starts anew; it is now {database.set_aside(root)}")
            has_gap = _store(root, endings)
        opened.empty(has_gap or len(endings) != opened.head.count)


def fold_if_there(root: str) -> None:
    """For a process that starts after its run has ended, by when the user may have removed `.ensue`."""
    if journal.has_frames(root):
        fold(root, print)


def _store(root: str, endings: list[Ending]) -> bool:
    """Returns whether some run builds on one that is not on record."""
    with database.opened(root, to_write=True) as connection:
        writer = Writer(connection)
        writer.add(endings)
        # A run that is going on may count on texts that no row names yet.
        is_alone = all(run.status != journal.RUNNING for run in journal.unrecorded(root))
        if writer.has_forgotten and is_alone:
            writer.remove_unused_texts(root)
    return writer.has_gap


@contextlib.contextmanager
def up_to_date(root: str, to_write: bool) -> Iterator[sqlite3.Connection]:
    """Give the database, with every run that has ended."""
    has_frames = journal.has_frames(root)
    if has_frames and not to_write and not os.access(f"{root}/{journal.JOURNAL}", os.W_OK):
        with Journal(root, to_write=False) as opened, database.copied(root) as connection:
            Writer(connection).add(opened.endings())
            yield connection
        return
    if has_frames:
        fold(root, lambda text: print(f"ensue: {text}", file=sys.stderr))
    with database.opened(root, to_write) as connection:
        yield connection
