"""Runs commands in a real worker, without an engine, so that a test can read the worker's report."""

import os

import pytest

from ensue.execute.job import Job, Site
from ensue.execute.pool import Slot


class Bench:
    def __init__(self, folder):
        self.root = folder / "project"
        self.root.mkdir()
        self.log = folder / "log"
        self._site = Site(str(self.root), "run", str(folder / "cache"), (), 1.0, "")
        self._slot = None

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def run(self, command, **fields):
        self._slot = self._slot or Slot(self._site, 0)
        job = Job("command", "task", command, {"PATH": os.environ["PATH"]}, True, str(self.log))
        self._slot.send(job._replace(**fields), None)
        return self._slot.report()

    def close(self):
        if self._slot:
            self._slot.close()


@pytest.fixture
def bench(tmp_path, monkeypatch):
    made = Bench(tmp_path)
    monkeypatch.chdir(made.root)
    yield made
    made.close()
