"""The jobserver, with real Make, Ninja and Cargo on its other side."""

import contextlib
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

from ensue.execute import jobserver
from ensue.ninja import VERSION
from ninja.parts import ENV, program, write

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


def prepare_jobs(slots):
    os.mkdir("running"), os.mkdir("started")
    write("job", JOB.format(folder=os.getcwd(), slots=slots))


def most_at_once():
    return max(map(int, Path("counts").read_text().split()))


def free_slots(member):
    count = 0
    while member.acquire():
        count += 1
    for _ in range(count):
        member.release()
    return count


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
    "project",
    [
        pytest.param(lambda: make_project("4.3"), id="make 4.3"),
        pytest.param(lambda: make_project("4.4"), id="make 4.4"),
        pytest.param(ninja_project, id="ninja"),
        pytest.param(lambda: ninja_inside_make("4.3"), id="ninja inside make 4.3"),
        pytest.param(lambda: ninja_inside_make("4.4"), id="ninja inside make 4.4"),
        pytest.param(cargo_project, id="cargo"),
    ],
)
def test_a_nested_build_gets_the_slots_that_are_free(project):
    command = project()
    prepare_jobs(slots=4)
    with contextlib.closing(jobserver.OwnJobserver(5)) as server:
        assert server.acquire() and server.acquire()  # One is for the nested build, and one for another job.
        done = subprocess.run(
            command, env=ENV | {"MAKEFLAGS": server.makeflags}, pass_fds=server.descriptors, capture_output=True
        )
        assert (done.returncode, done.stderr, most_at_once(), free_slots(server)) == (0, b"", 4, 3)
    assert not os.path.exists(server.fifo)


CLIENT = """
import os, select, subprocess, sys
from ensue.execute import jobserver

member = jobserver.join(os.environ["MAKEFLAGS"])
waiting, running = list("abcdef"), {}
while waiting or running:
    while waiting and member.acquire():
        job = subprocess.Popen(["sh", "job", waiting.pop()], stdout=subprocess.PIPE)
        running[job.stdout] = job
    for ended in select.select([*running, member] if waiting else running, [], [])[0]:
        if ended is not member:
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


def test_a_token_wakes_the_loop_and_a_lost_one_is_replaced():
    with contextlib.closing(jobserver.OwnJobserver(2)) as server:
        assert server.acquire()
        nested = jobserver.join(server.makeflags)
        assert nested.acquire() and nested.acquire() and not server.acquire()
        assert select.select([server], [], [], 0)[0] == []
        nested.release()
        assert select.select([server], [], [], 0)[0] == [server]
        assert nested.acquire()
        os.close(nested.fileno())  # It is killed while it holds the token.
        server.release()
        assert free_slots(server) == 2


def test_other_flags_and_variables_are_kept():
    write("Makefile", "all:\n\t@echo '$(V)' $(findstring k,$(firstword -$(MAKEFLAGS)))\n")
    with contextlib.closing(jobserver.OwnJobserver(2, r"k -j8 --jobserver-auth=8,9 -- V=a\ -j")) as server:
        variables = ENV | {"MAKEFLAGS": server.makeflags}
        said = subprocess.check_output([program("make")], env=variables, pass_fds=server.descriptors)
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
