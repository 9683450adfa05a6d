"""What a build prints, beside what Ninja prints for the same commands."""

import contextlib
import io
import os
import pty
import subprocess
import termios
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensue.ninja import VERSION, options, targets
from ensue.ninja.errors import NinjaError
from ensue.ninja.status import StatusPrinter
from ensue.ninja.terminal import elide_middle, strip_escapes
from ninja.parts import ENV, load, program

CHAIN = """\
rule run
  command = $c
build silent: run
  c = true
build unfinished: run silent
  c = printf '\x1b[31mred\x1b[0m and no line break'
  description = a description that is \x1b[1mfar too long\x1b[0m for a narrow \x1b[32mterminal\x1b[0m
build console: run unfinished
  c = echo from the console
  pool = console
build bytes: run console
  c = printf 'a\\0b\\377\\n' >&2
build bad | other$ output: run bytes
  c = echo oh; exit 3
"""


def printed(build, on_terminal):
    """Call `build` with a descriptor, and return all that is written to it."""
    reading, writing = pty.openpty() if on_terminal else os.pipe()
    if on_terminal:
        termios.tcsetwinsize(writing, (24, 40))
    build(writing)
    os.close(writing)
    data = b""
    with contextlib.suppress(OSError):
        while piece := os.read(reading, 4096):
            data += piece
    os.close(reading)
    return data


@pytest.mark.parametrize("on_terminal", [True, False])
@pytest.mark.parametrize(
    "flags, variables",
    [
        ("", {}),
        ("-v", {}),
        ("--quiet", {}),
        ("-C .", {"TERM": "dumb"}),
        ("", {"CLICOLOR_FORCE": "1"}),
        ("", {"CLICOLOR_FORCE": "0", "NINJA_STATUS": ""}),
        ("", {"NINJA_STATUS": "%s %t %r %u %f %p %% "}),
    ],
)
def test_the_bytes_are_ninjas(on_terminal, flags, variables):
    manifest, environ = load(CHAIN), ENV | {"TERM": "xterm"} | variables

    def theirs(descriptor):
        subprocess.run([program("ninja", VERSION), *flags.split()], env=environ, stdout=descriptor, stderr=descriptor)

    def mine(descriptor):
        chosen = options.parse(flags.split(), pytest.fail)
        stream = open(descriptor, "wb", closefd=False)
        printer = StatusPrinter(chosen, stream, stream, environ, time.monotonic)
        if chosen.directory:
            printer.entering_directory(chosen.directory)
        edges = targets.needed_edges(manifest, ["bad"])
        for edge in edges:
            printer.edge_added(edge)
        printer.build_started()
        for edge in edges:
            printer.edge_started(edge)
            output = descriptor if edge.pool else subprocess.PIPE
            done = subprocess.run(edge.command, shell=True, stdout=output, stderr=subprocess.STDOUT)
            printer.edge_finished(edge, done.returncode, [bytes([byte]) for byte in done.stdout or b""])
        printer.build_finished()
        printer.build_stopped("subcommand failed")

    assert printed(mine, on_terminal) == printed(theirs, on_terminal)


class Story:
    """A printer with three edges, the first in the console pool, and a clock that the test sets."""

    def __init__(self, *flags, expected=(None, None, None), **environ):
        self.edges = load("rule r\n  command = $out\nbuild a: r\n  pool = console\nbuild b: r\nbuild c: r\n").edges
        self.stream, self.now = io.BytesIO(), 0.0
        chosen = options.parse(list(flags), pytest.fail)
        self.printer = StatusPrinter(chosen, self.stream, self.stream, environ, lambda: self.now)
        for edge, seconds in zip(self.edges, expected, strict=True):
            self.printer.edge_added(edge, seconds)
        self.printer.build_started()

    def run(self, edge, seconds=0, output=()):
        self.printer.edge_started(edge)
        self.now += seconds
        self.printer.edge_finished(edge, 0, output)


def test_output_waits_for_a_console_edge():
    story = Story()
    a, b, c = story.edges
    story.printer.edge_started(a)
    story.run(b, output=[b"x" * (3 << 20), b"\n"])
    story.run(c)
    assert story.stream.getvalue() == b"[0/3] a\n"
    story.printer.edge_finished(a, 0)
    assert story.stream.getvalue() == b"[0/3] a\n[1/3] b\n" + b"x" * (3 << 20) + b"\n[2/3] c\n"


def test_only_edges_that_run_are_explained_and_counted():
    story = Story("-d", "explain")
    a, b, _ = story.edges
    story.printer.explain(a, "perhaps")
    story.printer.explain(b, "x changed")
    story.printer.edge_removed(a)
    story.run(b)
    assert story.stream.getvalue() == b"ninja explain: x changed\n[1/2] b\n"


@pytest.mark.parametrize(
    "expected, lines",
    [
        ((None, None, None), ["4.000 00:04 8.000 00:08  33% 0.2 ? b", "6.000 00:06 3.000 00:03  66% 0.3 1.0 c"]),
        (
            (3994, 9, 2),
            ["4.000 0:00:04 3996.000 1:06:36   0% 0.2 ? b", "6.000 0:00:06 3994.000 1:06:34   0% 0.3 1.0 c"],
        ),
    ],
)
def test_times_and_rates(expected, lines):
    story = Story(expected=expected, NINJA_STATUS="%e %w %E %W %P %o %c ")
    story.run(story.edges[1], 4)
    story.run(story.edges[2], 2)
    assert story.stream.getvalue().decode().splitlines() == lines


def test_an_unknown_placeholder_is_refused_before_anything_runs():
    with pytest.raises(NinjaError, match="fatal: unknown placeholder '%z'"):
        Story(NINJA_STATUS="%z")


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(["a", "é", "\x1b[1m", "\x1b[0;31m"])), st.integers(1, 12))
def test_an_elided_line_fits_and_keeps_its_colours(parts, width):
    text = "".join(parts)
    short = elide_middle(text, width)
    visible, whole = (b"".join(strip_escapes([one.encode()])).decode() for one in (short, text))
    assert len(visible) == min(width, len(whole)) and short.count("\x1b") == text.count("\x1b")
