"""Keeps a cache under its limit, least recently used first.

`usage` holds an estimate, so that a run with nothing to trim lists nothing: the size of each of the 256 shards when it
was last counted, and what has been added since. A killed run never reports what it added, so a count is also due daily.
"""

from __future__ import annotations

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

SHARDS = 256
SAMPLE = 20_000  # files that any run may look at, in about a tenth of a second
_HOUR, _DAY = 3600, 86_400


class Item(NamedTuple):
    used: float
    size: int
    path: str
    shard: int


class Usage(NamedTuple):
    sizes: list[int]
    added: int
    cursor: int  # the shard at which the next count starts
    counted: float


class Tally(NamedTuple):
    files: int
    size: int


def keep_bounded(store: Store) -> None:
    """Account for what this process added, and trim if need be. Never raises.

    Beyond a fixed sample, it looks only at as many files as it could take to make up for what was added.
    """
    added = store.added
    with contextlib.suppress(OSError):
        _clear_temporaries(store)
        with leases.locked(f"{store.folder}/usage", patience=2) as record:
            usage = _read(record)
            usage = usage._replace(added=usage.added + added)
            if sum(usage.sizes) + usage.added > store.limit or abs(time.time() - usage.counted) > _DAY:
                usage = _trim(store, usage, SAMPLE + 4 * added // BLOCK)[0]
            _write(record, usage)
            store.added -= added


def trim(store: Store) -> Tally:
    """Count every file, trim, and return what was removed. Raises OSError."""
    _clear_temporaries(store)
    with leases.locked(f"{store.folder}/usage") as record:
        usage, removed = _trim(store, _read(record), float("inf"))
        _write(record, usage)
    return removed


def estimate(store: Store) -> int:
    """Return about how many bytes the cache holds, without listing it."""
    return store.added + sum(sum(sizes) + added for sizes, added, *_ in frames.read(f"{store.folder}/usage")[:1])


def tally(items: Iterable[Item]) -> Tally:
    sizes = [item.size for item in items]
    return Tally(len(sizes), sum(sizes))


def listed(store: Store, area: str, shards: Iterable[int] = range(SHARDS)) -> Iterator[Item]:
    now = time.time()
    for shard in shards:
        for path, stat in _files(f"{store.folder}/{area}/{shard:02x}"):
            # What is dated in the future was used before the clock was set back, so before all the rest.
            used = stat.st_mtime if stat.st_mtime < now + _HOUR else -1 / stat.st_mtime
            yield Item(used, on_disk(stat.st_size), path, shard)


def check(store: Store) -> tuple[int, list[str]]:
    """Read every file and remove what is damaged. Return how many were read, and the damaged ones. Raises OSError."""
    count, damaged = 0, []
    for area, mend in (("blobs", _mend_blob), ("keys", _mend_key)):
        for item in listed(store, area):
            with contextlib.suppress(FileNotFoundError):
                if not item.path.endswith(".tmp") and mend(item.path):
                    damaged.append(item.path)
                count += 1
    return count, damaged


def _mend_blob(path: str) -> bool:
    if damaged := digest_file(path) != os.path.basename(path):
        os.unlink(path)
    return damaged


def _mend_key(path: str) -> bool:
    with open(path, "rb") as file:
        data = file.read()
    found_frames, end = frames.parse(data)[0], 0
    for _ in found_frames:  # whole frames follow each other without a gap
        end += 12 + int.from_bytes(data[end + 4 : end + 8], "little")
    if damaged := end != len(data):
        frames.replace(path, b"".join(map(frames.frame, found_frames)))
    return damaged


def _read(record: int) -> Usage:
    found_frames = frames.parse(os.pread(record, 1 << 14, 0))[0]
    return Usage(*found_frames[0]) if found_frames else Usage([0] * SHARDS, 0, 0, 0.0)


def _write(record: int, usage: Usage) -> None:
    os.pwrite(record, frames.frame(tuple(usage)), 0)


def _trim(store: Store, usage: Usage, budget: float) -> tuple[Usage, Tally]:
    sizes = [size + usage.added // SHARDS for size in usage.sizes]
    items: list[Item] = []
    for step in range(SHARDS):
        shard = (usage.cursor + step) % SHARDS
        found = [*listed(store, "blobs", [shard]), *listed(store, "keys", [shard])]
        sizes[shard] = tally(found).size
        items += found
        if len(items) > budget:
            break
    removed = []
    if sum(sizes) > store.limit:
        items.sort()
        # Names are digests, so shards are a fair sample: their oldest quarter is about that of the whole cache.
        oldest = items if step == SHARDS - 1 else items[: len(items) // 4 + 1]
        removed = _remove(store, oldest, sum(sizes) - store.limit)
    for item in removed:
        sizes[item.shard] -= item.size
    return Usage(sizes, 0, (shard + 1) % SHARDS, time.time()), tally(removed)


def _remove(store: Store, oldest: list[Item], excess: int) -> list[Item]:
    removed = []
    slack = store.limit // 10  # freed as well, so that the next run need not trim again
    with leases.held(store) as held:
        for item in oldest:
            if excess <= 0 and item.size > slack + excess:
                break
            if os.path.basename(item.path) not in held:
                with contextlib.suppress(OSError):
                    os.unlink(item.path)
                    excess -= item.size
                    removed.append(item)
    return removed


def _clear_temporaries(store: Store) -> None:
    for path, stat in islice(_files(f"{store.folder}/tmp"), 1000):
        if abs(time.time() - stat.st_mtime) > _HOUR:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as found:
        for one in found:
            with contextlib.suppress(FileNotFoundError):
                if one.is_file(follow_symlinks=False):
                    yield one.path, one.stat(follow_symlinks=False)
