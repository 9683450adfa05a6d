"""The record of runs, through the commands that ask it."""

import contextlib
import json
import sqlite3
import subprocess
import zlib
from pathlib import Path

import pytest
from scratch import eventually

SWEEP = """
    @task
    def train(rate):
        return {"loss": 2 * rate}

    @task
    def steady():
        return 7

    steady()
    sh("echo {loss} > {to}", loss=train(param("rate", 1))["loss"], to=out("build/figure"))
"""


def asked(project, *words, **variables):
    return json.loads(project.ensue(*words, "--json", **variables).stdout)


def database(project):
    return contextlib.closing(sqlite3.connect(project / ".ensue/runs.sqlite"))


@pytest.fixture
def tried(project):
    project.declare(SWEEP)
    project.build()
    project.build("rate=2")
    return project


def test_idle_runs_and_restores_add_no_result(tried):
    tried.build("rate=2")
    assert len(asked(tried, "runs")) == 2
    tried.build()
    assert [row["result"]["loss"] for row in asked(tried, "history", "train[*]")] == [2, 4]
    assert asked(tried, "history", "train", "rate=2", "--columns", "loss") == [{"result.loss": 4}]
    assert [tried.value(name, "--run", "last") for name in ("train", "steady")] == [{"loss": 2}, 7]
    assert "no run 'last~3'" in tried.error("diff", "last~3")


def test_the_commit_and_uncommitted_code_are_kept(project):
    project.write("make.sh", "echo one\n")
    project.declare('sh("sh make.sh > {to}", to=out("build/a"))')
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a && git pack-refs --all"
    commit = subprocess.check_output(f"{git} && git rev-parse HEAD", shell=True, cwd=project.root, text=True).strip()
    project.build()
    project.write("make.sh", "echo two\n")
    project.build()
    project.write("make.sh", "echo three\n")
    assert "  -echo one\n  +echo two\n" in project.ensue("diff", "last~1").stdout
    assert commit in project.ensue("why", "build/a").stdout
    assert commit in project.ensue("origin", "build/a").stdout


def test_old_runs_go_and_pinned_ones_stay(tried):
    tried.ensue("pin", "last~1", "paper")
    for rate in (3, 4):
        tried.build(f"rate={rate}", ENSUE_HISTORY_RUNS="1")
    tried.ensue("cache", "trim", "--size", "0")
    assert [run["params"]["rate"] for run in asked(tried, "runs")] == [4, 1]
    assert [row["arguments"]["rate"] for row in asked(tried, "history", "train")] == [1, 4]
    assert "exists" in tried.error("get", "build/figure", "--run", "paper", "-o", ".")
    tried.ensue("get", "build/figure", "--run", "paper", "-o", "old")
    assert (tried.read("old/build/figure"), tried.read("build/figure")) == ("2\n", "8\n")
    tried.ensue("unpin", "paper")
    tried.ensue("cache", "trim", "--size", "0")
    said = tried.error("get", "build/figure", "--run", "last~1", "-o", "again", status=1)
    assert "ensue run build/figure rate=1" in said


def test_damage_loses_history_and_no_build(tried):
    (tried / ".ensue/runs.sqlite").write_bytes(b"rubbish" * 1000)
    assert "damaged" in tried.error("runs", status=1)
    assert tried.build("rate=3").ran == ["build/figure", "train"]
    assert len(asked(tried, "runs")) == 1 and tried.value("steady", "--run", "last") == 7


def test_the_results_of_a_killed_run_are_recorded_by_the_next(project):
    project.declare("""
        first = sh("echo {n}", n=param("n", 1)).options(name="first", always=False)
        sh("touch ../waiting; test -e ../go || sleep 30; echo {x}", x=first).options(name="second")
    """)
    process = project.spawn("run", "second", "n=5")
    eventually((project / "../waiting").exists)
    assert asked(project, "runs")[0]["status"] == "running"
    process.kill()
    process.communicate()
    eventually(lambda: asked(project, "runs")[0]["status"] == "cut short")
    project.write("../go", "")
    project.build("second", "n=5")
    later, killed = asked(project, "runs")
    assert (later["status"], killed["status"]) == ("ok", "cut short")
    assert project.value("first", "--run", killed["run"]) == "5"


def test_parallel_runs_are_all_recorded(project):
    project.declare('for n in range(3): sh("echo {n}", n=n).options(name=f"say{n}")')
    for process in [project.spawn("run", f"say{n}") for n in range(3)]:
        process.communicate()
    assert sorted(row["result"] for row in asked(project, "history", "say*")) == ["0", "1", "2"]


def test_secrets_stay_out_and_formulas_stay_text(project):
    project.declare("""
        @task
        def leak(word, token, address):
            return word

        @task
        def formula():
            return "=1+1"

        formula()
        leak(env("API_TOKEN", secret=True), param("db_password", ""), "postgres://me:hunter-in-code@db/x")
    """)
    project.build("db_password=hunter-in-param", API_TOKEN="hunter-in-variable")
    with database(project) as connection:
        texts = b"".join(zlib.decompress(text) for (text,) in connection.execute("SELECT compressed FROM texts"))
    assert b"def leak" in texts and b"hunter" not in texts + (project / ".ensue/runs.sqlite").read_bytes()
    assert project.ensue("history", "formula", "--csv", "--columns", "result").stdout.split() == ["result", "'=1+1"]


def test_a_script_without_a_build_file_has_a_history(project):
    script = """
        import ensue

        @ensue.task
        def double(n):
            return 2 * n

        ensue.run(double(1)), ensue.run(double(2))
        print(ensue.load("double"), ensue.load("double", run="last~1"))
    """
    assert project.script(script) == "4 2\n"
    assert [row["result"] for row in asked(project, "history", "double")] == [2, 4]


def test_a_record_of_format_1_opens_and_grows(project):
    project.declare(SWEEP)
    (project / ".ensue").mkdir()
    with database(project) as connection:
        connection.executescript(Path(__file__).with_name("runs-1.sql").read_text())
    project.build("rate=3")
    assert [row["result"]["loss"] for row in asked(project, "history", "train")] == [2, 4, 6]
    with database(project) as connection:
        connection.execute("PRAGMA user_version = 2")
    assert "format 2" in project.build("rate=4").stderr
