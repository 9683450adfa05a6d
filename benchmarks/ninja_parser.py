"""Measure the CPU time of reading Ninja build files that are shaped like CMake's. Prints a Markdown table.

    python benchmarks/ninja_parser.py

If `ninja` is on PATH, its time for the same files stands beside ours.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile

RULE = """\
rule CXX_COMPILER__lib{target}_Release
  depfile = $DEP_FILE
  deps = gcc
  command = ${{LAUNCHER}}/usr/bin/c++ $DEFINES $INCLUDES $FLAGS -MD -MT $out -MF $DEP_FILE -o $out -c $in
  description = Building CXX object $out

build cmake_object_order_depends_target_lib{target}: phony || .

"""
EDGE = """\
build {folder}/file{number}.cpp.o: CXX_COMPILER__lib{target}_Release /home/me/project/lib{target}/file{number}.cpp \
|| cmake_object_order_depends_target_lib{target}
  DEFINES = -DLIB{target}_EXPORTS -D_GNU_SOURCE
  DEP_FILE = {folder}/file{number}.cpp.o.d
  FLAGS = -O3 -DNDEBUG -std=gnu++17 -fPIC -Wall -Wextra
  INCLUDES = -I/home/me/project/include -I/home/me/project/lib{target} -I/home/me/project/build/include
  OBJECT_DIR = {folder}
  OBJECT_FILE_DIR = {folder}

"""
EDGES_PER_TARGET = 100
PARSE = "import os; from ensue.ninja import options, parser, status; parser.load('build.ninja', print); os._exit(0)"


def write_manifest(edges):
    with open("build.ninja", "w") as file:
        for number in range(edges):
            target = number // EDGES_PER_TARGET
            if number % EDGES_PER_TARGET == 0:
                file.write(RULE.format(target=target))
            file.write(EDGE.format(target=target, number=number, folder=f"lib{target}/CMakeFiles/lib{target}.dir"))


def cpu_seconds(command, rounds):
    """Return the least CPU time of so many runs."""
    times = []
    for _ in range(rounds):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        times.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return min(times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        start = cpu_seconds([sys.executable, "-c", "import os; os._exit(0)"], 20)
        print(f"| Edges | Importing and parsing, after Python's own {start:.3f} s | Ninja |\n|---|---|---|")
        for edges, rounds in ((2, 20), (30_000, 5), (300_000, 1)):
            write_manifest(edges)
            ours = cpu_seconds([sys.executable, "-c", PARSE], rounds) - start
            theirs = f"{cpu_seconds(['ninja', '-t', 'rules'], rounds):.3f} s" if shutil.which("ninja") else ""
            print(f"| {edges:,} | {ours:.3f} s | {theirs} |", flush=True)
