"""Keeps a cache under its limit, by removing what was used least recently.

The file `usage` holds an estimate of the cache's size, so that a run with nothing to trim lists nothing. A killed run
never reports what it added, so a count is also due once a day.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ensue.fingerprint.files import digest_file
from ensue.formats import frames
from ensue.store import leases
from ensue.store.local import BLOCK, Store, on_disk

SHARDS = 256  # Each area has one folder for each first byte of a digest.
SAMPLE = 20_000  # files that any run may look at, in about a tenth of a second
_HOUR = 3600
_DAY = 24 * _HOUR
_LARGEST_USAGE_FILE = 1 << 14
_FRAME_HEADER = len(frames.header_for(()))


class CachedFile(NamedTuple):
    """A blob, or the entries of a key."""

    path: str
    shard: int
    size: int  # on the disk
    last_used: float


class Usage(NamedTuple):
    """The content of the file `usage`."""

    shard_sizes: list[int]  # as each shard was last counted
    added: int  # bytes added since the last count
    next_shard: int  # where the next count starts
    counted_at: float

    def total(self) -> int:
        return sum(self.shard_sizes) + self.added


class Tally(NamedTuple):
    """A number of files, and their size on the disk."""

    files: int
    size: int


def keep_bounded(store: Store) -> None:
    """Account for what this process added, and trim if need be. Never raises.

    Beyond a fixed sample, it looks only at as many files as it could take to make up for what was added.
    """
    added = store.added
    with contextlib.suppress(OSError):
        _clear_temporaries(store)
        with leases.locked(f"{store.folder}/usage", timeout=2) as descriptor:
            usage = _read_usage(descriptor)
            usage = usage._replace(added=usage.added + added)
            if usage.total() > store.limit or abs(time.time() - usage.counted_at) > _DAY:
                usage, _ = _count_and_trim(store, usage, most_files=SAMPLE + 4 * added // BLOCK)
            _write_usage(descriptor, usage)
            store.added -= added


def trim(store: Store) -> Tally:
    """Count every file, trim, and return what was removed. Raises OSError."""
    _clear_temporaries(store)
    with leases.locked(f"{store.folder}/usage") as descriptor:
        usage, removed = _count_and_trim(store, _read_usage(descriptor), most_files=float("inf"))
        _write_usage(descriptor, usage)
    return removed


def estimate(store: Store) -> int:
    """Return about how many bytes the cache holds, without listing it."""
    return store.added + _usage_from(frames.read(f"{store.folder}/usage")).total()


def tally(files: Iterable[CachedFile]) -> Tally:
    sizes = [file.size for file in files]
    return Tally(len(sizes), sum(sizes))


def listed(store: Store, area: str, shards: Iterable[int] = range(SHARDS)) -> Iterator[CachedFile]:
    """Yield the files of the area "blobs" or "keys"."""
    for shard in shards:
        for path, stat in _files_in(f"{store.folder}/{area}/{shard:02x}"):
            yield CachedFile(path, shard, on_disk(stat.st_size), stat.st_mtime)


def check(store: Store) -> tuple[int, list[str]]:
    """Read every file and remove what is damaged. Return how many were read, and the damaged ones. Raises OSError."""
    count = 0
    damaged = []
    for area, repair in (("blobs", _repair_blob), ("keys", _repair_key)):
        for file in listed(store, area):
            with contextlib.suppress(FileNotFoundError):
                if not file.path.endswith(".tmp") and repair(file.path):
                    damaged.append(file.path)
                count += 1
    return count, damaged


def _repair_blob(path: str) -> bool:
    """Remove a blob if it is damaged, and tell whether it was."""
    if digest_file(path) == os.path.basename(path):
        return False
    os.unlink(path)
    return True


def _repair_key(path: str) -> bool:
    """Drop the damaged entries of a key, and tell whether there were any."""
    with open(path, "rb") as file:
        data = file.read()
    entries, _ = frames.parse(data)
    # In a sound file, the frames follow each other without a gap up to its end.
    end = 0
    for _ in entries:
        body_size = int.from_bytes(data[end + 4 : end + 8], "little")
        end += _FRAME_HEADER + body_size
    if end == len(data):
        return False
    frames.replace(path, b"".join(map(frames.frame, entries)))
    return True


def _usage_from(found: list[tuple[list[int], int, int, float]]) -> Usage:
    if found:
        return Usage(*found[0])
    return Usage(shard_sizes=[0] * SHARDS, added=0, next_shard=0, counted_at=0.0)


def _read_usage(descriptor: int) -> Usage:
    found, _ = frames.parse(os.pread(descriptor, _LARGEST_USAGE_FILE, 0))
    return _usage_from(found)


def _write_usage(descriptor: int, usage: Usage) -> None:
    os.pwrite(descriptor, frames.frame(tuple(usage)), 0)


def _count_and_trim(store: Store, usage: Usage, most_files: float) -> tuple[Usage, Tally]:
    """Count shards until they have `most_files`, and remove their oldest files if the cache is over its limit."""
    sizes = [size + usage.added // SHARDS for size in usage.shard_sizes]
    files: list[CachedFile] = []
    counted = 0
    while counted < SHARDS and len(files) <= most_files:
        shard = (usage.next_shard + counted) % SHARDS
        found = [*listed(store, "blobs", [shard]), *listed(store, "keys", [shard])]
        sizes[shard] = tally(found).size
        files += found
        counted += 1
    removed = []
    if sum(sizes) > store.limit:
        # What is dated in the future was used before the clock was set back, so before all the rest.
        future = time.time() + _HOUR
        files.sort(key=lambda file: (file.last_used < future, file.last_used))
        if counted < SHARDS:
            # Names are digests, so shards are a fair sample: their oldest quarter is about that of the whole cache.
            files = files[: len(files) // 4 + 1]
        removed = _remove(store, files, sum(sizes) - store.limit)
    for file in removed:
        sizes[file.shard] -= file.size
    return Usage(sizes, 0, (usage.next_shard + counted) % SHARDS, time.time()), tally(removed)


def _remove(store: Store, oldest_first: list[CachedFile], excess: int) -> list[CachedFile]:
    """Free `excess` bytes, and up to a tenth of the limit more, so that the next run need not trim again."""
    removed = []
    freed = 0
    most_freed = excess + store.limit // 10
    with leases.held(store) as leased:
        for file in oldest_first:
            if freed >= excess and freed + file.size > most_freed:
                break
            if os.path.basename(file.path) in leased:
                continue
            with contextlib.suppress(OSError):
                # A client that was promised this file since it was listed may be about to ask for it.
                if os.stat(file.path).st_mtime == file.last_used:
                    os.unlink(file.path)
                    freed += file.size
                    removed.append(file)
    return removed


def _clear_temporaries(store: Store) -> None:
    """Remove what killed processes were writing."""
    for path, stat in islice(_files_in(f"{store.folder}/tmp"), 1000):
        if abs(time.time() - stat.st_mtime) > _HOUR:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _files_in(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file(follow_symlinks=False):
                    yield entry.path, entry.stat(follow_symlinks=False)
