"""The record of runs, through the commands that ask it."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from scratch import eventually

import ensue

SAMPLE = Path(__file__).with_name("format-1")  # One run in the database, and one in the journal.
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


def texts(project):
    return [zlib.decompress(path.read_bytes()) for path in (project / ".ensue/runs/texts").iterdir()]


def committed(project):
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a && git pack-refs --all"
    return subprocess.check_output(f"{git} && git rev-parse HEAD", shell=True, cwd=project.root, text=True).strip()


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


def test_a_run_that_restores_a_deleted_output_still_gives_it(tried):
    text = tried.read("build/figure")
    (tried / "build/figure").unlink()
    assert tried.build("rate=2").restored == ["build/figure"]
    tried.ensue("get", "build/figure", "--run", "last", "-o", "old")
    assert tried.read("old/build/figure") == text


def test_the_table_shows_what_varies_once(project):
    project.declare("""
        @task
        def fit(rate, data):
            return {"rate": rate, "loss": 2 * rate}
        fit(1, "same"), fit(2, "same")
    """)
    project.build()
    heads = project.ensue("history", "fit").stdout.splitlines()[0].split()
    assert heads == ["task", "run", "arguments.rate", "result.loss", "seconds"]


def test_a_history_of_several_batches_is_filtered_sorted_and_written_whole(project):
    project.declare("""
        @task
        def fit(number):
            return {"loss": 1 / (number + 1), "odd": number % 2, "gap": float("nan") if number == 1 else 0.5}
        for number in range(210):
            fit(number)
    """)
    project.build()
    assert sorted(row["arguments"]["number"] for row in asked(project, "history", "fit")) == list(range(210))
    words = "history", "fit", "odd=1", "--sort", "loss", "--reverse"
    assert [row["arguments"]["number"] for row in asked(project, *words)] == list(range(1, 210, 2))
    lines = project.ensue(*words, "--csv", "--columns", "number,loss,gap").stdout.split()
    assert lines[:3] == ["arguments.number,result.loss,result.gap", "1,0.5,NaN", "3,0.25,0.5"] and len(lines) == 106


def test_the_commit_and_uncommitted_code_are_kept(project):
    project.write("make.sh", "echo one\n")
    project.declare('sh("sh make.sh > {to}", to=out("build/a"))')
    commit = committed(project)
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
    assert len(asked(tried, "runs")) == 2
    (tried / ".ensue/runs.sqlite").write_bytes(b"rubbish" * 1000)
    assert "damaged" in tried.error("runs", status=1)
    assert tried.build("rate=3").ran == ["build/figure", "train"]
    assert len(asked(tried, "runs")) == 1 and tried.value("steady", "--run", "last") == 7


def test_a_short_run_leaves_the_database_to_the_first_question(project):
    project.write("a", "1"), project.write("b", "1")
    project.declare('for name in "ab": sh("cat {file}", file=Path(name)).options(name=name, always=False)')
    project.build()
    project.ensue("runs")
    before = (project / ".ensue/runs.sqlite").read_bytes()
    project.write("a", "2")
    project.build()
    assert (project / ".ensue/runs.sqlite").read_bytes() == before
    assert [project.value(name, "--run", "last") for name in "ab"] == ["2", "1"]

    # Later runs leave out what has not changed, so one of them must notice that the database has gone.
    (project / ".ensue/runs.sqlite").unlink()
    for text in "34":
        project.write("a", text)
        project.build()
        assert project.value("a", "--run", "last") == text
    assert project.value("b", "--run", "last") == "1"


def test_a_torn_frame_loses_one_run_and_a_repeated_fold_adds_none(tried):
    journal = tried / ".ensue/runs/journal"
    journal.write_bytes(journal.read_bytes()[:-9])
    tried.build("rate=3")
    unfolded = journal.read_bytes()
    for _ in range(2):
        assert [run["params"]["rate"] for run in asked(tried, "runs")] == [3, 1]
        journal.write_bytes(unfolded)


def test_someone_who_may_not_write_sees_the_journal_too(tried, monkeypatch):
    monkeypatch.setenv("ENSUE_CACHE_DIR", str(tried.cache))
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions would not stop root.
    for rates in ([1, 2], [1, 2, 3]):  # Without a database, and with one.
        journal = (tried / ".ensue/runs/journal").read_bytes()
        assert [row["params"]["rate"] for row in ensue.history("train", root=tried.root)] == rates
        assert (tried / ".ensue/runs/journal").read_bytes() == journal
        tried.ensue("runs")
        tried.build("rate=3")


def test_a_full_journal_is_folded_in_the_background(project):
    def runs_in_the_database():
        with contextlib.suppress(sqlite3.Error), database(project) as connection:
            return connection.execute("SELECT count(*) FROM runs").fetchone()[0]

    project.declare(SWEEP)
    code = "from ensue.engine import archive; archive.LARGEST_JOURNAL = 0; from ensue.cli import start; start.main()"
    subprocess.run([sys.executable, "-c", code, "run"], cwd=project.root, env=project.env, check=True)
    eventually(lambda: (project / ".ensue/runs.sqlite").exists() and runs_in_the_database() == 1)
    assert len(asked(project, "runs")) == 1


def test_the_bound_holds_though_nobody_asks(project):
    project.declare(SWEEP)
    for rate in range(4):
        project.replace("ensuefile.py", "steady()\n", f"steady()\n# edit {rate}\n")
        project.build(f"rate={rate}", ENSUE_HISTORY_RUNS="2")
    with database(project) as connection:
        assert connection.execute("SELECT count(*) FROM runs WHERE NOT expired").fetchone() == (2,)
    assert sum(b"def train" in text for text in texts(project)) == 2


def test_a_teammates_result_keeps_its_run_and_commit(project, tmp_path):
    project.declare(SWEEP)
    commit = committed(project)
    shared = {"ENSUE_REMOTE": str(tmp_path / "shared")}
    project.build(ENSUE_PUSH="1", **shared)
    other = project.clone("other", share_cache=False)
    other.write("notes", "mine")
    assert committed(other) != commit and other.build(**shared).ran == []
    (theirs,), (ours,) = asked(project, "history", "train"), asked(other, "history", "train")
    assert (ours["run"], ours["commit"]) == (theirs["run"], commit)
    assert commit in other.ensue("why", "train").stdout and commit in other.ensue("origin", "build/figure").stdout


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
    kept = b"".join(texts(project)) + (project / ".ensue/runs/journal").read_bytes()
    project.ensue("runs")
    kept += (project / ".ensue/runs.sqlite").read_bytes()
    assert b"def leak" in kept and b"db_password" in kept and b"hunter" not in kept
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
    project.script(script.replace("2 * n", "3 * n"))
    assert "  -    return 2 * n\n  +    return 3 * n\n" in project.ensue("diff", "last~2").stdout


def test_the_text_of_a_notebooks_functions_is_kept(project):
    project.script(r"""
        from IPython.core.interactiveshell import InteractiveShell

        for factor in (2, 3):
            cell = f"import ensue\n@ensue.task\ndef scale(n):\n    return (n\n        * {factor})\nensue.run(scale(1))"
            InteractiveShell.instance().run_cell(cell).raise_error()
    """)
    shown = project.ensue("diff", "last~1").stdout
    assert "scale (in a cell)" in shown and "  -        * 2)\n  +        * 3)\n" in shown and "import" not in shown


def test_a_record_of_format_1_opens_and_grows(project):
    project.declare(SWEEP)
    shutil.copytree(SAMPLE / "runs", project / ".ensue/runs")
    with database(project) as connection:
        connection.executescript((SAMPLE / "runs.sql").read_text())
    project.build("rate=3")
    assert [row["result"]["loss"] for row in asked(project, "history", "train")] == [2, 4, 6]
    assert "  -    return 6\n  +    return 7\n" in project.ensue("diff", "last~2").stdout
    with database(project) as connection:
        connection.execute("PRAGMA user_version = 2")
    project.build("rate=4")
    assert "format 2" in project.error("runs", status=1)


def test_ninja_and_do_have_a_history(project):
    project.write("build.ninja", "rule cp\n  command = cp $in $out\nbuild a: cp in\nbuild b: cp in\n")
    project.write("in", "text")
    for target in "ab":
        subprocess.run(["ensue-ninja", target], cwd=project.root, env=project.env, check=True)
    assert "made by 'b'" in project.ensue("origin", "b").stdout
    assert "no part of run" in project.error("get", "b", "--run", "last~1")
    project.ensue("get", "b", "--run", "last", "-o", "old")
    assert project.read("old/b") == "text" and "b: result: (none) -> b" in project.ensue("diff", "last~1").stdout
    project.ensue("do", "sh", "-c", "rev in > turned")
    assert "rev in > turned" in project.ensue("origin", "turned").stdout
