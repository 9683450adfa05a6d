"""Follows docs/cluster.md."""

import os
import re
import signal
import subprocess

from docs.test_pages import ROOT, Reader
from sharing.parts import needs


def follow(reader, heading):
    section = (ROOT / "docs/cluster.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    for block in re.findall(r"^```(\w+)(.*?)\n(.*?)^```", section, re.M | re.S):
        reader.follow(*block)


def test_on_one_machine(project):
    try:
        follow(Reader(project), "On one machine")
    finally:
        (project / "address").unlink(missing_ok=True)
    assert int(project.read("build/lines")) == project.read("dask_here.py").count("\n")


@needs("openssl")
def test_with_tls_on_a_queue_that_starts_workers_when_they_are_wanted(project):
    follow(reader := Reader(project), "TLS")
    follow(reader, "On SLURM")
    project.write("bin/sbatch", '#!/bin/sh\nbash -c "$(cat "$1")" > job.log 2>&1 &\necho $!\n', executable=True)
    project.write("bin/scancel", '#!/bin/sh\nkill "$1"\n', executable=True)
    project.replace(
        "dask_slurm.py", '{"dashboard_address": "127.0.0.1:8787"', '{"host": "127.0.0.1", "dashboard_address": None'
    )
    project.replace("dask_slurm.py", '"/tmp"', repr(str(project.root.with_name("scratch"))))
    project.replace("dask_slurm.py", "scale(jobs=4)", "adapt(maximum_jobs=1)")
    project.declare('sh("touch {dst}", dst=out("build/done"))')
    config = {"DASK_CONFIG": str(project / "tls.yaml")}
    env = project.env | config | {"PATH": f"{project / 'bin'}{os.pathsep}{project.env['PATH']}"}
    with subprocess.Popen(
        ["python", "dask_slurm.py"], cwd=project.root, env=env, stdout=subprocess.PIPE, text=True, process_group=0
    ) as login:
        try:
            address = login.stdout.readline().strip()
            assert address.startswith("tls://127.0.0.1:") and "certificates" in project.error(
                "run", "--cluster", address
            )
            run = project.build("--cluster", address, **config)
        finally:
            os.killpg(login.pid, signal.SIGKILL)
    assert run.ran == ["build/done"] and "waiting for a worker" in run.stderr
