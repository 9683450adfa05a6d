"""Finds and kills the processes of a run that a test has started."""

import contextlib
import os
import signal
from pathlib import Path


def working_in(project):
    """Return the live processes whose current folder is the project's."""
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/cwd") == str(project.root):
                found.append(int(pid))
    return found


def kill_tree(pid):
    """Freeze a process and all its descendants, then kill them, so that none can tidy up after another."""
    tree = [pid]
    for one in tree:
        with contextlib.suppress(OSError):
            os.kill(one, signal.SIGSTOP)
            for children in Path(f"/proc/{one}/task").glob("*/children"):
                tree += map(int, children.read_text().split())
    for one in tree:
        with contextlib.suppress(OSError):
            os.kill(one, signal.SIGKILL)
