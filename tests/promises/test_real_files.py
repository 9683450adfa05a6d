"""Lock files, snapshots, logs, journals and secrets: what real tools keep, and what must happen to it."""

import ast
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import ensue


def git_add(project, *names):
    subprocess.run(["git", "init", "-q", "."], cwd=project.root, check=True)
    subprocess.run(["git", "add", *names], cwd=project.root, check=True)


def test_a_committed_by_product_is_a_source_from_the_next_run_on(project):
    project.write("n", "1")
    project.declare("""
        sh("ls > /dev/null; test -e kept || cp n kept; cat n kept > {o}", o=out("build/o"))
        sh("ls > /dev/null; touch {o}", o=out("build/other"))
    """)
    project.build()
    git_add(project, "kept")
    project.write("n", "2")
    project.build()
    assert project.read("build/o") == "21"
    assert project.build().rested


def test_a_nested_repository_protects_its_files(project):
    project.write("n", "1")
    project.write("inner/readme", "")
    project.declare('sh("test -e inner/kept || cp n inner/kept; cat n inner/kept > {o}", o=out("build/o"))')
    project.build()
    subprocess.run("git init -q . && git add kept", shell=True, cwd=project / "inner", check=True)
    project.write("n", "2")
    project.build()
    assert project.read("build/o") == "21"


def test_a_lock_file_that_its_tool_updates_settles_at_once(project):
    project.write("deps.lock", "old\n")
    project.declare('sh("grep -q new deps.lock || echo new > deps.lock; cp deps.lock {o}", o=out("build/o"))')
    project.build()
    assert project.build().rested and project.read("build/o") == "new\n"


def test_a_task_does_not_see_what_a_later_one_leaves(project):
    project.write("n", "1")
    project.declare("""
        first = sh("cat n > {o}; cat later >> {o} || true", o=out("build/first"))
        sh("echo later > later; cp {first} {o}", first=first, o=out("build/second"))
    """)
    project.build()
    assert project.build().rested
    project.write("n", "2")
    project.build()
    assert (project.read("build/second"), project.read("later")) == ("2", "later\n")


def test_a_readers_journal_keeps_the_commits_of_a_writer(project):
    with sqlite3.connect(project / "db") as base:
        base.executescript("pragma journal_mode=wal; create table t(x); insert into t values (1)")
    base.close()
    project.declare("""
        import sqlite3

        @task
        def total():
            return sqlite3.connect("file:db?mode=ro", uri=True).execute("select sum(x) from t").fetchone()[0]

        total()
    """)
    assert project.value("total") == 1
    crash = "import os, sqlite3; b = sqlite3.connect('db'); b.execute('update t set x = 5'); b.commit(); os._exit(0)"
    subprocess.run([sys.executable, "-c", crash], cwd=project.root, check=True)
    project.ensue("clean")
    assert project.value("total") == 5


def test_resume_goes_on_after_an_edit_and_stores_nothing(project):
    project.declare('sh("test -e {d}/a || echo $RANDOM$RANDOM > {d}/a; typo", d=out_dir("build/d", resume=True))')
    project.build(status=1)
    checkpoint = project.read("build/d/a")
    project.replace("ensuefile.py", "typo", "true")
    project.build("--resume")
    assert project.read("build/d/a") == checkpoint
    assert project.clone("other").build().ran == ["build/d"]


def test_the_trash_keeps_a_file_but_not_its_secret(project):
    project.declare('sh("echo $MY_TOKEN work {n} > {o}", n=param("n", 1), o=out("build/o"))')
    project.build(MY_TOKEN="first-secret")
    project.build("n=2", MY_TOKEN="second-secret")
    assert [path.read_text() for path in (project / ".ensue/trash").rglob("o")] == ["************ work 1\n"]


@pytest.mark.parametrize("asks, reused", [("Path.cwd()", False), ("os.getcwd()", False), ("Path().resolve()", True)])
def test_a_function_that_asks_where_it_is_stays_there(project, asks, reused):
    project.declare(f"@task\ndef depth():\n    return len(str({asks})) > 0\n\ndepth()")
    project.build()
    other = project.clone("other").build()
    assert bool(other.restored) == reused
    assert reused or "the project's path" in other.why("depth")


def test_a_common_word_is_not_found_in_pythons_own_files(project):
    project.declare("import re, socket\n\n@task\ndef one():\n    return 1\n\none()")
    project.build()
    assert project.build(DEBUG="1", NAME="x", LEVEL="2", MODE="y").rested


def test_equal_calls_in_a_loop_are_pointed_out_once(project):
    project.declare("@task\ndef draw():\n    return os.urandom(4).hex()\n\n[draw() for _ in range(5)]")
    assert project.build().stderr.count("equal calls run once") == 1
    assert "equal calls" not in project.build().stderr


def test_only_one_module_removes_files_of_the_project():
    """The functions listed here remove or replace only files of Ensue's own."""
    own = {"trash.trim", "trash.empty", "workspace.remove_logs", "workspace.pass_logs", "stored._row", "context.close"}
    found = set()
    package = Path(ensue.__file__).parent
    for folder in ("engine", "observe", "project", "plan", "certificate"):
        for path in (package / folder).glob("*.py"):
            for function in ast.walk(ast.parse(path.read_text())):
                if isinstance(function, ast.FunctionDef) and path.name != "removal.py":
                    used = {ast.unparse(node) for node in ast.walk(function) if isinstance(node, ast.Attribute)}
                    if used & {"os.unlink", "os.remove", "os.rmdir", "os.rename", "os.replace", "paths.remove_tree"}:
                        found.add(f"{path.stem}.{function.name}")
    assert found == own


def test_the_journal_of_a_database_outside_the_project_counts(project):
    def connect():
        return sqlite3.connect(project / "../db", isolation_level=None)

    base = connect()
    base.executescript("pragma journal_mode=wal; create table t(x); insert into t values (1)")
    base.close()
    project.write(
        "sum.py", "import sqlite3\nprint(*sqlite3.connect('../db').execute('select sum(x) from t').fetchone())"
    )
    project.declare('sh("python sum.py").options(name="sum", always=False)')
    assert project.value("sum") == "1"
    base = connect()
    base.execute("update t set x = 5")
    assert project.value("sum") == "5"
    base.close()


def test_a_scripts_function_that_copies_the_environment_counts_the_names_that_it_holds(project):
    script = """
        import os, ensue

        @ensue.task
        def flavour():
            return dict(os.environ)["FLAVOUR"]

        print(ensue.run(flavour()))
    """
    for word in ("mint", "sage"):
        project.env["FLAVOUR"] = word
        assert project.script(script) == word + "\n"


@pytest.mark.parametrize("write", ["cat n >> {d}/page", "cat n > {d}/page$(cat n)"])
def test_a_run_on_kept_state_leaves_the_outputs_of_a_clean_run(project, write):
    project.declare(f'sh("mkdir -p {{w}}; cp n {{w}}; {write}", w=state("work"), d=out_dir("site"))')
    for n in "12":
        project.write("n", n)
        project.build()
    assert [path.read_text() for path in (project / "site").iterdir()] == ["2"]


def test_the_plan_does_not_rest_on_whether_state_exists(project):
    project.declare('print("planning")\nsh("mkdir -p {w}; touch {o}", w=state("work/tool"), o=out("o"))')
    assert (project.build().stderr + project.build().stderr).count("planning") == 1


BY_TIMES = "mkdir -p {w}; test {w}/copy -nt in || cp in {w}/copy; cat {w}/copy > {o}"


def write_backdated(project, text):
    os.utime(project.write("in", text), (1e9, 1e9))


@pytest.mark.parametrize("changed", ["", "; true"], ids=["renamed", "renamed and changed"])
def test_a_renamed_task_does_not_trust_state_of_which_it_inherits_nothing(project, changed):
    project.declare(f'sh("{BY_TIMES}", w=state("work"), o=out("o")).options(name="old")')
    write_backdated(project, "one")
    project.build()
    project.declare(f'sh("{BY_TIMES}{changed}", w=state("work"), o=out("o")).options(name="renamed")')
    project.build()
    write_backdated(project, "two")
    project.build()
    assert project.read("o") == "two"


def test_a_backdated_file_is_noticed_where_only_another_task_has_read_it(project):
    project.declare("\n".join(f'sh("{BY_TIMES}", w=state("work"), o=out("{name}"))' for name in "ab"))
    write_backdated(project, "one")
    project.build("a"), project.build("b")
    write_backdated(project, "two")
    project.build("b")
    assert project.read("b") == "two"
