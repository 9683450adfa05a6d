"""A project and a cache that the first release made go on working. That release is taken from Git's history."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from scratch import Build, Project

import ensue

RELEASE = "81f69d3"
BUILD_FILE = """
from pathlib import Path
from ensue import out, out_dir, param, sh, task
import helper

sh("cc main.c -o {o}", o=out("build/main"))
sh("cat words > {d}/a; test -e golden || cp words golden; test -e a.lock || echo 1 > a.lock", d=out_dir("build/d"))

@task
def piece(word, to):
    to.write_text(word)

@task
def join(pieces):
    return [one.read_text() for one in pieces]

@task
def fan(words: Path):
    return {"all": join([piece(word, out(f"build/{word}")) for word in words.read_text().split()])}

@task
def numbers(n):
    return list(range(helper.double(n)))

@task
def total(numbers, words):
    return sum(numbers), words

total(numbers(param("n", 1000)), fan(Path("words"))["all"])
"""


def test_nothing_reruns_and_the_users_files_stay(project, tmp_path):
    repository = Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", RELEASE, "src/ensue"], cwd=repository, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the release's commit")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "src/ensue").rename(site / "ensue")

    def build(place, *words):
        command = [tmp_path / "venv/bin/python", "-P", "-m", "ensue", "run", "--json", *words]
        variables = {name: place.env[name] for name in ("PATH", "HOME", "ENSUE_CACHE_DIR")} | {"UNRELATED": "1"}
        variables["LANG"] = "C.UTF-8"  # Without a locale, the release had Python's own LC_CTYPE in its keys.
        return Build(subprocess.run(command, cwd=place.root, env=variables, capture_output=True, text=True))

    project.write("ensuefile.py", BUILD_FILE)
    project.write("main.c", "int main(void) { return 0; }")
    project.write("helper.py", "def double(n):\n    return 2 * n\n")
    project.write("words", "a b")
    project.write("boxed/ensuefile.py", "from ensue import out, sh\nsh('unshare --version > {o}', o=out('o'))")
    other, boxed = project.clone("other"), Project(project / "boxed", project.cache)
    assert build(boxed).ran == ["o"]
    assert len(build(project, "n=2000").ran) == 8 and build(project).ran == ["numbers", "total"]

    shutil.rmtree(site / "ensue")
    shutil.copytree(Path(ensue.__file__).parent, site / "ensue")
    assert (upgraded := build(project)).rested, upgraded.stderr
    assert build(boxed).ran == ["o"] and build(boxed).rested
    assert build(project, "n=2000").restored == ["numbers", "total"]
    assert len((second := build(other)).restored) == 8, second.stderr

    subprocess.run("git init -q . && git add golden", shell=True, cwd=project.root, check=True)
    project.write("a.lock", "2")
    project.write("words", "c")
    assert "build/d" in build(project).ran
    assert (project.read("golden"), project.read("a.lock"), project.rescued()) == ("a b", "2", [])
