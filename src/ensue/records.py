"""What is known about a task's executions. `formats.codec` says how these records are stored.

Data that comes once for each path stays in plain dicts of strings, which are quick to store and to send:
`fingerprint.states` explains the values, and `observations` the keys.
"""

from enum import Enum
from typing import NamedTuple, NewType

from ensue.fingerprint import states
from ensue.reasons import Reason

Key = NewType("Key", str)  # A key names work; a digest names bytes.
Manifest = dict[str, str]  # All that is known about a task before it runs, by label.
Observed = dict[str, str]  # What each observation found, by its key.
States = dict[str, str]  # The state of each path.
Spans = tuple[tuple[int, int], ...]  # The offset and length of each of some parts of a file.

SMALL_VALUE = 2048  # Up to this many bytes, a value lives in its record.


class Outcome(Enum):
    EXECUTED = "executed"
    UP_TO_DATE = "up-to-date"
    FROM_CACHE = "from-cache"
    ACCEPTED = "accepted"  # Only in a record. A run reports it as up to date.
    FAILED = "failed"
    SKIPPED = "skipped"
    WOULD_RUN = "would-run"
    MAY_RUN = "may-run"


class Origin(NamedTuple):
    """The run that did the work."""

    run: str
    host: str
    time: str
    seconds: float


class Value(NamedTuple):
    """A stored result."""

    digest: str  # Of its type and content.
    blob: str  # The digest of its stored bytes.
    size: int
    data: bytes | None  # The stored bytes, if they are few.
    plain: bool  # Loading it can run no code.
    paths: tuple[str, ...] = ()
    refs: tuple[str, ...] = ()  # The project's classes and functions that it names.
    dynamic: bool = False  # It describes further tasks, which extend the graph.


class Entry(NamedTuple):
    """What one execution saw and made: all that is needed to stand in for another."""

    observed: Observed
    sets: tuple[str, ...]  # The digests of further observations, which many tasks have in common.
    outputs: States  # Declared outputs, the files in them, and by-products.
    value: Value | None
    origin: Origin
    log: str = ""  # The digest of what it printed.
    place: str = ""  # The project's absolute path, if the result depends on it.
    modes: dict[str, int] = {}  # Permissions, where they are not the usual ones.
    inline: dict[str, bytes] = {}  # Small files by digest; the others are blobs.
    unsigned: bool = False  # It came from a shared cache without a signature.
    # The digest of the set of all variables that it was given. Without one, those that count are in `observed`.
    environment: str = ""
    unread: tuple[str, ...] = ()  # Where there is no such set: variables that were set, and that it cannot have read.
    secrets: dict[str, str] = {}  # The state of each declared secret that it was given.
    probed: tuple[str, ...] = ()  # The by-products that it looked for before it made them.
    logs: tuple[str, ...] = ()  # The files to which it only appended.
    state: tuple[str, ...] = ()  # The folders of state that it marked as such by itself.
    amended: States = {}  # The files of other tasks that it changed, with their states before.
    temporary: tuple[str, ...] = ()  # The outputs whose bytes are not stored.
    on_kept_state: str = ""  # The state on which it went on from an earlier run, if so. It is then not shared.
    stderr: str = ""  # The digest of what it printed to standard error.
    commit: str = ""  # The Git commit that was checked out at its origin.
    left_outside: States = {}  # The undeclared files outside the project that it only wrote. They are not stored.
    # If it has `place` only as a precaution: the paths that have yet to be sought in its compressed parts.
    unsought_places: tuple[str, ...] = ()

    def files(self) -> set[str]:
        """Return the digests of all the files that are stored with it."""
        stored = [state for path, state in self.outputs.items() if path not in self.temporary]
        return {states.digest_in(state) for state in (*stored, self.log, self.stderr) if states.is_file(state)}


class Record(NamedTuple):
    """What history keeps about a task's last execution or restore in this project."""

    key: Key
    manifest: Manifest
    entry: Entry
    outcome: Outcome
    reasons: tuple[str, ...]  # As they were shown.
    due: Reason | None = None  # Why it must run again, whatever else holds.
    parent: str = ""  # The task that added it to the graph.
    note: str = ""  # For people: why it failed, or is not in the cache.
    files: str = ""  # For a task that takes `Changes`: the digest of the set of its input files.
    secret: bool = False  # Its result holds a secret.
    times: dict[str, int] = {}  # The modification time of each output file.
    earlier: dict[str, tuple[str, str]] = {}  # By-products of earlier runs: the state of each, and that run's key.
    precious: frozenset[str] = frozenset()  # The outputs that a person may have written, or that it moved in.
    overwritten: States = {}  # The user's files that it overwrote, as it left them.
    hide_first: tuple[str, ...] = ()  # Old folders of by-products whose mere presence has misled it.
    after: tuple[str, ...] = ()  # The tasks whose by-products it reads without depending on them.
    secrets_at: dict[str, Spans] = {}  # Where its files hold secrets, which are blanked if a file goes to the trash.


class Unfinished(NamedTuple):
    """What a task has left that no record accounts for: it is running, or it failed or was killed."""

    outputs: States = {}
    key: str = ""  # With `observed`: what the work rests on, if it can resume.
    observed: Observed = {}
    present: tuple[str, ...] | None = None  # For an untraced task: what was in its output folders when it began.
