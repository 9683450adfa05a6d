"""What a build prints. Whoever runs the build calls a method of `StatusPrinter` for each thing that happens."""

from __future__ import annotations

import os
from itertools import chain

from ensue.ninja.errors import diagnostic
from ensue.ninja.manifest import CONSOLE_POOL, Edge
from ensue.ninja.options import Options, default_jobs
from ensue.ninja.progress import Progress
from ensue.ninja.terminal import Terminal, strip_escapes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import IO

_DEFAULT_FORMAT = "[%f/%t] "
_RED = "\x1b[31m"
_RESET = "\x1b[0m"


class StatusPrinter:
    """The status line, the output of commands, and Ninja's own messages. Phony edges are not reported to it.

    One build is: `edge_added` for each edge that may run; `build_started`; for each edge either `edge_removed`, or
    `edge_started` and `edge_finished`; and `build_finished`. Edges may also be added while the build runs.
    """

    def __init__(
        self,
        options: Options,
        stdout: IO[bytes],
        stderr: IO[bytes],
        environ: Mapping[str, str],
        clock: Callable[[], float],
    ) -> None:
        self._options = options
        self._stdout = stdout
        self._stderr = stderr
        self._terminal = Terminal(stdout, environ, may_overwrite=not options.verbose and not options.quiet)
        self._format = environ.get("NINJA_STATUS", _DEFAULT_FORMAT)
        self._clock = clock
        self._origin = clock()
        self._progress = self._new_progress()
        self._expected: dict[Edge, float | None] = {}
        self._started_at: dict[Edge, float] = {}
        self._explanations: dict[Edge, list[str]] = {}

    def edge_added(self, edge: Edge, expected_seconds: float | None = None) -> None:
        """Count an edge in the total. How long it took last time improves the estimates."""
        self._expected[edge] = expected_seconds
        self._progress.add(expected_seconds)

    def edge_removed(self, edge: Edge) -> None:
        """Take an edge out of the total, because it has turned out to be up to date."""
        self._progress.remove(self._expected.pop(edge))
        self._explanations.pop(edge, None)

    def explain(self, edge: Edge, reason: str) -> None:
        """Give a reason why an edge runs. Under `-d explain` it is printed before the edge's status line."""
        if self._options.explain:
            self._explanations.setdefault(edge, []).append(reason)

    def build_started(self) -> None:
        """Raises NinjaError if NINJA_STATUS is wrong, so that no later call does."""
        if not self._options.quiet:
            self._progress.format(self._format)

    def edge_started(self, edge: Edge) -> None:
        """Report a start. An edge of the console pool has the terminal to itself from when this returns."""
        now = self._now()
        self._started_at[edge] = now
        self._progress.start(now)
        if edge.pool == CONSOLE_POOL or self._terminal.overwrites:
            self._show_status(edge)
        if edge.pool == CONSOLE_POOL:
            self._terminal.lock()

    def console_printed(self, output: Iterable[bytes]) -> None:
        """Pass on what the running edge of the console pool has printed."""
        for data in output:
            self._stdout.write(data)
        self._stdout.flush()

    def edge_finished(self, edge: Edge, exit_code: int, output: Iterable[bytes] = ()) -> None:
        """Report an end. `output` is what the command printed on both its streams, in pieces."""
        now = self._now()
        self._progress.finish(now, now - self._started_at.pop(edge), self._expected.pop(edge))
        if edge.pool == CONSOLE_POOL:
            self._terminal.unlock()
        else:
            self._show_status(edge)
        self._progress.running -= 1
        if exit_code != 0:
            self._show_failure(edge, exit_code)
        pieces = (data for data in output if data)
        first = next(pieces, None)
        if first is not None:
            # Builds force colours on, since a command's output is always a pipe. They must not end up in log files.
            whole = chain([first], pieces)
            self._terminal.print_below(whole if self._terminal.has_color else strip_escapes(whole))

    def build_finished(self) -> None:
        """End the status line. Another build may follow, as after the build file was made again."""
        self._terminal.unlock()
        self._terminal.print_below()
        self._progress = self._new_progress()

    def entering_directory(self, directory: str) -> None:
        """Announce `-C`, in the form by which editors learn where relative paths start."""
        if not self._options.quiet and self._options.tool is None:
            self.info(f"Entering directory `{directory}'")

    def no_work(self) -> None:
        if not self._options.quiet:
            self.info("no work to do.")

    def build_stopped(self, cause: str) -> None:
        """Say why a build failed, such as "subcommand failed" or "interrupted by user"."""
        self.info(f"build stopped: {cause}.")

    def statistics(self, executed: int, restored: int) -> None:
        """Under `-d stats`, give the counts of edges and the time of the whole call."""
        if self._options.stats:
            table = f"executed  {executed}\nrestored  {restored}\nseconds   {self._now():.3f}\n"
            self._terminal.print_below([table.encode()])

    def info(self, message: str) -> None:
        self._terminal.print_below([os.fsencode(f"ninja: {message}\n")])

    def note(self, message: str) -> None:
        """Give advice that is no warning, since nothing is wrong with the build."""
        if not self._options.quiet:
            self._print_on_stderr(diagnostic("note", message))

    def warning(self, message: str) -> None:
        self._print_on_stderr(diagnostic("warning", message))

    def error(self, message: str) -> None:
        self._print_on_stderr(diagnostic("error", message))

    def _now(self) -> float:
        return self._clock() - self._origin

    def _new_progress(self) -> Progress:
        return Progress(rate_window=self._options.jobs or default_jobs())

    def _print_on_stderr(self, text: str) -> None:
        self._terminal.print_below()  # Otherwise the text would continue the status line.
        self._stderr.write(os.fsencode(text))
        self._stderr.flush()

    def _show_status(self, edge: Edge) -> None:
        for reason in self._explanations.pop(edge, []):
            self._print_on_stderr(f"ninja explain: {reason}\n")
        if self._options.quiet:
            return
        text = edge.command if self._options.verbose or not edge.description else edge.description
        self._terminal.show_status(self._progress.format(self._format) + text)

    def _show_failure(self, edge: Edge, exit_code: int) -> None:
        label = f"FAILED: [code={exit_code}] "
        if self._terminal.has_color:
            label = _RED + label + _RESET
        outputs = "".join(path + " " for path in edge.all_outputs())
        self._terminal.print_below([os.fsencode(f"{label}{outputs}\n{edge.command}\n")])
