"""The records that layers pass to each other. All are tuples of builtins, so that they are quick to store and send.

A *state* says what is at a path: MISSING, FOLDER, SPECIAL, "l:" and a link's target, or a file's digest, followed by
"x" if it is executable.

*Observations* map a one-letter kind plus a name to what was found:

    r PATH        read or executed          s PATH   examined or found missing    d PATH  folder listed
    m PATH/NAME   module sought in a folder p NAME   module sought on PYTHONPATH  v NAME  variable read
    w NAME        program sought on PATH    W NAME   the same, where its place matters too
    g PATTERNS    `glob` called             c REF    project code met in a value  h N:PATH  first N bytes read
    f cpu         the processor's features
"""

from __future__ import annotations

from typing import Any, NamedTuple

Manifest = dict[str, str]
Observed = dict[str, str]

SMALL_VALUE = 2048  # bytes; up to this, a value lives in its record


class Origin(NamedTuple):
    """The run that did the work."""

    run: str
    host: str
    time: str
    seconds: float


class Value(NamedTuple):
    """A stored result."""

    digest: str  # of its type and content
    blob: str  # of its stored bytes
    size: int
    data: bytes | None  # the stored bytes, if they are few
    plain: bool  # loading it can run no code
    paths: tuple[str, ...] = ()
    refs: tuple[str, ...] = ()  # the project's classes and functions that it names
    grows: bool = False  # it is an extension of the graph


class Entry(NamedTuple):
    """What one execution saw and made: all that is needed to stand in for another."""

    observed: Observed
    sets: tuple[str, ...]  # digests of further observations, which many tasks have in common
    outputs: dict[str, str]  # local path -> state
    value: Value | None
    origin: Origin
    log: str = ""  # digest of what it printed
    place: str = ""  # the project's absolute path, if an output contains it
    modes: dict[str, int] = {}  # permissions, where they are not the usual ones
    inline: dict[str, bytes] = {}  # small files by digest; the others are blobs
    unsigned: bool = False  # it came from a shared cache without a signature

    def files(self) -> set[str]:
        """Return the digests of the outputs and the log."""
        return {state[:64] for state in (*self.outputs.values(), self.log) if is_file(state)}

    def flat(self) -> tuple[Any, ...]:
        return (*self[:3], self.value and tuple(self.value), tuple(self.origin), *self[5:])


def entry_from(flat: tuple[Any, ...]) -> Entry:
    return Entry._make((*flat[:3], flat[3] and Value(*flat[3]), Origin(*flat[4]), *flat[5:]))


def is_file(state: str) -> bool:
    return len(state) >= 64 and state[1] != ":"


class Record(NamedTuple):
    """What history keeps about a task's last execution or restore in this project."""

    key: str
    manifest: Manifest
    entry: Entry
    outcome: str
    reasons: tuple[str, ...]
    due: str = ""  # why it must run again whatever else holds
    parent: str = ""  # the task that added it to the graph
    note: str = ""  # why it failed, or is not in the cache
    files: str = ""  # for a task that takes `Changes`: the digest of the set of its input files


class Spec(NamedTuple):
    """A declared task, as data."""

    name: str
    ident: str  # digest of the declaration, by which other tasks refer to it
    command: bool
    action: str | bytes  # a command's text; or a function's token, or its pickle
    tree: dict[str, Any]  # the arguments: see graph.arguments
    fixed: Manifest  # the part of the manifest that the declaration settles
    inputs: list[tuple[str, str]]  # leaf name, path
    outputs: list[tuple[str, str, bool, bool]]  # leaf name, path, is a folder, resumes
    variables: list[tuple[str, str, str | None, bool]]  # leaf name, variable, default, is secret
    needs: list[tuple[str, str]]  # leaf name, ident
    blobs: list[str]  # digests of the packed values in the tree
    refs: list[str]
    options: dict[str, Any]
    where: str  # file:line
