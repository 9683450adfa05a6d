"""Tells a task that only read an SQLite database from one that wrote to it.

In a mirror, a task's connection is the only one. So closing it moves the journal's commits into the database, which
would not have happened on the caller's machine while another program has that open.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import tempfile

from ensue.cluster.protocol import Change
from ensue.fingerprint import states
from ensue.fingerprint.files import digest_file
from ensue.fingerprint.states import MISSING
from ensue.observe.view import side_file_state
from ensue.store.local import Store

_JOURNAL = "-wal"


def without_checkpoints(changes: dict[str, Change], store: Store) -> dict[str, Change]:
    """Leave out the databases, and their journals, that hold the same commits as before."""
    kept = dict(changes)
    for path, database in changes.items():
        journal = changes.get(path + _JOURNAL)
        if journal is None or side_file_state(path + _JOURNAL, journal.state) != MISSING:
            continue
        if _after_checkpoint(database.before, journal.before, store) == states.digest_in(database.state):
            del kept[path], kept[path + _JOURNAL]
    return kept


def _after_checkpoint(database: str, journal: str, store: Store) -> str:
    """Return the digest that a database has once its journal is applied; nothing if that cannot be done."""
    with tempfile.TemporaryDirectory(dir=store.folder) as folder:
        path = os.path.join(folder, "database")
        for target, state in ((path, database), (path + _JOURNAL, journal)):
            with open(target, "wb") as file:
                if not states.is_file(state) or not store.copy_out(states.digest_in(state), file.fileno()):
                    return ""
        try:
            with contextlib.closing(sqlite3.connect(path)) as connection:
                connection.execute("pragma wal_checkpoint(truncate)")
        except sqlite3.Error:
            return ""
        return digest_file(path)
