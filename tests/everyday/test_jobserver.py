"""The jobserver, with real Make, Ninja and Cargo on its other side."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ninja.parts import ENV, program, write

from ensue import variables
from ensue.execute import jobserver
from ensue.ninja import VERSION

# Each job notes how many are running. It first waits until as many have started as there should be slots.
JOB = """
touch {folder}/running/$1 {folder}/started/$1
tries=0
while [ $(ls {folder}/started | wc -l) -lt {slots} ] && [ $((tries += 1)) -lt 1000 ]; do sleep 0.02; done
sleep 0.1
ls {folder}/running | wc -l >> {folder}/counts
sleep 0.1
rm {folder}/running/$1
"""
JOBS = "abcdef"


@pytest.fixture(autouse=True)
def beside_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare_jobs(slots):
    os.mkdir("running"), os.mkdir("started")
    write("job", JOB.format(folder=os.getcwd(), slots=slots))


def most_at_once():
    return max(map(int, Path("counts").read_text().split()))


def make_project(version):
    write("Makefile", f"all: {' '.join(JOBS)}\n{' '.join(JOBS)}:\n\t@sh job $@\n")
    return [program("make", version)]


def ninja_project():
    write("build.ninja", "rule r\n  command = sh job $out\n" + "".join(f"build {name}: r\n" for name in JOBS))
    return [program("ninja", VERSION)]


def ninja_inside_make(version):
    write("Makefile", f"all:\n\t+@{ninja_project()[0]}\n")
    return [program("make", version)]


def cargo_project():
    write("Cargo.toml", f'[workspace]\nresolver = "2"\nmembers = {list(JOBS)}\n')
    for name in JOBS:
        write(f"{name}/Cargo.toml", f'[package]\nname = "{name}"\nversion = "0.1.0"\nedition = "2021"\n')
        write(f"{name}/src/lib.rs", "")
    job = os.path.abspath("job")
    write("wrapper", f'#!/bin/sh\n[ -z "$CARGO_PKG_NAME" ] || sh {job} $CARGO_PKG_NAME\nexec "$@"\n')
    os.chmod("wrapper", 0o755)
    return [program("cargo"), "check", "--quiet", "--offline", "--config", 'build.rustc-wrapper="./wrapper"']


@pytest.mark.parametrize(
    "nested",
    [
        pytest.param(lambda: make_project("4.3"), id="make 4.3"),
        pytest.param(lambda: make_project("4.4"), id="make 4.4"),
        pytest.param(ninja_project, id="ninja"),
        pytest.param(lambda: ninja_inside_make("4.3"), id="ninja inside make 4.3"),
        pytest.param(lambda: ninja_inside_make("4.4"), id="ninja inside make 4.4"),
        pytest.param(cargo_project, id="cargo"),
    ],
)
def test_a_nested_build_gets_the_slots_that_are_free(nested, project):
    command = nested()
    prepare_jobs(slots=4)
    project.declare(f"""
        sh("until test -s ../counts; do sleep 0.02; done; sleep 1").options(name="other", always=False)
        sh("cd ..; {{command}}", command={command}).options(name="nested", always=False)
    """)
    said = project.build("-j5").stderr
    assert "warning" not in said
    assert max(map(int, Path("counts").read_text().split()[:4])) == 4


def test_a_task_waits_for_the_slots_that_a_nested_build_holds(project):
    make = make_project("4.")[0]
    prepare_jobs(slots=3)
    project.declare(f"""
        sh("cd ..; {make}").options(name="nested", always=False)
        first = sh("until test -e ../started/a; do sleep 0.02; done").options(name="first", always=False)
        for name in "xy":
            sh("sh ../job {{name}}", name=name).options(after=first, always=False)
    """)
    project.build("-j3")
    assert most_at_once() == 3


@pytest.mark.parametrize("version", ["4.3", "4.4"])
def test_a_calling_make_shares_its_slots_through_ensue_and_changes_no_key(project, version):
    make, ninja = program("make", version), ninja_project()[0]
    prepare_jobs(slots=3)
    project.declare(f"""
        sh("cd ..; {ninja}").options(name="nested")
        sh("echo $MAKEFLAGS; touch {{o}}", o=out("build/o"))
    """)
    write("Makefile", "all:\n\t+@cd project && ensue run $$TARGET\n")

    def under_make(jobs, target):
        done = subprocess.run([make, jobs], env=project.env | {"TARGET": target}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    under_make("-j3", "nested")
    assert most_at_once() == 3
    assert "1 executed" in under_make("-j3", "build/o")
    assert "1 up to date" in under_make("-j4", "build/o")
    assert project.build("build/o", "-j2").rested


@pytest.mark.parametrize("version", ["4.3", "4.4"])
def test_the_pipe_is_no_input_of_a_task_that_opens_it(project, version):
    project.write("build.ninja", "rule r\n  command = touch $out\nbuild made: r\n")
    project.declare(f'sh("{program("ninja", VERSION)}", made=out("made"))')
    write("Makefile", "all:\n\t+@cd project && ensue run\n")
    for expected in ("1 executed", "1 up to date"):
        done = subprocess.run([program("make", version), "-j2"], env=project.env, capture_output=True, text=True)
        assert expected in done.stderr
    project.build("--force")
    assert project.build("-j3").rested


def test_a_command_with_a_number_of_jobs_of_its_own_is_offered_none(project):
    project.declare("""
        sh("echo $MAKEFLAGS").options(name="plain")
        sh("echo $MAKEFLAGS # {cpus}").options(name="reserved", cpus=1)
    """)
    assert "--jobserver-auth" in project.value("plain")
    assert project.value("plain", MAKEFLAGS="-j1") == "-j1"
    assert project.value("reserved") == ""


def test_tokens_of_a_killed_build_come_back(project):
    recipe = "touch ../$@; until test -e ../a -a -e ../b; do sleep 0.02; done; kill -9 $$PPID"
    project.write("Makefile", f"all: a b\na b:\n\t@{recipe}\n")
    project.declare("""
        killed = sh("make || true").options(always=False)
        sh("echo {cpus}").options(name="wide", cpus=2, after=killed)
    """)
    assert project.value("wide", "-j2") == "2"


CLIENT = """
import os, select, subprocess, sys
from ensue.execute import jobserver

member = jobserver.join(os.environ["MAKEFLAGS"])
waiting, running = list("abcdef"), {}
while waiting or running:
    while waiting and member.acquire():
        job = subprocess.Popen(["sh", "job", waiting.pop()], stdout=subprocess.PIPE)
        running[job.stdout] = job
    for ended in select.select(running, [], [], 0.02)[0]:
        running.pop(ended).wait()
        member.release()
member.close()
"""


@pytest.mark.parametrize("version", ["4.3", "4.4"])
def test_we_get_the_slots_of_make_and_give_them_back(version):
    prepare_jobs(slots=3)
    write("client.py", CLIENT)
    write("Makefile", f"all:\n\t+@{sys.executable} client.py\n")
    done = subprocess.run([program("make", version), "-j3"], env=ENV, capture_output=True, text=True)
    assert (done.returncode, done.stderr, most_at_once()) == (0, "", 3)  # Make complains of a missing token.


def test_we_get_the_slots_of_cargo():
    prepare_jobs(slots=3)
    write("client.py", CLIENT.replace("MAKEFLAGS", "CARGO_MAKEFLAGS"))
    write("Cargo.toml", '[package]\nname = "p"\nversion = "0.1.0"\nedition = "2021"\n')
    write("src/lib.rs", "")
    run = f'std::process::Command::new("{sys.executable}").arg("client.py").status()'
    write("build.rs", f"fn main() {{ assert!({run}.unwrap().success()) }}")
    subprocess.run([program("cargo"), "check", "--quiet", "--offline", "-j3"], env=ENV, check=True)
    assert most_at_once() == 3


def test_other_flags_and_variables_are_kept():
    write("Makefile", "all:\n\t@echo '$(V)' $(findstring k,$(firstword -$(MAKEFLAGS)))\n")
    with contextlib.closing(jobserver.OwnJobserver(2)) as server:
        others = variables.for_tasks({"MAKEFLAGS": r"k -j8 --jobserver-auth=8,9 -- V=a\ -j"})["MAKEFLAGS"]
        env = ENV | {"MAKEFLAGS": server.makeflags(others, 2)}
        said = subprocess.check_output([program("make")], env=env, pass_fds=server.descriptors)
    assert said == b"a -j k\n"


@pytest.mark.parametrize(
    "makeflags, address",
    [
        ("", None),
        ("ks -j4", None),
        (" -j3 --jobserver-auth=3,4 --jobserver-auth=-2,-2", None),
        (r"-- V=a\ --jobserver-auth=3,4", None),
        ("--jobserver-fds=5,6 -j", ("", (5, 6))),
        (r"k --jobserver-auth=3,4 --jobserver-auth=fifo:/a\ b\\c=d", (r"/a b\c=d", ())),
    ],
)
def test_makeflags(makeflags, address):
    found = jobserver.parse_makeflags(makeflags)
    assert (found and (found.fifo, found.descriptors)) == address


def test_what_is_no_jobserver_is_left_alone():
    write("file", "precious")
    reading, writing = os.pipe()
    for address, cause in (
        ("fifo:file", "not a FIFO"),
        ("fifo:nowhere", "No such file"),
        ("gmake_semaphore_1", "neither"),
        ("900,901", "not passed on"),
        (f"{reading},{writing}", "not passed on"),
    ):
        with pytest.raises(jobserver.JobserverError, match=cause):
            jobserver.join(f"--jobserver-auth={address}")
    os.close(reading), os.close(writing)
    assert Path("file").read_text() == "precious"
