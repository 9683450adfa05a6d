"""The shared cache, as a run sees it. Only `close` blocks, no future raises, and all trouble costs one warning.

Threads do the work, and write only into the local cache. They import nothing: the engine forks, and a module that a
thread was loading at that moment would stay locked in the child.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ensue.errors import Mistake, missing_extra
from ensue.records import Entry, Value
from ensue.settings import Settings
from ensue.store.backends import address
from ensue.store.futures import after, ready
from ensue.store.local import Store
from ensue.store.sizes import readable
from ensue.store.threads import TransferPool

if TYPE_CHECKING:  # These need the extra `remote`.
    from ensue.store.schema import SharedEntry
    from ensue.store.transfer import Transfer

T = TypeVar("T")

# The files of an entry this small are downloaded before the entry is known to match.
_PREFETCH_FILES = 4
_PREFETCH_BYTES = 2 << 20


class _Transfers(Generic[T]):
    """Remembers transfers of one kind, so that all who ask for the same one share it."""

    def __init__(self) -> None:
        self._futures: dict[Hashable, Future[T | None]] = {}
        self._lock = threading.RLock()  # Starting a transfer can fail others, whose callbacks come back here.

    def get_or_start(self, name: Hashable, start: Callable[[], Future[T | None]]) -> Future[T | None]:
        with self._lock:
            if name not in self._futures:
                self._futures[name] = start()
            return self._futures[name]

    def forget(self, name: Hashable) -> None:
        with self._lock:
            self._futures.pop(name, None)


class Remote:
    """One run's connection to the shared cache. It connects when it is first needed."""

    def __init__(self, settings: Settings, store: Store, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._store = store
        self._warn = warn
        self._first_warning = threading.Lock()  # The first thread to warn takes this, and keeps it.
        self._downloads = TransferPool(settings.remote_timeout, self._cannot_read, uploads=False)
        self._uploads = TransferPool(settings.remote_timeout, self._cannot_push, uploads=True)
        self._set_downloads: _Transfers[str] = _Transfers()
        self._blob_downloads: _Transfers[bool] = _Transfers()
        self._set_uploads: _Transfers[str] = _Transfers()
        self._blob_uploads: _Transfers[bool] = _Transfers()
        self._stated_sizes: dict[str, int] = {}  # of shared blobs, as their entries give them
        self._transfer: Transfer | None = None
        self._transfer_lock = threading.Lock()
        try:
            self._connect = self._load_libraries()
        except (Mistake, ModuleNotFoundError) as error:
            cause = error if isinstance(error, Mistake) else missing_extra("remote", "it")
            self._cannot_read(str(cause), True)
            self._downloads.stop()

    def entries(self, key: str) -> Future[list[Entry]]:
        """Find the key's entries, newest first, and put their sets of observations in the local cache."""

        def localise_all(results: list[list[SharedEntry] | None]) -> Future[list[Entry]]:
            found = results[0] or []
            futures = [self._localise(shared, is_newest=age == 0) for age, shared in enumerate(found)]
            return after(futures, lambda entries: [entry for entry in entries if entry])

        lookup = self._downloads.run(lambda job: self._connected().look_up(job, key))
        return after([lookup], localise_all)

    def peek(self, key: str) -> Future[list[Entry]]:
        """Find the key's entries in one request, and download nothing that they name. They cannot be restored."""
        lookup = self._downloads.run(lambda job: self._connected().look_up(job, key))
        return after([lookup], lambda results: [shared.entry for shared in results[0] or []])

    def fetch(self, entry: Entry) -> Future[bool]:
        """Bring the entry's outputs and log into the local cache, but not its value."""
        wanted = entry.files() - entry.inline.keys()
        return after([self._get_blob(digest, self._stated_sizes.get(digest)) for digest in wanted], all)

    def fetch_value(self, value: Value) -> Future[bool]:
        """Bring a value into the local cache. Whoever loads an unsigned one must first see that it is plain data."""
        if value.data is not None:
            return ready(True)
        return after([self._get_blob(value.blob, value.size)], all)

    def push(self, key: str, entry: Entry, replace: bool) -> None:
        """Share a local entry, once all its files are there. `replace` sends even those that seem to be."""
        if entry.unsigned or self._uploads.stopped:
            return
        try:
            file_sizes = {digest: self._local_size(digest) for digest in entry.files() - entry.inline.keys()}
            blob_sizes = dict(file_sizes)
            if entry.value and entry.value.data is None:
                blob_sizes[entry.value.blob] = self._local_size(entry.value.blob)
        except OSError:  # A file was trimmed meanwhile, or was never downloaded.
            return
        sets = [self._put_set(digest) for digest in entry.sets]
        blobs = [self._put_blob(digest, size, replace) for digest, size in blob_sizes.items()]

        def publish(results: list[Any]) -> None:
            if all(results):
                shared = entry._replace(sets=tuple(results[: len(sets)]))
                # Its size is not known yet. One byte makes it count as a file in `progress`.
                self._uploads.run(lambda job: self._connected().publish(job, key, shared, file_sizes), size=1)

        uploads: list[Future[Any]] = [*sets, *blobs]
        after(uploads, publish)

    def push_if_absent(self, key: str, entry: Entry) -> None:
        """Share an entry from an earlier run, unless the shared cache has one for the same observations.

        Where it has, this costs one request. That entry stays even if its outputs differ from ours, so a machine that
        is up to date with a wrong result cannot undo what `--force` mended, and two machines never take turns.
        """
        if entry.unsigned:
            return

        def push_if_lacking(results: list[bool | None]) -> None:
            if results[0]:
                self.push(key, entry, replace=False)

        after([self._uploads.run(lambda job: self._connected().lacks(job, key, entry))], push_if_lacking)

    def progress(self) -> str:
        """Describe the transfers that are queued or under way."""
        parts = []
        for verb, pool in (("downloading", self._downloads), ("uploading", self._uploads)):
            sizes = pool.sizes()
            if sizes:
                noun = "file" if len(sizes) == 1 else "files"
                parts.append(f"{verb} {len(sizes)} {noun}, {readable(sum(sizes))}")
        return "; ".join(parts)

    def close(self, wait: bool = True, say: Callable[[str], object] | None = None) -> None:
        """Drop the downloads, and wait for the uploads for as long as they make progress, which `say` is told."""
        self._downloads.stop()
        finished = False
        try:
            if wait:
                pause = 2.0
                while not self._uploads.finish(pause):
                    progress = self.progress()
                    if say and progress:
                        say(progress)
                    pause = min(2 * pause, 60)
                finished = not self._uploads.stopped
        finally:
            self._uploads.stop()
            transfer = self._transfer
            self._transfer = None
            if transfer:
                transfer.backend.close(self._settings.remote_timeout if finished else 0)

    def _localise(self, shared: SharedEntry, is_newest: bool) -> Future[Entry | None]:
        """Download an entry's sets of observations, and give the entry with their local digests."""
        for digest, size in shared.sizes.items():
            self._stated_sizes[digest] = max(size, self._stated_sizes.get(digest, 0))
        sets = [self._get_set(digest) for digest in shared.entry.sets]
        is_small = len(shared.sizes) <= _PREFETCH_FILES and sum(shared.sizes.values()) <= _PREFETCH_BYTES
        if is_newest and is_small and not all(future.done() for future in sets):
            self.fetch(shared.entry)  # The newest entry is usually the one, and this saves it a round trip.

        def with_local_sets(digests: list[Any]) -> Entry | None:
            return shared.entry._replace(sets=tuple(digests)) if all(digests) else None

        return after(sets, with_local_sets)

    def _get_set(self, digest: str) -> Future[str | None]:
        def start() -> Future[str | None]:
            return self._downloads.run(lambda job: self._connected().get_set(job, digest))

        return self._set_downloads.get_or_start(digest, start)

    def _get_blob(self, digest: str, size: int | None) -> Future[bool | None]:
        if self._store.has(digest):
            return ready(True)
        limit = self._store.limit if size is None else size

        def start() -> Future[bool | None]:
            return self._downloads.run(lambda job: self._connected().get_blob(job, digest, limit), size or 1)

        future = self._blob_downloads.get_or_start((digest, limit), start)
        # Only those who ask meanwhile share it, because the blob may be trimmed before the next one asks.
        future.add_done_callback(lambda _: self._blob_downloads.forget((digest, limit)))
        return future

    def _put_set(self, digest: str) -> Future[str | None]:
        def start() -> Future[str | None]:
            return self._uploads.run(lambda job: self._connected().put_set(job, digest))

        return self._set_uploads.get_or_start(digest, start)

    def _put_blob(self, digest: str, size: int, replace: bool) -> Future[bool | None]:
        def start() -> Future[bool | None]:
            return self._uploads.run(lambda job: self._connected().put_blob(job, digest, size, replace), size)

        return self._blob_uploads.get_or_start((digest, replace), start)

    def _local_size(self, digest: str) -> int:
        return os.stat(self._store.blob_path(digest)).st_size

    def _load_libraries(self) -> Callable[[], Transfer]:
        """Import all that the threads will need, and return what connects."""
        from ensue.store.transfer import Transfer

        connect_backend = address.connector(self._settings)

        def on_damage(cause: str) -> None:
            self._cannot_read(cause, False)

        return lambda: Transfer(connect_backend(), self._store, self._settings.cache_secret, on_damage)

    def _connected(self) -> Transfer:
        with self._transfer_lock:
            if self._transfer is None:
                self._transfer = self._connect()
            return self._transfer

    def _cannot_read(self, cause: str, gave_up: bool) -> None:
        self._warn_once("cannot read from", cause, "the work is done here instead")
        if gave_up:
            self._uploads.stop()  # Otherwise the same fault would cost a second wait.

    def _cannot_push(self, cause: str, gave_up: bool) -> None:
        self._warn_once("cannot push to", cause, "some results are not shared")

    def _warn_once(self, failure: str, cause: str, outcome: str) -> None:
        if self._first_warning.acquire(blocking=False):
            where = address.describe(self._settings)
            self._warn(f"{failure} the shared cache {where} ({address.scrub(cause, self._settings)}); {outcome}")
