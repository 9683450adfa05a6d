"""The per-user cache. It takes no locks and never syncs: whatever is missing, torn or damaged is a miss.

    v1/blobs/ab/DIGEST   the bytes with that digest
    v1/keys/ab/KEY       frames of entries, oldest first

A file's mtime is its last use. Trimming relies on that.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import time
from collections.abc import Iterable

from ensue.fingerprint.digest import blake3, of_bytes
from ensue.fingerprint.files import chunks, digest_file
from ensue.formats import codec, frames
from ensue.records import Entry, Observed, Origin

INLINE = 2048  # a file up to this size lives in its entry: a file of its own would cost more than the task
ENTRIES_PER_KEY = 16
BLOCK = 4096
_HOLE = bytes(1 << 16)


def encode_set(observed: Observed) -> bytes:
    """Return the canonical bytes of a set of observations, whose digest names it."""
    return marshal.dumps(sorted(observed.items()), 2)


class Store:
    def __init__(self, folder: str, limit: int, grain: float = 0.1) -> None:
        self.folder = f"{folder}/v1"
        self.limit = limit
        self._grain = grain  # seconds within which a second use is not recorded
        self.known_sets: set[str] = set()  # The sets of observations that this process has seen to be stored.
        self.added = 0  # bytes of disk that this process has taken

    def blob_path(self, digest: str) -> str:
        return f"{self.folder}/blobs/{digest[:2]}/{digest}"

    def key_path(self, key: str) -> str:
        return f"{self.folder}/keys/{key[:2]}/{key}"

    def has(self, digest: str) -> bool:
        """Tell whether a blob is there, and count that as a use. Its bytes are checked when they are read."""
        try:
            self._use(path := self.blob_path(digest), os.stat(path))
        except OSError:
            return False
        return True

    def holds(self, digest: str) -> bool:
        """Tell whether a blob is there and whole. Ask this before deleting the only other copy."""
        try:
            return self.has(digest) and digest_file(self.blob_path(digest)) == digest
        except OSError:
            return False

    def _use(self, path: str, stat: os.stat_result) -> None:
        if abs(time.time() - stat.st_mtime) > self._grain:
            with contextlib.suppress(OSError):
                os.utime(path)

    def read(self, digest: str) -> bytes | None:
        try:
            data = b"".join(chunks(self.blob_path(digest)))
        except OSError:
            return None
        if of_bytes(data) != digest:
            self.discard(digest)
            return None
        return data

    def copy_out(self, digest: str, descriptor: int) -> bool:
        """Write a blob to an open file. Return False if it is missing or damaged; a failed write raises."""
        hasher, source = blake3(), chunks(self.blob_path(digest))
        while True:
            try:
                data = next(source, None)
            except OSError:
                return False
            if data is None:
                break
            hasher.update(data)
            write_sparsely(descriptor, data)
        if hasher.hexdigest() != digest:
            self.discard(digest)
            return False
        self.has(digest)
        return True

    def discard(self, digest: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.blob_path(digest))

    def put(self, pieces: Iterable[bytes], expected: str | None = None) -> str:
        """Store bytes and return their digest. Raises OSError, or ValueError if the digest is not the expected one."""
        temporary = self.temporary()
        descriptor, hasher = frames.create(temporary), blake3()
        try:
            _write_while_hashing(descriptor, pieces, hasher)
            digest = hasher.hexdigest()
            if expected not in (None, digest):
                raise ValueError("the bytes do not match their digest")
            self.adopt(temporary, digest)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise
        finally:
            os.close(descriptor)
        return digest

    def temporary(self) -> str:
        return f"{self.folder}/tmp/{os.urandom(8).hex()}"

    def adopt(self, path: str, digest: str) -> None:
        """Move a file of the same file system, whose digest is known, into the cache."""
        target = self.blob_path(digest)
        self.added += on_disk(os.stat(path).st_blocks * 512)
        try:
            os.replace(path, target)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(path, target)

    def move_in(self, path: str, digest: str) -> None:
        """The same from any file system."""
        try:
            self.adopt(path, digest)
        except OSError:
            self.put(chunks(path))
            os.unlink(path)

    def observations(self, digest: str) -> Observed | None:
        data = self.read(digest)
        return dict(marshal.loads(data)) if data and self.has(digest) else None

    def entries(self, key: str) -> list[Entry]:
        """Return what is known under a key, newest first. A later entry hides one that saw the same things."""
        try:
            descriptor = os.open(path := self.key_path(key), os.O_RDONLY)
        except OSError:
            return []
        try:
            self._use(path, stat := os.fstat(descriptor))
            found_frames = frames.parse(os.read(descriptor, stat.st_size))[0]
        except OSError:
            return []
        finally:
            os.close(descriptor)
        found: list[Entry] = []
        for entry in map(codec.decode_entry, reversed(found_frames)):
            if not any(_same_case(entry, newer) for newer in found):
                found.append(entry)
        return found

    def add(self, key: str, entry: Entry) -> None:
        """Record an entry whose blobs are already stored. Raises OSError."""
        data = frames.frame(codec.encode_entry(entry))
        descriptor = frames.create(self.key_path(key), frames.APPEND)
        try:
            frames.write_all(descriptor, data)
            size = os.lseek(descriptor, 0, os.SEEK_CUR)
        finally:
            os.close(descriptor)
        self.added += on_disk(len(data))
        if size > len(data) * 2 * ENTRIES_PER_KEY:
            kept = reversed(self.entries(key)[:ENTRIES_PER_KEY])
            frames.replace(self.key_path(key), b"".join(frames.frame(codec.encode_entry(one)) for one in kept))

    def recall(self, key: str) -> bytes | None:
        """Return what `remember` was given on this machine, if it is still there."""
        for entry in self.entries(key):
            digest = entry.outputs.get("data")
            if digest and not entry.unsigned:
                if digest in entry.inline:
                    return entry.inline[digest]
                return self.read(digest) if self.has(digest) else None
        return None

    def remember(self, key: str, data: bytes) -> None:
        """Keep bytes that can be worked out again. If they cannot be written, nothing is kept."""
        with contextlib.suppress(OSError):
            inline = {of_bytes(data): data} if len(data) <= INLINE else {}
            digest = of_bytes(data) if inline else self.put([data])
            self.add(key, Entry({}, (), {"data": digest}, None, Origin("", "", "", 0.0), inline=inline))


def write_sparsely(descriptor: int, data: bytes) -> None:
    """Write at the end of a file, and leave holes for long runs of zeros."""
    if len(data) < len(_HOLE):
        return frames.write_all(descriptor, data)
    view, written = memoryview(data), 0
    for start in range(0, len(data) - len(_HOLE) + 1, len(_HOLE)):
        if data.startswith(_HOLE, start):
            frames.write_all(descriptor, view[written:start])
            os.lseek(descriptor, len(_HOLE), os.SEEK_CUR)
            written = start + len(_HOLE)
    frames.write_all(descriptor, view[written:])
    if written == len(data):
        os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR))


def _write_while_hashing(descriptor: int, pieces: Iterable[bytes], hasher: blake3) -> None:
    source = iter(pieces)
    for count, data in enumerate(source):
        hasher.update(data)
        write_sparsely(descriptor, data)
        if count > 16:
            break
    else:
        return
    # Writing takes as long as reading and hashing together, so for a large file it gets a thread.
    from collections import deque
    from concurrent.futures import Future, ThreadPoolExecutor

    writes: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1) as writer:
        for data in source:
            writes.append(writer.submit(write_sparsely, descriptor, data))
            hasher.update(data)
            if len(writes) > 4:
                writes.popleft().result()
        for write in writes:
            write.result()


def _same_case(one: Entry, other: Entry) -> bool:
    return _case_of(one) == _case_of(other)


def _case_of(entry: Entry) -> tuple[object, ...]:
    """Return all that decides whether an entry fits."""
    return entry.observed, entry.sets, entry.place, entry.unsigned, entry.environment, entry.secrets, entry.amended


def on_disk(size: int) -> int:
    return max(1, -(-size // BLOCK)) * BLOCK
