"""`--cluster slurm`, and `wrap="srun"`, on a real SLURM."""

import os
import shutil
import signal
import socket

import pytest
from cluster.parts import is_alive, line_of
from cluster.slurm import Slurm
from cluster.test_manual import follow
from docs.test_pages import Reader
from scratch import eventually

TOUCH = 'sh("touch {dst}", dst=out("build/done"))'
ON_LOOPBACK = "[slurm]\nhost = '127.0.0.1'\n"


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("this needs SLURM's daemons, and root")
    made = Slurm()
    try:
        yield made.start()
    finally:
        made.close()


@pytest.fixture
def queued(project, slurm):
    project.env |= slurm.env
    project.write("ensue.toml", ON_LOOPBACK)
    yield project
    eventually(lambda: not slurm.jobs())  # However a run ends, it leaves no job behind.


def test_the_manuals_example(queued):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("the example would listen beyond loopback")
    follow(Reader(queued), "On SLURM")


@pytest.mark.slow
def test_an_idle_job_is_cancelled_while_the_run_goes_on(queued, slurm, tmp_path):
    queued.declare(f"""
        wide = sh("printenv SLURM_JOB_ID > {{dst}}", dst=out("wide")).options(cpus=4)
        sh("echo on > {tmp_path}/on; until test -e {tmp_path}/gate; do sleep 0.1; done; cp {{src}} {{dst}}",
           src=wide, dst=out("after"))
    """)
    run = queued.spawn("run", "--cluster", "slurm")
    line_of(tmp_path / "on")
    eventually(lambda: len(slurm.jobs()) == 1)
    assert slurm.jobs() != queued.read("wide").split()
    (tmp_path / "gate").touch()
    assert "starts again" not in run.communicate(timeout=60)[1] and run.returncode == 0


def test_jobs_follow_the_backlog_and_the_reservations(queued, tmp_path):
    queued.write("ensue.toml", ON_LOOPBACK + "queue = 'short'\nwalltime = 20\nmemory = '1G'\nsetup = ['export HOME=/']")
    (tmp_path / "started").mkdir()
    queued.declare(f"""
        @task
        def describe(name):
            Path("{tmp_path}/started", name).touch()
            while len(os.listdir("{tmp_path}/started")) < 3:  # All three must have a worker at once.
                __import__("time").sleep(0.02)
            names = "JOB_ID JOB_PARTITION CPUS_PER_TASK MEM_PER_NODE".split()
            return [os.environ["SLURM_" + name] for name in names] + [os.environ["CUDA_VISIBLE_DEVICES"]]

        @task
        def together(found):
            return [os.getcwd(), os.environ["HOME"], *found]

        wide = describe("wide").options(cpus=3, memory="2G")
        together([describe("plain"), wide, describe("gpu").options(gpus=1)])
    """)
    folder, home, plain, wide, gpu = queued.value("together", "--cluster", "slurm")
    assert (folder, home) == (str(queued.root), "/") and len({plain[0], wide[0], gpu[0]}) == 3
    assert (plain[1:], wide[1:]) == (["short", "1", "1024", ""], ["short", "3", "2304", ""])
    assert gpu[4] in ("0", "1") and not os.listdir(queued / ".ensue/slurm")


def test_a_larger_job_takes_the_place_of_the_only_one_for_a_second_try(queued):
    queued.write("ensue.toml", "shared_disk = false\n" + ON_LOOPBACK + "max_jobs = 1")
    queued.declare("""
        sh("test $(printenv SLURM_MEM_PER_NODE) -gt 3000; stat -c %i . > {dst}", dst=out("build/folder")
           ).options(memory=["1G", "3G"])
    """)
    assert "try 2 of 2" in queued.build("--cluster", "slurm").stderr
    assert int(queued.read("build/folder")) != queued.root.stat().st_ino


def test_a_job_has_neither_ensues_credentials_nor_a_key_in_its_script_and_ctrl_c_cancels_it(queued, slurm, tmp_path):
    queued.declare(f"""
        sh("tr '\\\\0' ' ' < /proc/$SLURM_TASK_PID/environ > {tmp_path}/env; echo $$ > {tmp_path}/pid; sleep 600",
           dst=out("build/never")).options(trace=False)
    """)
    run = queued.spawn("run", "--cluster", "slurm", ENSUE_TOKEN="its own token", PLAIN="passed on")
    pid = line_of(tmp_path / "pid")
    script = slurm.call("scontrol", "write", "batch_script", slurm.jobs()[0], "-")
    run.send_signal(signal.SIGINT)
    assert "it was interrupted" in run.communicate(timeout=60)[1] and not is_alive(pid)
    assert "tls://127.0.0.1:" in script and "PRIVATE KEY" not in script
    assert "passed on" in (tmp_path / "env").read_text() and "its own token" not in (tmp_path / "env").read_text()


def test_a_cancelled_jobs_task_runs_in_another(queued, slurm, tmp_path):
    queued.declare(f"""
        sh("test -e {tmp_path}/job || (printenv SLURM_JOB_ID > {tmp_path}/job; sleep 600); touch {{dst}}", dst=out("done"))
    """)  # noqa: E501
    run = queued.spawn("run", "--cluster", "slurm")
    slurm.call("scancel", line_of(tmp_path / "job"))
    said = run.communicate(timeout=120)[1]
    assert run.returncode == 0 and "starts again" in said, said


@pytest.mark.slow
def test_what_slurm_refuses_or_holds_back_is_named(queued):
    queued.declare(TOUCH + '\nsh("touch {dst}", dst=out("build/huge")).options(memory="900G")')
    run = queued.build("-k", "--cluster", "slurm", status=1)
    assert run.ran == ["build/done"] and "SLURM refuses a job of 1 cpus and 900.2G" in run.why("build/huge")

    queued.write("ensue.toml", ON_LOOPBACK + "queue = 'nowhere'")
    assert "Invalid partition" in queued.error("run", "--cluster", "slurm", status=1)

    queued.write("ensue.toml", ON_LOOPBACK + "setup = 'echo no such module; exit 1'")
    assert "log ends: no such module" in queued.error("run", "--cluster", "slurm", status=1)

    queued.write("ensue.toml", ON_LOOPBACK + "queue = 'closed'")
    held = queued.spawn("run", "--cluster", "slurm")
    assert "waiting for SLURM" in held.stderr.readline() and "PartitionDown" in held.stderr.readline()
    held.terminate()
    held.communicate(timeout=60)


def test_srun_is_asked_for_more_than_this_machine_has(queued):
    queued.declare("""
        sh("printenv SLURM_CPUS_PER_TASK SLURM_MEM_PER_NODE SLURM_GPUS_ON_NODE > {dst}", dst=out("given")
           ).options(wrap="srun", cpus=7, memory="15G", gpus=2)
    """)
    queued.build()
    assert queued.read("given").split() == ["7", "15360", "2"]
