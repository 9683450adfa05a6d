"""The kernel reports a task's births and ends in any order. A busy machine shows the rare ones only now and then."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tracing needs Linux")


@pytest.mark.parametrize("has_ended", [True, False], ids=["a zombie", "another process with the same id"])
def test_a_child_whose_end_is_reported_before_its_birth(has_ended):
    from ensue.trace.tracer import Tracer

    on_alarm, tracer = signal.getsignal(signal.SIGALRM), Tracer()
    signal.signal(signal.SIGALRM, on_alarm)
    tracer.expect_fork(launcher=os.getppid())
    tracer._note_birth(os.getppid(), os.getpid())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        if has_ended:
            child.stdin.close()
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        tracer._on_exit(child.pid, 0)
        tracer._note_birth(os.getpid(), child.pid)
        assert tracer.has_other_processes() != has_ended
