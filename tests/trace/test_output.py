"""What a task prints reaches its logs and its result, without secrets."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensue import values
from ensue.execute.large_text import LargeText
from ensue.execute.masking import Masker


@pytest.mark.parametrize("traced", [True, False])
def test_the_log_has_both_streams_and_a_second_file_has_standard_error(bench, traced):
    errors = Path(f"{bench.log}.stderr")
    text = "echo 1 >&2; echo 2; sleep 0.2; echo 3; echo 4 hush >&2"
    assert bench.run(text, secrets=["hush"], traced=traced).stdout == b"2\n3\n"
    assert (bench.printed(), errors.read_text()) == ("1\n2\n3\n4 ***\n", "1\n4 ***\n")
    bench.run("echo quiet", traced=traced)
    assert not errors.exists()


def test_merged_streams_keep_their_exact_order(bench):
    bench.run("for n in $(seq 200); do echo $n >&$((n % 2 + 1)); done", merged=True)
    assert bench.printed().split() == [str(n) for n in range(1, 201)]
    assert not os.path.exists(f"{bench.log}.stderr")
    bench.run("echo apart >&2")
    assert Path(f"{bench.log}.stderr").read_text() == "apart\n"


def test_a_functions_standard_error_is_kept_apart(project, way):
    project.env["ENSUE_TRACER"] = way
    project.write("a", "text")
    project.declare("""
        import sys

        @task
        def speak():
            print(open("a").read())
            print("warning", file=sys.stderr)

        speak()
    """)
    project.build("speak")
    assert "warning\n" in [path.read_text() for path in (project / ".ensue").rglob("*.stderr")]
    project.write("a", "other")
    assert project.build("speak").ran == ["speak"]


def masked(pieces, *secrets):
    masker = Masker(secrets)
    return b"".join(map(masker.feed, pieces)) + masker.feed(b"", last=True)


@pytest.mark.parametrize(
    "text, expected",
    [
        (b"get https://me:p%40ss@host/a", b"get https://me:***@host/a"),
        (b"redis://:a@b:c@host:1", b"redis://:***@host:1"),
        (b"http://host:80/a@b ssh://git@host:22 a:", b"http://host:80/a@b ssh://git@host:22 a:"),
        (b"abc abcdef abcde aaa", b"*** *** ***de ***a"),
    ],
)
def test_masking_does_not_depend_on_how_the_stream_is_cut(text, expected):
    for size in range(1, len(text) + 1):
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        assert masked(pieces, "abc", "abcdef", "aa") == expected


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([b"\n", b"\xc3", b"\xa9", b"\xff", b"a\n", b""]), max_size=6))
def test_a_streamed_text_is_the_same_value_as_a_packed_one(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "value"
    text, pieces = LargeText(str(path)), [b"x" * 300, *pieces]
    for piece in pieces:
        text.write(piece)
    value, packed = text.finish(), values.pack(os.fsdecode(b"".join(pieces).removesuffix(b"\n")))
    assert (value.digest, value.size) == (packed.digest, path.stat().st_size)
    assert path.read_bytes() == b"".join(packed.chunks)


def test_a_large_result_goes_by_file(bench):
    report = bench.run("seq 400000")
    assert report.stdout == b"" and values.load(report.reply["file"]).endswith("\n399999\n400000")


def test_a_large_result_reaches_the_next_task(project):
    project.declare("""
        @task
        def last(text):
            return text.split()[-1]

        last(sh("seq 400000"))
    """)
    assert project.value("last") == "400000"
