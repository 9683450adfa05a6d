"""Pools, optional tasks, and the flags and commands of everyday work."""

import os

from ensue.graph import options


def test_a_pool_has_the_size_that_the_settings_give(project):
    project.declare("""
        for n in range(3):
            sh("mkdir ../busy; sleep 0.1; rmdir ../busy; touch {o}", o=out(f"build/{n}")).options(resources={"db": 2})
    """)
    assert "the pool 'db', which has 1" in project.error("run", status=1)
    project.write("ensue.toml", "[resources]\ndb = 3\n")
    assert len(project.build("-j3").ran) == 3
    project.write("ensue.toml", "[resources]\ndb = 'many'\n")
    assert "whole numbers" in project.error("run")


def test_a_pool_that_is_nearly_one_of_the_settings_is_named(project):
    project.write("ensue.toml", "[resources]\ndatabase = 3\n")
    project.declare("""
        for n, pool in enumerate(["databse", "databse", "database", "licence"]):
            sh("touch {o}", o=out(f"build/{n}")).options(resources={pool: 1})
    """)
    (warning,) = [line for line in project.build().stderr.splitlines() if "pool" in line]
    assert "'databse' is not under [resources], so it has size 1. Did you mean database?" in warning


def test_the_parts_of_an_optional_failure_are_none(project):
    project.declare("""
        @task(optional=True)
        def fit():
            return {"scores": [int(Path("../number").read_text())]}
        files = sh("cp ../number {a}; touch {b}", a=out("build/a"), b=out("build/b")).options(optional=True)
        @task
        def table(score, file):
            return [score, file and file.read_text()]
        table(fit()["scores"][0], files["a"])
    """)
    assert project.build().failed == ["build/a", "fit"]
    assert project.value("table") == [None, None]
    for number in (3, 4):
        project.write("../number", str(number))
        assert project.value("table") == [number, str(number)]
    project.replace("ensuefile.py", '["scores"][0]', '["score"][0]')
    assert "Did you mean scores" in project.error("run", status=1)


def test_an_optional_failure_is_none_and_is_tried_again(project):
    project.declare("""
        @task(optional=True)
        def fit():
            return int(Path("../number").read_text())
        @task
        def table(score):
            return [score]
        table(fit())
    """)
    assert project.value("table") == [None]
    assert project.build().failed == ["fit"]
    assert project.build().failed == ["fit"]
    project.write("../number", "3")
    assert project.value("table") == [3]


def test_half_an_output_of_an_optional_task_is_not_used(project):
    project.declare("""
        sh("echo half > {o}; false", o=out("build/a")).options(optional=True)
        sh("cp {a} {o}", a=Path("build/a"), o=out("build/b"))
    """)
    assert project.build(status=1).named("skipped") == ["build/b"]


def test_words_after_dashes_stay_text_and_count(project):
    project.declare("""sh("printf '[%s]' > {o}", o=out("build/o"))""")
    project.build("build/o")
    project.build("build/o", "--", "-k", "a b; {o}", "x=1")
    assert project.read("build/o") == "[-k][a b; {o}][x=1]"
    project.build("build/o")
    assert project.read("build/o") == "[]"


def test_a_parameter_file_as_a_program_writes_it_in_any_locale(project):
    project.declare("""
        @task
        def echo(*values):
            return values
        echo(param("depth", 2), param("tag", ""))
    """)
    project.write("p.json", r'{"depth": 4.0, "tag": "Zo\u00eb"}')
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert project.ensue("get", "echo", "--params", "p.json", **ascii_only).stdout == '[4, "Zo\\u00eb"]\n'
    project.write("p.json", '{"depth": 4.5}')
    assert "must be of type int" in project.error("run", "--params", "p.json")


def test_parameters_from_a_file(project):
    project.declare("""
        @task
        def echo(*values):
            return values
        echo(param("model", {"lr": 0.1, "depth": 2}), param("tag", None))
    """)
    project.write("p.yaml", "model:\n  lr: 1e-3\ntag: '7'\n")
    assert project.value("echo", "--params", "p.yaml") == [{"lr": 0.001, "depth": 2}, "7"]
    assert project.value("echo", "--params", "p.yaml", "tag=7")[1] == 7
    project.write("p.yaml", "tag: new\n")
    assert project.value("echo", "--params", "p.yaml")[1] == "new"


def test_the_command_is_shown_without_its_secret(project):
    project.declare("""
        word = sh("echo two words")
        sh("false {word} {key} > {o}", word=word, key=env("KEY", secret=True), o=out("build/o"))
    """)
    command = """$ false 'two words' "$KEY" > build/o"""
    shown = project.error("run", "-v", status=1, KEY="hunter2hunter2")
    assert shown.count(command) == 2 and "hunter2" not in shown
    assert '"$KEY" > build/o' in project.ensue("why", "build/o").stdout


def test_check_affected_and_why_on_a_source(project):
    project.write("a.h", "1")
    project.declare("""
        a = sh("cat a.h > {o}", o=out("build/a"))
        sh("cat {a} > {o}", a=a, o=out("build/app"))
        sh("echo > {o}", o=out("build/other"))
    """)
    project.ensue("run", "--check", status=1)
    assert "only declared inputs" in project.ensue("affected", "a.h").stderr
    project.build()
    project.ensue("run", "--check")
    assert project.ensue("affected", "a.h").stdout.split() == ["build/a", "build/app"]
    assert project.ensue("why", "a.h").stdout.endswith("use:\n  build/a\n")


def test_the_list_shows_docstrings_and_folds_a_large_family(project):
    project.declare('''
        @task
        def fit(n):
            """Fit one model.

            More words.
            """
        for n in range(21):
            fit(n)
    ''')
    (line,) = project.ensue("list").stdout.splitlines()
    assert line.startswith("fit[*]  21 tasks") and line.endswith("Fit one model.")
    assert len(project.ensue("list", "fit[*]").stdout.splitlines()) == 21


def test_tasks_take_the_slots_of_a_jobserver(project):
    project.declare("""
        for n in range(3):
            sh("mkdir ../busy; sleep 0.2; rmdir ../busy; touch {o}", o=out(f"build/{n}"))
    """)
    fifo = project / "../slots"
    os.mkfifo(fifo)
    slots = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)
    flags = f"-j2 --jobserver-auth=fifo:{fifo}"
    assert len(project.build(MAKEFLAGS=flags).ran) == 3  # Another job has the one token.
    os.write(slots, b"+")
    project.replace("ensuefile.py", "mkdir ../busy; sleep 0.2; rmdir ../busy;", "")
    assert len(project.build(MAKEFLAGS=flags).ran) == 3
    assert os.read(slots, 10) == b"+"
    os.close(slots)


def test_every_option_has_a_type():
    assert options.TaskOptions.__optional_keys__ == set(options._PUBLIC)
