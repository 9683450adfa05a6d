"""The shared cache, as a run sees it. Only `close` blocks, no future raises, and all trouble costs one warning.

Threads do the work, and write only into the local cache. They import nothing: the engine forks, and a module that a
thread was loading at that moment would stay locked in the child.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from ensue.errors import Mistake, missing_extra
from ensue.records import Entry, Value
from ensue.settings import Settings
from ensue.store import backends
from ensue.store.local import Store
from ensue.store.sizes import readable
from ensue.store.threads import TransferPool, after, ready

if TYPE_CHECKING:
    from ensue.store.schema import SharedEntry
    from ensue.store.transfer import Transfer

_EARLY_FILES, _EARLY_BYTES = 4, 2 << 20


class Remote:
    def __init__(self, settings: Settings, store: Store, warn: Callable[[str], None]) -> None:
        self._settings, self._store, self._warn = settings, store, warn
        self._down = TransferPool(settings.remote_timeout, self._cannot_read, awaited=True)
        self._up = TransferPool(settings.remote_timeout, self._cannot_push, awaited=False)
        self._transfer: Transfer | None = None
        self._connecting, self._warning, self._sharing = threading.Lock(), threading.Lock(), threading.RLock()
        self._started: dict[tuple[object, ...], Future[Any]] = {}
        self._sizes: dict[str, int] = {}  # as entries state them
        try:
            from ensue.store.transfer import Transfer

            backend = backends.connector(settings)
        except (Mistake, ModuleNotFoundError) as error:
            self._cannot_read(str(error if isinstance(error, Mistake) else missing_extra("remote", "it")), True)
            self._down.stop()
        self._connect: Callable[[], Transfer] = lambda: Transfer(
            backend(), store, settings.cache_secret, lambda why: self._cannot_read(why, False)
        )

    def entries(self, key: str) -> Future[list[Entry]]:
        """Find the key's entries, newest first, and put their sets of observations in the local cache."""
        found = self._down.run(lambda job: self._link().look_up(job, key))
        return after([found], lambda got: after([self._complete(*pair) for pair in enumerate(got[0] or ())], _present))

    def _complete(self, age: int, parcel: SharedEntry) -> Future[Entry | None]:
        for digest, size in parcel.sizes.items():
            self._sizes[digest] = max(size, self._sizes.get(digest, 0))
        sets = [self._once(self._down, "get_set", digest) for digest in parcel.entry.sets]
        small = len(parcel.sizes) <= _EARLY_FILES and sum(parcel.sizes.values()) <= _EARLY_BYTES
        if age == 0 and small and not all(one.done() for one in sets):
            self.fetch(parcel.entry)  # The newest entry is usually the one, and this saves it a round trip.
        return after(sets, lambda local: parcel.entry._replace(sets=tuple(local)) if all(local) else None)

    def fetch(self, entry: Entry) -> Future[bool]:
        """Bring the entry's outputs and log into the local cache, but not its value."""
        wanted = entry.files() - entry.inline.keys()
        return after([self._blob(digest, self._sizes.get(digest)) for digest in wanted], all)

    def fetch_value(self, value: Value) -> Future[bool]:
        """Bring a value into the local cache. Whoever loads an unsigned one must first see that it is plain data."""
        return after([self._blob(value.blob, value.size)] if value.data is None else [], all)

    def _blob(self, digest: str, size: int | None) -> Future[Any]:
        if self._store.has(digest):
            return ready(True)
        most = self._store.limit if size is None else size
        future = self._once(self._down, "get_blob", digest, most, size=1 if size is None else size)
        # Only those who ask meanwhile share it: the blob may be trimmed before the next one asks.
        future.add_done_callback(lambda _: self._started.pop(("get_blob", digest, most), None))
        return future

    def push(self, key: str, entry: Entry, replace: bool) -> None:
        """Share an entry, once all its files are there. `replace` sends even those that seem to be."""
        if entry.unsigned or self._up.stopped:
            return
        try:
            sizes = {one: os.stat(self._store.blob_path(one)).st_size for one in entry.files() - entry.inline.keys()}
        except OSError:  # trimmed meanwhile
            return
        blobs = sizes | ({entry.value.blob: entry.value.size} if entry.value and entry.value.data is None else {})
        sent = [self._once(self._up, "share_set", digest) for digest in entry.sets]
        for digest, size in blobs.items():
            sent.append(self._once(self._up, "put_blob", digest, size, replace, size=size))

        def publish(results: list[Any]) -> None:
            if all(results):
                shared = entry._replace(sets=tuple(results[: len(entry.sets)]))
                self._up.run(lambda job: self._link().publish(job, key, shared, sizes), size=1)

        after(sent, publish)

    def progress(self) -> str:
        words = []
        for verb, pool in (("downloading", self._down), ("uploading", self._up)):
            if sizes := pool.sizes():
                words.append(f"{verb} {len(sizes)} file{'s' * (len(sizes) > 1)}, {readable(sum(sizes))}")
        return "; ".join(words)

    def close(self, wait: bool = True, say: Callable[[str], object] = str) -> None:
        """Drop the downloads, and wait for the uploads for as long as they make headway. `say` hears the progress."""
        self._down.stop()
        sound = False
        try:
            if wait:
                pause = 2.0
                while not self._up.finish(pause):
                    say(self.progress())
                    pause = min(2 * pause, 60)
                sound = not self._up.stopped
        finally:
            self._up.stop()
            transfer, self._transfer = self._transfer, None
            if transfer:
                transfer.backend.close(self._settings.remote_timeout if sound else 0)

    def _once(self, pool: TransferPool, method: str, *arguments: object, size: int = 0) -> Future[Any]:
        """Call a method of Transfer on a thread, unless the same call has been made."""
        with self._sharing:
            if (future := self._started.get(call := (method, *arguments))) is None:
                future = pool.run(lambda job: getattr(self._link(), method)(job, *arguments), size)
                self._started[call] = future
            return future

    def _link(self) -> Transfer:
        with self._connecting:
            if self._transfer is None:
                self._transfer = self._connect()
            return self._transfer

    def _cannot_read(self, why: str, final: bool) -> None:
        self._complain("cannot read from", why, "the work is done here instead")
        if final:
            self._up.stop()  # or it would cost a second wait

    def _cannot_push(self, why: str, final: bool) -> None:
        self._complain("cannot push to", why, "some results are not shared")

    def _complain(self, what: str, why: str, outcome: str) -> None:
        if self._warning.acquire(blocking=False):
            where, why = backends.describe(self._settings), backends.scrub(why, self._settings)
            self._warn(f"{what} the shared cache {where} ({why}); {outcome}")


def _present(entries: list[Entry | None]) -> list[Entry]:
    return [entry for entry in entries if entry]
