"""A run on a terminal: the lines that matter scroll by, above a footer that shows what is going on."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import os
import sys
import time
from collections.abc import Sequence

from ensue.cli.display import FAINT, GREEN, Display
from ensue.engine.build import Build
from ensue.engine.events import Progress
from ensue.plan.task import Task, TaskResult
from ensue.project.locks import log_path
from ensue.reasons import Reason
from ensue.text import duration, printable, without_escapes

_QUICK_LINES = 40  # After so many, a task gets a line only if it fails, prints or takes a while.
_MOST_RUNNING = 8
_BAR = 24
_LOG_TAIL = 2048  # Bytes.


def _bar_of(task: Task) -> str:
    """Return the line that a task has begun and not ended, which is how a progress bar is drawn."""
    try:
        with open(log_path(task.name), "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_TAIL))
            tail = file.read(_LOG_TAIL)
    except OSError:
        return ""
    line = tail.rpartition(b"\n")[2].rstrip(b"\r").rpartition(b"\r")[2]
    return printable(without_escapes(line).decode(errors="replace"))


class Terminal(Display):
    def __init__(self, colour: bool, shows_every_task: bool) -> None:
        super().__init__(colour)
        self._shows_every_task = shows_every_task
        self._lines = self._height = 0
        self._footer: list[str] = []

    def __exit__(self, *_: object) -> None:
        self._footer = []
        super().__exit__()

    def is_worth_a_line(self, result: TaskResult, has_output: bool) -> bool:
        self._lines += 1
        is_notable = has_output or bool(result.error) or result.seconds > 1
        return self._shows_every_task or self._lines <= _QUICK_LINES or is_notable

    def tick(self, progress: Progress) -> None:
        done, now = _BAR * progress.finished // max(progress.total, 1), time.monotonic()
        left = f", about {duration(progress.seconds_left)} left" if progress.seconds_left >= 1 else ""
        bar = self.paint("━" * done, GREEN) + self.paint("─" * (_BAR - done), FAINT)
        self._footer = [f"{bar} {progress.finished:,}/{progress.total:,}{left} {progress.transfers}"]
        for task in progress.running[:_MOST_RUNNING]:
            if running := self._running.get(task.name):
                self._footer.append(f"  {duration(now - running.since):>8}  {printable(task.name)}  {_bar_of(task)}")
        super().tick(progress)

    def summarise(self, build: Build) -> None:
        self._footer = []
        super().summarise(build)

    def step_aside(self) -> None:
        self._footer = []
        super().step_aside()

    def flush(self) -> None:
        if self._height and self._turn.is_taken():  # A debugger is about to prompt.
            self.step_aside()
        else:
            super().flush()

    def _write_pending(self) -> None:
        erase = f"\x1b[{self._height}F\x1b[J" if self._height else ""
        # Without wrapping, each line of the footer takes one row, whatever its width.
        footer = "\x1b[?7l" + "\n".join(self._footer) + "\n\x1b[?7h" if self._footer else ""
        self._pending = [erase.encode(), *self._pending, footer.encode(errors="backslashreplace")]
        self._height = len(self._footer)
        super()._write_pending()

    def confirm(self, task: Task, seconds: float, reasons: Sequence[Reason]) -> bool:
        if not sys.stdin.isatty() or self._turn.is_taken():
            return True
        self._footer = []
        self.line(f"'{printable(task.name)}' took {duration(seconds)}, and is due only because:")
        for reason in reasons:
            self.line(f"  {printable(str(reason))}")
        self._pending.append(b"Run it again? With no, its outputs are accepted as current. [Y/n] ")
        # A run's handlers only take note of a signal, after which the read would go on.
        handlers = {one: signal.signal(one, signal.default_int_handler) for one in (signal.SIGINT, signal.SIGTERM)}
        try:
            self.flush()
            return not os.read(0, 100).strip().lower().startswith(b"n")
        except KeyboardInterrupt:
            self.line("")
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        signal.raise_signal(signal.SIGTERM)
        return True
