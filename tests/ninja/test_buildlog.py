"""A build folder passes between Ninja and us."""

import os
import time
from pathlib import Path

import pytest

from ensue.ninja.buildlog import BuildLog
from ninja.parts import load, real, write

PLAN = """\
builddir = state
rule say
  command = sleep 0.05; echo $word > $out
build a$ é: say
  word = {}
build b: say
  restat = 1
"""


@pytest.fixture(params=["1.13", "1.11"])
def ninja(request):
    def build():
        status, stdout, stderr = real(version=request.param)
        assert (status, stderr) == (0, "")
        return stdout

    return build


def made_by_ninja(manifest):
    log = BuildLog(manifest.builddir)
    return [path for path, edge in manifest.producers.items() if log.made_by_ninja(path, edge)]


@pytest.mark.parametrize("change", [lambda path: write(path, "mine"), lambda path: os.replace(path + ".old", path)])
def test_a_file_is_ninjas_until_someone_changes_it(ninja, change):
    manifest = load(PLAN.format(1))
    for path in manifest.producers:
        write(path, "mine"), write(path + ".old", "mine")
    assert made_by_ninja(manifest) == []
    ninja()
    assert made_by_ninja(manifest) == ["a é", "b"]
    # A file's time is all that tells an edit from the command's own write.
    time.sleep(0.05 + max(entry.duration for entry in BuildLog("state").entries.values()) / 1e9)
    for path in manifest.producers:
        change(path)
    assert made_by_ninja(manifest) == []


@pytest.mark.parametrize("torn_line", [b"", b"12\t3"])
def test_ninja_builds_again_what_we_replaced(ninja, torn_line):
    manifest = load(PLAN.format("ninja"))
    ninja()
    with open("state/.ninja_log", "ab") as file:
        file.write(torn_line)

    BuildLog("state").disown(["a é", "never built"])
    write("a é", "ours\n")

    assert made_by_ninja(manifest) == ["b"]
    assert ninja().count("echo") == 1 and Path("a é").read_text() == "ninja\n"
    assert made_by_ninja(manifest) == ["a é", "b"]


def test_a_folder_without_a_log_gets_none():
    BuildLog("").disown(["a"])
    assert os.listdir() == []
