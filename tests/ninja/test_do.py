"""`ensue do`, which needs no build file."""

import shutil
import subprocess


def shell(project, text):
    done = subprocess.run(
        ["bash", "-ec", text], cwd=project.root, env=project.env, stdin=subprocess.DEVNULL, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_files_and_both_streams_come_back_until_an_input_changes(project):
    script = "echo >> ../count; mkdir -p made; cp seed made/; cat seed; echo note >&2"

    def do():
        done = project.ensue("do", "sh", "-c", script)
        return done.stdout, done.stderr, project.read("made/seed"), len(project.read("../count"))

    project.write("seed", "a")
    assert do() == do() == do() == ("a", "note\n", "a", 1)
    project.write("seed", "b")
    assert do() == ("b", "note\n", "b", 2)
    project.write("seed", "a")
    shutil.rmtree(project / "made")
    assert do() == ("a", "note\n", "a", 2)


def test_a_failure_keeps_its_status_and_is_not_stored(project):
    for count in (1, 2):
        done = project.ensue("do", "sh", "-c", "echo >> ../count; echo said; exit 5", status=5)
        assert (done.stdout, done.stderr, len(project.read("../count"))) == ("said\n", "", count)
    assert "not found" in project.ensue("do", "no-such-program", status=127).stderr


def test_words_and_bytes_pass_unchanged(project):
    assert shell(project, r"ensue do printf '%s\377\0' '$x {y} *'; " * 2) == b"$x {y} *\xff\0" * 2


def test_standard_input_counts(project):
    assert shell(project, "echo 1 | ensue do cat; echo 2 | ensue do cat") == b"1\n2\n"
    assert shell(project, "for n in 3 4 4; do echo $n > f; ensue do cat < f; done") == b"3\n4\n4\n"


def test_a_variable_counts(project):
    for value in ("1", "2"):
        assert project.ensue("do", "sh", "-c", "echo $SHADE", SHADE=value).stdout == value + "\n"


def test_one_command_sees_what_another_has_made(project):
    assert shell(project, "mkdir d; ensue do ls d; ensue do touch d/new; ensue do ls d") == b"new\n"


def test_to_a_build_file_its_files_are_sources(project):
    project.declare("sh('cat {parts} > {whole}', parts=glob('*.part'), whole=out('whole'))")
    project.ensue("do", "sh", "-c", "echo made > a.part")
    project.build()
    assert project.read("whole") == "made\n"


def test_why_says_what_has_changed_and_runs_nothing(project):
    project.write("in", "1")
    assert "never run here" in project.ensue("do", "--why", "cp", "in", "out").stdout
    project.ensue("do", "cp", "in", "out")
    assert "now: up-to-date" in project.ensue("do", "--why", "cp", "in", "out").stdout
    project.write("in", "2")
    assert "file in changed" in project.ensue("do", "--why", "--", "cp", "in", "out").stdout
    assert project.read("out") == "1"
