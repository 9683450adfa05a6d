"""A real scheduler and workers on loopback, each a process with a folder of its own."""

import json
import os
import subprocess
from pathlib import Path

from scratch import SCRIPTS, eventually

ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder, *options, **variables):
        self.folder, self.workers = folder, {}
        self.tools = folder / "tools"  # on the workers' PATH alone
        self.tools.mkdir(parents=True)
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(("ENSUE_", "DASK_"))}
        self._env |= {"PATH": os.pathsep.join([str(self.tools), SCRIPTS, os.environ["PATH"]]), **variables}
        self._env |= {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}
        file = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "scheduler", "--port", "0", "--scheduler-file", file, *options)
        eventually(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def _start(self, name, *words, **variables):
        (self.folder / name).mkdir()
        with open(self.folder / name / "log", "w") as log:
            command = [f"{SCRIPTS}/dask", *map(str, words), *ON_LOOPBACK]
            return subprocess.Popen(command, cwd=self.folder / name, env=self._env | variables, stderr=log)

    def add(self, *names, threads=1, **variables):
        for name in names:
            options = ["--no-nanny", "--nthreads", threads, "--name", name, "--memory-limit", "1GiB"]
            options += ["--local-directory", self.folder / name]
            self.workers[name] = self._start(name, "worker", self.address, *options, **variables)
        eventually(lambda: all("Registered to" in (self.folder / name / "log").read_text() for name in names))
        return self

    def tool(self, name, text):
        (self.tools / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.tools / name).chmod(0o755)

    def holders(self, data):
        """Return the files on the workers that contain these bytes."""
        found = []
        for path in (Path(at, name) for at, _, names in os.walk(self.folder) for name in names):
            try:
                found += [path] * (data in path.read_bytes())
            except OSError:
                continue
        return found

    def close(self):
        for process in (*self.workers.values(), self.scheduler):
            process.kill()
            process.wait()


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def line_of(path):
    return eventually(lambda: path.exists() and path.read_text().endswith("\n") and path.read_text().strip())
