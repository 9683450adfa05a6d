"""The SQLite file that holds the record of runs: its tables, and how it is opened.

It uses a rollback journal, since a write-ahead log does not work on network file systems. Names and paths are stored as
bytes, since they need not be UTF-8.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Iterator

from ensue import paths
from ensue.errors import EnsueError
from ensue.provenance.journal import VERSION, check_version

FILE = paths.RUNS_DATABASE
_PATIENCE = 20  # Seconds to wait for another process.
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")  # The last is what a missing table gives.

_SCHEMA = """
-- The columns are the fields of `Run` in journal.py, and one more.
CREATE TABLE runs (
    id TEXT NOT NULL UNIQUE,
    time TEXT NOT NULL,
    host TEXT NOT NULL,
    git_commit TEXT,
    params TEXT NOT NULL,  -- JSON, as are targets and counts.
    targets TEXT NOT NULL,
    status TEXT NOT NULL,
    seconds REAL NOT NULL,
    counts TEXT NOT NULL,
    code TEXT NOT NULL,
    tasks TEXT NOT NULL,
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    expired INTEGER NOT NULL DEFAULT 0  -- The row stays only for the results that name it.
);
CREATE TABLE results (
    number INTEGER PRIMARY KEY,
    task BLOB NOT NULL,
    identity BLOB NOT NULL,  -- A digest of its key, what it read and what it made.
    first_run INTEGER NOT NULL,  -- The first run here that had it. The origin may lie elsewhere.
    origin_run TEXT NOT NULL,
    host TEXT NOT NULL,
    time TEXT NOT NULL,
    seconds REAL NOT NULL,
    git_commit TEXT,
    key TEXT NOT NULL,
    hidden INTEGER NOT NULL,
    details TEXT NOT NULL,  -- A JSON list of the fields of `Details` in model.py.
    value_blob TEXT,
    value_size INTEGER,
    value_data BLOB,  -- The stored bytes, if they are few.
    unsigned INTEGER NOT NULL,
    UNIQUE (task, identity)
);
-- A row holds for its task from `run` until just before `until`, so a task that stays up to date adds none.
CREATE TABLE outcomes (
    task BLOB NOT NULL,
    run INTEGER NOT NULL,
    until INTEGER,
    outcome TEXT NOT NULL,
    result INTEGER,
    error BLOB NOT NULL,
    PRIMARY KEY (task, run)
) WITHOUT ROWID;
CREATE INDEX outcomes_by_run ON outcomes (run);
CREATE TABLE outputs (
    result INTEGER NOT NULL,
    path BLOB NOT NULL,
    state BLOB NOT NULL,
    PRIMARY KEY (result, path)
) WITHOUT ROWID;
CREATE INDEX outputs_by_state ON outputs (state);
CREATE INDEX outputs_by_path ON outputs (path);
-- The texts of the source files that a result has read.
CREATE TABLE sources (result INTEGER NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (result, digest)) WITHOUT ROWID;
-- The token names the pin's list in the cache.
CREATE TABLE pins (name TEXT PRIMARY KEY, run INTEGER NOT NULL, token TEXT NOT NULL)
"""


class Damaged(EnsueError):
    """The file is not a sound database of runs."""


@contextlib.contextmanager
def opened(root: str, to_write: bool = False) -> Iterator[sqlite3.Connection]:
    """Give the database inside one transaction. To a reader, a missing one is empty."""
    path = os.path.join(root, FILE)
    try:
        is_empty = not to_write and not (os.path.exists(path) and os.path.getsize(path))
        connection = sqlite3.connect(":memory:" if is_empty else path, timeout=_PATIENCE, isolation_level=None)
        with contextlib.closing(connection):
            connection.execute("PRAGMA synchronous = OFF")  # The journal still undoes the writes of a killed process.
            connection.execute("BEGIN IMMEDIATE" if to_write else "BEGIN")
            _check_version(connection, path)
            yield connection
            connection.commit()
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "").startswith(_DAMAGE):
            raise Damaged(f"the record of runs in {path} is damaged ({error}); remove it to start a new one") from None
        raise EnsueError(f"the record of runs in {path} cannot be used: {error}") from None


def _check_version(connection: sqlite3.Connection, path: str) -> None:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version == 0:
        for statement in _SCHEMA.split(";\n"):
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {VERSION}")
    else:
        check_version(version, path)


@contextlib.contextmanager
def copied(root: str) -> Iterator[sqlite3.Connection]:
    """Give a temporary copy of the database, for someone who may not write to the project."""
    with contextlib.closing(sqlite3.connect("")) as copy:
        with opened(root) as connection:
            connection.commit()  # A database that has just been made cannot be copied before that.
            connection.backup(copy)
        yield copy


def set_aside(root: str) -> str:
    """Make way for a new database, and return where the damaged one is now."""
    path = os.path.join(root, FILE)
    os.replace(path, path + ".damaged")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path + "-journal")
    return FILE + ".damaged"
