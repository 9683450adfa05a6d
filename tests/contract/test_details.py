"""Small promises of the command line."""


def test_a_pattern_with_a_leading_slash_starts_at_the_root(project):
    project.write("work/a", "1")
    project.declare('sh("cat work/a > {o}", o=out("o")).options(ignore=["/work"])')
    project.build()
    project.write("work/a", "2")
    assert project.build().rested


def test_verify_makes_many_missing_outputs_first(project):
    project.declare('sh("touch {all}", all=[out(f"build/{n}") for n in range(12)])')
    project.build()
    project.ensue("clean")
    assert "1 of 1 ran again with the same result" in project.ensue("verify").stderr


def test_a_count_of_jobs_does_not_wake_the_engine(project):
    project.declare('sh("touch {o}", o=out("o"))')
    project.ensue("run", PYTHONPROFILEIMPORTTIME="1")
    for words in (["--jobs", "2"], ["--jobs=2"], ["-j2"]):
        said = project.ensue("run", *words, PYTHONPROFILEIMPORTTIME="1").stderr
        assert "1 up to date" in said and "ensue.engine" not in said


def test_a_retried_task_keeps_its_reason(project):
    project.declare('sh("test -e ../tried || { touch ../tried; false; }; touch {o}", o=out("o")).options(retries=1)')
    assert project.build().why("o") == "it has never succeeded here"


def test_an_error_is_no_command_to_github(project):
    project.declare('@task\ndef bad():\n    raise ValueError("x\\n::add-mask::y")\n\nbad()')
    said = project.ensue("run", status=1, GITHUB_ACTIONS="true").stderr
    is_stopped = False
    for line in said.splitlines():
        if line.startswith("::stop-commands::"):
            is_stopped, token = True, line.rpartition("::")[2]
        elif is_stopped and line == f"::{token}::":
            is_stopped = False
        assert is_stopped or not line.lstrip().startswith("::add-mask")
    assert "add-mask" in said
