"""A flat list of all that a run's answer rested on. While none of it has changed, the same call has nothing to do.

The file has two frames. The head is all that an idle run reads, so this module imports next to nothing. The tail says
whom each path concerns: see `engine.certify`.
"""

from __future__ import annotations

import marshal
import os
import sys

from ensue import __version__
from ensue.fingerprint.signature import of_names, of_path
from ensue.formats import frames
from ensue.paths import HISTORY, STATE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Folder = tuple[str, str, bytes]  # its path, its names joined by NUL, and their packed signatures

_WORTH_A_FORK = 3000
# They change how a run is done, never what it leaves.
_NOT_SETTINGS = ("TOKEN", "READ_TOKEN", "CACHE_SECRET", "REMOTE", "PUSH", "JOBS")


def identity(words: Any) -> bytes:
    """Return all that tells one call from another."""
    own = sorted(pair for pair in os.environ.items() if pair[0][:6] == "ENSUE_" and pair[0][6:] not in _NOT_SETTINGS)
    return marshal.dumps((__version__, sys.executable, sys.version, os.getcwd(), os.getuid(), own, words), 2)


def path_for(call: bytes) -> str:
    return f"{STATE}/certificates/{frames.crc32(call):08x}"


def pack(signatures: list[int]) -> bytes:
    return marshal.dumps(signatures, 2)


def variable_state(value: str | None) -> str:
    """Variables are kept only as digests. This hash is built into Python, and BLAKE3 would take longer to load."""
    from _blake2 import blake2s

    return "-" if value is None else blake2s(os.fsencode(value), digest_size=16).hexdigest()


def caller_value(name: str) -> str | None:
    """Return a variable; or, for a pattern, the names that match it."""
    if "*" not in name and "?" not in name:
        return os.environ.get(name)
    from fnmatch import filter

    return " ".join(sorted(filter(os.environ, name)))


def read_head(call: bytes) -> dict[str, Any] | None:
    """Return the certificate of a call, unless there is none or another run has written history since."""
    try:
        with open(path_for(call), "rb", buffering=0) as file:
            start = file.read(12)
            found_frames = frames.parse(start + file.read(min(int.from_bytes(start[4:8], "little"), 1 << 30)))[0]
    except OSError:
        return None
    return (
        found_frames[0]
        if found_frames and found_frames[0]["call"] == call and found_frames[0]["history"] == of_path(HISTORY)
        else None
    )


def changed_variables(head: dict[str, Any]) -> list[str]:
    return [name for name, state in head["variables"].items() if variable_state(caller_value(name)) != state]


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


def changed_paths(head: dict[str, Any]) -> list[tuple[str, str]]:
    folders = head["folders"]
    if head["paths"] < _WORTH_A_FORK or (cores := min(os.cpu_count() or 1, 4)) == 1:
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

    def __init__(self, head: dict[str, Any], changed: list[tuple[str, str]] | None = None) -> None:
        self.head = head
        self.variables = changed_variables(head)
        self.paths = changed_paths(head) if changed is None else changed
        self.idle = not (self.paths or self.variables or head["due"])
