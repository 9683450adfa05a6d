"""A number that changes whenever what is at a path may have changed. It costs one `lstat`."""

import os
import sys
import time

ABSENT, A_FOLDER, UNKNOWN = 0, 1, 2

_COARSE = 5  # CLOCK_REALTIME_COARSE: the clock from which Linux takes file times


def of_stat(stat: os.stat_result) -> int:
    return hash((stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def of_names(names: list[str], folder: int | None = None) -> list[int]:
    """Sign several paths. A folder counts only by being one, unless it is named as `folder/.`, for its entries."""
    found: list[int] = []
    add, lstat = found.append, os.lstat
    for name in names:
        try:
            s = lstat(name, dir_fd=folder)
        except OSError:
            add(ABSENT)
            continue
        if s.st_mode & 0o170000 == 0o040000 and name[-2:] not in (".", "/."):
            add(A_FOLDER)
        else:  # `of_stat`, without the call: this loop is most of a run that has nothing to do
            add(hash((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)))
    return found


def of_path(path: str) -> int:
    return of_names([path])[0]


def holds(path: str, signed: int) -> bool:
    if signed == ABSENT:  # Most paths that programs try are missing, and this is quicker than an exception.
        return not os.access(path, os.F_OK, follow_symlinks=False)
    return of_names([path])[0] == signed


def boot() -> bytes:
    """Return what identifies this boot of the machine. A power cut can lose a file's bytes and keep its times."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
            return file.read(36)
    except OSError:
        return b""


def tick() -> int:
    """Return a time such that no later write gives a file an earlier one."""
    return time.clock_gettime_ns(_COARSE) if sys.platform == "linux" else time.time_ns() - 20_000_000


def unsettled(stat: os.stat_result) -> int:
    """Return the nanoseconds for which a further write could still leave the signature as it is."""
    whole_seconds = stat.st_ctime_ns % 1_000_000_000 == 0
    return max(0, stat.st_ctime_ns + (2_000_000_000 if whole_seconds else 1) - tick())
