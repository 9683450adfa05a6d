"""A run as plain lines on standard error."""

from __future__ import annotations

import os
import sys
import time

from ensue.engine.events import Listener, Progress, Request
from ensue.engine.graph import Node
from ensue.engine.locks import log_path
from ensue.engine.session import Session

_LIVE_AFTER = 2.0  # seconds; a task that is quicker has its output shown in one piece
_COLOURS = {"executed": 32, "from-cache": 36, "failed": 31, "skipped": 33, "would-run": 33, "may-run": 33}
_WORDS = {"from-cache": "from cache", "up-to-date": "up to date", "would-run": "would run", "may-run": "may run"}


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def printable(text: str) -> str:
    """A file's name may hold a newline or an escape sequence, which must not act on the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Display(Listener):
    def __init__(self, colour: bool = False) -> None:
        self._colour = colour
        self._folds = os.environ.get("GITHUB_ACTIONS") == "true"
        self._shown: dict[str, int] = {}  # how much of a running task's log has been shown
        self._since: dict[str, float] = {}
        self._pending: list[bytes] = []

    def __enter__(self) -> Display:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def flush(self) -> None:
        data, self._pending = b"".join(self._pending), []
        if data:
            try:
                sys.stderr.buffer.write(data)
                sys.stderr.buffer.flush()
            except OSError:
                pass  # nobody is reading, which is no reason to stop the work

    def line(self, text: str) -> None:
        self._pending.append(text.encode(errors="backslashreplace") + b"\n")

    def paint(self, text: str, colour: int) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self._colour else text

    def say(self, text: str) -> None:
        self.line(f"{self.paint('ensue:', 33)} {printable(text)}")

    def printed(self, data: bytes) -> None:
        self._pending.append(data + b"\n" * (data[-1:] not in b"\n"))
        self.flush()

    def started(self, node: Node) -> None:
        self._shown[node.name], self._since[node.name] = 0, time.monotonic()

    def _new_output(self, node: Node, start: int) -> bytes:
        try:
            with open(log_path(node.name), "rb") as log:
                log.seek(start)
                return log.read()
        except OSError:
            return b""

    def _live(self, node: Node, data: bytes) -> None:
        name = self.paint(f"{printable(node.name)} |", 2).encode(errors="backslashreplace")
        # Of a line that a progress bar has rewritten, only the last form is shown.
        self._pending += [
            b"%s %s\n" % (name, line.rstrip(b"\r").rpartition(b"\r")[2]) for line in data.split(b"\n")[:-1]
        ]

    def tick(self, progress: Progress) -> None:
        for node in progress.running:
            if time.monotonic() - self._since[node.name] > _LIVE_AFTER and not self._folds:
                data = self._new_output(node, self._shown[node.name])
                self._shown[node.name] += (end := data.rfind(b"\n") + 1)
                self._live(node, data[:end])
        self.flush()

    def is_worth_a_line(self, node: Node, output: bytes) -> bool:
        return True

    def finished(self, node: Node) -> None:
        shown = self._shown.pop(node.name, None)
        self._since.pop(node.name, None)
        failed, names = node.outcome == "failed", node.shown_as
        if not names or (node.outcome == "up-to-date" and not node.reasons[0].startswith("accepted")):
            return
        output = self._new_output(node, 0 if failed else shown) if shown is not None and node.logged else b""
        if not self.is_worth_a_line(node, output):
            return
        if shown and not failed:
            self._live(node, output + b"\n" * (output[-1:] not in b"\n"))
            output = b""
        past = node.origin.seconds if node.origin else 0.0
        took = (
            f" ({duration(node.seconds)})"
            if shown is not None
            else f" (took {duration(past)})"
            if past >= 0.005
            else ""
        )
        word = self.paint(f"{_WORDS.get(node.outcome, node.outcome):<10}", _COLOURS.get(node.outcome, 0))
        head = f"{word} {printable(', '.join(names))}{took}"
        if not failed:
            head += self.paint(f": {printable('; '.join(node.reasons[:3]))}", 2)
        fold = self._folds and output and not failed
        self.line(f"::group::{head}" if fold else head)
        if output:
            stop = os.urandom(8).hex().encode()  # what a task prints must not pass for a workflow command
            output += b"\n" * (output[-1:] != b"\n")
            self._pending.append(b"::stop-commands::%s\n%s::%s::\n" % (stop, output, stop) if self._folds else output)
        if fold:
            self.line("::endgroup::")
        if failed:
            self.line(self.paint(f"'{printable(node.name)}' ({node.spec.where}) failed: {node.error}", 31))
            for hint in node.hints:
                self.line(f"  {printable(hint)}")
            self.flush()

    def summarise(self, session: Session) -> None:
        counts = session.counts()
        total = sum(counts.values())
        parts = ", ".join(f"{count:,} {_WORDS.get(outcome, outcome)}" for outcome, count in sorted(counts.items()))
        worked = any(outcome in counts for outcome in ("executed", "from-cache", "failed"))
        text = f"{total:,} task{'s' * (total != 1)}: {parts}{f', in {duration(session.clock())}' * worked}"
        self.line(text if total else "no task runs by default; `ensue list` shows those that can be named")
        if session.stopping:
            self.line("ensue: interrupted")
        self.flush()


def display_for(request: Request) -> Display:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        return Display()
    from ensue.cli.terminal import Terminal

    return Terminal(colour=not os.environ.get("NO_COLOR"), complete=request.mode != "run")
