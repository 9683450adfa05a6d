"""What a run writes about itself: a note while it lives, a frame in the journal at its end, and texts.

Importing SQLite and committing would cost a short run a tenth of its time, so `provenance.folding` moves the journal
into the database later. Every run with work imports this module, so it is kept small.
"""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ensue import paths
from ensue.errors import EnsueError
from ensue.fingerprint import states
from ensue.formats import frames
from ensue.records import States

VERSION = 1  # Of the journal and of the database.
JOURNAL = f"{paths.RUNS}/journal"
NOTES = f"{paths.RUNS}/begun"
TEXTS = f"{paths.RUNS}/texts"
RUNNING, CUT_SHORT = "running", "cut short"  # A run that ends by itself is ok, failed or interrupted.

_HEAD_SIZE = 256
_SOURCE_SUFFIXES = frozenset(
    "py pyx r rmd qmd jl m sh bash sql pl rb lua js ts awk do sas stan c h cc cpp hpp cu f90 go rs java scala".split()
)


class Run(NamedTuple):
    """The fields with defaults are not known until it ends."""

    id: str
    time: str
    host: str
    commit: str | None
    params: dict[str, Any]
    targets: list[str]
    status: str = RUNNING
    seconds: float = 0.0
    counts: dict[str, int] = {}  # How many tasks had each outcome.
    code: str = ""  # The digest of a text: the digest of each piece of its code, by name.
    tasks: str = ""  # The digest of a text: the names of its tasks.
    number: int = 0  # The database gives it, in the order in which runs ended.


class TaskRow(NamedTuple):
    """What came of one task. Without an origin, it has no result of its own."""

    name: str
    outcome: str
    error: str
    origin: tuple[Any, ...] = ()  # The fields of an `Origin`.
    commit: str = ""  # Of that origin.
    key: str = ""
    digest: str = ""  # Of its value; or else the key of the task whose outputs are its result.
    value: tuple[Any, ...] = ()  # The fields of a `StoredValue`.
    outputs: States = {}
    hidden: bool = False
    details: tuple[Any, ...] = ()  # The fields of `Details`.
    is_as_before: bool = False  # It has the result that it had in the run before, which is not repeated here.


class Head:
    """What the journal remembers of the last run, also once that is folded."""

    def __init__(self, scope: str = "", tasks: str = "", count: int = 0) -> None:
        self.scope = scope  # A digest of its plan and targets, if all its tasks have their results on record.
        self.tasks = tasks  # As `Run.tasks`.
        self.count = count  # How many runs have been appended since the journal was last folded.


class Ending:
    """One frame of the journal. All but the last batch of a large run come before it, in frames that it counts."""

    def __init__(self, run: Run, batches: Iterable[bytes], is_whole: bool, most_runs: int) -> None:
        self.run = run
        self.batches = batches  # Each is an encoded list of rows, so that few of them are in memory at a time.
        self.is_whole = is_whole  # If not, its other tasks stand as they did in the run before.
        self.most_runs = most_runs  # The bound that was set for the record.

    def rows(self) -> Iterator[TaskRow]:
        for batch in self.batches:
            yield from (TaskRow(*row) for row in marshal.loads(batch))


class Journal:
    """The open journal: a head of fixed size, then frames. Use it as a context manager."""

    def __init__(self, root: str, to_write: bool = True) -> None:
        """A writer has it to itself, and waits for that."""
        self._path = f"{root}/{JOURNAL}"
        if to_write:
            self._descriptor = frames.create(self._path, os.O_RDWR | os.O_CREAT)
        else:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
            self.head = self._read_head()
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> Journal:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def _read_head(self) -> Head:
        found, _ = frames.parse(os.pread(self._descriptor, _HEAD_SIZE, 0))
        if not found:
            return Head()
        version, *fields = found[0]
        check_version(version, self._path)
        return Head(*fields)

    def _write_head(self, head: Head) -> None:
        data = frames.frame((VERSION, head.scope, head.tasks, head.count))
        os.pwrite(self._descriptor, data.ljust(_HEAD_SIZE, b"\0"), 0)
        self.head = head

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def append(self, ending: Ending, scope: str) -> None:
        count = self.head.count + 1
        self._write_head(Head(count=count))  # If the frame is torn, the next run must not build on it.
        os.lseek(self._descriptor, 0, os.SEEK_END)
        last: list[bytes] = []
        earlier = 0
        for batch in ending.batches:
            if last:
                frames.write_all(self._descriptor, frames.frame((ending.run.id, last[0])))
                earlier += 1
            last = [batch]
        fields = tuple(ending.run), last, ending.is_whole, ending.most_runs, earlier
        frames.write_all(self._descriptor, frames.frame(fields))
        self._write_head(Head(scope, ending.run.tasks, count))

    def endings(self) -> list[Ending]:
        with open(self._path, "rb") as file:
            file.seek(_HEAD_SIZE)
            found, _ = frames.parse(file.read())
        endings: list[Ending] = []
        batches: dict[str, list[bytes]] = {}
        for frame in found:
            if len(frame) == 2:
                batches.setdefault(frame[0], []).append(frame[1])
                continue
            fields, last, is_whole, most_runs = frame[:4]
            count = frame[4] if len(frame) > 4 else 0
            run = Run(*fields)
            earlier = batches.pop(run.id, [])
            if len(earlier) == count:  # A run that has lost some of its rows is left out.
                endings.append(Ending(run, earlier + last, is_whole, most_runs))
        return endings

    def empty(self, has_gap: bool) -> None:
        """After a gap, the next run gives the results of all its tasks."""
        os.ftruncate(self._descriptor, _HEAD_SIZE)
        self._write_head(Head() if has_gap else Head(self.head.scope, self.head.tasks))


def has_frames(root: str) -> bool:
    try:
        return os.path.getsize(f"{root}/{JOURNAL}") > _HEAD_SIZE
    except FileNotFoundError:
        return False


def check_version(version: int, path: str) -> None:
    if version != VERSION:
        raise EnsueError(f"{path} has format {version}, and this Ensue reads format {VERSION}; upgrade Ensue")


def leave_note(run: Run) -> int:
    """Say that a run has begun. It counts as going on until the returned descriptor is closed."""
    descriptor = frames.create(f"{NOTES}/{run.id}")
    fcntl.flock(descriptor, fcntl.LOCK_EX)  # Readers ignore an empty note, so the lock comes first.
    frames.write_all(descriptor, frames.frame(tuple(run)))
    return descriptor


def remove_note(run: Run) -> None:
    with contextlib.suppress(OSError):
        os.unlink(f"{NOTES}/{run.id}")


def unrecorded(root: str = ".") -> list[Run]:
    """Return each run that has a note, oldest first. It is either running or cut short."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(os.listdir(f"{root}/{NOTES}")):
            path = f"{root}/{NOTES}/{name}"
            with contextlib.suppress(OSError):
                for fields in frames.read(path):
                    found.append(Run(*fields)._replace(status=RUNNING if _is_locked(path) else CUT_SHORT))
    return found


def _is_locked(path: str) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def sources_among(files: States) -> dict[str, str]:
    """Return the digest of each of these files whose text is kept, by its path."""
    return {
        path: states.digest_in(state)
        for path, state in files.items()
        if "." in path
        and path.rpartition(".")[2].lower() in _SOURCE_SUFFIXES
        and states.is_file(state)
        and paths.inside(path)
    }


def has_text(digest: str) -> bool:
    return os.access(f"{TEXTS}/{digest}", os.F_OK)


def keep_text(digest: str, text: bytes) -> None:
    frames.replace(f"{TEXTS}/{digest}", zlib.compress(text, 1))


def read_text(root: str, digest: str) -> bytes | None:
    try:
        with open(f"{root}/{TEXTS}/{digest}", "rb") as file:
            return zlib.decompress(file.read())
    except (OSError, zlib.error):
        return None


def read_code(root: str, digest: str) -> dict[str, str]:
    """Return what `Run.code` stands for."""
    text = read_text(root, digest)
    return dict(marshal.loads(text)) if text else {}
