"""Options and commands, used together in less usual ways."""

import sys

import pexpect


def test_a_path_returned_from_another_folder_is_the_same_file(project):
    project.write("sub/note", "inner")
    project.write("note", "outer")
    project.declare("""
        @task(cwd="sub")
        def pick():
            return {"notes": [Path("note")]}
        @task
        def read(found):
            return found["notes"][0].read_text()
        read(pick())
    """)
    assert project.value("read") == "inner"


def test_verify_replaces_no_output_that_is_due(project):
    project.declare("""sh("cp {a} {b}", a=Path("source"), b=out("copy"))""")
    project.write("source", "one")
    project.ensue("verify")
    project.write("source", "two")
    assert "run it first" in project.error("verify", status=1) and project.read("copy") == "one"
    project.build()
    project.write("copy", "by hand")
    assert "output copy changed" in project.error("verify", status=1) and project.read("copy") == "by hand"


def test_the_base_sets_tokens_stay_out_of_logs(project):
    project.declare("""sh("env; touch {o}", o=out("made"))""")
    assert "HF_TOKEN=***" in project.build(HF_TOKEN="made-up-token").stderr


def test_a_value_without_text_fails_its_task_plainly(project):
    project.declare("""sh("echo {x} > {o}; true", x=chr(0xD800), o=out("made"))""")
    assert "encode" in project.error("run", status=1)


def test_run_takes_an_output_path_and_a_target_that_is_fed(project):
    project.declare("""sh("echo made > {o}", o=out("file"))""")
    printed = project.script("""
        import ensue, pathlib
        print(ensue.run("file", feed={"file": 7}), ensue.run(pathlib.Path("file")).read_text())
    """)
    assert printed.split() == ["7", "made"]


def test_a_path_in_a_defaultdict_waits_for_its_maker(project):
    project.declare("""
        from collections import defaultdict
        @task
        def read(groups):
            return groups["a"][0].read_text()
        read(defaultdict(list, a=[Path("made")]))
        sh("printf made > {o}", o=out("made"))
    """)
    assert project.value("read") == "made"


def test_ctrl_c_answers_the_question_before_an_expensive_rerun(project):
    project.declare("""sh("cat ../outside > {o}", o=out("made"))""")
    project.write("../outside", "one")
    project.build()
    project.write("../outside", "two")
    code = "from ensue.engine import update; update.EXPENSIVE = -1; from ensue.cli.start import main; main()"
    terminal = pexpect.spawn(sys.executable, ["-c", code, "run"], cwd=project.root, env=project.env, timeout=60)
    terminal.expect_exact("[Y/n]")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 130 and project.read("made") == "one"
    assert project.build().ran == ["made"]
