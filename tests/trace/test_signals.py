"""Signals and processes behave under the tracer as they do without it."""

import os
import time
from pathlib import Path

import pytest

from ensue.execute import leftovers
from ensue.trace import syscalls


def test_the_way_that_was_asked_for_is_used(bench, way):
    worker = int(bench.run("cut -d' ' -f4 /proc/$PPID/stat").stdout)
    descriptors = [os.readlink(link) for link in Path(f"/proc/{worker}/fd").iterdir()]
    assert ("anon_inode:seccomp notify" in descriptors) == (way == "notifications")


def test_ptrace_takes_over_where_a_listener_is_refused(bench, monkeypatch):
    def refuse(program):
        raise OSError(16, "busy")

    monkeypatch.setattr(syscalls, "install_notifying_filter", refuse)
    bench.write("a")
    assert "ra" in bench.run("cat a").trace.phases["task"]


def test_no_signal_makes_a_call_fail(bench):
    bench.write("a")
    report = bench.python("""
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        failed = 0
        for _ in range(10_000):
            failed += libc.access(b"a", 0) != 0
            failed += libc.close(libc.open(b"a", 0)) != 0
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(failed)
    """)
    assert report.stdout == b"0\n"


def test_a_call_that_really_blocks_is_still_interrupted(bench):
    os.mkfifo(bench.root / "fifo")
    bench.python("""
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        assert libc.open(b"fifo", 0) == -1
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)


def test_a_task_starts_with_no_signal_blocked_and_all_cores(bench):
    report = bench.run("grep SigBlk /proc/self/status")
    assert int(report.stdout.split()[1], 16) == 0
    assert int(bench.run("nproc").stdout) == len(os.sched_getaffinity(0))


def test_a_stopped_process_stays_stopped(bench):
    text = "sleep 9 & kill -STOP $!; sleep 0.2; cut -d' ' -f3 /proc/$!/stat; kill -KILL $!"
    assert bench.run(text).stdout.upper() == b"T\n"


@pytest.mark.parametrize("traced", [True, False])
def test_a_child_that_still_writes_a_project_file_is_waited_for(bench, traced):
    bench.run("echo body | tee >(exec > late; echo head; sleep 0.6; cat)", traced=traced)
    assert (bench.root / "late").read_text() == "head\nbody\n"


@pytest.mark.parametrize("traced", [True, False])
def test_any_other_child_is_ended(bench, traced):
    bench.write("a")
    started = time.monotonic()
    pid = int(bench.run("sleep 50 < a > $TMPDIR/log & echo $!", traced=traced).stdout)
    assert time.monotonic() - started < 30
    time.sleep(0.05)
    assert not os.path.exists(f"/proc/{pid}/cwd")


@pytest.mark.parametrize("traced", [True, False])
def test_an_output_whose_writer_was_killed_is_no_success(bench, monkeypatch, traced):
    monkeypatch.setattr(leftovers, "IDLE_LIMIT", 0.3)
    report = bench.attempt("sleep 50 > o &", outputs=[("o", False)], traced=traced)
    assert "left sleep running with o open for writing" in report.ending


def test_a_timeout_ends_the_wait_for_a_writer(bench):
    assert bench.attempt("while :; do echo; sleep 0.05; done > o &", timeout=0.6).ending == "timeout"
