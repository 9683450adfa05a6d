"""Ninja's own `.ninja_log`, for a build folder that passes between Ninja and Ensue.

Each line of the log has five fields: when a command started and ended, in milliseconds of its build; a file time; an
output; and a hash of the command. The last line for an output counts.

Ninja takes an output for up to date if that hash matches and no input is newer. After Ensue has replaced the output,
both can hold although the file was made by another command. So Ensue first *disowns* it, with a line whose hash matches
no command. That works with every version of the log, and Ninja then builds the output again, as it does all without a
line.
"""

from __future__ import annotations

import os

from ensue.ninja.manifest import Edge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_HEADER = b"# ninja log v"
# In version 5, of Ninja 1.11 and before, the file time is the output's. Later it is mostly that of the command's start.
_OLDEST_VERSION = 5
_FIRST_VERSION_WITH_START_TIMES = 6
_NEWEST_VERSION = 7
_NO_HASH = b"0"
_NANOSECONDS_PER_MILLISECOND = 10**6
_CLOCK_SLACK = 12 * _NANOSECONDS_PER_MILLISECOND  # File times advance in ticks of up to 10 ms, and the log rounds.


class LogEntry:
    """What the log says of one output. Both times are in nanoseconds."""

    __slots__ = ("file_time", "duration")

    def __init__(self, file_time: int, duration: int) -> None:
        self.file_time = file_time
        self.duration = duration


class BuildLog:
    """The log of one build folder. If there is none, or it cannot be read, Ninja has made nothing here."""

    def __init__(self, builddir: str) -> None:
        """`builddir` is the manifest's variable of that name."""
        self.entries: dict[str, LogEntry] = {}  # by output, without those that were disowned
        self._path = os.path.join(builddir, ".ninja_log")
        self._version = 0
        self._ends_in_torn_line = False
        try:
            with open(self._path, "rb") as file:
                self._read(file)
        except OSError:
            self.entries.clear()

    def made_by_ninja(self, path: str, edge: Edge) -> bool:
        """Tell whether this output of the edge is as Ninja's command left it, so that nobody's work is lost with it.

        A file that was edited, replaced or moved in afterwards is not. The log cannot show that once `ninja -t restat`
        has recorded the new file's time.
        """
        entry = self.entries.get(path)
        if entry is None or not _OLDEST_VERSION <= self._version <= _NEWEST_VERSION:
            return False
        try:
            stat = os.lstat(path)
        except OSError:
            return False
        has_output_time = self._version < _FIRST_VERSION_WITH_START_TIMES or edge.restat or edge.generator
        if has_output_time and stat.st_mtime_ns > entry.file_time:
            return False
        # Unlike the mtime, the ctime cannot be set back.
        return stat.st_ctime_ns <= entry.file_time + entry.duration + _CLOCK_SLACK

    def disown(self, outputs: Iterable[str]) -> None:
        """Make Ninja build these outputs again. Call this before changing them. Raises OSError."""
        known = [path for path in dict.fromkeys(outputs) if path in self.entries]
        if not known:
            return
        lines = [b"0\t0\t0\t%s\t%s\n" % (os.fsencode(path), _NO_HASH) for path in known]
        with open(self._path, "ab") as file:
            if self._ends_in_torn_line:
                file.write(b"\n")
            file.write(b"".join(lines))
        self._ends_in_torn_line = False
        for path in known:
            del self.entries[path]

    def _read(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            self._ends_in_torn_line = not line.endswith(b"\n")
            try:
                if line.startswith(_HEADER):
                    self._version = int(line[len(_HEADER) :])
                    continue
                start, end, file_time, output, command_hash = line.rstrip(b"\r\n").split(b"\t")
                entry = LogEntry(int(file_time), (int(end) - int(start)) * _NANOSECONDS_PER_MILLISECOND)
            except ValueError:
                continue  # Ninja skips a damaged line too.
            if command_hash == _NO_HASH:
                self.entries.pop(os.fsdecode(output), None)
            else:
                self.entries[os.fsdecode(output)] = entry
