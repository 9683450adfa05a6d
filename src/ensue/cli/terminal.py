"""A run on a terminal: the lines that matter scroll by, above a footer that shows what is going on."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import os
import sys
import time

from ensue.cli.display import Display, duration, printable
from ensue.engine.events import Progress
from ensue.engine.graph import Node

_QUICK_LINES = 40  # after so many, a task gets a line only if it fails, prints or takes a while
_MOST_RUNNING = 8


class Terminal(Display):
    def __init__(self, colour: bool, complete: bool) -> None:
        super().__init__(colour)
        self._complete = complete
        self._lines = self._height = 0
        self._footer: list[str] = []

    def __exit__(self, *_: object) -> None:
        self._footer = []
        self.flush()

    def is_worth_a_line(self, node: Node, output: bytes) -> bool:
        self._lines += 1
        return self._complete or self._lines <= _QUICK_LINES or bool(output or node.error) or node.seconds > 1

    def tick(self, progress: Progress) -> None:
        done, now = 24 * progress.finished // max(progress.total, 1), time.monotonic()
        left = f", about {duration(progress.seconds_left)} left" if progress.seconds_left >= 1 else ""
        bar = self.paint("━" * done, 32) + self.paint("─" * (24 - done), 2)
        self._footer = [f"{bar} {progress.finished:,}/{progress.total:,}{left} {progress.transfers}"]
        for node in progress.running[:_MOST_RUNNING]:
            self._footer.append(f"  {duration(now - self._since[node.name]):>8}  {printable(node.name)}")
        super().tick(progress)

    def summarise(self, session: object) -> None:
        self._footer = []
        super().summarise(session)  # type: ignore[arg-type]

    def flush(self) -> None:
        erase = f"\x1b[{self._height}F\x1b[J" if self._height else ""
        # Without wrapping, each line of the footer takes one row, whatever its width.
        footer = "\x1b[?7l" + "\n".join(self._footer) + "\n\x1b[?7h" if self._footer else ""
        self._pending = [erase.encode(), *self._pending, footer.encode(errors="backslashreplace")]
        self._height = len(self._footer)
        super().flush()

    def confirm(self, node: Node) -> bool:
        if not sys.stdin.isatty() or not node.record:
            return True
        self._footer = []
        self.line(
            f"'{printable(node.name)}' took {duration(node.record.entry.origin.seconds)}, and is due only because:"
        )
        for reason in node.reasons:
            self.line(f"  {printable(reason)}")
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
