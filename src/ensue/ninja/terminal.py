"""Standard output during a build: a status line that is overwritten in place, and the output of commands below it."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping
    from typing import IO

_ESCAPE = b"\x1b"
_CLEAR_TO_END_OF_LINE = b"\x1b[K"
_MOST_HELD_IN_MEMORY = 1 << 20


class Terminal:
    """An output stream, which may or may not be a terminal. While a console edge has it, all else is held back."""

    def __init__(self, stream: IO[bytes], environ: Mapping[str, str], may_overwrite: bool) -> None:
        is_capable = stream.isatty() and environ.get("TERM", "dumb") != "dumb"
        self.overwrites = is_capable and may_overwrite
        self.has_color = is_capable or environ.get("CLICOLOR_FORCE", "0") != "0"
        self._stream = stream
        self._at_line_start = True
        self._is_locked = False
        self._held_status = ""
        self._held_output: IO[bytes] | None = None

    def show_status(self, line: str) -> None:
        """Print a status line, over the last one if that is possible."""
        if self._is_locked:
            self._held_status = line
            return
        if self.overwrites:
            width = self._width()
            if width:
                line = elide_middle(line, width)
            self._stream.write(b"\r" + os.fsencode(line) + _CLEAR_TO_END_OF_LINE)
            self._at_line_start = False
        else:
            self._stream.write(os.fsencode(line) + b"\n")
        self._stream.flush()

    def print_below(self, pieces: Iterable[bytes] = ()) -> None:
        """End the current line if it is open, and print these bytes."""
        if self._held_status:
            # Output that is held back keeps the status line that says whose it is.
            self._write(os.fsencode(self._held_status) + b"\n")
            self._held_status = ""
        if not self._at_line_start:
            self._write(b"\n")
        self._at_line_start = True
        for data in pieces:
            if data:
                self._write(data)
                self._at_line_start = data.endswith(b"\n")
        self._stream.flush()

    def lock(self) -> None:
        """Leave the stream to a console edge."""
        if not self._is_locked:
            self.print_below()
            self._is_locked = True

    def unlock(self) -> None:
        """Take the stream back, and print what was held."""
        if not self._is_locked:
            return
        self._is_locked = False
        status = self._held_status
        self._held_status = ""
        self.print_below(self._take_held_output())
        if status:
            self.show_status(status)

    def _write(self, data: bytes) -> None:
        if not self._is_locked:
            self._stream.write(data)
            return
        if self._held_output is None:
            from tempfile import SpooledTemporaryFile

            self._held_output = SpooledTemporaryFile(_MOST_HELD_IN_MEMORY)
        self._held_output.write(data)

    def _take_held_output(self) -> Iterator[bytes]:
        held = self._held_output
        self._held_output = None
        if held is not None:
            with held:
                held.seek(0)
                while data := held.read(_MOST_HELD_IN_MEMORY):
                    yield data

    def _width(self) -> int:
        try:
            return os.get_terminal_size(self._stream.fileno()).columns
        except OSError:
            return 0


def elide_middle(text: str, width: int) -> str:
    """Shorten a line to so many characters, with dots for its middle. Colour codes take no room, and all stay."""
    if len(text) <= width:
        return text
    parts = [text]  # Visible text is at the even places, and colour codes at the odd ones.
    if "\x1b" in text:
        import re

        parts = re.split(r"(\x1b\[[0-9;]*m)", text)
    length = sum(map(len, parts[::2]))
    if length <= width:
        return text
    dots = "..."[:width]
    gap_start = (width - len(dots)) // 2
    gap_end = length - (width - len(dots) - gap_start)
    left = []
    right = []
    position = 0
    for index, part in enumerate(parts):
        is_code = index % 2 == 1
        if not is_code:
            left.append(part[: max(0, gap_start - position)])
            right.append(part[max(0, gap_end - position) :])
            position += len(part)
        elif position < gap_start:
            left.append(part)
        else:
            right.append(part)
    return "".join(left) + dots + "".join(right)


def strip_escapes(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Remove the control sequences, such as colours, from output that comes in pieces."""
    unfinished = b""
    for piece in pieces:
        data = unfinished + piece
        unfinished = b""
        if _ESCAPE in data:
            import re

            # A sequence runs from ESC [ to the next letter. One that is cut off is taken up again in the next piece.
            kept = []
            position = 0
            for match in re.finditer(rb"\x1b(?:\[[^a-zA-Z]*+([a-zA-Z])?)?", data):
                kept.append(data[position : match.start()])
                position = match.end()
                if position == len(data) and not match[1]:
                    unfinished = match[0][:2]
            data = b"".join(kept) + data[position:]
        yield data
