"""The paths that only very large graphs take, on a small graph with the thresholds lowered."""

import subprocess
import sys

from scratch import Build

LOWERED = """
from ensue.certificate import check, rows
from ensue.engine import schedule
from ensue.project import history
schedule.MANY, schedule.AHEAD, history.MOST_IN_MEMORY, rows.BLOCK, check._WORTH_A_FORK = 3, 2, 3, 2, 1
from ensue.cli.start import main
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
