"""Has the kernel load files that a run is about to read one by one. From a cold disk, each would cost a wait."""

from __future__ import annotations

import contextlib
import os
import sys


def start(paths: list[str], list_file: str) -> None:
    """A process of its own does it, on another core, and nothing waits for that. `list_file` is a free path."""
    with contextlib.suppress(OSError), open(list_file, "w+b") as listed:
        os.unlink(list_file)
        listed.write(b"\0".join(map(os.fsencode, paths)))
        listed.seek(0)
        silent = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)]
        actions = [(os.POSIX_SPAWN_DUP2, listed.fileno(), 0), *silent]
        os.posix_spawn(sys.executable, [sys.executable, "-I", "-S", __file__], {}, file_actions=actions)


def _main() -> None:
    for path in sys.stdin.buffer.read().split(b"\0"):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
            os.close(descriptor)


if __name__ == "__main__":
    _main()
