"""Verifies a blob that is used by its path, without reading it every time.

A blob that has been verified gets an mtime whose nanoseconds are a checksum of its identity and of when the machine
started. Any write replaces that mtime, and what a power cut may have torn is read again after the restart.
"""

from __future__ import annotations

import contextlib
import os
import time

from ensue.fingerprint.files import digest_file
from ensue.formats.frames import crc32

_NANOSECONDS = 10**9
_RECENT = 60  # seconds within which a second use is not recorded


def verify(path: str, digest: str) -> bool:
    """Tell whether the file has this digest, and count that as a use. Raises OSError."""
    stat = os.stat(path)
    is_stamped = stat.st_mtime_ns % _NANOSECONDS == _stamp(stat)
    if not is_stamped and digest_file(path) != digest:
        return False
    if not is_stamped or abs(time.time() - stat.st_mtime) > _RECENT:
        mark_verified(path, stat)
    return True


def mark_verified(path: str, stat: os.stat_result) -> None:
    """Stamp a file that is known to have its digest. The stamp lies in the last second, so never in the future."""
    last_second = int(time.time() - 1)
    with contextlib.suppress(OSError):
        os.utime(path, ns=(stat.st_atime_ns, last_second * _NANOSECONDS + _stamp(stat)))


def _stamp(stat: os.stat_result) -> int:
    boot_time = int(time.time() - time.monotonic()) // 10  # in tens of seconds, since the two clocks drift
    return crc32(b"%d %d %d" % (stat.st_ino, stat.st_size, boot_time)) % _NANOSECONDS
