"""Follows docs/cluster.md."""

import re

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
def test_with_tls(project, own_cluster):
    follow(Reader(project), "TLS")
    config = {"DASK_CONFIG": str(project / "tls.yaml")}
    cluster = own_cluster("--protocol", "tls", **config)
    project.declare('sh("touch {dst}", dst=out("build/done"))')
    assert cluster.address.startswith("tls://") and "certificates" in project.error("run", "--cluster", cluster.address)
    run = project.spawn("run", "--cluster", cluster.address, **config)
    assert "waiting for a worker" in run.stderr.readline()
    cluster.add("late")
    assert "1 executed" in run.communicate(timeout=60)[1]
