"""What a command's text means."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensue.execute import shell

WORDS = st.text(
    st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("'\"$`\\ \n*{}#;()"), max_size=8
)


def bash(text, **arguments):
    script = shell.script(shell.parse(text, frozenset(arguments)), lambda hole: arguments[hole.name], env := {})
    return subprocess.run(["/bin/bash", "-c", script], env=env, capture_output=True, check=True).stdout.decode()


@pytest.mark.parametrize(
    "text",
    [
        "printf %s '<'{x}'>'",
        'printf %s "<{x}>"',
        "printf %s '<{x}>'",
        "printf %s $'<{x}>'",
        "# it's a comment, {x}\nprintf %s \"$(printf %s '<'{x}'>')\"",
        "IFS= read -rd '' v <<END\n<{x}>\nEND\nprintf %s \"${v%?}\"",
        "IFS= read -rd '' v <<'END'\nit's <{x}>\nEND\nprintf %s \"${v:5:-1}\"",
    ],
)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(word=WORDS.filter(lambda word: not set(word) & {"\x01", "\x7f"}))
def test_a_value_stays_text_wherever_it_stands(text, word):
    assert bash(text, x=[word]) == f"<{word}>"


def test_only_arguments_are_replaced():
    assert bash("x=1; echo {x} ${x} {y} $(({x} + 1))", x=["41"]) == "41 1 {y} 42\n"


def test_a_secret_is_not_in_the_script():
    script = shell.script(shell.parse("echo {x}", frozenset("x")), lambda hole: [shell.Secret("hush")], {})
    assert "hush" not in script and bash("echo {x}", x=[shell.Secret("hush")]) == "hush\n"


@pytest.mark.parametrize(
    "text, expected",
    [
        ("cc -I{x} -c a.c", (["cc", "-Ia b", "-c", "a.c"], {})),
        ("sort < {x} > out", (["sort"], {0: "a b", 1: "out"})),
        ("echo {x}", None),
        ("A=1 cc", None),
        ("cc 2> log", None),
        ("cat *.c", None),
        ("cat a >> b", None),
        ("cat ~/a", None),
    ],
)
def test_which_commands_need_no_shell(text, expected):
    assert shell.direct(shell.parse(text, frozenset("x")), lambda hole: ["a b"]) == expected


def test_results_of_commands(project):
    project.declare("""
        pair = sh("echo 1 > {a}; echo 2 > {b}", a=out("build/a"), b=out("build/b")).options(name="pair")
        sh("cat {second}", second=pair["b"]).options(name="second")
        sh("seq 5000").options(name="long")
    """)
    assert project.value("pair") == {"a": "build/a", "b": "build/b"}
    assert project.value("second") == "2"
    assert project.value("long").split("\n")[-1] == "5000"


def test_cwd_env_and_wrap(project):
    project.write("sub/in", "x")
    project.declare("""
        sh("cat {i} > {o}; printenv A B_1 C >> {o}", i=Path("sub/in"), o=out("build/o")).options(
            cwd="sub", env=["A", "B_*"], wrap="env C=3")
    """)
    project.build(A="1", B_1="2")
    assert project.read("build/o") == "x1\n2\n3\n"
    assert project.build(A="1", B_1="2", UNRELATED="4").rested
    assert project.build(A="1", B_1="2", B_2="5").why("build/o") == "variable B_2 was added"


def test_a_script_gets_the_callers_variables(project):
    project.write("tool.sh", 'test -n "$API_HOST" || exit 3')
    project.declare('sh("sh tool.sh").options(name="t")')
    assert "exit status 3" in project.error("run", "t", status=1)
    assert project.build("t", API_HOST="x").ran == ["t"]


def test_retries(project):
    project.declare(
        """sh("echo >> ../tries; test $(wc -l < ../tries) = 3; touch {o}", o=out("o")).options(retries=2)"""
    )
    assert project.build().ran == ["o"]


def test_a_stopped_task_has_time_to_save(project):
    project.declare("""
        text = "trap 'sleep 0.2; echo saved > ../saved; touch o; exit 0' TERM; sleep 60 & wait"
        sh(text, o=out("o")).options(timeout=3)
    """)
    assert "timeout" in project.build(status=1).why("o") and project.read("../saved") == "saved\n"


def test_a_reservation_beyond_the_machine_is_named_first(project):
    project.declare('sh("touch {o}", o=out("a"))\nsh("touch {o}", o=out("b")).options(memory="900T")')
    assert "'b' reserves" in project.error("run") and not (project / "a").exists()


def test_the_place_of_a_program_on_path_does_not_count_but_the_order_does(project):
    for folder, word in [("one", "same"), ("two", "same"), ("three", "other")]:
        project.write(f"../{folder}/bin/tool", f"#!/bin/sh\necho {word}\n", executable=True)
    project.declare('sh("tool | cat > {o}", o=out("build/o"))')

    def build(*folders):
        return project.build(
            PATH=":".join([*(f"{project.root.parent}/{one}/bin" for one in folders), project.env["PATH"]])
        )

    build("one", "three")
    assert build("none", "two", "three").rested
    assert build("three", "one").ran == ["build/o"] and project.read("build/o") == "other\n"


def test_a_file_beside_the_project_is_each_checkouts_own(project):
    project.write("../shared.txt", "ours")
    project.declare('sh("cat ../shared.txt > {o}", o=out("build/o"))')
    project.build()
    other = project.clone("far/away")
    other.write("../shared.txt", "theirs")
    other.build()
    assert other.read("build/o") == "theirs"


def test_huge_data_may_count_by_size_and_mtime(project):
    import os

    data = project.write("data/huge", "1")
    project.write("ensue.toml", 'by_mtime = ["data"]')
    project.declare('sh("wc -c {i} > {o}", i=Path("data/huge"), o=out("build/o"))')
    project.build()
    assert project.build().rested
    os.utime(data, (1, 1))
    assert project.build().ran == ["build/o"]


def test_a_write_that_fails_for_lack_of_a_folder_counts(project):
    project.declare('sh("(echo x > extra/x && echo yes || echo no) > {o}", o=out("build/o"))')
    project.build()
    (project / "extra").mkdir()
    assert project.build().ran == ["build/o"] and project.read("build/o") == "yes\n"


def test_a_name_that_a_task_uses_for_a_while_must_stay_free(project):
    project.declare('sh("(mkdir lock && rmdir lock && echo got || echo busy) > {o}", o=out("build/o"))')
    project.build()
    assert project.build().rested
    project.write("lock", "")
    assert project.build().ran == ["build/o"] and project.read("build/o") == "busy\n"


def test_an_output_is_not_deleted_on_the_word_of_a_damaged_cache(project):
    project.declare('sh("seq 9999 > {o}", o=out("build/o"))')
    project.build()
    made = project.read("build/o")
    (blob,) = [path for path in project.cache.rglob("*") if path.is_file() and path.stat().st_size == len(made)]
    blob.write_text(made[::-1])
    project.ensue("clean")
    assert [path.read_text() for path in (project / ".ensue/trash").rglob("o")] == [made]


def test_a_task_and_its_children_have_every_core(project):
    import os

    project.declare("""
        @task
        def cores():
            return len(os.sched_getaffinity(0))

        cores(), sh("nproc").options(name="plain")
        sh("grep Cpus_allowed: /proc/self/status | cat").options(name="child")
    """)
    assert project.value("cores") == int(project.value("plain")) == len(os.sched_getaffinity(0))
    assert int(project.value("child").split()[1].replace(",", ""), 16).bit_count() == len(os.sched_getaffinity(0))
