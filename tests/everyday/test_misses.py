"""What a second checkout is told about a miss, and what `-n` and `verify` say."""

import pytest

from ensue import variables
from ensue.engine.circumstances import MOST_SHARED_LOOKUPS
from ensue.store import compression

TASKS = """
    sh("echo plain > {to}", to=out("build/plain"))
    sh("echo $CFLAGS > {to}", to=out("build/text"))
    sh("echo {who} > {to}", who=env("WHO", "nobody"), to=out("build/argument"))
    sh("echo listed > {to}", to=out("build/option")).options(env=["MODE_*"])

    @task
    def answer():
        return 42

    answer()
"""
NEW = "it has never succeeded here"
MISFIT = f"{NEW}; a cached result does not fit: "


@pytest.fixture
def shared(project, tmp_path):
    (tmp_path / "shared").mkdir()
    project.env.update(ENSUE_REMOTE=str(tmp_path / "shared"), ENSUE_PUSH="1")
    return tmp_path / "shared"


@pytest.mark.parametrize("cache", ["local", "shared"])
def test_the_variable_in_the_key_is_named(project, cache, request):
    if cache == "shared":
        request.getfixturevalue("shared")
    project.env.update(TZ="UTC", CFLAGS="-O1")
    project.declare(TASKS)
    project.build()
    second = project.clone("second", share_cache=cache == "local")

    own = second.build("-n", CFLAGS="-O2", WHO="Ada", MODE_FAST="1")
    assert own.why("build/text") == MISFIT + "variable CFLAGS changed"
    assert own.why("build/argument") == MISFIT + "variable WHO (argument who) changed"
    assert own.why("build/option") == MISFIT + "variable MODE_FAST was added"
    assert own.why("build/plain").endswith("cache has its result")

    second.replace("ensuefile.py", "echo listed", "echo edited")
    common = second.build(TZ="Asia/Tokyo")
    for name in ("build/plain", "build/text", "build/argument", "answer"):
        assert common.why(name) == MISFIT + "variable TZ changed"
    assert common.why("build/option") == NEW  # No value of TZ would have found it.


@pytest.mark.parametrize(
    "pretence, named",
    [
        ("import sys; sys.version = '3.0.0 ' + sys.version.partition(' ')[2]", "the Python version"),
        ("import os; real = os.uname(); os.uname = lambda: os.uname_result((*real[:4], 'vax'))", "the platform"),
    ],
)
def test_another_platform_or_python_is_named(project, pretence, named):
    project.declare(TASKS)
    project.build("answer")

    printed = project.clone("second").script(f"""
        import sys
        import ensue.cli.start
        {pretence}
        sys.stderr, sys.argv = sys.stdout, ["ensue", "run", "-n", "answer"]
        ensue.cli.start.main()
    """)

    assert f"{MISFIT}{named} changed" in printed


def contents_of(folder):
    pieces = []
    for path in folder.rglob("*"):
        if path.is_file():
            compression.decompress([path.read_bytes()], 1 << 20, pieces.append)
    return b"".join(pieces)


@pytest.mark.parametrize(
    "name, value", [("API_TOKEN", "hunter2hunter2"), ("DB_PASS", "abc"), ("DB", "x://u:pw@h"), ("PIN", "12345678")]
)
def test_the_digest_of_a_credential_stays_here(project, shared, name, value):
    project.declare(f"""
        sh("test -n ${name}; echo > {{to}}", to=out("build/private"))
        sh("echo $CFLAGS > {{to}}", to=out("build/public"))
        sh("test -n {{pin}}", pin=env("PIN", secret=True))
    """)
    project.build("build/public", CFLAGS="-O1")
    project.build("build/private", **{name: value})

    assert variables.state_of("-O1").encode() in contents_of(shared)
    assert variables.state_of(value).encode() not in contents_of(shared)
    assert f"variable {name} changed" in project.clone("second").build("-n", **{name: "other"}).why("build/private")


def test_a_result_that_rests_on_a_short_credential_is_not_pushed(project, shared):
    project.declare('sh("test -n $DB_PASSWORD; echo > {to}", to=out("build/private"))')
    assert project.build(DB_PASSWORD="1234").ran == ["build/private"]
    assert not list(shared.glob("*/keys/*/*"))


def test_tasks_without_variables_share_a_note_and_extra_lookups_are_bounded(project, shared):
    count = MOST_SHARED_LOOKUPS + 10
    project.declare(f"for n in range({count}): sh('echo > {{to}}', to=out(f'build/{{n}}'))")
    project.build(TZ="UTC")
    assert len(list(shared.glob("*/keys/*/" + "?" * 64))) == count + 1

    dry = project.clone("second", share_cache=False).build("-n", TZ="Asia/Tokyo")

    assert sum("variable TZ changed" in dry.why(name) for name in dry.tasks) == MOST_SHARED_LOOKUPS - 1


def test_a_dry_run_says_what_would_be_restored(project):
    project.declare('sh("cat {a} > {to}", a=sh("echo a > {to}", to=out("build/a")), to=out("build/b"))')
    project.build()
    second = project.clone("second")
    second.replace("ensuefile.py", "cat {a}", "sort {a}")

    shown = second.ensue("run", "-n").stderr

    assert "would be restored build/a" in shown and "would run  build/b" in shown
    assert "2 tasks: 1 would be restored, 1 would run" in shown
    assert "now: would be restored" in second.ensue("why", "build/a").stdout
    assert second.build("-n").named("would-run") == ["build/a", "build/b"]


def test_verify_gives_no_notice_of_the_files_that_it_made_itself(project):
    project.declare("""
        sh("date +%N > {to}; date +%N > build/extra", to=out("build/time"))
        sh("mkdir -p {work}; date +%N > {work}/kept; echo > {to}", work=state("work"), to=out("build/stateful"))
    """)
    project.build()
    before = project.read("build/time")

    done = project.ensue("verify", status=1)

    assert "build/time differs" in done.stdout and "trash" not in done.stderr
    assert project.read("build/time") == before and project.build().rested
