"""A run as plain lines on standard error."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator

from ensue.cli import escapes, github
from ensue.engine.build import Build
from ensue.engine.events import Listener, Progress, ServiceChange
from ensue.engine.summary import WORKED, Summary
from ensue.execute import terminal
from ensue.observe.diagnose import INTERRUPTED
from ensue.plan.task import Task, TaskResult
from ensue.project.context import Project
from ensue.project.locks import log_path, stderr_path
from ensue.reasons import Why
from ensue.records import Outcome
from ensue.text import counted, duration, printable

_LIVE_AFTER = 2.0  # Seconds. A task that is quicker has its output shown in one piece.
_PIECE = 1 << 20  # Logs are read in pieces of so many bytes, since one may be larger than memory.
RED, GREEN, YELLOW, CYAN, FAINT = 31, 32, 33, 36, 2
_COLOURS = {Outcome.EXECUTED: GREEN, Outcome.FROM_CACHE: CYAN, Outcome.FAILED: RED, Outcome.UP_TO_DATE: 0}


class Running:
    """A task whose process has started."""

    def __init__(self) -> None:
        self.since = time.monotonic()
        self.shown = 0  # How many bytes of its log have been shown.
        self.service_change: ServiceChange | None = None


def _pieces(path: str, start: int = 0) -> Iterator[bytes]:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(start)
        while data := file.read(_PIECE):
            yield data


def _word(outcome: Outcome) -> str:
    return outcome.value.replace("-", " ")


def _word_for(task: Task, result: TaskResult) -> str:
    """People are told more than the outcome says in two cases."""
    if result.predicted:
        return "would be restored"
    if task.spec.options.service and result.error == INTERRUPTED:
        return "stopped"
    return _word(result.outcome)


def _counts_by_word(summary: Summary) -> Counter[str]:
    counts = Counter({_word(outcome): count for outcome, count in summary.counts().items()})
    words = {
        name: _word_for(task, task.result)
        for task in summary.decided
        if task.result and (task.result.predicted or task.result.error)
        for name in task.shown_as(task.has_failed)
    }
    for row in summary.rows() if words else ():
        if row.name in words and row.outcome in (Outcome.WOULD_RUN, Outcome.FAILED):
            counts[_word(row.outcome)] -= 1
            counts[words[row.name]] += 1
    return +counts


class Display(Listener):
    def __init__(self, colour: bool = False) -> None:
        self.project: Project | None = None  # Without it, no command is shown.
        self.is_verbose = False
        self.leaves_services = False  # Under `--watch`, their output is shown between the runs.
        self._turn = terminal.Turn(terminal.device())  # While a task has the terminal, lines wait.
        self.shows_colour = colour
        self._folds = github.is_listening()
        self._running: dict[str, Running] = {}
        self._pending: list[bytes] = []

    def __enter__(self) -> Display:
        return self

    def __exit__(self, *_: object) -> None:
        self._turn.close()
        self.flush()

    def flush(self) -> None:
        if not self._turn.is_taken():
            self._write_pending()

    def _write_pending(self) -> None:
        pending, self._pending = self._pending, []
        if data := b"".join(pending):
            with contextlib.suppress(OSError):  # Nobody may be reading, which is no reason to stop the work.
                sys.stderr.buffer.write(data)
                sys.stderr.buffer.flush()

    def _add(self, text: str) -> None:
        self._pending.append(text.encode(errors="backslashreplace"))

    def line(self, text: str) -> None:
        self._add((github.inert(text) if self._folds else text) + "\n")

    def paint(self, text: str, colour: int) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self.shows_colour else text

    def say(self, text: str) -> None:
        self.line(f"{self.paint('ensue:', YELLOW)} {printable(text)}")

    def printed(self, data: bytes) -> None:
        if data:
            self._show_output(iter([data]))
        self.flush()

    def step_aside(self) -> None:
        self._write_pending()

    def started(self, task: Task) -> None:
        self._running[task.name] = Running()
        if self.is_verbose:
            self._show_command(task, f"{printable(task.name)}: ")

    def service_changed(self, task: Task, change: ServiceChange) -> None:
        self._running[task.name].service_change = change

    def _show_command(self, task: Task, prefix: str) -> None:
        from ensue.cli.command_text import command_lines

        for line in command_lines(task, self.project.graph) if self.project else ():
            self.line(self.paint(prefix + line, FAINT))

    def _show_output(self, pieces: Iterator[bytes]) -> None:
        """Show what a task printed as it is, ending with a whole line."""
        before, after = github.fence() if self._folds else ("", "")
        self._add(before)
        unfinished = b""
        for data in pieces:
            lines, newline, unfinished = (unfinished + data).rpartition(b"\n")
            self._pending.append(lines + newline)
            if len(unfinished) > _PIECE:
                self._pending.append(unfinished[:-1])
                unfinished = unfinished[-1:]
            if len(data) == _PIECE:
                self.flush()
        if unfinished:
            self._pending.append(unfinished + b"\n")
        self._add(after)

    def _show_live(self, task: Task, running: Running, to_the_end: bool) -> None:
        """Show the new whole lines of a task's log, each after the task's name."""
        prefix = self.paint(f"{printable(task.name)} |", FAINT).encode(errors="backslashreplace")
        while data := next(_pieces(log_path(task.name), running.shown), b""):
            is_last = len(data) < _PIECE
            end = len(data) if is_last and to_the_end else data.rfind(b"\n") + 1
            if not end and is_last:
                return
            end = end or len(data)
            running.shown += end
            for line in data[:end].removesuffix(b"\n").split(b"\n"):
                # Of a line that a progress bar has rewritten, only the last form is shown.
                self._pending.append(b"%s %s\n" % (prefix, line.rstrip(b"\r").rpartition(b"\r")[2]))
            if is_last or not to_the_end:
                return
            self.flush()

    def tick(self, progress: Progress) -> None:
        for task in progress.running:
            running = self._running.get(task.name)
            if not running or self._folds or (self.leaves_services and task.spec.options.service):
                continue
            if task.spec.options.service or time.monotonic() - running.since > _LIVE_AFTER:
                self._show_live(task, running, to_the_end=False)
        self.flush()

    def is_worth_a_line(self, result: TaskResult, has_output: bool) -> bool:
        return True

    def finished(self, task: Task, result: TaskResult) -> None:
        running, failed = self._running.pop(task.name, None), result.outcome is Outcome.FAILED
        if result.outcome is Outcome.UP_TO_DATE and result.reasons[0].kind is not Why.ACCEPTED:
            return
        if running and task.spec.options.service and self._has_shown_service(task, result, running):
            return
        names, log = task.shown_as(failed), self._log_to_show(task, result, running)
        if not names or not self.is_worth_a_line(result, bool(log)):
            return
        if running and running.shown and not failed:
            self._show_live(task, running, to_the_end=True)
            log = ""
        head = self._head(task, names, result, was_executed=running is not None)
        is_folded = self._folds and log and not failed
        if is_folded:
            self._add(f"::group::{head.replace('##[', '## [')}\n")
        else:
            self.line(head)
        if log:
            is_replayed_plainly = running is None and not escapes.are_wanted(self.shows_colour)
            self._show_output(escapes.removed(_pieces(log)) if is_replayed_plainly else _pieces(log))
        if is_folded:
            self._add("::endgroup::\n")
        if failed:
            self._show_failure(task, result)

    def _has_shown_service(self, task: Task, result: TaskResult, running: Running) -> bool:
        """A service that goes on, or that the user has stopped, has neither finished its work nor failed at it."""
        if running.service_change:
            word = running.service_change.value
        elif result.error == INTERRUPTED:
            self._show_live(task, running, to_the_end=True)
            word = _word_for(task, result)
        else:
            return False
        self.line(f"{self.paint(f'{word:<10}', GREEN)} {printable(task.name)}")
        return True

    def _log_to_show(self, task: Task, result: TaskResult, running: Running | None) -> str:
        """A hit repeats the warnings of the run that did the work."""
        if not result.logged:
            return ""
        if running:
            return log_path(task.name)
        warnings = stderr_path(log_path(task.name))
        return warnings if result.outcome is Outcome.FROM_CACHE and os.path.exists(warnings) else ""

    def _head(self, task: Task, names: list[str], result: TaskResult, was_executed: bool) -> str:
        word = self.paint(f"{_word_for(task, result):<10}", _COLOURS.get(result.outcome, YELLOW))
        head = f"{word} {printable(', '.join(names))}"
        if was_executed:
            head += f" ({duration(result.seconds)})"
        elif result.origin and result.origin.seconds >= 0.005:
            head += f" (took {duration(result.origin.seconds)})"
        if result.outcome is not Outcome.FAILED:
            head += self.paint(f": {printable('; '.join(map(str, result.reasons[:3])))}", FAINT)
        return head

    def _show_failure(self, task: Task, result: TaskResult) -> None:
        self.line(self.paint(f"'{printable(task.name)}' ({task.spec.where}) failed: {result.error}", RED))
        self._show_command(task, "  ")
        if result.excused:
            self.line("  It is optional, so the run goes on, and its result is None.")
        for hint in result.hints:
            self.line(f"  {printable(hint)}")
        self.flush()

    def summarise(self, build: Build) -> None:
        counts = _counts_by_word(build.summary)
        parts = [f"{count:,} {word}" for word, count in sorted(counts.items())]
        if any(_word(outcome) in counts for outcome in WORKED):
            parts.append(f"in {duration(build.clock())}")
        if counts:
            self.line(f"{counted(sum(counts.values()), 'task')}: {', '.join(parts)}")
        else:
            self.line("no task runs by default; `ensue list` shows those that can be named")
        if build.is_stopping:
            self.line("ensue: interrupted")
        self.flush()


class Quiet(Display):
    """Shows what the build file prints, and nothing about tasks."""

    def finished(self, task: Task, result: TaskResult) -> None:
        pass
