"""Reads a certificate, and finds what differs from it.

The file has two frames. The head is all that an idle run reads, so this module imports next to nothing. The tail says
whom each path concerns: see `certificate.write`.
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

_FORMAT = 2
_WORTH_A_FORK = 3000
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
    run: str  # The run that wrote it.
    history: int  # The signature of the history file.
    boot: bytes
    confinement: list[bytes] | None  # None if its tasks were traced, or were not meant to be.
    variables: dict[str, str]  # The state of each variable that counts for some task.
    environment: dict[str, str]  # The state of every variable.
    varying: frozenset[str]  # Those that have differed between calls. Any that counts is among `variables`.
    folders: list[Folder]
    path_count: int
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
            found = frames.parse(start + file.read(min(int.from_bytes(start[4:8], "little"), 1 << 30)))[0]
    except OSError:
        return None
    if not found or found[0].get("call") != call:
        return None
    head = Head(found[0])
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


def changed_paths(head: Head) -> list[tuple[str, str]]:
    folders = head.folders
    if head.path_count < _WORTH_A_FORK or (cores := min(os.cpu_count() or 1, 4)) == 1:
        return changed_in(folders)
    helpers = []
    for share in range(1, cores):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                frames.write_all(writer, marshal.dumps(changed_in(folders[share::cores])))
                os.close(writer)
            finally:
                os._exit(0)
        os.close(writer)
        helpers.append((share, reader, pid))
    changed = changed_in(folders[::cores])
    for share, reader, pid in helpers:
        with open(reader, "rb") as pipe:
            answer = pipe.read()
        changed += marshal.loads(answer) if answer else changed_in(folders[share::cores])
        os.waitpid(pid, os.WNOHANG)
    return changed


class Check:
    """A certificate, and what differs from it."""

    def __init__(self, head: Head, changed: list[tuple[str, str]] | None = None) -> None:
        """`changed` are the folder and name of each path that differs, if the caller knows them."""
        self.head = head
        self.variables = changed_variables(head)
        # Nothing is known yet of whom these concern.
        snapshot = variables.snapshot(variables.for_tasks(os.environ))
        self.new_variables = variables.differing(head.environment, snapshot) - head.varying
        self.paths = changed_paths(head) if changed is None else changed
        self.idle = not (self.paths or self.variables or self.new_variables or head.due)
