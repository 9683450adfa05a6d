"""Reads a certificate, and finds what differs from it.

The file begins with two frames. The head is what an idle run needs, so this module imports next to nothing. The tail
says whom each path concerns: see `certificate.write`. A run that has found new signatures for the same paths does not
write all that again, but appends an *amendment* to the head.
"""

from __future__ import annotations

import marshal
import os
import sys

from ensue import __version__, variables
from ensue.fingerprint.signature import boot, of_names, of_path
from ensue.formats import frames
from ensue.paths import HISTORY, STATE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Folder = tuple[str, str, bytes]  # Its path, its names joined by NUL, and their packed signatures.

_FORMAT = 5
_WORTH_A_FORK = 3000
_SHARES = 64
# They change how a run is done, never what it leaves.
_NOT_SETTINGS = ("TOKEN", "READ_TOKEN", "CACHE_SECRET", "JOBS")


def identity(words: Any) -> bytes:
    """Return all that tells one call from another."""
    names = [name for name in os.environ if name.startswith("ENSUE_") and name[6:] not in _NOT_SETTINGS]
    own = sorted((name, variables.state_of(os.environ[name])) for name in names)
    return marshal.dumps((__version__, _FORMAT, sys.executable, sys.version, os.getcwd(), os.getuid(), own, words), 2)


def path_for(call: bytes) -> str:
    return f"{STATE}/certificates/{frames.crc32(call):08x}"


def pack(signatures: list[int]) -> bytes:
    return marshal.dumps(signatures, 2)


def confinement() -> list[bytes]:
    """Return what can keep this process from tracing. A run that could not trace vouches only for its like."""
    try:
        with open("/proc/self/status", "rb") as status:
            return [line for line in status if line.startswith((b"Seccomp", b"TracerPid", b"CapEff"))]
    except OSError:
        return []


class Head:
    """All that an idle run needs."""

    call: bytes
    run: str  # The run that wrote it, or last amended it.
    runs_before: list[str]  # The run that wrote the file, and those that amended it before this one.
    history: int  # The signature of the history file.
    boot: bytes
    confinement: list[bytes] | None  # None if its tasks were traced, or were not meant to be.
    variables: dict[str, str]  # The state of each variable that counts for some task.
    environment: dict[str, str]  # The state of every variable.
    varying: frozenset[str]  # Those that have differed between calls. Any that counts is among `variables`.
    folders: list[Folder]
    path_count: int
    edited: dict[str, int]  # The signatures of a few paths that have changed lately. They are looked at first.
    task_count: int
    due: list[str]  # The tasks that run whatever holds.
    answers: dict[str, tuple[str, Any]]

    def __init__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)


def read_head(call: bytes) -> Head | None:
    """Return the certificate of a call, unless there is none or another run has written history since."""
    try:
        with open(path_for(call), "rb", buffering=0) as file:
            start = file.read(12)
            found = frames.parse(start + file.read(min(frames.size_of_body(start), 1 << 30)))[0]
            file.seek(frames.size_of_body(file.read(12)), os.SEEK_CUR)
            amendments = frames.parse(file.read())[0]
    except OSError:
        return None
    if not found or not isinstance(found[0], dict) or found[0].get("call") != call:
        return None
    head = Head(found[0])
    for amended_run, fields, signatures in amendments:
        if amended_run == head.run:  # Otherwise another run had replaced or amended the file first.
            vars(head).update(fields)
            for index, packed in signatures.items():
                head.folders[index] = (*head.folders[index][:2], packed)
    if head.history != of_path(HISTORY) or head.boot != boot():
        return None
    return head if head.confinement is None or head.confinement == confinement() else None


def changed_variables(head: Head) -> list[str]:
    environ = variables.for_tasks(os.environ)
    return [
        name for name, was in head.variables.items() if variables.state_of(variables.value_of(name, environ)) != was
    ]


def changed_in(folders: list[Folder]) -> list[tuple[str, str]]:
    """Return the folder and name of each path whose signature differs."""
    changed = []
    for folder, joined, packed in folders:
        names = joined.split("\0")
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            now = of_names([f"{folder}/{name}" for name in names])
        else:
            now = of_names(names, descriptor)
            os.close(descriptor)
        if pack(now) != packed:
            changed += [(folder, name) for name, a, b in zip(names, now, marshal.loads(packed), strict=True) if a != b]
    return changed


class Scan:
    """Looks at a certificate's paths. Where they are many, forks help, and go on while this process does other work."""

    def __init__(self, head: Head) -> None:
        self.changed: list[tuple[str, str]] = []
        self._shares = {0: head.folders}  # Those that this process does not know to be done.
        self._helpers: list[tuple[int, int]] = []
        self._queue = -1
        cores = min(os.cpu_count() or 1, 4) if head.path_count >= _WORTH_A_FORK else 1
        if cores > 1:
            self._shares = {number: head.folders[number::_SHARES] for number in range(_SHARES)}
            self._queue, writer = os.pipe()  # Whoever reads a share's number does that share.
            os.write(writer, bytes(self._shares))
            os.close(writer)
            self._helpers = [self._start_helper() for _ in range(cores - 1)]

    def _start_helper(self) -> tuple[int, int]:
        reader, writer = os.pipe()
        pid = os.fork()
        if not pid:
            try:
                os.close(reader)
                while self._do_next_share():
                    pass
                frames.write_all(writer, marshal.dumps((list(self._shares), self.changed)))
                os.close(writer)
            finally:
                os._exit(0)
        os.close(writer)
        return pid, reader

    def _do_next_share(self) -> bool:
        taken = os.read(self._queue, 1) if self._queue >= 0 else b""
        if taken:
            self.changed += changed_in(self._shares.pop(taken[0]))
        return bool(taken)

    def finds_any(self) -> bool:
        """Look only until a path is found to differ."""
        while not self.changed and self._do_next_share():
            pass
        return bool(self.changed or self.finish())

    def finish(self) -> list[tuple[str, str]]:
        while self._do_next_share():
            pass
        for pid, reader in self._helpers:
            with open(reader, "rb") as pipe:
                answer = pipe.read()
            if answer:
                not_done, changed = marshal.loads(answer)
                self._shares = {number: share for number, share in self._shares.items() if number in not_done}
                self.changed += changed
            os.waitpid(pid, os.WNOHANG)
        if self._queue >= 0:
            os.close(self._queue)
        self._helpers, self._queue = [], -1
        while self._shares:  # There was no helper, or it has died.
            self.changed += changed_in(self._shares.popitem()[1])
        return self.changed


class Check:
    """A certificate, and what differs from it."""

    def __init__(self, head: Head, changed: list[tuple[str, str]] | None = None) -> None:
        """`changed` are the folder and name of each path that differs, if the caller knows them."""
        self.head = head
        self.variables = changed_variables(head)
        # Nothing is known yet of whom these concern.
        snapshot = variables.snapshot(variables.for_tasks(os.environ))
        self.new_variables = variables.differing(head.environment, snapshot) - head.varying
        self._changed = changed
        # New variables void the certificate, so then hardly any caller asks for the paths.
        self._scan = Scan(head) if changed is None and not self.new_variables else None
        self.idle = not (self.variables or self.new_variables or head.due or self._changed or self._finds_a_change())

    def _finds_a_change(self) -> bool:
        """People edit the same files again and again. The sooner one is found, the sooner the engine is imported."""
        if self._scan is None:
            return False
        return of_names(list(self.head.edited)) != list(self.head.edited.values()) or self._scan.finds_any()

    @property
    def paths(self) -> list[tuple[str, str]]:
        """The folder and name of each path that differs. The current folder must be the root."""
        if self._changed is None:
            self._changed = (self._scan or Scan(self.head)).finish()
        return self._changed
