"""A task starts on its tracer's core, and never notices."""

import os
import shutil
import time

import pytest

CORES = os.sched_getaffinity(0)

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


@pytest.mark.parametrize("command", ["nproc", "nproc; nproc", "nproc & nproc & nproc; wait", "sleep 0.003; nproc"])
def test_each_process_finds_all_cores(bench, command):
    for _ in range(10):
        assert set(map(int, bench.run(command).stdout.split())) == {len(CORES)}


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
@pytest.mark.parametrize("core", sorted(CORES)[:2])
def test_the_core_that_a_task_chooses_is_inherited(bench, core):
    for _ in range(10):
        assert bench.run(f"taskset -c {core} sh -c 'nproc; nproc & nproc; wait'").stdout == b"1\n1\n1\n"


def test_a_task_that_only_computes_is_released(bench):
    bench.start("echo $$ > pid; while :; do :; done")
    pid, deadline = bench.root / "pid", time.monotonic() + 30
    while not (pid.exists() and pid.read_text() and os.sched_getaffinity(int(pid.read_text())) == CORES):
        assert time.monotonic() < deadline
        time.sleep(0.01)
