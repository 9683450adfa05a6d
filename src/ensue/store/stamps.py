"""Checks a blob that is used by its path, without reading it every time.

A blob that has been checked gets an mtime whose nanoseconds are a checksum of its identity and of when the machine
started. Any write replaces that mtime, and what a power cut may have torn is read again after the restart.
"""

from __future__ import annotations

import contextlib
import os
import time

from ensue.fingerprint.files import digest_file
from ensue.formats.frames import crc32

_SECOND = 10**9


def sound(path: str, digest: str) -> bool:
    """Tell whether the file has this digest, and count that as a use. Raises OSError."""
    stat = os.stat(path)
    stamped = stat.st_mtime_ns % _SECOND == _stamp(stat)
    if not stamped and digest_file(path) != digest:
        return False
    if not stamped or abs(time.time() - stat.st_mtime) > 60:
        vouch(path, stat)
    return True


def vouch(path: str, stat: os.stat_result) -> None:
    with contextlib.suppress(OSError):
        os.utime(path, ns=(stat.st_atime_ns, int(time.time() - 1) * _SECOND + _stamp(stat)))


def _stamp(stat: os.stat_result) -> int:
    started = int(time.time() - time.monotonic()) // 10
    return crc32(b"%d %d %d" % (stat.st_ino, stat.st_size, started)) % _SECOND
