"""Moves one thing at a time between the local cache and a shared one, and checks what arrives. Every call blocks."""

from __future__ import annotations

import contextlib
import io
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from ensue.fingerprint.digest import blake3, of_bytes
from ensue.fingerprint.files import chunks
from ensue.formats import frames
from ensue.records import Entry
from ensue.store import compression, schema
from ensue.store.backends.base import ABSENT, Backend, Upload, Version
from ensue.store.errors import ConditionRefused, Unusable
from ensue.store.local import Store, encode_set
from ensue.store.threads import Job

_WORTH_ASKING = 256 << 10  # Below this, sending a blob costs no more than asking whether it is there.
_MOST_ATTEMPTS = 40  # to update an index that others are updating too
_MOST_WRITES = 3  # of an update that the server accepts but does not show
_MOST_NEEDLESS_REFUSALS = 3  # of an update whose condition held


class Index(NamedTuple):
    """What a shared cache holds under one key."""

    entries: list[schema.SignedEntry]  # newest first
    version: Version | None


class Transfer:
    """The operations on one shared cache. `on_damage` hears of entries and indexes that are skipped."""

    def __init__(self, backend: Backend, store: Store, secret: str, on_damage: Callable[[str], None]) -> None:
        self.backend = backend
        self._store = store
        self._secret = secret
        self._on_damage = on_damage
        self._damaged: set[str] = set()  # shared blobs that a push must send again
        self._shared_digests: dict[str, str] = {}  # of sets of observations, by their local digests
        self._conditions_work = True

    def look_up(self, job: Job, key: str) -> list[schema.SharedEntry]:
        """Return the key's entries that are well formed and, if there is a secret, signed with it."""
        found = [self._verify(key, signed) for signed in self._read_index(job, key).entries]
        return [shared for shared in found if shared]

    def get_set(self, job: Job, digest: str) -> str | None:
        """Download a set of observations, and return its local digest.

        A blob that is here already is no shortcut: it may have come as someone's output, and is not safe to unmarshal.
        """
        data = io.BytesIO()
        if not self._download(job, digest, schema.LARGEST, data.write):
            return None
        return self._store.put([encode_set(schema.unpack_set(data.getvalue()))])

    def get_blob(self, job: Job, digest: str, size: int) -> bool:
        """Download a blob of at most `size` bytes into the local cache."""
        if size > self._store.limit:
            return False
        temporary = self._store.temporary()
        descriptor = frames.create(temporary)
        try:
            found = self._download(job, digest, size, lambda data: frames.write_all(descriptor, data))
            if found:
                self._store.adopt(temporary, digest)
            return found
        finally:
            os.close(descriptor)
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def put_set(self, job: Job, local_digest: str) -> str | None:
        """Upload a set of observations, and return the digest of its shared form."""
        data = self._shared_set(local_digest)
        if data is None:
            return None
        digest = of_bytes(data)
        return digest if self._upload(job, digest, len(data), [data]) else None

    def put_blob(self, job: Job, digest: str, size: int, replace: bool) -> bool:
        """Upload a local blob. Unless `replace` is set, a large one that seems to be there is not sent again."""
        may_skip = size > _WORTH_ASKING and not replace and digest not in self._damaged
        if may_skip and self.backend.has(schema.name_of("blobs", digest)):
            return True
        return self._upload(job, digest, size, chunks(self._store.blob_path(digest)))

    def lacks(self, job: Job, key: str, entry: Entry) -> bool:
        """Tell whether the key's index has no usable entry for the same observations as this local one."""
        index = self._read_index(job, key)
        if not index.entries:
            return True
        for digest in entry.sets:
            if digest not in self._shared_digests:
                data = self._shared_set(digest)
                if data is None:
                    return False  # The set was trimmed here, so the entry could not be sent anyway.
                self._shared_digests[digest] = of_bytes(data)
        entry = entry._replace(sets=tuple(self._shared_digests[digest] for digest in entry.sets))
        case = schema.seal(key, schema.SharedEntry(entry, {}), self._secret).case
        return not any(signed.case == case and self._verify(key, signed) for signed in index.entries)

    def publish(self, job: Job, key: str, entry: Entry, sizes: dict[str, int]) -> None:
        """Add an entry to its key's index, and keep what others add meanwhile."""
        signed = schema.seal(key, schema.SharedEntry(entry, sizes), self._secret)
        writes = 0
        refused_versions: list[Version | None] = []
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            # Not every server honours conditions, so each write is read back.
            index = self._read_index(job, key)
            if index.entries[:1] == [signed] or writes == _MOST_WRITES:
                return
            if writes and any(other.case == signed.case for other in index.entries):
                return
            if refused_versions.count(index.version) >= _MOST_NEEDLESS_REFUSALS:
                # Nobody else has changed the index, so the server misreads the condition, as some S3 servers do.
                self._conditions_work = False
            if self._write_index(job, key, schema.pack_index(signed, index.entries), index.version):
                writes += 1
            else:
                refused_versions.append(index.version)
                time.sleep(random.uniform(0, 0.01 * attempt))
        raise Unusable("it kept refusing to update an entry")

    def _verify(self, key: str, signed: schema.SignedEntry) -> schema.SharedEntry | None:
        try:
            return schema.unseal(key, signed, self._secret)
        except Unusable as error:
            self._on_damage(str(error))
            return None

    def _shared_set(self, local_digest: str) -> bytes | None:
        observed = self._store.observations(local_digest)
        return None if observed is None else schema.pack_set(observed)

    def _read_index(self, job: Job, key: str) -> Index:
        """Download a key's index. One that is damaged counts as empty, so that the next push replaces it."""
        with self.backend.get(schema.name_of("keys", key)) as download:
            if download is None:
                return Index([], ABSENT)
            data = io.BytesIO()
            try:
                compression.decompress(_reported(job, download.pieces), schema.LARGEST, data.write)
                return Index(schema.unpack_index(data.getvalue()), download.version)
            except Unusable as error:
                self._on_damage(str(error))
                return Index([], download.version)

    def _write_index(self, job: Job, key: str, data: bytes, expected: Version | None) -> bool:
        name = schema.name_of("keys", key)
        compressed = io.BytesIO(b"".join(compression.compress([data], len(data))))
        if self._conditions_work:
            try:
                return self._send(job, name, compressed, expected)
            except ConditionRefused:
                self._conditions_work = False
        return self._send(job, name, compressed, None)

    def _download(self, job: Job, digest: str, limit: int, sink: Callable[[bytes], object]) -> bool:
        def write(data: bytes) -> None:
            job.report_progress(0)  # A few bytes may take long to decompress, and that is no stall.
            sink(data)

        with self.backend.get(schema.name_of("blobs", digest)) as download:
            if download is None:
                return False
            self._damaged.add(digest)  # It counts as damaged until it has been verified.
            if compression.decompress(_reported(job, download.pieces), limit, write) != digest:
                raise Unusable("it sent bytes that do not match their digest")
            self._damaged.discard(digest)
            return True

    def _upload(self, job: Job, digest: str, size: int, pieces: Iterable[bytes]) -> bool:
        hasher = blake3()

        def hashed() -> Iterator[bytes]:
            for data in _reported(job, pieces):
                hasher.update(data)
                yield data

        # It is compressed before anything is sent: proxies want a length, a retry wants the bytes again, and a damaged
        # blob must not leave.
        with self._scratch_file(size) as compressed:
            try:
                compressed.writelines(compression.compress(hashed(), size))
            except FileNotFoundError:  # The blob was trimmed meanwhile.
                return False
            if hasher.hexdigest() != digest:
                return False
            return self._send(job, schema.name_of("blobs", digest), compressed, None)

    def _scratch_file(self, size: int) -> IO[bytes]:
        if size <= _WORTH_ASKING:
            return io.BytesIO()
        folder = os.path.dirname(self._store.temporary())
        os.makedirs(folder, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)

    def _send(self, job: Job, name: str, file: IO[bytes], expected: Version | None) -> bool:
        upload = Upload(file, lambda count: job.report_sent(count, self.backend.buffer_size))
        return self.backend.put(name, upload, expected)


def _reported(job: Job, pieces: Iterable[bytes]) -> Iterator[bytes]:
    for data in pieces:
        job.report_progress(len(data))
        yield data
