"""Puts what a task made into the cache, and finds values again."""

from __future__ import annotations

import contextlib
import os
import stat as modes
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from ensue import paths
from ensue.engine.world import World
from ensue.fingerprint.digest import blake3, of_bytes
from ensue.fingerprint.files import FOLDER, MISSING, chunks, file_state, is_young
from ensue.formats import frames
from ensue.records import SMALL_VALUE, Entry, Value, is_file
from ensue.settings import Settings
from ensue.store.local import INLINE, Store, encode_set

VALUES = f"{paths.STATE}/values"
HOLDS_SECRET = "its result contains a secret"
_MOST_INLINE = 32


class Bundle:
    """The outputs of one execution, as they are read."""

    def __init__(self, root: str, secrets: list[str], refusal: str) -> None:
        self.outputs: dict[str, str] = {}
        self.modes: dict[str, int] = {}
        self.inline: dict[str, bytes] = {}
        self.refusal = refusal  # why it is not to be stored
        self.placed = self.secret = False
        self._root = os.fsencode(root)
        self._secrets = [os.fsencode(secret) for secret in secrets if secret]

    def scan(self, data: bytes) -> None:
        self.placed = self.placed or self._root in data
        if any(secret in data for secret in self._secrets):
            self.secret, self.refusal = True, HOLDS_SECRET

    def scanned(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        tail, overlap = b"", max(map(len, [self._root, *self._secrets]))
        for data in pieces:
            self.scan(tail + data[:overlap])
            self.scan(data)
            tail = data[-overlap:]
            yield data

    @property
    def has_secrets(self) -> bool:
        return bool(self._secrets)


class Results:
    def __init__(self, world: World, store: Store, settings: Settings, warn: Callable[[str], None]) -> None:
        self._world, self._files, self._store, self._settings, self._warn = world, world.files, store, settings, warn
        self._stored_sets: set[str] = set()
        self._plain: dict[str, bool] = {}
        self._warned = self.kept_here = False
        self._umask = os.umask(0)
        os.umask(self._umask)

    @cached_property
    def remote(self) -> Any:
        from ensue.store.remote import Remote

        return Remote(self._settings, self._store, self._warn)

    def _cannot_store(self, bundle: Bundle, error: OSError) -> None:
        bundle.refusal = f"the cache could not take it: {error.strerror}"
        if not self._warned:
            self._warn(
                f"cannot write to the cache in {self._settings.cache_dir}: {error.strerror}; results stay here only"
            )
        self._warned = True

    def add_output(self, bundle: Bundle, path: str) -> None:
        """Hash an output, and store it in the same pass."""
        try:
            stat = os.lstat(path)
        except OSError:
            return
        if modes.S_ISREG(stat.st_mode) and not (self._files.by_mtime and self._files.by_mtime(path)):
            young = is_young(stat)
            with contextlib.suppress(PermissionError):
                self._files.learn(
                    path, stat, file_state(self.add_file(bundle, path, stat.st_size), stat.st_mode), young
                )
        state = self._files.state(path)
        if state == MISSING:
            return
        bundle.outputs[path] = state
        if state[:2] == "l:":
            bundle.scan(os.fsencode(state))
        elif not is_file(state) and state != FOLDER:
            bundle.refusal = bundle.refusal or f"{path} is not compared by content"
        elif (mode := stat.st_mode & 0o777) != (0o777 if stat.st_mode & 0o100 else 0o666) & ~self._umask:
            bundle.modes[path] = mode

    def add_file(self, bundle: Bundle, path: str, size: int) -> str:
        if size <= INLINE and len(bundle.inline) < _MOST_INLINE:
            bundle.scan(data := b"".join(chunks(path)))
            bundle.inline[digest := of_bytes(data)] = data
            return digest
        if size > self._store.limit // 2:
            bundle.refusal = bundle.refusal or f"{path} is too large for the cache"
        digest = ""
        if bundle.has_secrets or bundle.refusal:  # look first: a secret must not reach the cache even for a moment
            digest = _digest(bundle.scanned(chunks(path)))
        if not bundle.refusal:
            try:
                return self._store.put(bundle.scanned(chunks(path)))
            except OSError as error:
                self._cannot_store(bundle, error)
        return digest or _digest(bundle.scanned(chunks(path)))

    def text_value(self, bundle: Bundle, stdout: bytes, scratch: str) -> Value:
        from ensue import values

        packed = values.pack(os.fsdecode(stdout.removesuffix(b"\n")))
        value = Value(packed.digest, of_bytes(data := b"".join(packed.chunks)), len(data), data, True)
        bundle.scan(data)
        if len(data) <= SMALL_VALUE or bundle.secret:
            return value
        frames.replace(scratch, data)
        return self.add_value(bundle, value._replace(data=None), scratch)

    def add_value(self, bundle: Bundle, value: Value, file: str) -> Value:
        if value.data is not None:
            bundle.scan(value.data)
            return value
        for _ in bundle.scanned(chunks(file)):
            pass
        if bundle.secret:  # it lives in memory, for this run
            value = value._replace(data=b"".join(chunks(file)))
            os.unlink(file)
            return value
        if value.size > self._store.limit // 2:
            bundle.refusal = bundle.refusal or "its result is too large for the cache"
        target = f"{VALUES}/{value.blob}"
        if not bundle.refusal:
            try:
                self._into_cache(file, value.blob)
                target = self._store.blob_path(value.blob)
            except OSError as error:
                self._cannot_store(bundle, error)
        if bundle.refusal:
            os.makedirs(VALUES, exist_ok=True)
            os.replace(file, target)
            self.kept_here = True
        # No one writes to a stored value, so its signature vouches for it at once.
        self._files.learn(target, os.lstat(target), value.blob, young=False)
        return value

    def _into_cache(self, file: str, digest: str) -> None:
        try:
            self._store.adopt(file, digest)
        except OSError:  # the cache is on another file system
            self._store.put(chunks(file))
            os.unlink(file)

    def save(self, bundle: Bundle, key: str, entry: Entry, push: bool, replace: bool = False) -> None:
        try:
            for digest in entry.sets:
                if digest not in self._stored_sets and not self._store.has(digest):
                    self._store.put([encode_set(self._world.find_set(digest) or {})])
                self._stored_sets.add(digest)
            self._store.add(key, entry)
        except OSError as error:
            return self._cannot_store(bundle, error)
        if push and self._settings.remote and self._settings.push:
            self.remote.push(key, entry, replace)

    def locate(self, entry: Entry) -> tuple[str, Any] | None:
        """Return a value's bytes or its file, in the form that a job takes; None if it is lost."""
        value = entry.value
        assert value
        if entry.unsigned and self._settings.cache_secret:  # What is made from it would be signed.
            return None
        if value.data is not None:
            return "data", value.data
        for attempt in (1, 2):
            for path in (f"{VALUES}/{value.blob}", self._store.blob_path(value.blob)):
                if self._files.fresh(path)[1] == value.blob:
                    return ("file", os.path.abspath(path)) if not entry.unsigned or self._is_plain(path) else None
            self._store.discard(value.blob)
            if attempt == 2 or not self._settings.remote or not self.remote.fetch_value(value).result():
                break
        return None

    def _is_plain(self, path: str) -> bool:
        """A blob that is here already may have come as a file of any entry, so its being here proves nothing."""
        if path not in self._plain:
            from ensue.values import is_plain

            self._plain[path] = is_plain(path)
        return self._plain[path]

    def downloads(self, entries: Iterable[Entry]) -> list[Any]:
        """Start to fetch the values that are only in the shared cache, so that `locate` need not wait for them."""
        values = [entry.value for entry in entries if entry.value and entry.value.data is None]
        absent = [one for one in values if not (self._store.has(one.blob) or os.path.exists(f"{VALUES}/{one.blob}"))]
        return [self.remote.fetch_value(value) for value in absent]

    def is_complete(self, entry: Entry) -> bool:
        """Tell whether the local cache has what an entry needs. A large value may wait in the shared one."""
        value = entry.value
        if value and value.data is None and not self._store.has(value.blob) and not self._settings.remote:
            return False
        return all(digest in entry.inline or self._store.has(digest) for digest in entry.files())

    def close(self, wait: bool) -> None:
        if "remote" in vars(self):
            self.remote.close(wait, self._warn)


def _digest(pieces: Iterable[bytes]) -> str:
    hasher = blake3()
    for data in pieces:
        hasher.update(data)
    return hasher.hexdigest()
