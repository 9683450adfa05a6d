"""Runs commands in a real worker, without an engine, so that a test can read the worker's report."""

import os
import sys
from textwrap import dedent

import pytest

from ensue.execute.job import Job, Site
from ensue.execute.pool import Slot
from ensue.trace import probe


class Bench:
    def __init__(self, folder):
        self.root = folder / "project"
        self.root.mkdir()
        self.outside = folder / "outside"
        self.outside.mkdir()
        self.log = folder / "log"
        self._site = Site(str(self.root), "run", str(folder / "cache"), (), 1.0, "")
        self._slot = None

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def start(self, command, **fields):
        self.log.unlink(missing_ok=True)
        self._slot = self._slot or Slot(self._site, 0)
        job = Job("command", "task", command, {"PATH": os.environ["PATH"]}, True, str(self.log), timeout=60)
        self._slot.send(job._replace(**fields), None)

    def attempt(self, command, **fields):
        self.start(command, **fields)
        return self._slot.report()

    def run(self, command, **fields):
        report = self.attempt(command, **fields)
        assert (report.status, report.ending) == (0, ""), self.printed()
        return report

    def python(self, code, **fields):
        """Run a script that has `os`, and `libc` for the calls that Python lacks."""
        script = self.outside / "script.py"
        script.write_text("import ctypes, os\nlibc = ctypes.CDLL(None)\n" + dedent(code))
        return self.run(f"{sys.executable} -IS {script}", **fields)

    def printed(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def close(self):
        if self._slot:
            self._slot.close()
        self._slot = None


@pytest.fixture(params=["notifications", "ptrace"])
def way(request, monkeypatch):
    """Both ways in which calls reach the tracer."""
    monkeypatch.setenv("ENSUE_TRACER", request.param)
    if request.param == "notifications" and not probe.notifications_help():
        pytest.skip("this kernel or processor uses only ptrace")
    return request.param


@pytest.fixture
def bench(tmp_path, monkeypatch, way):
    made = Bench(tmp_path)
    monkeypatch.chdir(made.root)
    yield made
    made.close()
