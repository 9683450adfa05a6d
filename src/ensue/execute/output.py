"""Carries what a task prints to its log, and to its result if it has no other."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
from typing import Any

from ensue.execute.masking import Masker
from ensue.formats import frames

STDERR_SUFFIX = ".stderr"
LARGE_RESULT = 1 << 20  # More than this goes to a file as it arrives.

_F_SETPIPE_SZ = 1031
_PIPE_SIZE = 1 << 20
_READ_SIZE = 1 << 16
_TERMINAL_SIZE = (24, 80)


class _LazyFile:
    """A file that exists only once something has been written to it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        self.used = False
        self.failure = ""

    def write(self, data: bytes) -> None:
        if not data or not self._path:
            return
        try:
            if self._descriptor is None:
                self._descriptor = frames.create(self._path)
                self.used = True
            frames.write_all(self._descriptor, data)
        except OSError as error:  # A full disk must not block the task.
            self.failure = error.strerror or str(error)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._path = None, ""


class Log:
    """Both streams of one task in one file, and its standard error alone in a second one beside it.

    Secrets are masked before they touch the disk. Each stream is masked by itself, since the other may interrupt it.
    """

    def __init__(self, path: str, secrets: list[str]) -> None:
        self._both = _LazyFile(path)
        self._errors = _LazyFile(path + STDERR_SUFFIX if path else "")
        self._secrets = tuple(secrets)
        self._maskers: dict[bool, Masker] = {}
        if path:
            with contextlib.suppress(OSError):
                os.unlink(path + STDERR_SUFFIX)

    @property
    def used(self) -> bool:
        return self._both.used

    @property
    def failure(self) -> str:
        """The system's words, if some of it could not be written."""
        return self._both.failure

    def write(self, data: bytes, is_stderr: bool = False, last: bool = False) -> None:
        if is_stderr not in self._maskers:
            self._maskers[is_stderr] = Masker(self._secrets)
        masked = self._maskers[is_stderr].feed(data, last)
        self._both.write(masked)
        if is_stderr:
            self._errors.write(masked)

    def note(self, text: str) -> None:
        """Add a line of Ensue's own, which a hit does not replay."""
        self._both.write(Masker(self._secrets).feed(os.fsencode(f"ensue: {text}\n"), last=True))

    def close(self) -> None:
        for is_stderr in self._maskers:
            self.write(b"", is_stderr, last=True)
        self._both.close()
        self._errors.close()


class Capture:
    """The standard output of a command without outputs, which is its result."""

    def __init__(self, spill_path: str) -> None:
        self._spill_path = spill_path
        self._small = bytearray()
        self._large: Any = None

    def write(self, data: bytes) -> None:
        if self._large:
            self._large.write(data)
            return
        self._small += data
        if len(self._small) > LARGE_RESULT:
            from ensue.execute.large_text import LargeText

            self._large = LargeText(self._spill_path)
            self._large.write(bytes(self._small))
            self._small.clear()

    def finish(self) -> tuple[bytes, dict[str, Any]]:
        """Return the bytes if they are few, and otherwise a reply that names a stored value, as a function's does."""
        if self._large:
            return b"", {"value": tuple(self._large.finish()), "file": self._spill_path}
        return bytes(self._small), {}


class Streams:
    """The pipes for standard output and standard error of one worker's tasks.

    They outlive the tasks. Nothing of one task is left to write to them when the next starts.
    """

    def __init__(self) -> None:
        self.log = Log("", [])
        self.capture: Capture | None = None
        self._stdout_reader, self.stdout = _pipe()
        self._stderr_reader, self.stderr = _pipe()
        self._readers = [self._stdout_reader, self._stderr_reader]
        self._terminal_reader: int | None = None
        self._terminal: int | None = None
        # When both pipes hold something, epoll tells which was written first. `poll` does not.
        self._order = select.epoll() if hasattr(select, "epoll") else None
        if self._order:
            for reader in self._readers:
                self._order.register(reader, select.EPOLLIN)

    def descriptors(self) -> list[int]:
        """Call `drain` whenever one of these is readable."""
        return [self._order.fileno()] if self._order else self._readers

    def terminal(self) -> int | None:
        """Return a pseudo-terminal that can take the place of the pipe for standard error, if the system has one."""
        if self._terminal is None and self._order:
            with contextlib.suppress(OSError):
                self._terminal_reader, self._terminal = _pseudo_terminal()
                self._order.register(self._terminal_reader, select.EPOLLIN)
        if self._terminal is not None:
            os.set_blocking(self._terminal, True)  # An earlier task may have changed it.
        return self._terminal

    def begin(self, log: Log, capture: Capture | None) -> None:
        self.log, self.capture = log, capture
        for writer in (self.stdout, self.stderr):
            os.set_blocking(writer, True)  # An earlier task may have changed it.

    def drain(self, _: int = 0) -> None:
        """Move at most one pipeful of each stream, so that a task that never stops printing can still be stopped."""
        ready = [reader for reader, _ in self._order.poll(0, 3)] if self._order else self._readers
        if self._terminal_reader is not None and self._terminal_reader not in ready:
            ready.insert(0, self._terminal_reader)  # A terminal tells epoll of its bytes only a moment later.
        for reader in ready:
            data = _read_terminal(reader) if reader == self._terminal_reader else _read_available(reader)
            self.log.write(data, reader != self._stdout_reader)
            if self.capture and reader == self._stdout_reader:
                self.capture.write(data)


def _pipe() -> tuple[int, int]:
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    with contextlib.suppress(OSError):
        fcntl.fcntl(writer, _F_SETPIPE_SZ, _PIPE_SIZE)
    return reader, writer


def _pseudo_terminal() -> tuple[int, int]:
    import termios
    import tty

    reader, writer = os.openpty()
    tty.setraw(writer)  # The bytes pass as they are, with no carriage returns added.
    termios.tcsetwinsize(writer, _TERMINAL_SIZE)
    os.set_blocking(reader, False)
    return reader, writer


def _read_terminal(reader: int) -> bytes:
    """Unlike with a pipe, a short read does not mean that nothing is left."""
    data = bytearray()
    with contextlib.suppress(OSError):
        while len(data) < _PIPE_SIZE and (piece := os.read(reader, _READ_SIZE)):
            data += piece
    return bytes(data)


def _read_available(reader: int) -> bytes:
    pieces = []
    with contextlib.suppress(BlockingIOError):
        for _ in range(_PIPE_SIZE // _READ_SIZE):
            pieces.append(os.read(reader, _READ_SIZE))
            if len(pieces[-1]) < _READ_SIZE:
                break
    return b"".join(pieces)
