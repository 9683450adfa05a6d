"""Moves one thing at a time between the local cache and a shared one, and checks what arrives. Every call blocks."""

from __future__ import annotations

import contextlib
import io
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from ensue.fingerprint.digest import blake3, of_bytes
from ensue.fingerprint.files import chunks
from ensue.formats import frames
from ensue.records import Entry
from ensue.store import backends, packing, schema
from ensue.store.errors import Unusable
from ensue.store.local import Store, encode_set
from ensue.store.threads import Job

_WORTH_ASKING = 256 << 10  # below this, sending a blob costs no more than asking whether it is there
_CONTESTS = 40


class Transfer:
    def __init__(self, backend: backends.Backend, store: Store, secret: str, note: Callable[[str], None]) -> None:
        self.backend, self._store, self._secret, self._note = backend, store, secret, note
        self._damaged: set[str] = set()

    def look_up(self, job: Job, key: str) -> list[schema.SharedEntry]:
        parcels = []
        for sealed in self._index(job, key)[0]:
            try:
                parcels.append(schema.unseal(key, sealed, self._secret))
            except Unusable as error:
                self._note(str(error))
        return [parcel for parcel in parcels if parcel]

    def _index(self, job: Job, key: str) -> tuple[list[schema.SignedEntry], object]:
        with self.backend.get(schema.name_of("keys", key)) as found:
            if found is None:
                return [], None
            data = io.BytesIO()
            try:
                packing.inflate(_metered(job, found.pieces), schema.LARGEST, data.write)
                return schema.unpack_index(data.getvalue()), found.version
            except Unusable as error:
                self._note(str(error))
                return [], found.version

    def get_set(self, job: Job, digest: str) -> str | None:
        """Return the set's local digest.

        A blob that is here already is no shortcut: it may have come as someone's output, and is not safe to unmarshal.
        """
        data = io.BytesIO()
        if not self._get(job, digest, schema.LARGEST, data.write):
            return None
        local = encode_set(schema.unpack_set(data.getvalue()))
        return self._store.put([local])

    def get_blob(self, job: Job, digest: str, size: int) -> bool:
        if size > self._store.limit:
            return False
        descriptor = frames.create(temporary := self._store.temporary())
        try:
            if found := self._get(job, digest, size, lambda data: frames.write_all(descriptor, data)):
                self._store.adopt(temporary, digest)
            return found
        finally:
            os.close(descriptor)
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def _get(self, job: Job, digest: str, most: int, sink: Callable[[bytes], object]) -> bool:
        def alive(data: bytes) -> None:  # A few bytes may take long to inflate.
            job.moved(0)
            sink(data)

        with self.backend.get(schema.name_of("blobs", digest)) as found:
            if found is None:
                return False
            self._damaged.add(digest)  # until shown otherwise; a push then sends it again
            if packing.inflate(_metered(job, found.pieces), most, alive) != digest:
                raise Unusable("it sent bytes that do not match their digest")
            self._damaged.discard(digest)
            return True

    def share_set(self, job: Job, local: str) -> str | None:
        """Return the digest of the set's shared form."""
        if (observed := self._store.observations(local)) is None:
            return None
        data = schema.pack_set(observed)
        return digest if self.put_blob(job, digest := of_bytes(data), len(data), True, data) else None

    def put_blob(self, job: Job, digest: str, size: int, replace: bool, data: bytes | None = None) -> bool:
        name, hasher = schema.name_of("blobs", digest), blake3()
        if size > _WORTH_ASKING and not replace and digest not in self._damaged and self.backend.has(name):
            return True

        def source() -> Iterator[bytes]:
            for piece in chunks(self._store.blob_path(digest)) if data is None else [data]:
                hasher.update(piece)
                job.moved(len(piece))
                yield piece

        # Packed first: proxies want a length, a retry wants the bytes again, and a damaged blob must not leave.
        os.makedirs(folder := f"{self._store.folder}/tmp", exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) if size > _WORTH_ASKING else io.BytesIO() as packed:
            try:
                packed.writelines(packing.deflate(source(), size))
            except FileNotFoundError:  # trimmed meanwhile
                return False
            return hasher.hexdigest() == digest and self._put(job, name, packed, backends.ANY)

    def _put(self, job: Job, name: str, file: IO[bytes], expected: object) -> bool:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        return self.backend.put(name, backends.Upload(file, size, job.moved), expected)

    def publish(self, job: Job, key: str, entry: Entry, sizes: dict[str, int]) -> None:
        """Add an entry to its key's index, and keep what others add meanwhile."""
        sealed, writes = schema.seal(key, schema.SharedEntry(entry, sizes), self._secret), 0
        for contest in range(_CONTESTS):
            index, version = self._index(job, key)
            # Not every server honours conditions, so a write is read back. One that never shows is given up.
            if index[:1] == [sealed] or writes == 3 or (writes and any(one.case == sealed.case for one in index)):
                return
            data = schema.pack_index(sealed, index)
            if self._put(
                job, schema.name_of("keys", key), io.BytesIO(b"".join(packing.deflate([data], len(data)))), version
            ):
                writes += 1
            else:
                time.sleep(random.uniform(0, 0.01 * (contest + 1)))
        raise Unusable("it kept refusing to update an entry")


def _metered(job: Job, pieces: Iterable[bytes]) -> Iterator[bytes]:
    for data in pieces:
        job.moved(len(data))
        yield data
