"""Which schedulers and workers are used, and what is said of the others."""

import select
import socket
from importlib.metadata import distribution

import pytest
from cluster.parts import line_of

from ensue.cluster.address import checked
from ensue.errors import Mistake

TOUCH = 'sh("touch {dst}", dst=out("build/done"))'


@pytest.mark.parametrize("address", ["127.0.0.1:1", "tcp://localhost:1/", "TCP://[::1]:1", "tls://login.example:1"])
def test_loopback_and_tls_addresses_are_taken(address):
    assert checked(address).startswith(("tcp://", "tls://")) and checked(address).endswith(":1")


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        ("192.0.2.1:8786", "TLS"),
        ("tcp://localhost.example:8786", "TLS"),
        ("tcp://127.0.0.1.example:8786", "TLS"),
        ("tcp://127.0.0.1", "not a scheduler's address"),
        ("tcp://127.0.0.1:port", "not a scheduler's address"),
        ("http://127.0.0.1:8787/status", "not a scheduler's address"),
        ("tcp://me:sesame@127.0.0.1:1", "not a scheduler's address"),
    ],
)
def test_other_addresses_are_refused(address, complaint):
    with pytest.raises(Mistake, match=complaint) as refusal:
        checked(address)
    assert "sesame" not in str(refusal.value)


def test_plain_tcp_off_loopback_is_refused_before_connecting(project):
    project.declare(TOUCH)
    with socket.create_server(("127.0.0.1", 0)) as server:
        # 0.0.0.0 is not a loopback address, yet it would lead to this socket.
        assert "TLS" in project.error("run", "--cluster", f"tcp://0.0.0.0:{server.getsockname()[1]}")
        assert not select.select([server], [], [], 0)[0]


def test_an_unreachable_scheduler_and_a_missing_extra_are_explained(project):
    project.declare(TOUCH)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert f"cannot reach the Dask scheduler at {address}" in project.error("run", "--cluster", address)
        absent = project.write("../absent/distributed.py", "raise ModuleNotFoundError(name='distributed')")
        assert "extra 'cluster'" in project.error("run", "--cluster", address, PYTHONPATH=str(absent.parent))


def test_a_worker_of_another_version_is_refused_and_a_lost_scheduler_fails_the_run(project, own_cluster, tmp_path):
    project.write("../old/ensue/__init__.py", "__version__ = '0.0.0'")
    cluster = own_cluster().add("antique", PYTHONPATH=str(tmp_path / "old"))
    project.declare(f'sh("echo $$ > {tmp_path}/pid; sleep 600", dst=out("build/never"))')
    said = project.error("run", "--cluster", cluster.address)
    assert "'antique'" in said and "Ensue 0.0.0" in said

    run = project.spawn("run", "--cluster", cluster.add("modern").address)
    line_of(tmp_path / "pid")
    cluster.scheduler.kill()
    said = run.communicate(timeout=60)[1]
    assert "'antique'" in said and "left out" in said
    assert run.returncode == 1 and "has gone" in said and "Traceback" not in said


def test_another_version_of_dask_is_named(project, own_cluster, tmp_path):
    info = "../other/distributed-2020.1.0.dist-info"
    project.write(f"{info}/METADATA", "Name: distributed\nVersion: 2020.1.0\n")
    project.write(f"{info}/entry_points.txt", distribution("distributed").read_text("entry_points.txt"))
    cluster = own_cluster().add("antique", PYTHONPATH=str(tmp_path / "other"))
    project.declare(TOUCH)
    said = project.error("run", "--cluster", cluster.address)
    assert "another version of Dask (distributed 2020.1.0" in said and "memory" not in said
    said = project.error("run", "--cluster", cluster.address, PYTHONPATH=str(tmp_path / "other"))
    assert f"the scheduler at {cluster.address} has another version of Dask" in said
