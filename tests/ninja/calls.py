"""Calls `ensue-ninja` and other programs in a scratch project."""

import shutil
import subprocess

import pytest
from scratch import SCRIPTS

RULE = "rule sh\n  command = $line\n"
PROGRAM = f"{SCRIPTS}/ensue-ninja"


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)}")


def call(project, *argv, status=0):
    done = subprocess.run(
        argv, cwd=project.root, env=project.env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def ninja(project, *words, status=0):
    return call(project, PROGRAM, *words, status=status)


def cmake(project, lists, *options, languages="C"):
    """Write a CMakeLists.txt, and configure it in `build`."""
    project.write("CMakeLists.txt", f"cmake_minimum_required(VERSION 3.16)\nproject(p {languages})\n{lists}\n")
    call(project, "cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={PROGRAM}", *options)


def counts(said):
    """Return how many edges were executed and restored, from what `-d stats` printed."""
    found = dict(line.split() for line in said.splitlines()[-3:])
    return int(found["executed"]), int(found["restored"])
