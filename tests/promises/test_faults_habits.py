"""What real tools and real people do to files."""

import os
import shutil
import subprocess

import pytest
from promises.processes import kill_tree, working_in
from scratch import eventually


def test_a_task_that_packs_a_generated_input_fills_no_rescue_folder(project):
    project.declare('sh("gzip -n {i}", i=sh("seq 9 > {o}", o=out("build/a")), o=out("build/a.gz"))')
    for _ in range(3):
        project.build()
    assert not (project / ".ensue/rescued").exists()


def test_a_version_from_git_follows_commits_and_otherwise_rests(project):
    def git(*words):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.run(["git", *identity, *words], cwd=project.root, check=True, capture_output=True).stdout

    project.write("a", "1")
    project.declare('sh("git describe --always --dirty > {o}", o=out("build/version"))')
    git("init")
    git("add", ".")
    for step in (["commit", "-m", "one"], ["commit", "--allow-empty", "-m", "two"], ["tag", "-am", "v1", "v1"], ["gc"]):
        git(*step)
        project.build()
        assert project.read("build/version").encode() == git("describe", "--always")
        project.build()  # the first may have refreshed Git's index
        assert project.build().rested
    project.write("a", "2")
    project.build()
    assert project.read("build/version") == "v1-dirty\n"


@pytest.mark.parametrize(
    "text",
    [
        "cp -a in/. {d}",
        "tar -C in -c . | tar -C {d} -x",
        "rm -rf {d}; cp -r in {d}",
        "cp -r in $TMPDIR/new; rmdir {d}; mv $TMPDIR/new {d}",
        "cp -r in {d}.new; rm -r {d}; mv {d}.new {d}",
        "cp -rl in/. {d}",
        """python -c 'import shutil; shutil.copytree("in", "build/site", dirs_exist_ok=True)'""",
    ],
)
def test_a_copied_folder_follows_its_source_however_it_is_copied(project, text):
    project.write("in/deep/a", "1")
    project.declare(f'sh({text!r}, d=out_dir("build/site"))')
    for name in "bcb":
        (project / "in/deep" / os.listdir(project / "in/deep")[0]).rename(project / "in/deep" / name)
        build = project.build()
        assert os.listdir(project / "build/site/deep") == [name]
        assert project.build().rested
    assert (build.restored, project.rescued()) == (["build/site"], [])


def test_the_whole_project_can_be_an_input(project):
    project.write("a", "1")
    project.declare("""
        sh("grep -rl --exclude-dir=.ensue --exclude-dir=build 2$ {all} > {o} || true", all=Path("."), o=out("build/o"))
        sh("echo > {o}; echo > side", o=out("build/other")).options(ignore=["side"], default=False)
    """)
    project.build()
    assert project.build().rested
    project.write("deep/b", "2")
    project.build()
    assert project.read("build/o") == "./deep/b\n"


def test_outputs_beside_their_sources_are_never_taken_for_sources(project):
    project.write("src/a.txt", "1")
    project.declare("""
        for file in glob("**/*.txt"):
            sh("cp {i} {o}; cp {i} {o}.more.txt", i=file, o=out(f"{file}.out.txt"))
    """)
    for text in "12":
        project.write("src/a.txt", text)
        assert project.build().ran == ["src/a.txt.out.txt"]
        assert project.build().rested
    (project / "src/a.txt").rename(project / "src/b.txt")
    assert list(project.build().tasks) == ["src/b.txt.out.txt"]


def test_the_project_itself_can_be_an_output_folder(project):
    project.declare('sh("cat n >> made", d=out_dir(".")).options(name="make")')
    for text in "12":
        project.write("n", text)
        project.build()
        assert project.read("made") == text and project.build().rested
    project.ensue("clean")
    assert project.read("n") == "2" and not (project / "made").exists()


def test_an_output_outside_the_project_is_rescued_restored_and_read(project):
    place = project.write("../elsewhere/o", "mine")
    project.declare(f'sh("cat {{i}} > {{o}}", i=sh("cat n > {{o}}", o=out("{place}")), o=out("build/o"))')
    for text in "121":
        project.write("n", text)
        build = project.build()
        assert (place.read_text(), project.read("build/o")) == (text, text) and project.build().rested
    assert (build.ran, project.rescued()) == ([], ["mine"])


def test_a_former_output_that_you_take_over_is_yours(project):
    project.declare('sh("echo made > {o}", o=out("data/table"))')
    project.build()
    project.declare('sh("ls {d} > {o}; cat {d}/* >> {o}", d=Path("data"), o=out("build/o"))')
    for text in ("mine", "still mine"):
        project.write("data/table", text)
        project.build()
        assert project.read("build/o") == "table\n" + text
    project.ensue("clean", "--orphans")
    assert project.read("data/table") == "still mine"


def test_a_former_output_that_is_now_an_input_stays(project):
    project.declare('sh("echo made > {o}; echo > {p}", o=out("table"), p=out("build/p")).options(name="make")')
    project.build()
    project.declare('sh("cat {i} > {p}", i=Path("table"), p=out("build/p")).options(name="make")')
    project.build()
    assert project.read("build/p") == project.read("table") == "made\n"


def test_a_path_in_a_result_counts_by_its_content(project):
    project.declare("""
        @task
        def find():
            return {"best": Path("data")}

        @task
        def read(found):
            return found["best"].read_text()

        read(find())
    """)
    for text in "12":
        project.write("data", text)
        assert project.value("read") == text


def test_what_threads_and_child_processes_read_counts(project):
    project.declare("""
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

        @task
        def read():
            with ProcessPoolExecutor(1) as processes, ThreadPoolExecutor(1) as threads:
                return [pool.submit(Path(name).read_text).result() for pool, name in [(processes, "a"), (threads, "b")]]

        read()
    """)
    for texts in ("11", "21", "22"):
        for name, text in zip("ab", texts, strict=True):
            project.write(name, text)
        assert project.value("read") == list(texts)


def test_a_folder_that_was_already_there_is_made_on_restore(project):
    (project / "logs").mkdir()
    project.declare('sh("mkdir -p logs; touch {o}", o=out("build/o"))')
    project.build()
    (project / "logs").rmdir()
    project.build()
    assert (project / "logs").is_dir()


def test_a_file_that_was_already_there_is_made_when_it_goes(project):
    project.write("stamp", "")
    project.declare('sh("touch stamp {o}", o=out("build/o"))')
    project.build()
    (project / "stamp").unlink()
    project.build()
    assert (project / "stamp").exists()


def test_a_tool_that_a_task_builds_is_found_through_path(project):
    project.declare("""
        tool = sh("(echo '#!/bin/sh'; echo echo $(cat n)) > {o}; chmod +x {o}", o=out("build/bin/tool"))
        sh("tool > {o}", o=out("build/o")).options(after=[tool])
    """)
    for text in "121":
        project.write("n", text)
        project.build(PATH=f"{project.root}/build/bin:{project.env['PATH']}")
        assert project.read("build/o") == text + "\n"


def test_a_library_that_an_effect_installs_is_seen_in_the_same_run(project):
    library = project.write("../elsewhere/library", "")
    project.declare(f"""
        install = sh("cmp -s n {library} || cp n {library}").options(name="install")
        sh("cat {library} > {{o}}", o=out("build/o")).options(after=[install])
    """)
    for text in "1223":
        project.write("n", text)
        project.build()
        assert project.read("build/o") == text


@pytest.mark.parametrize("whole", [False, True], ids=["engine", "everything"])
@pytest.mark.parametrize("more", ["", ":"], ids=["plain", "project on PATH"])
def test_checkpoints_survive_a_kill_only_while_the_inputs_stay(project, gate, whole, more):
    project.env["PATH"] += more
    project.declare(f'sh("cat rate >> {{d}}/steps; {gate.wait}", d=out_dir("build/model", resume=True))')
    for rate in "112":
        project.write("rate", rate)
        process = gate.hold()
        kill_tree(process.pid) if whole else process.kill()
        eventually(lambda: not working_in(project))
    gate.open()
    said = project.build().stderr
    assert project.read("build/model/steps") == "22", said


def test_a_killed_verify_loses_no_output(project, gate):
    gate.open()
    project.declare(f'sh("date +%N > {{o}}; {gate.wait}", o=out("build/o")).options(cache=False)')
    project.build()
    made = project.read("build/o")
    kill_tree(gate.hold(command="verify").pid)
    assert made in [path.read_text(errors="replace") for path in project.root.rglob("*") if path.is_file()]
    gate.open()
    project.build()
    assert project.build().rested


def test_a_copy_of_a_project_with_its_history_minds_its_own_files(project):
    project.write("in", "1")
    project.declare('sh("cat $PWD/in > {o}", o=out("build/o"))')
    project.build()
    original, project.root = project.root, shutil.copytree(project.root, project.root.with_name("copy"))
    assert project.build().ran == ["build/o"]
    project.write("in", "2")
    project.build()
    assert (project.read("build/o"), (original / "build/o").read_text()) == ("2", "1")


def test_a_result_computed_from_the_projects_path_stays_there(project):
    project.declare("""
        @task
        def where():
            return {"here": os.getcwd(), "file": __file__}

        where()
    """)
    project.build()
    other = project.clone("other")
    assert other.value("where")["here"] == str(other.root)


def test_what_a_killed_untraced_task_left_in_its_folder_is_cleared(project, gate):
    project.write("build/model/mine", "mine")
    project.declare(f'sh("echo x >> {{d}}/steps; {gate.wait}", d=out_dir("build/model")).options(trace=False)')
    kill_tree(gate.hold().pid)
    eventually(lambda: not working_in(project))
    gate.open()
    project.build()
    assert (project.read("build/model/steps"), project.read("build/model/mine")) == ("x\n", "mine")
