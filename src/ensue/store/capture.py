"""The one place that decides what may be stored. Every byte on its way to the cache is checked here for secrets.

A worker captures what it can as soon as its task ends, and the engine goes on from there.
"""

import contextlib
import os
import stat as modes
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ensue import paths
from ensue.fingerprint import signature, states
from ensue.fingerprint.digest import of_bytes
from ensue.fingerprint.files import Files, chunks, digest_of, is_racy
from ensue.fingerprint.states import FOLDER, MISSING
from ensue.formats import frames
from ensue.records import SMALL_VALUE, Entry, Key, Observed, Spans, States, Value
from ensue.store.local import INLINE, Store, encode_set
from ensue.store.scanner import Scanner

VALUES = f"{paths.STATE}/values"  # Results that are not in the cache.
_MOST_INLINE = 32


class Captured(NamedTuple):
    """What a capture has found so far, as builtins that a worker can send."""

    files: dict[str, tuple[str, int, int, int, bool]] = {}  # By path: state, mode, mtime, signature, whether racy.
    inline: dict[str, bytes] = {}
    value: tuple[Any, ...] | None = None
    log: str = ""
    stderr: str = ""
    refusal: str = ""
    placed: bool = False
    secret: bool = False
    packed: bool = False
    failure: str = ""
    added: int = 0  # How many bytes the worker has added to the cache.


class Capture:
    """The outputs, value and log of one execution. Each is hashed, checked and stored in one pass."""

    def __init__(
        self,
        store: Store,
        files: Files,
        scanner: Scanner,
        so_far: Captured,
        had_secret: Callable[[], bool] | None = None,
    ) -> None:
        """`had_secret` tells whether the task can have read a secret, which decides about what cannot be searched.

        A worker does not know that, and leaves such files and values to the engine.
        """
        self._had_secret = had_secret
        self._store, self._files, self._scanner = store, files, scanner
        self._known = dict(so_far.files)
        self._refusal = so_far.refusal
        self.inline = dict(so_far.inline)
        self.value = Value(*so_far.value) if so_far.value else None
        self.log, self.stderr = so_far.log, so_far.stderr
        self.failure = so_far.failure  # The system's words, if the cache could not be written.
        self.outputs: States = {}
        self.modes: dict[str, int] = {}
        self.times: dict[str, int] = {}
        store.added += so_far.added
        scanner.found_root, scanner.found_secret = so_far.placed, so_far.secret
        scanner.found_packed = so_far.packed

    def so_far(self) -> Captured:
        value = self.value and tuple(self.value)
        flags = self._refusal, self.placed, self.secret, self.packed, self.failure
        return Captured(self._known, self.inline, value, self.log, self.stderr, *flags)

    @property
    def placed(self) -> bool:
        """Whether the result contains the project's path."""
        return self._scanner.found_root

    @property
    def packed(self) -> bool:
        """Whether the result may hold something compressed, in which that path has not been sought."""
        return self._scanner.found_packed

    @property
    def secret(self) -> bool:
        return self._scanner.found_secret

    @property
    def refusal(self) -> str:
        """Why the result is not to be stored; empty if it is."""
        return "its result contains a secret" if self.secret else self._refusal

    def refuse(self, why: str) -> None:
        self._refusal = self._refusal or why

    def _cannot_store(self, error: OSError) -> None:
        self.failure = error.strerror or str(error)
        self.refuse(f"the cache could not take it: {self.failure}")

    def _settle_unreadable(self, what: str) -> bool:
        """Decide about something that could not be searched. False means that this is left to the engine."""
        if self.refusal:
            return True
        if self._had_secret and self._had_secret():
            self.refuse(f"it can have read a secret, and {what} cannot be searched for it")
        return self._had_secret is not None

    def check_names(self, names: Iterable[str]) -> set[str]:
        """Return those names of files that hold a secret. Nothing may record them."""
        names = list(names)
        secrets = self._scanner.secrets
        joined = "\0".join(names) if secrets else ""
        found = {name for secret in secrets if secret in joined for name in names if secret in name}
        if found:
            self._scanner.found_secret = True
            self._files.withhold(secrets)
        return found

    def secrets_at(self) -> dict[str, Spans]:
        """Return where the outputs hold secrets."""
        files = [path for path, state in self.outputs.items() if states.is_file(state)] if self.secret else []
        return {path: spans for path in files if (spans := self._scanner.spans_in(path))}

    def add_output(self, path: str, keep: bool = True) -> None:
        """Take a file, folder or link as an output, if it is there. Without `keep`, its bytes are only hashed."""
        known = self._known.get(path) or self._read_output(path, keep)
        if known is None:
            self._files.forget(path)
            return
        state, mode, mtime, signed, racy = self._known[path] = known
        self.outputs[path] = state
        self._files.forget(path)
        if states.is_file(state):
            self._files.learn(path, signed, state, racy)
            self.times[path] = mtime
        elif state != FOLDER:
            return
        if mode != states.usual_mode(state):
            self.modes[path] = mode

    def _read_output(self, path: str, keep: bool) -> tuple[str, int, int, int, bool] | None:
        try:
            stat = os.lstat(path)
        except OSError:
            return None
        state, racy = "", False
        if modes.S_ISREG(stat.st_mode) and not (self._files.by_mtime and self._files.by_mtime(path)):
            racy = is_racy(stat)
            with contextlib.suppress(PermissionError):
                is_unreadable = keep and not self.refusal and not self._scanner.unpack_file(path)
                if is_unreadable and not self._settle_unreadable(path):
                    return None
                digest = self._add_file(path, stat) if keep else digest_of(self._scanner.scanned(chunks(path)))
                state = states.of_file(digest, stat.st_mode)
        state = state or self._files.fresh(path)[1]
        if state == MISSING:
            return None
        if states.is_link(state):
            self._scanner.scan(os.fsencode(state))
        elif not states.is_file(state) and state != FOLDER:
            self.refuse(f"{path} is not compared by content")
        return state, stat.st_mode & 0o777, stat.st_mtime_ns, signature.of_stat(stat), racy

    def _add_file(self, path: str, stat: os.stat_result) -> str:
        scanner = self._scanner
        if stat.st_size <= INLINE and len(self.inline) < _MOST_INLINE:
            data = b"".join(chunks(path))
            scanner.scan(data)
            scanner.scan_head(path, data)
            digest = of_bytes(data)
            if not self.secret:
                self.inline[digest] = data
            return digest
        if min(stat.st_size, stat.st_blocks * 512 or stat.st_size) > self._store.limit // 2:
            self.refuse(f"{path} is too large for the cache")
        if not self.refusal:
            try:
                return self._store.put(self._until_a_secret(scanner.scanned_file(path)))
            except _HoldsSecret:
                pass
            except OSError as error:
                self._cannot_store(error)
        return digest_of(scanner.scanned_file(path))

    def _until_a_secret(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Stop before the piece that completes a secret, so that it never reaches the cache's disk."""
        for data in pieces:
            if self.secret:
                raise _HoldsSecret
            yield data

    def add_text(self, text: bytes, scratch: str) -> None:
        """Take what a command printed as its result."""
        from ensue import values

        packed = values.pack(os.fsdecode(text.removesuffix(b"\n")))
        data = b"".join(packed.chunks)
        self._scanner.scan_value(data)
        if not self._scanner.unpack_bytes(text):
            self._settle_unreadable("what it printed")
        self.value = Value(packed.digest, of_bytes(data), len(data), data, plain=True)
        if len(data) > SMALL_VALUE and not self.secret:
            frames.replace(scratch, data)
            self.add_value(self.value._replace(data=None), scratch)

    def add_value(self, value: Value, file: str) -> None:
        """Take a function's result, whose bytes are in `file` unless they are few."""
        if not self._scanner.unpack_value(value.data or file) and not self._settle_unreadable("its result"):
            return None
        self.value = value
        if value.data is not None:
            return self._scanner.scan_value(value.data)
        self._scanner.found_packed = True  # Finding out would take several more passes.
        for _ in self._scanner.scanned(chunks(file)):
            pass
        if self.secret:  # It lives in memory, and only for this run.
            self.value = value._replace(data=b"".join(chunks(file)))
            return os.unlink(file)
        if value.size > self._store.limit // 2:
            self.refuse("its result is too large for the cache")
        if not self.refusal:
            try:
                self._store.move_in(file, value.blob)
                return self._learn_value(self._store.blob_path(value.blob), value)
            except OSError as error:
                self._cannot_store(error)
        os.makedirs(VALUES, exist_ok=True)
        os.replace(file, f"{VALUES}/{value.blob}")
        self._learn_value(f"{VALUES}/{value.blob}", value)

    def _learn_value(self, path: str, value: Value) -> None:
        """No one writes to a stored value, so its signature vouches for it at once."""
        stat = os.lstat(path)
        known = states.of_file(value.blob, stat.st_mode), 0, 0, signature.of_stat(stat), False
        self._known[path] = known

    def learn_stored_value(self) -> None:
        """Spare this run from reading the value's file to check it."""
        if self.value and self.value.data is None:
            for path in (self._store.blob_path(self.value.blob), f"{VALUES}/{self.value.blob}"):
                if known := self._known.get(path):
                    self._files.learn(path, known[3], known[0], racy=False)

    def add_logs(self, log: str, stderr: str) -> None:
        """Take what the task printed. The project's path in a log does not tie the result to it."""
        placed, packed = self.placed, self.packed
        if not self.refusal and not self.log:
            with contextlib.suppress(FileNotFoundError):
                self._scanner.unpack_file(log)
                self.log = self._add_file(log, os.stat(log))
                self.stderr = self._add_file(stderr, os.stat(stderr))
        self._scanner.found_root, self._scanner.found_packed = placed, packed

    def commit(self, key: Key, entry: Entry, find_set: Callable[[str], Observed | None]) -> Entry | None:
        """Record the entry in the cache, unless it is refused. Returns it as it was stored."""
        if self.refusal:
            return None
        entry = entry._replace(log=self.log, stderr=self.stderr)
        wanted = entry.files()
        entry = entry._replace(inline={digest: data for digest, data in self.inline.items() if digest in wanted})
        try:
            for digest in (*entry.sets, entry.environment):
                if digest and digest not in self._store.known_sets:
                    if not self._store.has(digest):
                        self._store.put([encode_set(find_set(digest) or {})])
                    self._store.known_sets.add(digest)
            self._store.add(key, entry)
        except OSError as error:
            self._cannot_store(error)
            return None
        return entry


class _HoldsSecret(Exception):
    pass
