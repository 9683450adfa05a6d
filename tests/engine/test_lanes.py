"""Quick tasks wait in their workers. Here every task counts as quick, however busy the machine is."""

import subprocess
import sys

import pytest
from scratch import Build

LOWERED = """
from ensue.engine import room
room.LANE_SECONDS = 1000
from ensue.execute import pool
send = pool.Slot.send
def noting(slot, job, *rest):
    if slot.pending:
        open("../queued", "a").write(job.name + "\\n")
    return send(slot, job, *rest)
pool.Slot.send = noting
from ensue.cli.start import main
main()
"""


@pytest.fixture
def build(project):
    def build(jobs=2):
        command = [sys.executable, "-c", LOWERED, "run", "--json", f"-j{jobs}"]
        done = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True, timeout=100)
        return Build(done)

    return build


def queued(project):
    path = project.root.parent / "queued"
    return path.read_text().split() if path.exists() else []


def declare(project, special="true", text="x"):
    """Of sixty tasks, the thirtieth first runs a special command."""
    project.write("special.sh", special)
    project.declare(f"""
        for n in range(60):
            first = "sh special.sh; " if n == 30 else ""
            sh(first + "echo {{text}} > {{o}}", text="{text}", o=out(f"build/{{n}}"))
    """)


@pytest.mark.parametrize("jobs", [1, 2])
def test_no_more_run_at_once_than_there_are_jobs(project, build, jobs):
    project.declare("""
        import time
        @task
        def span(n, o):
            began = time.monotonic()
            time.sleep(0.002)
            o.write_text(f"{began} {time.monotonic()}")
        for n in range(60):
            span(n, out(f"build/{n}"))
    """)
    assert len(build(jobs).ran) == 60
    spans = [tuple(map(float, project.read(f"build/{n}").split())) for n in range(60)]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= jobs
    assert bool(queued(project)) == (jobs > 1)
    assert build(jobs).rested


def test_tasks_behind_a_slow_one_go_to_another_worker(project, build):
    shared = project.root.parent / "others"
    project.write("ensue.toml", f"ignore = ['{shared}']")
    shared.mkdir()
    project.declare(f"""
        for n in range(60):
            wait = "until [ $(ls {shared} | wc -l) = 59 ]; do sleep 0.02; done"
            sh((wait if n == 30 else f"touch {shared}/{{n}}") + "; touch {{o}}", o=out(f"build/{{n}}"))
    """)
    assert len(build().ran) == 60
    assert "build/30" in queued(project) or "build/31" in queued(project)


KILL_THE_WORKER = """parent() { cut -d" " -f4 /proc/$1/stat; }; kill -9 $(parent $(parent $PPID))"""


@pytest.mark.parametrize("special", ["exit 1", KILL_THE_WORKER])
def test_a_failure_costs_only_its_own_task(project, build, special):
    declare(project, special)
    first = build()
    assert first.failed == ["build/30"] and queued(project)
    project.write("special.sh", "true")
    assert sorted([*first.ran, *build().ran]) == sorted(f"build/{n}" for n in range(60))
    assert {project.read(f"build/{n}") for n in range(60)} == {"x\n"}


def test_a_job_too_large_to_wait_runs_all_the_same(project, build):
    declare(project, text="x" * 5000)
    assert len(build().ran) == 60 and queued(project)
    assert build().rested
