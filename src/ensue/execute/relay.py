"""Gives a task a pseudo-terminal of its own, and copies between that and the user's.

The task thus has a controlling terminal and gets Ctrl-C itself, while its worker can still time it and end it.
"""

from __future__ import annotations

import contextlib
import os
import select
import termios
import threading
import tty
from typing import Any

from ensue.formats import frames

_LOOK_EVERY = 0.05  # Seconds between looks at the window's size, and at whether the task has ended.
_END_OF_INPUT = b"\x04"


class Relay:
    """Use it as a context manager. `path` is the device for the task."""

    def __init__(self) -> None:
        self._outer, self._inner = os.openpty()
        self.path = os.ttyname(self._inner)
        self._modes: list[Any] | None = termios.tcgetattr(0) if os.isatty(0) and os.isatty(2) else None
        self._typed_ahead = b""
        self._is_over = False
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def __enter__(self) -> Relay:
        os.set_blocking(self._outer, False)
        if self._modes:
            termios.tcsetattr(self._inner, termios.TCSANOW, self._modes)
            self._copy_size()
            self._typed_ahead = _take_whole_lines()
            tty.setraw(0, termios.TCSANOW)
        else:  # A pipe or a file wants neither an echo nor carriage returns.
            modes = termios.tcgetattr(self._inner)
            modes[tty.OFLAG] &= ~termios.OPOST
            modes[tty.LFLAG] &= ~termios.ECHO
            termios.tcsetattr(self._inner, termios.TCSANOW, modes)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        self._thread.join()
        if self._modes:
            with contextlib.suppress(termios.error):  # The terminal may have been closed.
                termios.tcsetattr(0, termios.TCSADRAIN, self._modes)
        os.close(self._outer)
        os.close(self._inner)

    def _copy_size(self) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(self._outer, termios.tcgetwinsize(0))

    def _copy(self) -> None:
        typed, has_input = self._typed_ahead, True
        while True:
            was_over = self._is_over
            sources = [self._outer, 0] if has_input and not typed and not was_over else [self._outer]
            readable, writable, _ = select.select(sources, [self._outer] if typed else [], [], _LOOK_EVERY)
            if self._outer in readable:
                shown = _read(self._outer)
                with contextlib.suppress(OSError):  # Nobody may be reading, which must not block the task.
                    frames.write_all(2, shown)
                if was_over and not shown:
                    return
            elif was_over:
                return
            if 0 in readable:
                typed = _read(0)
                has_input = bool(typed)
            if writable:
                with contextlib.suppress(OSError):
                    typed = typed[os.write(self._outer, typed) :]
            elif not has_input and not readable and not typed:
                typed = _END_OF_INPUT
            if self._modes:
                self._copy_size()


def _take_whole_lines() -> bytes:
    """Read what is waiting on the user's terminal. Once that is raw, a Ctrl-D among it would arrive as a NUL."""
    lines = b""
    while not lines.endswith(_END_OF_INPUT) and select.select([0], [], [], 0)[0]:
        lines += _read(0) or _END_OF_INPUT
    return lines


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 16)
    except OSError:
        return b""
