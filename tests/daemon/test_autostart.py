"""The daemon starts by itself after a slow import, for someone at a terminal."""

import os
import pty
import subprocess
import sys

import pytest

from ensue.cli.autostart import _SIGNS_OF_CI

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the daemon needs Linux")


@pytest.fixture
def slow(project):
    project.env = {name: value for name, value in project.env.items() if name not in (*_SIGNS_OF_CI, "ENSUE_DAEMON")}
    project.declare("import time\ntime.sleep(0.55)\nsh('true')")
    yield project
    project.ensue("daemon", "stop")


def shown_on_a_terminal(project, **variables):
    """Edit the build file, and run."""
    project.write("ensuefile.py", project.read("ensuefile.py") + "\npass")
    ours, theirs = pty.openpty()
    subprocess.run(["ensue", "run"], cwd=project.root, env=project.env | variables, stderr=theirs, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        return terminal.read(65536).decode()


def status(project):
    return project.ensue("daemon", "status").stdout


def test_it_starts_says_so_once_and_serves_the_next_call(slow):
    assert "`daemon = false` turns this off" in shown_on_a_terminal(slow)
    assert "daemon" not in shown_on_a_terminal(slow)
    assert "calls served: 1" in status(slow)


def test_it_does_not_start_without_a_terminal_in_ci_or_against_the_setting(slow):
    slow.ensue("run")
    shown_on_a_terminal(slow, CI="true")
    slow.write("ensue.toml", "daemon = false")
    shown_on_a_terminal(slow)
    assert "not running" in status(slow)
