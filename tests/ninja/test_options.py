"""The command line."""

import pytest

from ensue.ninja import options
from ninja.parts import assert_same, ours, real, write


@pytest.mark.parametrize(
    "words, changed",
    [
        ("", {}),
        ("a -nvj4 b -- -k", {"targets": ["a", "b", "-k"], "dry_run": True, "verbose": True, "jobs": 4}),
        ("-C d -fx -j 0 -k0", {"directory": "d", "build_file": "x", "jobs": 0, "most_failures": 0}),
        ("-k -1 -l 2.5x", {"most_failures": 0, "most_load": 2.5}),
        ("--verb --q -l0", {"quiet": True}),
        ("-d explain -d stats -dnostatcache", {"explain": True, "stats": True}),
        ("-d keeprsp -d keepdepfile", {"keep_rspfiles": True, "keep_depfiles": True}),
        ("-w phonycycle=err", {"phony_cycle_is_error": True}),
        ("-vt clean -g -j a", {"verbose": True, "tool": "clean", "tool_arguments": ["-g", "-j", "a"]}),
    ],
)
def test_flags(words, changed):
    assert vars(options.parse(words.split(), pytest.fail)) == vars(options.Options()) | changed


@pytest.mark.parametrize(
    "words",
    [
        "--version -j x", "--vers", "-j x", "-j -1", "-j 1.5", "-k x", "-l x", "-d explian", "-d zzzzzzzz", "-t claen",
        "-t zzzzzzzzz", "-w phonycycle=er", "-w dupbuild=err -t rules", "-f nowhere", "-f .", "-t query",
        "-t targets rul", "-t clean -r", "-t compdb-targets", "-t compdb-targets in", "-t compdb-targets -h",
        "-t inputs out --print0", "-t multi-inputs --delim , out", "-t multi-inputs --delimiter=: out",
    ],
)  # fmt: skip
def test_the_answer_is_ninjas(words):
    write("build.ninja", "build out: phony in\n")
    assert_same(*words.split())


@pytest.mark.parametrize(
    "words",
    ["-h", "--help", "-x", "-j", "--nope", "--ver", "--quiet=1", "-d list", "-w list", "-t list", "-t rules -x"],
)
def test_help_has_ninjas_status_stream_and_first_line(words):
    write("build.ninja", "")
    mine, theirs = (
        (status, stdout.partition("\n")[0], stderr.partition("\n")[0])
        for status, stdout, stderr in (ours(*words.split()), real(*words.split()))
    )
    assert mine == theirs


def test_all_of_ninjas_tools_are_known():
    assert [line.split()[0] for line in real("-t", "list")[1].splitlines()[1:]] == list(options.TOOLS)
