"""The paths that only very large graphs take, on a small graph with the thresholds lowered."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from scratch import Build

LOWERED = """
from ensue.certificate import check, rows, write
from ensue.engine import archive_rows, schedule, summary
from ensue.project import history
schedule.MANY, schedule.AHEAD, history.MOST_IN_MEMORY, rows.BLOCK, check._WORTH_A_FORK = 3, 2, 3, 2, 1
write._MOST_AMENDMENTS, summary._BATCH, archive_rows._BATCH = 2, 4, 4
from ensue.cli.start import main
main()
"""
NAMING_DECISIONS = """
from ensue.cli.start import main
from ensue.engine.check import Checker
decide = Checker.decide
Checker.decide = lambda self, task, *args, **more: print(task.name, flush=True) or decide(self, task, *args, **more)
main()
"""


def test_edits_and_restores(project):
    def build():
        command = [sys.executable, "-c", LOWERED, "run", "--json"]
        return Build(subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True))

    for n in range(20):
        project.write(f"src/{n}", f"{n} ")
    project.declare("""
        copies = [sh("cp src/{n} {o}", n=n, o=out(f"build/{n}")) for n in range(20)]
        sh("cat {copies} > {o}", copies=copies, o=out("all"))
    """)
    assert len(build().ran) == 21
    for n in (0, 7, 19):
        assert build().rested
        project.write(f"src/{n}", "new ")
        assert build().ran == ["all", f"build/{n}"]
        project.write(f"src/{n}", f"{n} ")
        assert build().restored == ["all", f"build/{n}"]
    assert project.read("all").split() == [str(n) for n in range(20)]
    rows = json.loads(project.ensue("history", "build/*", "--json").stdout)
    assert len(rows) == 20 + 3


def test_an_edit_appends_to_the_certificate_and_a_new_input_rewrites_it(project):
    def inode():
        (certificate,) = (project / ".ensue/certificates").iterdir()
        return certificate.stat().st_ino

    for name in "abc":
        project.write(name, name)
    project.write("which", "a")
    project.declare('sh("cat $(cat which) > {o}", o=out("first")); sh("cat c > {o}", o=out("second"))')
    project.build()
    project.write("c", "once")
    project.build()
    written = inode()
    for text in ("twice", "three times"):
        project.write("c", text)
        assert project.build().ran == ["second"]
        assert project.build().rested
    assert inode() == written

    project.write("which", "b")
    assert project.build().ran == ["first"]
    assert inode() != written
    project.write("b", "edited")
    assert project.build().ran == ["first"]


def test_a_file_that_was_only_touched_has_no_task_decided(project):
    def decided():
        command = [sys.executable, "-c", NAMING_DECISIONS, "run"]
        done = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True, check=True)
        return sorted(set(done.stdout.split()))

    for name in "abc":
        project.write(name, name)
    project.declare('[sh("cat {i} c > {o}", i=Path(n), o=out(f"build/{n}")) for n in "ab"]')
    assert decided() == ["build/a", "build/b"]
    for name in "abc":
        project.write(name, name)
    assert decided() == []
    project.write("a", "x")
    project.write("c", "c")
    assert decided() == ["build/a"]
    project.write("c", "y")
    assert decided() == ["build/a", "build/b"]
    assert (project.read("build/a"), project.read("build/b")) == ("xy", "by")


def test_a_certificate_that_is_cut_anywhere_hides_no_edit(project):
    project.write("source", "0")
    project.declare('sh("cp source {o}", o=out("copy"))')
    for number, lost in enumerate([0, 0, 1, 0, 40, 0, 400, 0, 4000]):
        project.write("source", f"edit {number}")
        assert project.build().ran == ["copy"]
        (certificate,) = (project / ".ensue/certificates").iterdir()
        os.truncate(certificate, max(0, certificate.stat().st_size - lost))
        assert project.build().rested


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_task_whose_output_was_deleted_still_follows_what_it_shares_with_another(project, is_cached):
    for name in ("shared", "own"):
        project.write(name, "1")
    project.declare("""
        sh("cat {a} > {o}", a=Path("shared"), o=out("first"))
        sh("cat {a} own > {o}", a=Path("shared"), o=out("second"))
    """)
    project.build()
    (project / "first").unlink()
    project.write("own", "2")
    if not is_cached:
        shutil.rmtree(project.cache)
    again = project.build()
    assert (again.restored, again.ran) == ((["first"], ["second"]) if is_cached else ([], ["first", "second"]))

    project.write("shared", "3")
    (project / "first").unlink()
    assert project.build().ran == ["first", "second"]
    project.write("shared", "4")
    assert project.build().ran == ["first", "second"]
    assert (project.read("first"), project.read("second")) == ("4", "42")
